"""Recognising multi-head attention, and writing it in the shape that a runtime runs as one kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    MICROSOFT,
    Editor,
    attribute,
    constant,
    is_op,
    made_by,
    nodes_between,
    only_reader,
    operand,
    permutation,
    private_producer,
    rank,
    required,
    scalar,
    split_constant,
)
from narrowcast.backends.onnx.weights import private_projection

HEADS_FIRST, KEYS_TRANSPOSED = (0, 2, 1, 3), (0, 2, 3, 1)


@dataclass(frozen=True)
class Attention:
    """softmax(scale * Q Kᵀ + mask) V. Query, key, value and result are [batch, length, heads * width]."""

    name: str
    query: ir.Value
    key: ir.Value
    value: ir.Value
    heads: int
    scale: float
    mask: ir.Value | None
    result: ir.Value


def attention_nodes(attention: Attention) -> set[ir.Node]:
    """From the Reshapes that cut out the heads to the one that joins them."""
    return nodes_between([attention.result], (attention.query, attention.key, attention.value, attention.mask))


def find_attention(nodes: Iterable[ir.Node]) -> Iterator[Attention]:
    for node in nodes:
        if is_op(node, "Softmax") and (found := match_attention(node, node.outputs[0])):
            yield found


def match_attention(softmax: ir.Node, probabilities: ir.Value) -> Attention | None:
    pv_matmul = only_reader(probabilities, "MatMul")
    back = only_reader(pv_matmul.outputs[0], "Transpose") if pv_matmul else None
    join = only_reader(back.outputs[0], "Reshape") if back else None
    if not pv_matmul or not back or not join or attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    scores, mask = required(softmax, 0), None
    if add := private_producer(scores, "Add"):
        first = private_producer(_strip_scale(required(add, 0))[0], "MatMul") is not None
        scores, mask = required(add, 0 if first else 1), required(add, 1 if first else 0)
    scores, scale = _strip_scale(scores)
    if not (qk_matmul := private_producer(scores, "MatMul")):
        return None
    (query, query_scale), (key, key_scale) = _strip_scale(required(qk_matmul, 0)), _strip_scale(required(qk_matmul, 1))
    queries, keys = _match_heads(query, HEADS_FIRST), _match_heads(key, KEYS_TRANSPOSED)
    values = _match_heads(required(pv_matmul, 1), HEADS_FIRST)
    if not (queries and keys and values and queries[1:] == keys[1:] == values[1:]):
        return None
    query, heads, width = queries
    if permutation(back) != HEADS_FIRST or _last_axes(join) != (heads * width,):
        return None
    if mask is not None and rank(mask) != 4:
        return None
    scale *= query_scale * key_scale
    return Attention(str(softmax.name), query, keys[0], values[0], heads, scale, mask, join.outputs[0])


def _strip_scale(value: ir.Value) -> tuple[ir.Value, float]:
    node = made_by(value, "Mul", "Div")
    if node is None or not (factor := scalar(node.inputs[1])):
        return value, 1.0
    return required(node, 0), factor if is_op(node, "Mul") else 1 / factor


def _match_heads(value: ir.Value, order: tuple[int, ...]) -> tuple[ir.Value, int, int] | None:
    """The tensor that was cut into heads and transposed to give `value`, its heads and their width."""
    transpose = made_by(value, "Transpose")
    cut = made_by(operand(transpose, 0), "Reshape")
    if not transpose or not cut or permutation(transpose) != order or rank(cut.inputs[0]) != 3:
        return None
    sizes = _last_axes(cut)
    if sizes is None or len(sizes) != 2 or value.dtype != ir.DataType.FLOAT:
        return None
    return required(cut, 0), *sizes


def _last_axes(reshape: ir.Node) -> tuple[int, ...] | None:
    """The fixed sizes after batch and length, for a Reshape that keeps those two."""
    shape, before = constant(reshape.inputs[1]), required(reshape, 0).shape
    if shape is None or before is None or len(shape) < 3 or (shape[2:] <= 0).any() or attribute(reshape, "allowzero"):
        return None
    return tuple(shape[2:].tolist()) if all(shape[axis] in (0, before[axis]) for axis in (0, 1)) else None


def scale_values_early(model: ir.Model) -> None:
    """Move a scale and a shift from attention's result to its values, where they fold into the weights.

    Each row of the result is an average of rows of the values, so it comes to the same.
    """
    editor = Editor(model)
    for found in find_attention(editor.walk()):
        if not private_projection(found.value):
            continue
        cut, value, end = found.value.consumers()[0], found.value, found.result
        by_head = only_reader(cut.outputs[0], "Transpose")
        if not by_head or not only_reader(by_head.outputs[0], "MatMul"):
            continue  # something else sees the values, such as a cache
        while (step := only_reader(end, "Mul", "Add")) and (parts := split_constant(step)) and parts[1].ndim <= 1:
            value = editor.op(step.op_type, f"{step.name}_early", value, editor.constant(f"{step.name}_by", parts[1]))
            end = step.outputs[0]
        if end is not found.result:
            value.type, value.shape = found.value.type, found.value.shape  # fusing attention relies on the shape
            cut.replace_input_with(0, value)
            editor.replace(end, found.result)


def transpose_keys_late(model: ir.Model) -> None:
    """Swap int8 keys' last two axes just before their product, where OpenVINO's kernel does it as it packs them."""
    editor = Editor(model)
    for node in editor.walk():
        dequantize = private_producer(node.inputs[1], "DequantizeLinear") if is_op(node, "MatMul") else None
        quantize = private_producer(operand(dequantize, 0), "QuantizeLinear")
        transpose = private_producer(operand(quantize, 0), "Transpose")
        if not (dequantize and quantize and transpose) or permutation(transpose) != KEYS_TRANSPOSED:
            continue
        if scalar(quantize.inputs[1]) is not None and scalar(dequantize.inputs[1]) is not None:
            keys = editor.op("Transpose", f"{transpose.name}_heads", transpose.inputs[0], perm=HEADS_FIRST)
            for step in (quantize, dequantize):
                keys = editor.succeed(step, step.op_type, keys, *step.inputs[1:])
            node.replace_input_with(1, editor.op("Transpose", f"{transpose.name}_late", keys, perm=[0, 1, 3, 2]))


def fuse_attention(model: ir.Model) -> None:
    """Into ONNX Runtime's MultiHeadAttention."""
    editor = Editor(model)
    biases: dict[object, ir.Value] = {}
    for found in find_attention(editor.walk()):
        if len({value.shape[0] if value.shape else value for value in (found.query, found.key, found.value)}) > 1:
            continue  # MatMul broadcasts one batch over another, and the kernel does not
        inputs: list[ir.Value | None] = [found.query, found.key, found.value]
        if found.mask is not None:
            lengths = [value.shape[1] if value.shape else value for value in (found.query, found.key)]
            if (key := (editor.graph, found.mask, *lengths)) not in biases:
                biases[key] = _at_full_length(editor, found)
            inputs += [None, None, biases[key]]
        settings = {"num_heads": found.heads, "scale": found.scale}
        editor.replace(found.result, editor.op("MultiHeadAttention", found.name, *inputs, domain=MICROSOFT, **settings))


def _at_full_length(editor: Editor, found: Attention) -> ir.Value:
    """The kernel broadcasts its bias over batch and heads, but not over queries or keys."""
    name = f"{found.name}_mask"
    lengths = [editor.op("Shape", f"{name}_length", value, start=1, end=2) for value in (found.query, found.key)]
    return editor.op("Expand", name, found.mask, editor.op("Concat", f"{name}_shape", *lengths, axis=0))

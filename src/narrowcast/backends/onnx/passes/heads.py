"""Writing a vision transformer's attention in the form that `find_attention` knows.

timm cuts its heads from one tensor of five axes, and `torch.export` gives a free batch as -1. Rather than match each
spelling, this follows the elements of a small batch to see where they go.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import is_f32
from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    axis_size,
    constant,
    is_op,
    made_by,
    only_reader,
    operand,
    permutation,
    rank,
    required,
    scalar,
    trace_back,
)
from narrowcast.backends.onnx.passes.attention import HEADS_FIRST, KEYS_TRANSPOSED, match_attention
from narrowcast.backends.onnx.passes.sdpa import drop_nan_guards
from narrowcast.backends.onnx.pipeline import tidy

_MOVES = ("Reshape", "Squeeze", "Transpose", "Split", "Slice", "Gather")
_BATCH = 2
_ARITHMETIC = {"Sqrt": np.sqrt, "Div": np.divide, "Mul": np.multiply}


def respell_heads(model: ir.Model) -> None:
    """For a fixed number of tokens. The MatMuls' operands keep their names and values."""
    softmaxes = [node for node in model.graph if is_op(node, "Softmax") and not match_attention(node, node.outputs[0])]
    if not softmaxes:
        return
    infer_shapes(model)
    editor = Editor(model)
    if not (respelled := [softmax for softmax in softmaxes if _respell(editor, softmax)]):
        return
    tidy(model)
    infer_shapes(model)
    for softmax in respelled:
        _drop_empty_mask(editor, softmax)
    tidy(model)
    drop_nan_guards(model)


def _respell(editor: Editor, softmax: ir.Node) -> bool:
    qk_matmul = made_by(trace_back(softmax.inputs[0], "Add", "Mul", "Div"), "MatMul")
    guards = [reader.outputs[0] for reader in softmax.outputs[0].consumers() if is_op(reader, "Where")]
    pv_matmul = only_reader(guards[0] if guards else softmax.outputs[0], "MatMul")
    back = only_reader(pv_matmul.outputs[0], "Transpose") if pv_matmul else None
    join = only_reader(back.outputs[0], "Reshape") if back else None
    if not (qk_matmul and pv_matmul and back and join):
        return False
    scales = [made_by(value, "Mul") for value in qk_matmul.inputs]
    cuts = [required(scale, 0) if scale else required(qk_matmul, index) for index, scale in enumerate(scales)]
    cuts.append(required(pv_matmul, 1))
    heads, tokens, width = (axis_size(cuts[0], axis) or 0 for axis in (1, 2, 3))
    joined = [axis_size(join.outputs[0], axis) for axis in range(1, rank(join.outputs[0]) or 0)]
    if (
        not heads * tokens * width
        or joined != [tokens, heads * width]
        or _sizes(back.outputs[0])[1:] != [tokens, heads, width]
    ):
        return False
    orders = (HEADS_FIRST, KEYS_TRANSPOSED, HEADS_FIRST)
    origins = [_origin(cut, (tokens, heads, width), order) for cut, order in zip(cuts, orders, strict=True)]
    if None in origins:
        return False

    splits: dict[ir.Value, ir.Node] = {}
    for cut, order, (source, part, parts) in zip(cuts, orders, filter(None, origins), strict=True):
        name = str(cut.name)
        if parts > 1:
            if source not in splits:
                sizes = editor.integers(f"{name}_sizes", [heads * width] * parts)
                splits[source] = editor.node("Split", f"{name}_split", [source, sizes], parts, axis=-1)
            source = splits[source].outputs[part]
        by_head = editor.op("Reshape", f"{name}_cut", source, editor.integers(f"{name}_shape", [0, 0, heads, width]))
        editor.replace(cut, new := editor.op("Transpose", f"{name}_heads", by_head, perm=order))
        new.name, cut.name = cut.name, new.name
    for scale in filter(None, scales):
        if (factor := _fixed_scalar(scale.inputs[1])) is not None:
            scale.replace_input_with(1, editor.constant(f"{scale.name}_factor", np.array(factor, np.float32)))
    join.replace_input_with(1, editor.integers(f"{join.name}_shape", [0, 0, heads * width]))
    join.attributes.pop("allowzero", None)
    return True


def _sizes(value: ir.Value) -> list[int]:
    """With -1 for each that is free."""
    return [axis_size(value, axis) or -1 for axis in range(rank(value) or 0)]


def _origin(cut: ir.Value, shape: tuple[int, int, int], order: tuple[int, ...]) -> tuple[ir.Value, int, int] | None:
    """The [batch, tokens, channels] whose heads `cut` has in `order`: which of its equal parts, and of how many."""
    source, (tokens, heads, width) = trace_back(cut, *_MOVES), shape
    if source is None or not is_f32(source) or cut.is_graph_output() or len(sizes := _sizes(source)) != 3:
        return None
    if sizes[1] != tokens or sizes[2] < 0 or sizes[2] % (heads * width):
        return None
    batch = sizes[0] if sizes[0] > 0 else _BATCH
    places = np.arange(batch * tokens * sizes[2], dtype=np.int32).reshape(batch, tokens, -1, heads, width)
    if (moved := _move(cut, source, places.reshape(batch, tokens, -1))) is not None:
        for part in range(places.shape[2]):
            if np.array_equal(moved, places[:, :, part].transpose(order)):
                return source, part, places.shape[2]
    return None


def _move(value: ir.Value, source: ir.Value, elements: np.ndarray) -> np.ndarray | None:
    """What `value` is when `source` holds `elements`. None if that might depend on the batch's size."""
    if value is source or (node := value.producer()) is None:
        return elements
    data, sizes = _move(required(node, 0), source, elements), _sizes(value)
    if data is None or not sizes or sizes.count(-1) > 1:
        return None
    if is_op(node, "Transpose"):
        return data.transpose(permutation(node) or None)
    if is_op(node, "Reshape", "Squeeze"):
        return None if data.size % math.prod(sizes) else data.reshape(sizes)
    if is_op(node, "Slice"):
        start, axis, step = scalar(node.inputs[1]), scalar(operand(node, 3)), operand(node, 4)
        start = start if step is None or scalar(step) == 1 else None
    else:
        start, axis = value.index() if is_op(node, "Split") else scalar(node.inputs[1]), attribute(node, "axis", 0)
    # Only one of the parts along a fixed axis, as `unbind` and indexing take.
    if start is None or axis is None or not 0 <= start < (axis_size(node.inputs[0], int(axis)) or 0):
        return None
    if is_op(node, "Gather"):
        return data.take(int(start), int(axis)) if len(sizes) < data.ndim else None
    is_one = all(axis_size(part, int(axis)) == 1 for part in node.outputs)
    return data.take([int(start)], int(axis)) if is_one else None


def _fixed_scalar(value: ir.Value | None) -> float | None:
    """The default scale is exported as arithmetic on the heads' width."""
    if (node := made_by(value, "Cast")) and is_f32(value):
        return _fixed_scalar(node.inputs[0])
    if not is_f32(value) or not (node := made_by(value, *_ARITHMETIC)):
        return scalar(value)
    operands = [_fixed_scalar(given) for given in node.inputs]
    return None if None in operands else float(_ARITHMETIC[node.op_type](*np.array(operands, np.float32)))


def _drop_empty_mask(editor: Editor, softmax: ir.Node) -> None:
    """An export of Transformers' vision models has a mask that lets every token through."""
    add = made_by(softmax.inputs[0], "Add")
    where = made_by(operand(add, 1), "Where")
    flags = constant(trace_back(operand(where, 0), "Expand"))
    if add and where and flags is not None and flags.all() and scalar(where.inputs[1]) == 0:
        scores = required(add, 0)
        if scores.shape is not None and scores.shape == add.outputs[0].shape:
            editor.replace(add.outputs[0], scores)

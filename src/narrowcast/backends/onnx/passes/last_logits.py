"""A decoder that gives logits for its last token alone, as no others are read when it generates."""

from __future__ import annotations

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.rows import row_operands
from narrowcast.backends.onnx.analysis.shapes import ShapeFacts, infer_shapes
from narrowcast.backends.onnx.editing import Editor, attribute, axis_size, constant, is_op, rank, required
from narrowcast.data.drivers.decoder import MASK, TOKENS

_TOKEN_AXIS = -2


def keep_last_logits(model: ir.Model) -> None:
    """Everything after the last attention then works on one token too."""
    logits = next(value for value in model.graph.outputs if "logit" in str(value.name))
    if rank(logits) != 3 or axis_size(logits, 1) == 1:
        return
    facts, region = infer_shapes(model), dict[ir.Node, list[int]]()
    for node in reversed(model.graph):
        result = node.outputs[0]
        is_private = result is logits or (result.uses() and not result.is_graph_output())
        feeds_region = is_private and all(position in region.get(reader, ()) for reader, position in result.uses())
        if feeds_region and (operands := _token_operands(node, facts)):
            region[node] = operands
    sources = {required(node, position) for node, operands in region.items() for position in operands}
    sources = {value for value in sources if value.producer() not in region}
    if not any(is_op(node, "MatMul") for node in region) or not all(_can_give_name(v, region) for v in sources):
        return
    editor = Editor(model)
    place = _last_place(editor)
    for source in sorted(sources, key=lambda value: str(value.name)):
        readers = [(node, position) for node, position in source.uses() if position in region.get(node, ())]
        last = editor.op("GatherND", f"{source.name}_last", source, place, batch_dims=1)
        last.type = source.type
        if any(is_op(node, "MatMul") for node, _ in readers):  # a layer's statistics go by its input's name
            last.name, source.name = source.name, last.name
        for node, position in readers:
            node.replace_input_with(position, last)
    assert logits.shape is not None
    logits.shape = ir.Shape([logits.shape[0], 1, logits.shape[2]])
    for value in (node.outputs[0] for node in region if node.outputs[0] is not logits):
        value.shape = None if value.shape is None else ir.Shape([value.shape[0], 1, value.shape[2]])


def _token_operands(node: ir.Node, facts: ShapeFacts) -> list[int] | None:
    """Those that have a row for each token, if the node treats each by itself."""
    if is_op(node, "MatMul"):
        operands = [0] if constant(node.inputs[1]) is not None and rank(node.inputs[1]) == 2 else None
    elif is_op(node, "RMSNormalization"):
        operands = [0] if attribute(node, "axis", -1) in (-1, 2) and rank(node.inputs[1]) == 1 else None
    else:
        operands = row_operands(node, _TOKEN_AXIS, facts)
    values = [node.outputs[0], *(node.inputs[position] for position in operands or ())]
    return operands if all(rank(value) == 3 and constant(value) is None for value in values) else None


def _can_give_name(source: ir.Value, region: dict[ir.Node, list[int]]) -> bool:
    layers = [reader in region for reader in source.consumers() if is_op(reader, "MatMul")]
    return not any(layers) or (all(layers) and not source.is_graph_input() and not source.is_graph_output())


def _last_place(editor: Editor) -> ir.Value:
    """[batch, 1, 1]: where among the new tokens each row's last real one is. A batch may be padded on the right."""
    inputs, name = {value.name: value for value in editor.model.graph.inputs}, "last_token"
    shape = editor.op("Shape", name, inputs[TOKENS])
    if MASK in inputs:
        first = editor.op("Neg", name, editor.op("Gather", name, shape, editor.integers(name, [1])))
        new = editor.op(
            "Slice", name, inputs[MASK], first, editor.integers(name, [2**31 - 1]), editor.integers(name, [1])
        )
        place = editor.op(
            "ArgMax", name, editor.op("Cast", name, new, to=ir.DataType.FLOAT), axis=1, select_last_index=1
        )
    else:
        rows = editor.op("Min", name, shape, editor.integers(name, [2**31 - 1, 1]))
        place = editor.op("Expand", name, editor.integers(name, -1), rows)
    return editor.op("Unsqueeze", name, place, editor.integers(name, [2]))

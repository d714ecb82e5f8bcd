"""Moving a slice above the row-wise ops before it, so that rows which nothing reads are never computed."""

from __future__ import annotations

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.rows import POINTWISE, row_operands
from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.editing import Editor, attribute, constant, is_op, made_by, operand, rank, required
from narrowcast.backends.onnx.pipeline import tidy


def slice_early(model: ir.Model) -> None:
    for node in tuple(model.graph):
        # Only a slice that is the sole reader of a tensor can save work, which keeps the inference below rare.
        if (axis := _sliced_axis(node)) is None or len(required(node, 0).consumers()) != 1:
            continue
        if made_by(node.inputs[0], "MatMul", "LayerNormalization", *POINTWISE):
            _hoist(model, node, axis)


def _sliced_axis(node: ir.Node) -> int | None:
    """For a Gather of one fixed row or a Slice of fixed rows: the axis, counted from the end, unless it is the last."""
    if not is_op(node, "Gather", "Slice") or not (data_rank := rank(node.inputs[0])):
        return None
    arguments = [constant(value) for value in node.inputs[1:] if value is not None]
    if any(argument is None or argument.size != 1 or argument.ndim > 1 for argument in arguments):
        return None
    axes = constant(operand(node, 3))
    axis = attribute(node, "axis", 0) if is_op(node, "Gather") else 0 if axes is None else int(axes.item())
    from_end = int(axis % data_rank - data_rank)
    return from_end if from_end < -1 else None


def _hoist(model: ir.Model, slicer: ir.Node, axis: int) -> None:
    facts, editor = infer_shapes(model), Editor(model)
    sliced = required(slicer, 0)
    dims = facts.dims(sliced)
    if dims is None or dims[axis] == 1:
        return
    region: dict[ir.Node, list[int]] = {}
    for node in reversed(model.graph):
        result = node.outputs[0]
        readers = result.consumers()
        if readers and not result.is_graph_output() and all(r is slicer or r in region for r in readers):
            wanted = all(r is slicer or index in region[r] for r, index in result.uses())
            if wanted and (operands := row_operands(node, axis, facts)) is not None:
                region[node] = operands
    if not any(is_op(node, "MatMul") for node in region):
        return

    # Inside the region the axis is kept, at length one for a Gather, so that broadcasting there is unchanged.
    index = constant(slicer.inputs[1])
    assert index is not None
    rows: dict[ir.Value, ir.Value] = {}
    for node, operands in region.items():
        for position in operands:
            value = required(node, position)
            if value.producer() not in region:
                if value not in rows:
                    rows[value] = _slice_like(editor, slicer, value, axis, int(index.item()))
                node.replace_input_with(position, rows[value])
    if is_op(slicer, "Gather") and index.ndim == 0:
        sliced = editor.op("Squeeze", f"{slicer.name}_squeeze", sliced, editor.integers(f"{slicer.name}_axis", [axis]))
    editor.replace(slicer.outputs[0], sliced)
    tidy(model)
    infer_shapes(model)


def _slice_like(editor: Editor, slicer: ir.Node, value: ir.Value, axis: int, index: int) -> ir.Value:
    name = f"{slicer.name}_early"
    if is_op(slicer, "Gather"):
        return editor.op("Gather", name, value, editor.integers(f"{name}_index", [index]), axis=axis)
    start, end, step = slicer.inputs[1], slicer.inputs[2], operand(slicer, 4)
    bound = constant(start)
    assert bound is not None
    axes = editor.constant(f"{name}_axis", bound * 0 + axis)  # Slice wants one integer type for all of its arguments
    return editor.op("Slice", name, value, start, end, axes, *([step] if step else []))

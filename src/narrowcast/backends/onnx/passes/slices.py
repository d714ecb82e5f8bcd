"""Moving a slice above the row-wise ops before it, so that rows which nothing reads are never computed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.rows import POINTWISE, row_operands
from narrowcast.backends.onnx.analysis.shapes import ShapeFacts, infer_shapes
from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    attributes_of,
    constant,
    is_added,
    is_last_axis,
    is_op,
    made_by,
    operand,
    permutation,
    rank,
    required,
    scalar,
)
from narrowcast.backends.onnx.pipeline import tidy

Axes = dict[int, int]
"""For each operand that is to be sliced, by its position: the axis, counted from the end."""
Region = dict[ir.Node, Axes]


def slice_early(model: ir.Model) -> None:
    facts = cache(partial(infer_shapes, model))
    for slicer, axis in _slices_of(model, "MatMul", "LayerNormalization", *POINTWISE):
        region = _find_region(model, facts(), slicer, axis, _row_axes)
        if any(is_op(node, "MatMul") for node in region):
            _hoist(model, slicer, axis, region)
            facts.cache_clear()


def slice_queries(model: ir.Model) -> None:
    """Take a slice of attention's result from its queries. Keys and values are still computed for every row."""
    facts = cache(partial(infer_shapes, model))
    for slicer, axis in _slices_of(model, "Reshape"):
        region = _find_region(model, facts(), slicer, axis, _query_axes)
        # From the joining of the heads back to their cutting. A slice between the two would keep attention from fusing.
        if sum(is_op(node, "Reshape") for node in region) > 1 and any(is_op(node, "Softmax") for node in region):
            _hoist(model, slicer, axis, region)
            facts.cache_clear()


def _slices_of(model: ir.Model, *ops: str) -> Iterator[tuple[ir.Node, int]]:
    for node in tuple(model.graph):
        # Only a slice that is the sole reader of a tensor can save work, which keeps shape inference rare.
        if (axis := _sliced_axis(node)) and len(required(node, 0).consumers()) == 1 and made_by(node.inputs[0], *ops):
            yield node, axis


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


def _row_axes(node: ir.Node, axis: int, facts: ShapeFacts) -> Axes | None:
    operands = row_operands(node, axis, facts)
    return None if operands is None else dict.fromkeys(operands, axis)


def _query_axes(node: ir.Node, axis: int, facts: ShapeFacts) -> Axes | None:
    """As `_row_axes`, and for the other ops that a query's row goes through in a quantized graph."""
    before, after = facts.dims(operand(node, 0)), facts.dims(node.outputs[0])
    if before is None or after is None:
        return None
    if is_op(node, "Transpose"):
        return {0: permutation(node)[axis] - len(after)} if permutation(node) else None
    if is_op(node, "Reshape"):
        kept, fixed = len(after) + axis + 1, constant(node.inputs[1]) is not None and not attribute(node, "allowzero")
        return {0: kept - 1 - len(before)} if fixed and before[:kept] == after[:kept] else None
    if axis == -1:
        return None
    if is_op(node, "MatMul"):
        if made_by(node.inputs[0], "DequantizeLinear") and not _round_trip(required(node, 0)):
            return None  # its input's range comes from all of the rows
        return {0: axis} if axis == -2 and min(len(before), len(facts.dims(node.inputs[1]) or ())) > 1 else None
    if is_op(node, "Softmax"):
        return {0: axis} if is_last_axis(attribute(node, "axis", -1), node.inputs[0]) else None
    if is_op(node, "QuantizeLinear", "DequantizeLinear"):
        return None if scalar(node.inputs[1]) is None else {0: axis}
    return _row_axes(node, axis, facts)


def _round_trip(value: ir.Value) -> tuple[ir.Node, ir.Node] | None:
    """The QuantizeLinear and DequantizeLinear that make `value`, if a plan gave them one fixed scale."""
    dequantize = made_by(value, "DequantizeLinear")
    quantize = made_by(operand(dequantize, 0), "QuantizeLinear")
    if quantize and dequantize and is_added(quantize) and scalar(quantize.inputs[1]) is not None:
        return quantize, dequantize
    return None


def _find_region(
    model: ir.Model,
    facts: ShapeFacts,
    slicer: ir.Node,
    axis: int,
    axes_of: Callable[[ir.Node, int, ShapeFacts], Axes | None],
) -> Region:
    """The nodes that need give only the rows which `slicer` keeps."""
    dims = facts.dims(slicer.inputs[0])
    if dims is None or dims[axis] == 1:
        return {}
    region = {slicer: {0: axis}}
    for node in reversed(model.graph):
        result = node.outputs[0]
        wanted = {region.get(reader, {}).get(position) for reader, position in result.uses()}
        along = wanted.pop() if len(wanted) == 1 and not result.is_graph_output() else None
        if along and (axes := axes_of(node, along, facts)) is not None:
            region[node] = axes
    del region[slicer]
    return region


def _hoist(model: ir.Model, slicer: ir.Node, axis: int, region: Region) -> None:
    # Inside the region the axis is kept, at length one for a Gather, so that broadcasting there is unchanged.
    editor, sliced, index = Editor(model), required(slicer, 0), constant(slicer.inputs[1])
    assert index is not None
    rows: dict[tuple[ir.Value, int], ir.Value] = {}
    for node, axes in region.items():
        if is_op(node, "Reshape"):
            _copy_length(editor, node, axes[0])
        for position, along in axes.items():
            value = required(node, position)
            if value.producer() not in region:
                if (value, along) not in rows:
                    rows[value, along] = _slice_like(editor, slicer, value, along, int(index.item()))
                node.replace_input_with(position, rows[value, along])
    if is_op(slicer, "Gather") and index.ndim == 0:
        sliced = editor.op("Squeeze", f"{slicer.name}_squeeze", sliced, editor.integers(f"{slicer.name}_axis", [axis]))
    editor.replace(slicer.outputs[0], sliced)
    tidy(model)
    infer_shapes(model)


def _copy_length(editor: Editor, reshape: ir.Node, axis: int) -> None:
    """Have `reshape` take the size of its input's `axis` as it finds it."""
    shape = np.array(constant(reshape.inputs[1]))
    shape[(rank(reshape.inputs[0]) or 0) + axis] = 0
    reshape.replace_input_with(1, editor.constant(f"{reshape.name}_shape", shape))


def _slice_like(editor: Editor, slicer: ir.Node, value: ir.Value, axis: int, index: int) -> ir.Value:
    name = f"{slicer.name}_early"
    if steps := _round_trip(value):  # a runtime fuses these two only while nothing parts them from their reader
        value = _slice_like(editor, slicer, required(steps[0], 0), axis, index)
        for node in steps:
            value = editor.op(node.op_type, f"{node.name}_early", value, *node.inputs[1:], **attributes_of(node))
        return value
    if is_op(slicer, "Gather"):
        return editor.op("Gather", name, value, editor.integers(f"{name}_index", [index]), axis=axis)
    start, end, step = slicer.inputs[1], slicer.inputs[2], operand(slicer, 4)
    bound = constant(start)
    assert bound is not None
    axes = editor.constant(f"{name}_axis", bound * 0 + axis)  # Slice wants one integer type for all of its arguments
    return editor.op("Slice", name, value, start, end, axes, *([step] if step else []))

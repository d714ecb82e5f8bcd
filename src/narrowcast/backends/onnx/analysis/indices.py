"""Floats that hold ids, sizes or positions. f16 cannot tell 2,049 from 2,048, nor bf16 257 from 256."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import COMPARISONS, MOVERS, WEIGHTED, is_fixed, is_weight
from narrowcast.backends.onnx.editing import attribute, bodies, constant, is_op, made_by

_ROWS_READ = 64
_ROUNDINGS = ("Round", "Floor", "Ceil")
_SUMS = (*WEIGHTED, "ReduceSum", "ReduceMean", "ReduceL1", "CumSum")
_JOINS = (*MOVERS, "ScatterND", "ScatterElements")
# The float operands that an op reads as a position, a count or a category.
_INDEX_OPERANDS = {
    "OneHot": slice(0, 2), "Range": slice(0, 3), "Resize": slice(2, 3), "Mod": slice(0, 2),
    "LabelEncoder": slice(0, 1), "OneHotEncoder": slice(0, 1),
}  # fmt: skip


def index_floats(model: ir.Model) -> set[ir.Value]:
    """The floats that end as an integer or in a comparison, back to the inputs or to the layer that estimates them."""
    nodes = list(model.graph.all_nodes())
    estimates, masks = _estimates(nodes), _masks(model, nodes)
    waiting = [value for node in nodes for value in _read_exactly(node, masks) if value and not is_fixed(value)]
    found: set[ir.Value] = set()
    while waiting:
        value = waiting.pop()
        if value not in found and value not in estimates and _may_be_float(value):
            found.add(value)
            waiting += filter(None, _sources(value, nodes))
    return {value for value in found if value.dtype is not None}


def _may_be_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def _floats_read(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value and _may_be_float(value) and not is_fixed(value)]


def _read_exactly(node: ir.Node, masks: set[ir.Value]) -> list[ir.Value | None]:
    to = ir.DataType(attribute(node, "to")) if is_op(node, "Cast") else None
    if is_op(node, "CastLike") and node.inputs[1]:
        to = node.inputs[1].dtype
    if to is not None and to.is_integer():
        return [node.inputs[0]]
    if to == ir.DataType.BOOL or is_op(node, *COMPARISONS):
        return [] if masks.issuperset(_floats_read(node)) else list(node.inputs)
    return list(node.inputs[_INDEX_OPERANDS.get(node.op_type, slice(0))])


def _estimates(nodes: list[ir.Node]) -> set[ir.Value]:
    """What comes from a layer's weights has no exact value to lose, until it is rounded."""
    found: set[ir.Value] = set()
    for node in nodes:
        read = _floats_read(node)
        if bodies(node) or is_op(node, *_ROUNDINGS):
            continue
        # A tensor that joins ids to estimates is no estimate, since the ids may be cut out again.
        enough = all if is_op(node, *_JOINS) else any
        if (read and enough(value in found for value in read)) or _has_learned_weights(node):
            found.update(node.outputs)
    return found


def _has_learned_weights(node: ir.Node) -> bool:
    """A matrix of whole numbers only picks or combines columns, and a table's column of them may hold ids."""
    operands = node.inputs[:1] if is_op(node, "Gather") else node.inputs if is_op(node, *WEIGHTED) else ()
    for value in filter(None, operands):
        if made_by(value, "DequantizeLinear"):
            return True
        if is_weight(value) and (array := constant(value)) is not None and array.ndim > 1:
            rows = array[:: max(len(array) // _ROWS_READ, 1)]
            whole_columns = (rows == np.round(rows)).all(axis=0)
            if not (whole_columns.any() if is_op(node, "Gather") else whole_columns.all()):
                return True
    return False


def _masks(model: ir.Model, nodes: list[ir.Node]) -> set[ir.Value]:
    """What is made from flags and constants alone takes a few values, which every float keeps apart."""
    found = {value for value in model.graph.inputs if "mask" in str(value.name).lower()}
    for node in nodes:
        read = [value for value in node.inputs if value and not is_fixed(value)]
        if is_op(node, *MOVERS):
            read = _floats_read(node) if _may_be_float(node.outputs[0]) else read[:1]
        flags = all(value in found or value.dtype == ir.DataType.BOOL for value in read)
        is_table = any(value and is_weight(value) for value in node.inputs) and not is_op(node, "Slice", "Where")
        if is_op(node, "ConstantOfShape") or (flags and not (is_table or bodies(node) or is_op(node, *_SUMS, "Range"))):
            found.update(node.outputs)
    return found


def _sources(value: ir.Value, nodes: list[ir.Node]) -> Iterator[ir.Value | None]:
    """Control flow's own operands and results line up with its bodies' from the end."""
    if node := value.producer():
        if not bodies(node) and not is_op(node, "Shape", "Size"):
            yield from node.inputs[:1] if is_op(node, "CastLike") else node.inputs
        for body in bodies(node):
            yield body.outputs[node.outputs.index(value) - len(node.outputs)]
    elif value.is_graph_input():
        for owner in nodes:
            for body in (body for body in bodies(owner) if body is value.graph):
                place = body.inputs.index(value)
                yield owner.inputs[place - len(body.inputs)]
                carried = place - 1 if is_op(owner, "Loop") else place
                if carried < len(body.outputs):
                    yield body.outputs[carried]

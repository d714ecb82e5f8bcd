"""Which ops treat each row of a tensor by itself."""

from __future__ import annotations

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.shapes import ShapeFacts
from narrowcast.backends.onnx.editing import attribute, is_op, rank

POINTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "Relu", "Gelu", "Tanh", "Sigmoid", "Erf", "Sqrt", "Cast")


def row_operands(node: ir.Node, axis: int, facts: ShapeFacts) -> list[int] | None:
    """Which operands to slice so that `node` gives the sliced result; None if its rows depend on each other."""
    result = facts.dims(node.outputs[0])
    if result is None or len(result) < -axis or len(node.outputs) > 1:
        return None
    if is_op(node, "MatMul"):
        return [0] if rank(node.inputs[1]) == 2 else None
    if is_op(node, "LayerNormalization"):
        by_row = attribute(node, "axis", -1) in (-1, len(result) - 1)
        return [0] if by_row and all(rank(value) == 1 for value in node.inputs[1:] if value is not None) else None
    if not is_op(node, *POINTWISE):
        return None
    operands = []
    for position, value in enumerate(node.inputs):
        dims = facts.dims(value)
        if dims is None:
            return None
        if len(dims) >= -axis and dims[axis] != 1:
            if dims[axis] != result[axis]:
                return None  # it might be broadcast along the axis, and might not
            operands.append(position)
    return operands

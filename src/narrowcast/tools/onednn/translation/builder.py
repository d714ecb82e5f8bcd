"""Adding ONNX nodes for one op after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowcast.tools.onednn.case import Case, Op
from narrowcast.tools.onednn.dtypes import NUMPY

Operand = ir.Value | np.ndarray | float | list[int] | None
"""A float becomes a scalar of the type that is being computed in, and a list becomes int64."""


def onnx_type(dtype: str) -> ir.DataType:
    return ir.DataType.from_numpy(NUMPY[dtype])


class Builder:
    op: Op
    """The one that is being translated."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.graph = ir.Graph([], [], nodes=[], name="case")
        self.working = "f32"
        """The type that the op computes in."""
        self.tensors: dict[int, ir.Value] = {}
        self.thin: dict[int, tuple[int, ...]] = {}
        """The real shapes of tensors that are not yet broadcast to their own. An index varies along one axis only."""
        self._casts: dict[tuple[ir.Value, str], ir.Value] = {}

    def __call__(self, onnx_op: str, *operands: Operand, **attributes: Any) -> ir.Value:
        name = f"{self.op.kind}_{self.op.id}/{onnx_op}_{len(self.graph)}"
        node = ir.node(onnx_op, list(map(self._value, operands)), attributes, name=name)
        node.outputs[0].name = f"{name}_result"
        self.graph.append(node)
        return node.outputs[0]

    def constant(self, array: np.ndarray, name: str | None = None) -> ir.Value:
        name = name or f"constant_{len(self.graph.initializers)}"
        tensor = ir.Tensor(array, name=name)
        value = ir.Value(name=name, const_value=tensor, shape=tensor.shape, type=ir.TensorType(tensor.dtype))
        self.graph.register_initializer(value)
        return value

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        return self.constant(np.array(operand, np.int64 if isinstance(operand, list) else NUMPY[self.working]))

    def cast(self, value: ir.Value, old: str, new: str) -> ir.Value:
        if old != new and (value, new) not in self._casts:
            self._casts[value, new] = self("Cast", value, to=onnx_type(new))
        return self._casts.get((value, new), value)

    def whole(self, tensor: int) -> ir.Value:
        """In its own type and shape."""
        if self.thin.pop(tensor, shape := self.case.shape(tensor)) != shape:
            self.tensors[tensor] = self("Expand", self.tensors[tensor], list(shape))
        return self.tensors[tensor]

    def operand(self, place: int) -> ir.Value:
        """In the working type."""
        tensor = self.op.inputs[place]
        return self.cast(self.whole(tensor), self.case.dtype(tensor), self.working)

    def operands(self) -> list[ir.Value]:
        return [self.operand(place) for place in range(len(self.op.inputs))]

    def shape(self, place: int = 0) -> tuple[int, ...]:
        return self.case.shape(self.op.inputs[place])

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self("Reshape", value, list(shape), **({"allowzero": 1} if 0 in shape else {}))

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        return value if list(order) == sorted(order) else self("Transpose", value, perm=list(order))

    def on_axis(self, vector: ir.Value, axis: int) -> ir.Value:
        """So that it broadcasts along this axis of the op's first input."""
        trailing = len(self.shape()) - 1 - axis
        return self.reshape(vector, [-1] + [1] * trailing) if trailing else vector

    def channels_first(self, x: ir.Value) -> ir.Value:
        rank = len(self.shape())
        return self.transpose(x, [0, rank - 1, *range(1, rank - 1)]) if self.op.attrs["data_format"] == "NXC" else x

    def channels_back(self, y: ir.Value) -> ir.Value:
        return self.transpose(y, [0, *range(2, len(self.shape())), 1]) if self.op.attrs["data_format"] == "NXC" else y

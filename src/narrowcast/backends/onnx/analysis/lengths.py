"""The lengths that convolutions leave, which exporters work out again from the input's by arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from narrowcast.backends.onnx.editing import attribute, constant, is_op

Dim = int | str


class _Formula(NamedTuple):
    """(source + offset) // stride"""

    source: str
    offset: int = 0
    stride: int = 1

    def then(self, offset: int, stride: int) -> _Formula:
        return _Formula(self.source, self.offset + offset * self.stride, self.stride * stride)


class Lengths:
    def __init__(self, new_name: Callable[[], str]) -> None:
        self._new_name = new_name
        self._formulas: dict[str | ir.Value, _Formula] = {}
        self._names: dict[_Formula, str] = {}

    def after_conv(self, conv: ir.Node, data: list[Dim], weight: list[Dim]) -> list[Dim] | None:
        count = len(weight) - 2
        kernel = [size for size in weight[2:] if isinstance(size, int)]
        if attribute(conv, "auto_pad", "NOTSET") != "NOTSET" or not len(data) - 2 == len(kernel) == count:
            return None
        pads, result = attribute(conv, "pads", [0] * 2 * count), [data[0], weight[0]]
        strides, dilations = (attribute(conv, name, [1] * count) for name in ("strides", "dilations"))
        for axis, (size, stride) in enumerate(zip(data[2:], strides, strict=True)):
            offset = pads[axis] + pads[axis + count] - dilations[axis] * (kernel[axis] - 1) - 1 + stride
            result.append((size + offset) // stride if isinstance(size, int) else self._name(size, offset, stride))
        return result

    def _name(self, size: str, offset: int, stride: int) -> str:
        before = self._formula_of(size)
        self._names.setdefault(before, size)
        if (formula := before.then(offset, stride)) not in self._names:
            self._names[formula] = self._new_name()
            self._formulas[self._names[formula]] = formula
        return self._names[formula]

    def after_trim(self, size: Dim, count: int) -> str | None:
        """`count` shorter, if some tensor is that long."""
        return self._names.get(self._formula_of(size).then(-count, 1)) if isinstance(size, str) else None

    def _formula_of(self, size: str) -> _Formula:
        return self._formulas.get(size, _Formula(size))

    def computed_by(self, node: ir.Node, contents: Callable[[ir.Value | None], list[Dim] | None]) -> list[Dim] | None:
        """The length that this arithmetic has come to, if it is a tensor's. Any other might be negative."""
        if not is_op(node, "Add", "Sub", "Div") or node.outputs[0].dtype != ir.DataType.INT64:
            return None
        is_swapped = is_op(node, "Add") and constant(node.inputs[0]) is not None
        value, number = node.inputs[::-1] if is_swapped else node.inputs
        match contents(value), contents(number):
            case [str(name)], [int(step)]:
                before = self._formula_of(name)
            case None, [int(step)] if value and value in self._formulas:
                before = self._formulas[value]
            case _:
                return None
        if is_op(node, "Div") and step < 1:
            return None
        formula = before.then(*{"Add": (step, 1), "Sub": (-step, 1), "Div": (0, step)}[node.op_type])
        self._formulas[node.outputs[0]] = formula
        return [self._names[formula]] if formula in self._names else None

"""A layer's constant operand, whether it is still float or already integer codes behind a DequantizeLinear."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from narrowcast.graph.edit import (
    Editor,
    attribute,
    constant,
    made_by,
    only_reader,
    operand,
    per_channel,
    rank,
    split_constant,
)


@dataclass(frozen=True)
class Weight:
    values: np.ndarray
    axis: int
    """That of the output channels."""
    scale: np.ndarray | None = None
    """One for each output channel, if `values` are symmetric integer codes."""

    @classmethod
    def read(cls, value: ir.Value | None, axis: int) -> Weight | None:
        if (array := constant(value)) is not None:
            return cls(array, axis) if array.dtype == np.float32 and array.ndim > axis else None
        if not (node := made_by(value, "DequantizeLinear")) or attribute(node, "axis", 1) != axis:
            return None
        codes, scale, zero_point = (constant(operand(node, index)) for index in range(3))
        symmetric = operand(node, 2) is None or (zero_point is not None and not zero_point.any())
        if codes is None or scale is None or not symmetric or scale.dtype != np.float32:
            return None
        return cls(codes, axis, scale) if scale.shape == codes.shape[axis : axis + 1] and scale.ndim else None

    @classmethod
    def joined(cls, parts: Sequence[Weight]) -> Weight:
        scales = [part.scale for part in parts if part.scale is not None]
        values = np.concatenate([part.values for part in parts], parts[0].axis)
        return cls(values, parts[0].axis, np.concatenate(scales) if scales else None)

    @property
    def channels(self) -> int:
        return int(self.values.shape[self.axis])

    def columns(self, span: slice) -> Weight:
        return replace(self, values=self.values[:, span], scale=None if self.scale is None else self.scale[span])

    def times(self, factors: np.ndarray) -> Weight:
        if self.scale is not None:
            return replace(self, scale=self.scale * factors)
        return replace(self, values=self.values * factors.reshape(-1, *[1] * (self.values.ndim - 1 - self.axis)))

    def emit(self, editor: Editor, name: str) -> ir.Value:
        values = editor.constant(name, self.values)
        if self.scale is None:
            return values
        scale = editor.constant(f"{name}_scale", self.scale)
        zero_point = editor.constant(f"{name}_zero_point", np.zeros(self.channels, self.values.dtype))
        return editor.op("DequantizeLinear", f"{name}_dequantize", values, scale, zero_point, axis=self.axis)


def matmul_bias(matmul: ir.Node, channels: int) -> tuple[ir.Node, np.ndarray] | None:
    """The Add that gives a MatMul its bias, and that bias."""
    add = only_reader(matmul.outputs[0], "Add")
    parts = split_constant(add) if add else None
    bias = per_channel(parts[1], channels, 0, rank(matmul.outputs[0])) if parts else None
    return (add, bias) if add and bias is not None else None

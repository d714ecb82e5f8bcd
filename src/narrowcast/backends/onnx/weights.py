"""A layer's constant operand, whether it is still float or already quantized, behind a DequantizeLinear."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    constant,
    is_added,
    made_by,
    only_reader,
    operand,
    per_channel,
    private_producer,
    rank,
    split_constant,
)
from narrowcast.quantization.weights import QuantizedWeights

_ROWS_COMPARED = 256


@dataclass(frozen=True)
class Weight:
    values: np.ndarray
    axis: int
    """That of the output channels."""
    scale: np.ndarray | None = None
    """If `values` are quantized: one for all, one for each output channel or, in groups, laid out as `values` are."""
    block: int = 0
    """The size of a group of a matrix's inputs."""
    zero_point: np.ndarray | None = None
    """Only groups may have one."""

    @classmethod
    def read(cls, value: ir.Value | None, axis: int) -> Weight | None:
        if (array := constant(value)) is not None:
            return cls(array, axis) if array.dtype == np.float32 and array.ndim > axis else None
        if not (node := made_by(value, "DequantizeLinear")):
            return None
        quantized, scale, zero_point = (constant(operand(node, index)) for index in range(3))
        block = attribute(node, "block_size", 0)
        one_scale = is_added(node) and scale is not None and not scale.ndim  # a model's own is left to the runtime
        if not one_scale and attribute(node, "axis", 1) != (1 - axis if block else axis):
            return None
        symmetric = operand(node, 2) is None or (zero_point is not None and not zero_point.any())
        if quantized is None or scale is None or scale.dtype != np.float32:
            return None
        if block:
            usable = quantized.ndim == 2 and (zero_point is not None or (symmetric and quantized.dtype.name[0] != "u"))
            return cls(quantized, axis, scale, block, zero_point) if usable else None
        by_channel = scale.shape == quantized.shape[axis : axis + 1] and scale.ndim
        return cls(quantized, axis, scale) if (by_channel or one_scale) and symmetric else None

    @classmethod
    def of(cls, quantized: QuantizedWeights, axis: int) -> Weight:
        return cls(quantized.values, axis, quantized.scale, quantized.group_size, quantized.zero_point)

    @classmethod
    def joined(cls, parts: Sequence[Weight]) -> Weight:
        scales = [part.channel_scales for part in parts if part.scale is not None and not part.block]
        values = np.concatenate([part.values for part in parts], parts[0].axis)
        if any(part.block for part in parts):
            block = math.gcd(*(part.block for part in parts))
            qparams = [part._in_groups_of(block) for part in parts]
            scale, zero_point = (np.hstack(arrays) for arrays in zip(*qparams, strict=True))
            return cls(values, 1, scale, block, zero_point if any(p.zero_point is not None for p in parts) else None)
        return cls(values, parts[0].axis, np.concatenate(scales) if scales else None)

    def _in_groups_of(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        """A MatMul's scales and zero points, for groups that divide its own."""
        assert self.scale is not None
        rows = np.arange(0, len(self.values), block) // (self.block or len(self.values))
        scale = (self.scale if self.block else self.channel_scales[None])[rows]
        return scale, np.zeros_like(scale, self.values.dtype) if self.zero_point is None else self.zero_point[rows]

    def transposed(self) -> Weight:
        scale, zero_point = (None if part is None else part.T for part in (self.scale, self.zero_point))
        return Weight(self.values.T, 1 - self.axis, scale, self.block, zero_point)

    @property
    def channels(self) -> int:
        return int(self.values.shape[self.axis])

    @property
    def has_one_scale(self) -> bool:
        return self.scale is not None and not self.scale.ndim

    @property
    def channel_scales(self) -> np.ndarray:
        assert self.scale is not None
        return np.broadcast_to(self.scale, self.channels)

    def columns(self, span: slice) -> Weight:
        scale = None if self.scale is None else self.channel_scales[span]
        return replace(self, values=self.values[:, span], scale=scale)

    def times(self, factors: np.ndarray) -> Weight:
        if self.scale is not None:
            return replace(self, scale=self.scale * factors)
        return replace(self, values=self.values * factors.reshape(-1, *[1] * (self.values.ndim - 1 - self.axis)))

    def emit(self, editor: Editor, name: str) -> ir.Value:
        values = editor.constant(name, self.values)
        if self.scale is None:
            return values
        scale = editor.constant(f"{name}_scale", self.scale)
        if self.block:
            if self.scale.dtype != np.float32:  # ONNX Runtime reads e8m0 only through a Cast
                scale = editor.op("Cast", f"{name}_scales", scale, to=ir.DataType.FLOAT)
            zeros = [] if self.zero_point is None else [editor.constant(f"{name}_zero_point", self.zero_point)]
            grouping = {"axis": 1 - self.axis, "block_size": self.block}
            return editor.op("DequantizeLinear", f"{name}_dequantize", values, scale, *zeros, **grouping)
        zero_point = editor.constant(f"{name}_zero_point", np.zeros(self.scale.shape, self.values.dtype))
        along = {} if self.has_one_scale else {"axis": self.axis}
        return editor.op("DequantizeLinear", f"{name}_dequantize", values, scale, zero_point, **along)


def fingerprint(array: np.ndarray) -> Hashable:
    """Cheap, and the same for an array's copies, whether reshaped or transposed."""
    return array.dtype, array.size, array.flat[[0, -1]].tobytes()


def same_bits(one: np.ndarray | None, other: np.ndarray | None) -> bool:
    """A few rows at a time, so that no large weight is copied, and two that differ are soon told apart."""
    if one is None or other is None or (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    slabs = (slice(start, start + _ROWS_COMPARED) for start in range(0, len(one), _ROWS_COMPARED))
    return all(one[rows].tobytes() == other[rows].tobytes() for rows in slabs)


def matmul_bias(matmul: ir.Node, channels: int) -> tuple[ir.Node, np.ndarray] | None:
    """The Add that gives a MatMul its bias, and that bias. One with -inf is a mask, which no integer kernel can add."""
    add = only_reader(matmul.outputs[0], "Add")
    parts = split_constant(add)
    bias = per_channel(parts[1], channels, 0, rank(matmul.outputs[0])) if parts else None
    return (add, bias) if add and bias is not None and np.isfinite(bias).all() else None


def private_projection(value: ir.Value | None) -> tuple[ir.Node, Weight] | None:
    """The MatMul that makes `value`, with or without a bias, and its weights, if nothing else sees its results."""
    biased = split_constant(private_producer(value, "Add"))
    matmul = private_producer(biased[0] if biased else value, "MatMul")
    weight = Weight.read(operand(matmul, 1), 1)
    return (matmul, weight) if matmul and weight else None


def integer_bias(bias: np.ndarray, step: np.ndarray) -> Weight:
    """`step` is the product of the input's and the weights' scales."""
    return Weight(np.rint(bias.astype(np.float64) / step).astype(np.int32), 0, np.asarray(step))

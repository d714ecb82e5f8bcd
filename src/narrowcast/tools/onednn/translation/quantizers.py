"""Quantize and Dequantize: ONNX's own ops where they say the same, so that a runtime can fuse them, or arithmetic."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from narrowcast.tools.onednn.dtypes import F8, NUMPY, limits
from narrowcast.tools.onednn.translation.arithmetic import Rule
from narrowcast.tools.onednn.translation.builder import Builder


def _axis(b: Builder) -> int:
    return int(b.op.attrs["axis"] % len(b.shape()))


def _lists(b: Builder) -> tuple[np.ndarray, np.ndarray, dict[str, int]]:
    """A static op's scales and zero points, and the attributes that go with them."""
    scales, zero_points = np.array(b.op.attrs["scales"], np.float32), np.array(b.op.attrs["zps"])
    if len(scales) == 1:
        return scales.reshape(()), zero_points.reshape(()), {}
    return scales, zero_points, {"axis": _axis(b)}


def _holds(dtype: str, zero_points: np.ndarray) -> bool:
    low, high = limits(dtype)
    return bool(low <= zero_points.min() and zero_points.max() <= high)


def _align(b: Builder, parameter: ir.Value, shape: tuple[int, ...]) -> ir.Value:
    if math.prod(shape) == 1:
        return b.reshape(parameter, ()) if shape else parameter
    if b.op.attrs["qtype"] == "per_group":
        return b.reshape(parameter, [size for count in shape for size in (count, 1)])
    return b.reshape(parameter, [math.prod(shape)] + [1] * (len(b.shape()) - 1 - _axis(b)))


def _parameters(b: Builder) -> list[ir.Value]:
    """The scales, and any zero points, in f32."""
    if len(b.op.inputs) > 1:
        return [_align(b, b.operand(place), b.shape(place)) for place in range(1, len(b.op.inputs))]
    lists = (array for array in _lists(b)[:2] if array.any())
    return [_align(b, b.constant(array.astype(np.float32)), array.shape) for array in lists]


def _quantize(b: Builder) -> list[ir.Value]:
    x, dtype = b.operand(0), b.case.dtype(b.op.outputs[0])
    if dtype in F8:  # ONNX Runtime drops a Relu before a QuantizeLinear to f8
        return [b.cast(b("Div", x, _parameters(b)[0]), "f32", dtype)]
    if b.op.kind == "Quantize":
        scales, zero_points, attributes = _lists(b)
        # ONNX adds the zero point after rounding, so with an odd one it would break ties the other way.
        if _holds(dtype, zero_points) and not (zero_points % 2).any():
            return [b("QuantizeLinear", x, scales, zero_points.astype(NUMPY[dtype]), **attributes)]
    scale, *zero_point = _parameters(b)
    steps = b("Div", x, scale)
    steps = b("Add", steps, *zero_point) if zero_point else steps
    return [b("QuantizeLinear", steps, 1.0, np.zeros((), NUMPY[dtype]))]


def _dequantize(b: Builder) -> list[ir.Value]:
    quantized, shape = b.op.inputs[0], b.shape()
    dtype = b.case.dtype(quantized)
    # ONNX Runtime moves a DequantizeLinear of f8 past a Transpose as if it were of uint8.
    if b.op.kind == "Dequantize" and dtype not in F8:
        scales, zero_points, attributes = _lists(b)
        if _holds(dtype, zero_points):
            return [b("DequantizeLinear", b.whole(quantized), scales, zero_points.astype(NUMPY[dtype]), **attributes)]
    x, (scale, *zero_point) = b.operand(0), _parameters(b)
    if grouped := b.op.attrs["qtype"] == "per_group":
        groups = zip(b.shape(1), b.op.attrs["group_shape"], strict=True)
        x = b.reshape(x, [size for pair in groups for size in pair])
    y = b("Mul", b("Sub", x, *zero_point) if zero_point else x, scale)
    return [b.reshape(y, shape) if grouped else y]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Quantize", "DynamicQuantize"), _quantize),
    **dict.fromkeys(("Dequantize", "DynamicDequantize"), _dequantize),
}

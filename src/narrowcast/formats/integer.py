"""Scales, zero points and rounding for the formats that have a scale."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from narrowcast.formats.format import Format

# The product of two such scales is still a normal f32.
SMALLEST_SCALE = 1e-18
# ONNX Runtime rounds a bias to int32 in steps of the input's scale times the weights'. If both used all of e5m2's
# range, an ordinary bias would overflow. This is its largest value over 2**12, so the weights round as they would have.
_E5M2_WEIGHT_MAX = 14
_FLOAT_DTYPES = {(4, 3): ml_dtypes.float8_e4m3fn, (5, 2): ml_dtypes.float8_e5m2, (2, 1): ml_dtypes.float4_e2m1fn}


def round_to_format(format: Format, steps: np.ndarray, limits: tuple[int, int]) -> np.ndarray:
    """Saturated, and still as floats. It may overwrite `steps`."""
    if not format.is_integer:
        return format.code_type.rounded(steps)
    return np.asarray(np.rint(steps, out=steps).clip(*limits, out=steps))


def cast_to_format(format: Format, quantized: ArrayLike) -> np.ndarray:
    """In the type that a file holds."""
    if format.is_integer:
        return np.asarray(quantized).astype(format.element)
    return np.asarray(quantized).astype(_FLOAT_DTYPES[format.float_type.exponent_bits, format.float_type.mantissa_bits])


@dataclass(frozen=True)
class QParams:
    """The real values that a format's quantized values stand for: `(quantized - zero_point) * scale`."""

    format: Format
    scale: np.ndarray
    zero_point: np.ndarray

    @classmethod
    def covering(cls, format: Format, low: ArrayLike, high: ArrayLike) -> QParams:
        """The finest steps that span `low` to `high` and hold zero exactly."""
        low, high = np.minimum(low, 0.0, dtype=np.float64), np.maximum(high, 0.0, dtype=np.float64)
        least, greatest = format.limits
        middle = (least + greatest + 1) // 2
        absmax = _E5M2_WEIGHT_MAX if format == Format("fp8_e5m2", "channel") else greatest - middle
        scale = np.maximum(-low, high) / absmax if format.symmetric else (high - low) / (greatest - least)
        scale = np.where(scale > 0, np.maximum(scale, SMALLEST_SCALE), 1.0)
        zero_point = np.full_like(scale, middle) if format.symmetric else np.rint(least - low / scale)
        return cls(format, scale.astype(np.float32), cast_to_format(format, np.clip(zero_point, least, greatest)))

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value that it holds."""
        least, greatest = (self.dequantize(np.array(limit)) for limit in self.format.limits)
        return least, greatest

    def quantize(self, values: np.ndarray) -> np.ndarray:
        if not self.format.is_integer:
            return cast_to_format(self.format, self.format.code_type.rounded(values / self.scale))
        quantized = np.rint(values / self.scale)
        quantized += self.zero_point
        return np.asarray(np.clip(quantized, *self.format.limits, out=quantized), self.zero_point.dtype)

    def dequantize(self, quantized: np.ndarray) -> np.ndarray:
        return np.asarray((quantized.astype(np.float32) - self.zero_point.astype(np.float32)) * self.scale)

    def rounded(self, values: np.ndarray) -> np.ndarray:
        return self.dequantize(self.quantize(values))

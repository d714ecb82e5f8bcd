"""Scales, zero points and rounding for integer formats."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from narrowcast.formats.format import Format

# The product of two such scales is still a normal f32.
_SMALLEST_SCALE = 1e-18


@dataclass(frozen=True)
class Grid:
    """The real values that a format's codes stand for: `(code - zero_point) * scale`."""

    format: Format
    scale: np.ndarray
    zero_point: np.ndarray

    @classmethod
    def covering(cls, format: Format, low: ArrayLike, high: ArrayLike) -> Grid:
        """The finest grid that spans `low` to `high` and holds zero exactly."""
        low, high = np.minimum(low, 0.0, dtype=np.float64), np.maximum(high, 0.0, dtype=np.float64)
        least, greatest = format.limits
        middle = (least + greatest + 1) // 2
        scale = np.maximum(-low, high) / (greatest - middle) if format.symmetric else (high - low) / (greatest - least)
        scale = np.where(scale > 0, np.maximum(scale, _SMALLEST_SCALE), 1.0)
        zero_point = np.full_like(scale, middle) if format.symmetric else np.rint(least - low / scale)
        storage = np.dtype(format.element)
        return cls(format, scale.astype(np.float32), np.asarray(np.clip(zero_point, least, greatest), storage))

    def quantize(self, values: np.ndarray) -> np.ndarray:
        codes = np.rint(values / self.scale)
        codes += self.zero_point
        return np.asarray(np.clip(codes, *self.format.limits, out=codes), self.zero_point.dtype)

    def dequantize(self, codes: np.ndarray) -> np.ndarray:
        return np.asarray((codes.astype(np.float32) - self.zero_point) * self.scale)

    def rounded(self, values: np.ndarray) -> np.ndarray:
        return self.dequantize(self.quantize(values))

"""Weights in groups: each run of a column's inputs has a scale of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.formats.format import Format
from narrowcast.formats.integer import SMALLEST_SCALE, round_to_format

# The least that is a normal f32, which runtimes do not flush to zero.
LEAST_MX_EXPONENT = -126
# The search reads each group a dozen times, so it works on pieces that stay in the cache.
_PIECE_ELEMENTS = 2**16


Rounder = Callable[[np.ndarray, Callable[[int, np.ndarray], np.ndarray]], np.ndarray]
"""Rounds weights [inputs, outputs], given a function that rounds the row of an index to nearest."""


def mx_headroom(format: Format) -> int:
    """The exponent of the element type's largest value."""
    return math.frexp(format.float_type.largest)[1] - 1


@dataclass(frozen=True)
class GroupQParams:
    """A weight in row `k` is `(quantized - zero_point[k // size]) * scale[k // size]`."""

    format: Format
    size: int
    scale: np.ndarray
    zero_point: np.ndarray

    @classmethod
    def fit(
        cls, format: Format, matrix: np.ndarray, shares: Sequence[float] = (1.0,), importance: np.ndarray | None = None
    ) -> GroupQParams:
        """For weights [inputs, outputs]. Each group takes the share whose error, weighed by input, is least."""
        size = format.group_size(len(matrix))
        groups = split_groups(matrix, size)
        column = np.ones((len(matrix), 1), np.float32) if importance is None else importance[:, None]
        weights = split_groups(column, size)
        scale, zero_point = np.empty((2, len(groups), matrix.shape[1]), np.float32)
        step = max(_PIECE_ELEMENTS // groups[0].size, 1)
        for piece in (slice(start, start + step) for start in range(0, len(groups), step)):
            scale[piece], zero_point[piece] = _choose_best(format, groups[piece], shares, weights[piece])
        return cls(format, size, scale, zero_point)

    def quantize(self, matrix: np.ndarray, rounder: Rounder | None = None) -> np.ndarray:
        """As f32."""
        if rounder:
            matrix = rounder(matrix, self._rounded_row)
        groups = split_groups(matrix, self.size)
        quantized = _quantize(self.format, groups, self.scale[:, None], self.zero_point[:, None])
        return quantized.reshape(-1, matrix.shape[1])[: len(matrix)]

    def dequantize(self, quantized: np.ndarray) -> np.ndarray:
        groups = (split_groups(quantized, self.size) - self.zero_point[:, None]) * self.scale[:, None]
        return np.asarray(groups.reshape(-1, quantized.shape[1])[: len(quantized)])

    def _rounded_row(self, row: int, wanted: np.ndarray) -> np.ndarray:
        scale, zero_point = self.scale[row // self.size], self.zero_point[row // self.size]
        return np.asarray((_quantize(self.format, wanted, scale, zero_point) - zero_point) * scale)


def split_groups(matrix: np.ndarray, size: int) -> np.ndarray:
    """[groups, size, outputs]. Zeros fill the last group, and zero is always exact."""
    if missing := -len(matrix) % size:
        matrix = np.pad(matrix, ((0, missing), (0, 0)))
    return matrix.reshape(-1, size, matrix.shape[1])


def _limits(format: Format) -> tuple[int, int]:
    least, greatest = format.limits
    return least - (format.is_integer and format.symmetric), greatest


def _quantize(format: Format, values: np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    steps = values / scale
    if not format.symmetric:
        steps += zero_point
    return round_to_format(format, steps, _limits(format))


def _cover(format: Format, low: np.ndarray, high: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    if format.is_mx:
        exponent = np.frexp(share * np.maximum(-low, high))[1] - 1 - mx_headroom(format)
        return np.ldexp(np.float32(1), np.maximum(exponent, LEAST_MX_EXPONENT)), np.zeros_like(low)
    least, greatest = _limits(format)
    # A signed type has one value more below zero than above. The scale's sign gives that value to the largest weight.
    scale = np.where(high > -low, high, low) / least if format.symmetric else (high - low) / greatest
    scale = np.where(np.abs(scale) < SMALLEST_SCALE, np.float32(SMALLEST_SCALE), scale)
    return share * scale, np.zeros_like(low) if format.symmetric else np.rint(-low / scale)


def _choose_best(
    format: Format, groups: np.ndarray, shares: Sequence[float], importance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.minimum(groups.min(axis=1), 0), np.maximum(groups.max(axis=1), 0)
    candidates = np.array([_cover(format, low, high, share) for share in shares])
    if len(shares) == 1:
        return candidates[0, 0], candidates[0, 1]
    errors = []
    for scale, zero_point in candidates[:, :, :, None]:
        error = _quantize(format, groups, scale, zero_point)
        error -= zero_point
        error *= scale
        error -= groups
        errors.append((importance.transpose(0, 2, 1) @ np.square(error, out=error))[:, 0])
    scale, zero_point = np.take_along_axis(candidates, np.argmin(errors, axis=0)[None, None], axis=0)[0]
    return scale, zero_point

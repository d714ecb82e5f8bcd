"""The numbers that a Choice and a tensor's statistics stand for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from narrowcast.formats.format import UINT8
from narrowcast.formats.integer import QParams
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.statistics import TensorStatistics

LEAST_ROW_SCALE = 1e-12
"""For a row of zeros."""


@dataclass(frozen=True)
class Encoding:
    """An activation becomes `(x - shift) / divisor`, by channel, and is then rounded to `qparams`."""

    shift: np.ndarray
    divisor: np.ndarray
    qparams: QParams
    by_row: bool = False
    """Each row is first divided by its largest magnitude, so `qparams` ends at 1 and nothing is ever clipped."""

    is_shifted: bool = False
    is_divided: bool = False

    @classmethod
    def of(cls, choice: Choice, seen: TensorStatistics) -> Encoding:
        if not choice.format.is_scaled:  # the layer's weights alone are quantized, and nothing reads these qparams
            choice = Choice(UINT8)
        shifts = [shift for method, _ in choice.methods if (shift := method.shift(seen)) is not None]
        shift = sum(shifts, np.zeros_like(seen.low))
        low, high = seen.low - shift, seen.high - shift
        divided = input_divisor(choice, seen, np.maximum(-low, high))
        divisor = np.ones_like(low) if divided is None else divided
        if by_row := any(method.scales_rows for method, _ in choice.methods):
            ends = -1.0 if low.min() < 0 else 0.0, 1.0
        else:
            below, above = next(filter(None, (method.kept_range(values) for method, values in choice.methods)), (1, 1))
            ends = below * (low / divisor).min(), above * (high / divisor).max()
        return cls(shift, divisor, QParams.covering(choice.format, *ends), by_row, bool(shifts), divided is not None)

    def transformed(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray((rows - self.shift) / self.divisor)

    def rounded(self, transformed: np.ndarray) -> np.ndarray:
        if not self.by_row:
            return self.qparams.rounded(transformed)
        scales = np.abs(transformed).max(axis=-1, keepdims=True).clip(min=LEAST_ROW_SCALE)
        return np.asarray(self.qparams.rounded(transformed / scales) * scales)


def input_divisor(choice: Choice, seen: TensorStatistics, absmax: np.ndarray | None = None) -> np.ndarray | None:
    """What the methods of `choice` divide each input channel by, if any does."""
    absmax = np.maximum(-seen.low, seen.high) if absmax is None else absmax
    found = [
        divisor for method, values in choice.methods if (divisor := method.divisor(values, seen, absmax)) is not None
    ]
    return np.prod(found, axis=0) if found else None

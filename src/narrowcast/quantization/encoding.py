"""The numbers that a Choice and a tensor's statistics stand for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from narrowcast.formats.format import UINT8
from narrowcast.formats.integer import QParams
from narrowcast.quantization.plan import CENTRE, CLIP, EQUALIZE, ROW_SCALE, SMOOTH, Choice
from narrowcast.quantization.statistics import TensorStatistics

# A channel that was quiet in calibration may not stay so. None is taken as narrower than this share of the median.
_QUIET_CHANNEL = 0.25
# The sampled rows can miss a rare one that matters, such as a first token's. So a channel's extreme counts this often.
_EXTREME_SHARE = 1 / 1024
LEAST_ROW_SCALE = 1e-12
"""For a row of zeros."""


@dataclass(frozen=True)
class Encoding:
    """An activation becomes `(x - shift) / divisor`, by channel, and is then rounded to `grid`."""

    shift: np.ndarray
    divisor: np.ndarray
    qparams: QParams
    by_row: bool = False
    """Each row is first divided by its largest magnitude, so `grid` ends at 1 and nothing is ever clipped."""

    @classmethod
    def of(cls, choice: Choice, statistics: TensorStatistics) -> Encoding:
        low, high = statistics.low, statistics.high
        if not choice.format.is_scaled:  # the layer's weights alone are lowered, and nothing rounds to this grid
            choice = Choice(UINT8)
        shift = low / 2 + high / 2 if choice.method(CENTRE) else np.zeros_like(low)
        low, high = low - shift, high - shift
        divisor = np.ones_like(low)
        if smoothing := choice.method(SMOOTH, EQUALIZE):
            exponent = smoothing.values[0]
            divisor = _floored(np.maximum(-low, high)) ** exponent / _floored(statistics.weight_reach) ** (1 - exponent)
        if choice.method(ROW_SCALE):
            return cls(
                shift, divisor, QParams.covering(choice.format, -1.0 if low.min() < 0 else 0.0, 1.0), by_row=True
            )
        clip = choice.method(CLIP)
        below, above = clip.values if clip else (1.0, 1.0)
        qparams = QParams.covering(choice.format, below * (low / divisor).min(), above * (high / divisor).max())
        return cls(shift, divisor, qparams)

    def transformed(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray((rows - self.shift) / self.divisor)

    def rounded(self, transformed: np.ndarray) -> np.ndarray:
        if not self.by_row:
            return self.qparams.rounded(transformed)
        scales = np.abs(transformed).max(axis=-1, keepdims=True).clip(min=LEAST_ROW_SCALE)
        return np.asarray(self.qparams.rounded(transformed / scales) * scales)


def input_energy(statistics: TensorStatistics, centred: bool) -> np.ndarray:
    """What an error in a weight costs, for each input channel. A corrected bias takes care of the mean."""
    mean = statistics.mean.astype(np.float64)
    extreme = np.maximum(statistics.high - mean, mean - statistics.low)
    energy = np.square(statistics.deviation, dtype=np.float64) + _EXTREME_SHARE * extreme**2
    return np.asarray(energy if centred else energy + mean**2)


def awq_divisor(exponent: float, statistics: TensorStatistics) -> np.ndarray:
    """The weights of the busiest inputs grow by this, and so are rounded more finely. The inputs shrink to match."""
    sizes = _floored(np.sqrt(input_energy(statistics, centred=True)))
    return np.asarray((sizes / np.median(sizes)) ** exponent, np.float32)


def _floored(absmax: np.ndarray) -> np.ndarray:
    live = absmax[absmax > 0]
    return np.maximum(absmax, _QUIET_CHANNEL * np.median(live)) if live.size else np.ones_like(absmax)

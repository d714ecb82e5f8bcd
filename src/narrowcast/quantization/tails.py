"""How far past its calibrated range a tensor will go on fresh inputs, judging by the extremes that were seen."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from narrowcast.quantization.encoding import Encoding
from narrowcast.quantization.statistics import Observation

# A fresh block of calls is rarer than all that were seen by a factor in [1, 2), [2, 4), ... [512, 1024).
_RARITIES = 2.0 ** (np.arange(10) + 0.5)
_CHANCES = 0.5 ** (np.arange(10) + 1)
_TEMPLATES = 6
_FEWEST_BLOCKS = 4
_UNKNOWN_INDEX = 0.2
"""For blocks too few to show one. It is about twice that of normal inputs."""
_LIGHT_INDEX = 0.2


class Cases:
    """Values that may lie outside a quantized range: `low` and `high` are [cases, channels], with a chance for each."""

    def __init__(self, low: np.ndarray, high: np.ndarray, chances: np.ndarray) -> None:
        self._sides = (low, high)
        self._largest = (-low.min(axis=0), high.max(axis=0))
        self._chances = chances.astype(low.dtype)

    def clipping_error(self, encoding: Encoding) -> np.ndarray:
        """The mean squared error of each encoded channel."""
        error = np.zeros(len(encoding.divisor))
        for sign, end, values, largest in zip((-1, 1), encoding.qparams.ends, self._sides, self._largest, strict=True):
            limit = sign * (end * encoding.divisor + encoding.shift)
            clipped = np.flatnonzero(largest > limit)  # few channels, as a rule
            excess = values.take(clipped, axis=1)
            excess -= sign * limit[clipped]
            excess /= sign * encoding.divisor[clipped]
            error[clipped] += self._chances @ np.square(excess.clip(0, np.inf, out=excess), out=excess)
        return error


@dataclass(frozen=True)
class Tail:
    """Extremes beyond those of calibration. Each is one that was seen, moved away from the channels' means."""

    extremes: Cases
    """With their chances for one row."""
    index: float
    """In a heavy tail, an extreme that is t times rarer is t ** index times larger."""

    @classmethod
    def of(cls, seen: Observation, gain: np.ndarray, bounds: tuple[float, float]) -> Tail:
        """`gain` is the energy of an error in each channel, in the layers' results. No value passes `bounds`."""
        mean, blocks = seen.statistics.mean, len(seen.block_ranges)
        sides, indices, sizes = [], [], []
        for side, sign in enumerate((-1, 1)):
            offsets = seen.block_ranges[:, side].astype(np.float64) - mean
            absmax = (sign * offsets * np.sqrt(gain)).max(axis=1).clip(min=0)
            top = np.argsort(-absmax)[: min(_TEMPLATES, max(blocks // 2, 1))]
            indices.append(index := _tail_index(absmax))
            sizes.append(absmax.max())
            to_largest = np.divide(absmax.max(), absmax[top], out=np.ones(len(top)), where=absmax[top] > 0)
            growth = np.outer(_growth(index), to_largest)
            sides.append((mean + growth[:, :, None] * offsets[top]).reshape(-1, len(mean)).clip(*bounds))
        # One block in `blocks + 1` sets a new record.
        chances = np.repeat(_CHANCES, len(top)) / len(top) * blocks / (blocks + 1) / seen.row_count
        return cls(Cases(sides[0], sides[1], chances), indices[int(np.argmax(sizes))])


def _growth(index: float) -> np.ndarray:
    """Of an extreme at each rarity, by a generalized Pareto law.

    Hill's estimate is above 0 for light tails too, whose extremes grow only with the logarithm of their rarity.
    """
    shape = max(min(index, 2 * (index - _LIGHT_INDEX)), 1e-3)
    return np.asarray(1 + index * (_RARITIES**shape - 1) / shape)


def _tail_index(absmax: np.ndarray) -> float:
    """Hill's estimate, from the larger half. Past 1, a tail is simply too heavy, and more would only overflow."""
    live = np.sort(absmax[absmax > 0])[::-1]
    if len(live) < _FEWEST_BLOCKS:
        return _UNKNOWN_INDEX if len(live) else 0.0
    count = len(live) // 2
    return min(float(np.mean(np.log(live[:count] / live[count]))), 1.0)

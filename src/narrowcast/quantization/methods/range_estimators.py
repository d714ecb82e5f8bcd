"""The estimators of `--calibration`: how much of a tensor's observed range to keep."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from narrowcast.formats.format import UINT8
from narrowcast.formats.integer import QParams

_PERCENTILE = 99.99
_SHARES = np.geomspace(1, 1 / 64, 49)
_BINS = 8192

Range = tuple[float, float]


def _minmax(values: np.ndarray, low: float, high: float) -> Range:
    return low, high


def _percentile(values: np.ndarray, low: float, high: float) -> Range:
    below, above = np.percentile(values, [100 - _PERCENTILE, _PERCENTILE])
    return float(below), float(above)


def _least(cost: Callable[[float, float], float], low: float, high: float) -> Range:
    """The range, cut at one magnitude on both sides, that costs least."""
    limits = max(-low, high) * _SHARES
    return min(((max(low, -limit), min(high, limit)) for limit in limits), key=lambda kept: cost(*kept))


def _histogram(values: np.ndarray, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    counts, edges = np.histogram(values, _BINS, (low, high))
    return counts, (edges[:-1] + edges[1:]) / 2


def _mse(values: np.ndarray, low: float, high: float) -> Range:
    counts, centres = _histogram(values, low, high)

    def squared_error(below: float, above: float) -> float:
        return float(counts @ (QParams.covering(UINT8, below, above).rounded(centres) - centres) ** 2)

    return _least(squared_error, low, high)


def _entropy(values: np.ndarray, low: float, high: float) -> Range:
    counts, centres = _histogram(values[values != 0], low, high)  # zero is exact, and its spike would swamp the rest

    def divergence(below: float, above: float) -> float:
        """From the clipped values' histogram to the kept values' one, at the resolution of the levels."""
        first, end = np.searchsorted(centres, [below, above])
        kept = counts[first:end]
        if not kept.any():
            return np.inf
        clipped = kept.copy()
        clipped[0] += counts[:first].sum()
        clipped[-1] += counts[end:].sum()
        filled = clipped > 0
        levels = QParams.covering(UINT8, below, above).quantize(centres[first:end][filled])
        coarse = np.bincount(levels, kept[filled])[levels] / np.bincount(levels)[levels]
        return float(np.sum(clipped[filled] * np.log(clipped[filled] / np.maximum(coarse, 1e-3))))

    return _least(divergence, low, high)


ESTIMATORS = {"minmax": _minmax, "percentile": _percentile, "entropy": _entropy, "mse": _mse}


def kept_shares(rule: str, rows: np.ndarray, low: float, high: float) -> Range:
    """The shares of `low` and `high` that `rule` keeps, judging by a sample of the tensor's rows."""
    low, high = min(low, 0.0), max(high, 0.0)
    if low == high:
        return 1.0, 1.0
    below, above = ESTIMATORS[rule](rows.ravel(), low, high)

    def share(kept: float, whole: float) -> float:
        return round(float(np.clip(kept / whole, 0.001, 1)), 4) if whole else 1.0

    return share(below, low), share(above, high)

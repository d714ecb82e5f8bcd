"""Calibration rules: how much of a tensor's observed range to keep."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from narrowcast.formats.format import UINT8
from narrowcast.formats.integer import Grid

_PERCENTILE = 99.99
_SHARES = np.geomspace(1, 1 / 64, 49)
_LEVELS = 256
_BINS_PER_LEVEL = 4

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


def _mse(values: np.ndarray, low: float, high: float) -> Range:
    counts, edges = np.histogram(values, 32 * _LEVELS, (low, high))
    centres = (edges[:-1] + edges[1:]) / 2

    def squared_error(below: float, above: float) -> float:
        return float(counts @ (Grid.covering(UINT8, below, above).rounded(centres) - centres) ** 2)

    return _least(squared_error, low, high)


def _entropy(values: np.ndarray, low: float, high: float) -> Range:
    ordered = np.sort(values[values != 0])  # zero is always exact, and its spike would swamp the rest

    def divergence(below: float, above: float) -> float:
        """From the clipped values' histogram to that histogram at the resolution of the levels."""
        ranks = np.searchsorted(ordered, np.linspace(below, above, _LEVELS * _BINS_PER_LEVEL + 1))
        inside = np.diff(ranks).astype(np.float64)
        clipped = inside.copy()
        clipped[0] += ranks[0]
        clipped[-1] += len(ordered) - ranks[-1]
        filled = clipped.reshape(_LEVELS, -1) > 0
        per_bin = inside.reshape(_LEVELS, -1).sum(1) / np.maximum(filled.sum(1), 1)
        coarse = np.maximum(np.repeat(per_bin, _BINS_PER_LEVEL), 1e-3)[filled.ravel()]
        fine = clipped[filled.ravel()]
        return float(np.sum(fine * np.log(fine / coarse)))

    return _least(divergence, low, high)


RULES = {"minmax": _minmax, "percentile": _percentile, "entropy": _entropy, "mse": _mse}


def kept_shares(rule: str, rows: np.ndarray, low: float, high: float) -> Range:
    """The shares of `low` and `high` that `rule` keeps, judging by a sample of the tensor's rows."""
    low, high = min(low, 0.0), max(high, 0.0)
    if low == high:
        return 1.0, 1.0
    below, above = RULES[rule](rows.ravel(), low, high)

    def share(kept: float, whole: float) -> float:
        return round(float(np.clip(kept / whole, 0.001, 1)), 4) if whole else 1.0

    return share(below, low), share(above, high)

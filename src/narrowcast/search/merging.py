"""Token merging as a ladder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from narrowcast.quantization.merging import SHAPES, MergePoint, most_saved, schedule
from narrowcast.quantization.plan import Plan
from narrowcast.search.ladder import Ladder

FIRST_SHARE = 0.2
_POWER = 2.5
"""The loss grows about as this power of the work that is saved."""


class Merging(Ladder):
    what = "merged"

    def __init__(self, points: Sequence[MergePoint], base: Plan, error_of: Callable[[Plan, str], float]) -> None:
        """The schedule's shape is the one that moves the outputs least, for the same saving."""
        self._points, self._base = points, base
        shapes = [shape for shape in SHAPES if schedule(points, FIRST_SHARE, shape)]
        errors = {shape: error_of(self._plan(FIRST_SHARE, shape), shape) for shape in shapes}
        self._shape = min(errors, key=errors.__getitem__, default=next(iter(SHAPES)))
        most = most_saved(points, self._shape)
        self.shares = np.array([share for percent in range(70) if (share := percent / 100) <= most])
        self.losses = self.shares**_POWER

    def plan(self, share: float) -> Plan:
        return self._plan(share, self._shape)

    def _plan(self, share: float, shape: str) -> Plan:
        return replace(self._base, merges=tuple(schedule(self._points, share, shape).items()))

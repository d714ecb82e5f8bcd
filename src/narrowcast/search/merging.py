"""Token merging as a ladder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from narrowcast.quantization.merging import SHAPES, MergePoint, schedule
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
        errors = {}
        for self._shape in [shape for shape in SHAPES if schedule(points, FIRST_SHARE, shape)]:
            errors[self._shape] = error_of(self.plan(FIRST_SHARE), self._shape)
        self._shape = min(errors, key=errors.__getitem__, default=next(iter(SHAPES)))
        self.shares = np.array([0, *(n / 100 for n in range(1, 70) if schedule(points, n / 100, self._shape))])
        self.losses = self.shares**_POWER

    def plan(self, share: float) -> Plan:
        return replace(self._base, merges=tuple(schedule(self._points, share, self._shape).items()))

"""Whether a rate changed between two runs, on a machine whose own speed changes too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.measure.estimate import student_t

_FALSE_ALARMS = 0.025  # the chance that noise alone passes for a slowdown, in any case of a comparison
_MISMATCH = 0.3  # a model may feel this much more, or less, of a change in the machine than the control does


@dataclass(frozen=True)
class Change:
    """Each figure is the logarithm of new over old."""

    net: float
    """Of the rate, with the machine's change taken out."""
    noise: float
    """The most that chance would give. Infinite where a run has a single load."""
    machine: float | None

    def is_slower(self, threshold: float) -> bool:
        return -math.expm1(self.net) > threshold and -self.net > self.noise

    def is_faster(self, threshold: float) -> bool:
        return math.expm1(self.net) > threshold and self.net > self.noise


def change(
    old: Sequence[float],
    new: Sequence[float],
    controls: tuple[Sequence[float], Sequence[float]] | None = None,
    cases: int = 1,
) -> Change:
    """From the rate of each load, and the control's beside it. The more `cases` are compared, the wider the noise."""
    before, after, machine = np.log(old), np.log(new), None
    if controls:
        paces = np.log(controls[0]), np.log(controls[1])
        before, after, machine = before - paces[0], after - paces[1], float(paces[1].mean() - paces[0].mean())
    net = float(after.mean() - before.mean())
    if min(len(old), len(new)) < 2:
        return Change(net, math.inf, machine)
    # Welch's test.
    variances = np.array([side.var(ddof=1) / len(side) for side in (before, after)]) + np.finfo(np.float32).tiny
    freedom = variances.sum() ** 2 / np.sum(variances**2 / [len(old) - 1, len(new) - 1])
    chance = student_t(_FALSE_ALARMS / cases, freedom) * math.sqrt(variances.sum())
    return Change(net, math.hypot(chance, _MISMATCH * (machine or 0)), machine)

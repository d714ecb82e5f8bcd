"""A way to leave out more and more of a model's work, and the search for the boldest step that is in budget."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from narrowcast.measure.evaluator import Fit
from narrowcast.quantization.plan import Plan
from narrowcast.search.trial import Trial

LEAST_SHARE = 0.04
"""A smaller saving, or a smaller step between two, is lost in the noise of a timing."""
AIM = 0.9
_BOLDEST_STEP = 4.0


class Ladder(ABC):
    what: ClassVar[str]
    """For a trial's name."""
    shares: np.ndarray
    """Of the cost that each step saves, by estimate. They rise."""
    losses: np.ndarray
    """The label-free loss that each step adds, by estimate. Only its shape need be right."""

    @abstractmethod
    def plan(self, share: float) -> Plan: ...

    def close(self) -> None:  # noqa: B027 (not every ladder has files)
        pass

    def share_at(self, loss: float) -> float:
        return float(np.interp(loss, [0, *self.losses], [0, *self.shares]))

    def loss_at(self, share: float) -> float:
        return float(np.interp(share, [0, *self.shares], [0, *self.losses]))


@dataclass
class Climb:
    """An excess is how many times the allowed loss a step has."""

    ladder: Ladder
    fit: Fit
    base_excess: float
    first_share: float
    built: Mapping[Plan, Trial] = field(default_factory=dict)
    """Steps that making the ladder has already built."""
    excesses: dict[float, float] = field(default_factory=dict)

    def next_share(self, least: float = 0.0) -> float | None:
        """Where the estimate, scaled by what was measured nearest to the limit, just stays inside it.

        None if that is no bolder than `least`, or than a step that has passed.
        """
        ladder, room = self.ladder, AIM - self.base_excess
        passed = max((share for share, excess in self.excesses.items() if excess <= 1), default=0.0)
        failed = min((share for share, excess in self.excesses.items() if excess > 1), default=np.inf)
        share = self.first_share
        if self.excesses:
            near = [step for step in (passed, failed) if step in self.excesses]
            added = [max(self.excesses[step] - self.base_excess, room / _BOLDEST_STEP) for step in near]
            allowed = [ladder.loss_at(step) * room / excess for step, excess in zip(near, added, strict=True)]
            share = ladder.share_at(float(np.mean(allowed)))
        share = round(min(share, failed - LEAST_SHARE, ladder.shares[-1]), 2)
        return share if share >= max(passed, least) + LEAST_SHARE else None

"""The search for the boldest step of a ladder that is in budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from narrowcast.measure.quality import Fit
from narrowcast.quantization.plan import Plan
from narrowcast.search.checks import Checks
from narrowcast.search.ladder import Ladder
from narrowcast.search.testbed import Testbed
from narrowcast.search.trial import Trial, milliseconds

AIM = 0.9
_BOLDEST_STEP = 4.0
_MOST_STEPS = 4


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
            added = [min(excess, room * _BOLDEST_STEP**2) for excess in added]  # one that failed to run has no bound
            allowed = [ladder.loss_at(step) * room / excess for step, excess in zip(near, added, strict=True)]
            share = ladder.share_at(float(np.mean(allowed)))
        share = round(min(share, failed - ladder.step, ladder.shares[-1]), 2)
        return share if share >= max(passed, least) + ladder.step else None


@dataclass(frozen=True)
class Climber:
    testbed: Testbed
    checks: Checks
    timing_seconds: float
    is_short_of_time: Callable[[], bool]
    settle: Callable[[Sequence[Trial]], Mapping[Trial, float]]
    """Puts trials through the search's full checks, and gives the excess of those that it scored."""

    def climb(self, climb: Climb, base: Trial, least: float) -> None:
        """Each step is screened, but the full checks wait for the boldest, unless time or steps are running out."""
        steps: dict[float, Trial] = {}
        for left in reversed(range(_MOST_STEPS)):
            if (share := climb.next_share(least)) is None or (trial := self._build(climb, base, share)) is None:
                break
            steps[share] = trial
            for step, other in sorted(steps.items(), reverse=True):  # a bolder step's score bears on the others
                if other.status in ("not scored", "failed"):
                    climb.excesses[step] = math.inf if other.status == "failed" else self.checks.screen(other)
            if left == 1 or climb.next_share(least) is None or self.is_short_of_time():
                scored = self.settle(list(steps.values()))
                climb.excesses |= {step: scored[other] for step, other in steps.items() if scored.get(other, 0) > 1}
        self.settle(list(steps.values()))

    def _build(self, climb: Climb, base: Trial, share: float) -> Trial | None:
        plan, name = climb.ladder.plan(share), f"{base.name}, {share:.0%} {climb.ladder.what}"
        if trial := climb.built.get(plan) or self.testbed.add(name, self.testbed.launches[base].target, plan):
            trial.name, trial.fit, trial.unseen_share = name, climb.fit, base.unseen_share
            self.testbed.time_new([trial], self.timing_seconds, beside=base)
            # Less work that seems no faster was likely mistimed, and would then never be scored.
            if trial.latency and milliseconds(trial) > (1 - share / 2) * milliseconds(base):
                self.testbed.time([base, trial], 2 * self.timing_seconds, loads=2)
        return trial

"""What every search does: calibrate, time what it builds, and end with the best so far, whatever stops it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from narrowcast.errors import TrialError
from narrowcast.measure.estimate import Estimate
from narrowcast.measure.evaluator import Evaluator
from narrowcast.progress import OutOfTime
from narrowcast.quantization.recipe import Recipe
from narrowcast.runtimes.target import Target
from narrowcast.search.calibration import RecordedCalibration
from narrowcast.search.checks import Checks
from narrowcast.search.fallback import Fallback, FallbackPlanner
from narrowcast.search.objective import TIE
from narrowcast.search.outcome import Goal, Outcome
from narrowcast.search.padding import skip_padding
from narrowcast.search.sensitivity import share_of_bits
from narrowcast.search.testbed import Testbed
from narrowcast.search.trial import Trial, milliseconds
from narrowcast.store.journal import stop_if_disk_full

_TIGHT_CALLS = 10_000
_CALIBRATION_SAMPLES, _OVERFLOW_SAMPLES = (16, 256), (16, 64)


class Search(ABC):
    def __init__(
        self, testbed: Testbed, evaluator: Evaluator, goal: Goal, baseline: Trial, sample_seconds: float
    ) -> None:
        self._testbed, self._evaluator, self._goal, self._clock = testbed, evaluator, goal, testbed.context.clock
        self._baseline, self._sample_seconds = baseline, sample_seconds
        self._objective, self._quantizer = goal.objective, testbed.quantizer
        self._outcome = Outcome(baseline, baseline, Estimate(1.0) if goal.objective.timed else None)
        self._checks = Checks(testbed, evaluator, self._outcome, goal)
        self._excesses: dict[Trial, float] = {}
        self._fallbacks: dict[Trial, Fallback] = {}
        self._fallback_planner: FallbackPlanner | None = None

    def run(self) -> Outcome:
        outcome = self._outcome
        try:
            # Under a tight limit, loading the float model again and again would take a fifth of the time.
            is_tight = self._clock.limit < _TIGHT_CALLS * self._sample_seconds and not self._goal.policy.at_face_value
            with self._testbed.keeping_open(self._baseline) if is_tight else nullcontext():
                self._search()
        except OutOfTime:
            outcome.ending = "out of time"
        except KeyboardInterrupt:
            outcome.ending = "interrupted"  # the caller raises it again, with the result
        self._explain_unscored()
        outcome.winner.status = "chosen"
        if self._fallback_planner:
            fallback = (
                self._fallbacks.get(outcome.unfitted or outcome.winner)
                if outcome.winner.plan.widenable_layers
                else None
            )
            outcome.sensitivity = self._fallback_planner.sensitivity(fallback)
        return outcome

    @abstractmethod
    def _search(self) -> None:
        """Leaves its best in the outcome as it goes."""

    def _calibrate(self) -> bool:
        """Whether the model could be prepared for quantizing."""
        testbed, goal, outcome, comparison = self._testbed, self._goal, self._outcome, self._evaluator.comparison
        seconds = self._clock.allowance(*((math.inf, 0.1) if goal.policy.at_face_value else (15, 0.025)))
        self._evaluator.limit_samples(self._clock.allowance(math.inf, 0.1) / self._sample_seconds)
        count = min(int(np.clip(seconds / self._sample_seconds, *_CALIBRATION_SAMPLES)), len(comparison.samples.search))
        affordable = self._clock.allowance(15, 0.1) / self._sample_seconds
        opener = partial(testbed.open_file, goal.analysis_target)
        counts = count, int(np.clip(affordable, *_OVERFLOW_SAMPLES))
        calibration = RecordedCalibration(
            comparison.samples,
            opener,
            testbed.context.progress,
            *counts,
            testbed.journal,
            goal.analysis_target.name,
            comparison,
        )
        try:
            with testbed.context.progress.stage("Preparing the graph"):
                targets = [target for target, _ in goal.recipes]
                if not goal.policy.at_face_value and (note := skip_padding(testbed, self._evaluator, targets)):
                    outcome.warnings.append(note)
                ranges = any(recipe.activations for _, recipe in goal.recipes)
                self._quantizer.calibrate(calibration, ranges)
            self._fallback_planner = FallbackPlanner(testbed, comparison, opener, affordable, goal.objective)
        except TrialError as error:
            stop_if_disk_full(error)
            outcome.ending = "unprepared"
            outcome.warnings.append(f"The model could not be prepared for quantizing: {error}")
            if goal.objective.timed:
                testbed.time([self._baseline], 1.0)
            return False
        outcome.layers, outcome.calibration_samples = testbed.network.layers(), count if ranges else 0
        return True

    def _guard_tails(self, target: Target, recipe: Recipe) -> Recipe:
        free = target.capabilities.takes_row_scales and not self._goal.policy.at_face_value and not recipe.weights
        return replace(recipe, row_scales="heavy tails") if free and recipe.activations else recipe

    def _seconds(self, seconds: float, share: float) -> float:
        """For a group. Small models need less, as each run holds more calls."""
        return self._clock.allowance(seconds * min(max(self._sample_seconds / 0.01, 0.2), 1.0), share)

    def _measure_costs(self, trials: Sequence[Trial], seconds: float, beside: Trial | None = None) -> None:
        planner = self._quantizer.planner
        for trial in (trial for trial in trials if trial is not self._baseline):
            trial.unseen_share = planner.unseen_share(trial.plan)
            trial.width = share_of_bits(trial.plan, planner.layers, planner.observations)
        if self._objective.timed:
            self._testbed.time_new(trials, seconds, beside=beside)

    def _explain_unscored(self) -> None:
        for trial in self._testbed.trials:
            timed = trial.latency and self._baseline.latency
            ratio = milliseconds(trial) / milliseconds(self._baseline) if timed else 1.0
            if trial.status == "not scored" and not trial.note and ratio > TIE:
                trial.note = f"slower than the original: it took {ratio:.2f} times as long"

"""The search. Timing is cheap and quality is dear, so candidates are timed first and scored from the fastest down.

One that loses too much comes back with its most harmful layers raised, and takes its new place in the queue. The first
to pass every check is therefore the fastest that was measured to be in budget. A cross build can time nothing, and
puts the most-lowered first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from narrowcast.errors import EvaluatorError, TrialError
from narrowcast.measure.evaluator import Evaluator
from narrowcast.progress import OutOfTime
from narrowcast.quantization.planner import Planner
from narrowcast.quantization.recipe import Recipe
from narrowcast.quantization.statistics import Observation
from narrowcast.runtimes.target import Target
from narrowcast.search.candidates import add_original, add_recipe, calibrate, occasions, takes_row_scales
from narrowcast.search.checks import Checks, score_float
from narrowcast.search.fallback import Fallback, FallbackPlanner
from narrowcast.search.halves import Halves
from narrowcast.search.outcome import TIE, Goal, Outcome
from narrowcast.search.sensitivity import share_of_bits
from narrowcast.search.testbed import Testbed, milliseconds
from narrowcast.store.journal import stop_if_disk_full
from narrowcast.store.trial import Trial

_CONTENDER = 1.12
_MOST_FALLBACKS = 10
# Another runtime, or a tidier graph, is not this much faster than the original at the same precision.
_FLOAT_REACH = 2.0


class Search:
    def __init__(
        self, testbed: Testbed, evaluator: Evaluator, goal: Goal, baseline: Trial, sample_seconds: float
    ) -> None:
        self._testbed, self._evaluator, self._goal, self._clock = testbed, evaluator, goal, testbed.clock
        self._baseline, self._sample_seconds = baseline, sample_seconds
        self._outcome = Outcome(baseline, baseline, None) if goal.cross else Outcome(baseline, baseline)
        self._tie = 1.0 if goal.cross and not goal.by_size else TIE  # a count of bits has no noise
        self._widths: dict[Trial, float] = {baseline: 1.0}
        self._fallbacks_of: dict[Trial, Fallback] = {}
        self._parents: dict[Trial, Trial] = {}
        self._checks = Checks(testbed, evaluator, self._outcome, goal)
        self._queue: list[Trial] = []
        self._deferred: list[tuple[Target, Recipe]] = []
        self._fallbacks: list[tuple[Target, Recipe]] = []
        self._row_scaled: set[str] = set()
        self._fallback_planner: FallbackPlanner | None = None
        self._scoring_seconds = 0.0

    def run(self) -> Outcome:
        outcome = self._outcome
        try:
            score_float(self._testbed, self._evaluator, outcome)
            if self._start():
                self._work_through_queue()
                self._decide_again_if_quiet()
                self._score_one_quantized()
        except OutOfTime:
            outcome.ending = "out of time"
        except KeyboardInterrupt:
            outcome.ending = "interrupted"  # the caller raises it again, with the result
        self._explain_unscored()
        outcome.winner.status = "chosen"
        if self._fallback_planner:
            fallback = self._fallbacks_of.get(outcome.winner) if outcome.winner.plan.widenable_layers else None
            outcome.sensitivity = self._fallback_planner.sensitivity(fallback)
        return outcome

    def _start(self) -> bool:
        """Calibrate, then build and time the whole-model recipes."""
        testbed, goal, outcome, comparison = self._testbed, self._goal, self._outcome, self._evaluator.comparison
        try:
            observations: dict[str, Observation] = {}
            if any(recipe.activations for _, recipe in goal.recipes):
                most_seconds = math.inf if goal.policy.at_face_value else 15
                affordable = self._clock.allowance(most_seconds, 0.1) / self._sample_seconds
                observations, outcome.calibration_samples = calibrate(
                    testbed, goal.analysis_target, comparison, affordable
                )
            self._planner = Planner(
                testbed.network, observations, goal.rules, goal.by_size, goal.pins, exceptions=goal.policy.exceptions
            )
        except TrialError as error:
            stop_if_disk_full(error)
            outcome.ending = "unprepared"
            outcome.warnings.append(f"The model could not be prepared for lowering: {error}")
            if not goal.cross:
                testbed.time([self._baseline], 1.0)
            return False
        outcome.layers, outcome.statistics = self._planner.layers, self._planner.statistics
        affordable = self._clock.allowance(15, 0.1) / self._sample_seconds
        opener = partial(testbed.open_file, goal.analysis_target)
        self._fallback_planner = FallbackPlanner(testbed, self._planner, comparison, opener, affordable, goal.by_size)
        self._halves = Halves(testbed, goal, comparison.samples, affordable)
        self._deferred = [(target, recipe) for target, recipe in goal.recipes if recipe.family == "f32"]
        fitting = occasions(testbed, self._planner, comparison.samples, outcome.calibration_samples, goal.by_size)
        due = [pair for pair in goal.recipes if pair[1].occasion in ("always", *fitting)]
        self._fallbacks = [pair for pair in goal.recipes if fitting and pair[1].family == "w8" and pair not in due]
        due = [(target, self._guarded(target, recipe)) for target, recipe in due]
        self._add([pair for pair in due if pair not in self._deferred], [self._baseline])
        if goal.cross:
            self._deferred = []  # f32 is no lower than the original
            return True
        contenders = [trial for trial in self._waiting() if milliseconds(trial) <= _CONTENDER * self._fastest_waiting()]
        early = self._by_the_clock("contenders", self._clock.elapsed < 0.4 * self._clock.limit)
        if len(contenders) > 1 and not goal.by_size and early:
            testbed.time(testbed.fitting(sorted(contenders, key=milliseconds)), self._seconds(10, 0.08), loads=3)
        return True

    def _guarded(self, target: Target, recipe: Recipe) -> Recipe:
        free = takes_row_scales(target) and not self._goal.policy.at_face_value and not recipe.weights
        return replace(recipe, row_scales="heavy tails") if free and recipe.activations else recipe

    def _by_the_clock(self, question: object, answer: bool) -> bool:
        """A resumed search reaches this point sooner, but must turn the same way to meet its stored measurements."""
        limit = self._clock.limit
        return answer if math.isinf(limit) else self._testbed.steer("clock", [question, float(limit)], answer)

    def _seconds(self, seconds: float, share: float) -> float:
        """For a heat. Small models need less, as each burst holds more calls."""
        return self._clock.allowance(seconds * min(max(self._sample_seconds / 0.01, 0.2), 1.0), share)

    def _add(self, recipes: Sequence[tuple[Target, Recipe]], untimed: list[Trial]) -> None:
        for target, recipe in recipes:
            # Under a time limit, a few candidates that get scored are worth more than many that do not.
            late = self._clock.elapsed + 2 * len(untimed) > 0.35 * self._clock.limit
            if untimed[1:] and self._by_the_clock([target.name, repr(recipe)], late):
                self._outcome.ending = "out of time"
                break
            if added := add_recipe(self._testbed, self._planner, self._halves, target, recipe):
                untimed.append(added[0])
                self._fallbacks_of[added[0]] = added[1]
        self._enqueue(untimed, self._seconds(3, 0.03))

    def _enqueue(self, trials: Sequence[Trial], seconds: float, beside: Trial | None = None) -> None:
        new = [trial for trial in trials if trial is not self._baseline]
        for trial in new:
            trial.unseen_share = self._planner.unseen_share(trial.plan)
        if self._goal.cross:
            planner = self._planner
            self._widths |= {trial: share_of_bits(trial.plan, planner.layers, planner.observations) for trial in new}
        else:
            self._testbed.time_new(trials, seconds, beside=beside)
        self._queue += new

    def _add_floats(self) -> None:
        """Full-precision candidates, left until nothing lower is clearly out of their reach."""
        others = {target for target, _ in self._deferred if target.name != self._baseline.target}
        recipes, self._deferred = self._deferred, []
        self._add(recipes, [trial for target in others if (trial := add_original(self._testbed, target))])

    def _worth(self, trial: Trial) -> float:
        """Lower is better."""
        return float(trial.size or 0) if self._goal.by_size else self._pace(trial)

    def _pace(self, trial: Trial) -> float:
        return self._widths[trial] if self._goal.cross else milliseconds(trial)

    def _waiting(self) -> list[Trial]:
        """Those still to be scored that could beat the best so far."""
        unopposed = self._goal.policy.must_quantize and self._outcome.winner is self._baseline
        best = math.inf if unopposed else self._worth(self._outcome.winner)
        unscored = (t for t in self._queue if t.status == "not scored" and (t.latency or self._goal.cross))
        return [trial for trial in unscored if self._tie * self._worth(trial) < best]

    def _fastest_waiting(self) -> float:
        return min(map(milliseconds, [*self._waiting(), self._outcome.winner]))

    def _work_through_queue(self) -> None:
        policy, scored = self._goal.policy, 0
        while self._baseline.status != "failed" and scored < policy.most_scored:
            if (
                self._deferred
                and not self._goal.by_size
                and _FLOAT_REACH * self._fastest_waiting() > milliseconds(self._baseline)
            ):
                self._add_floats()
            if not (trial := self._next()):
                return
            self._queue.remove(trial)
            started, scored = self._clock.elapsed, scored + 1
            try:
                excess = self._checks.score(trial)
                self._scoring_seconds = self._clock.elapsed - started
                if trial.status == "in budget":
                    excess = self._checks.confirm(trial, self._seconds(4, 0.05))
            except (OutOfTime, KeyboardInterrupt):
                if trial.status == "in budget" and trial is not self._outcome.winner:
                    trial.status, trial.note = "not scored", "the search stopped before its final check"
                raise
            except (TrialError, EvaluatorError) as error:
                self._testbed.fail(trial, str(error))
                if isinstance(error, EvaluatorError):
                    self._outcome.warnings.append(str(error))
                continue
            if trial is self._outcome.winner:
                if policy.takes_first:
                    return
                self._try_fewer_widened(trial)
            elif excess > 1 and scored < policy.most_scored:
                self._fall_back(trial, excess)
                if self._fallbacks and trial.plan.integer_layers and self._outcome.winner is self._baseline:
                    recipes, self._fallbacks = self._fallbacks, []  # the weights alone lose less than int8 inputs do
                    self._add(recipes, [])
                self._try_row_scales(trial)

    def _decide_again_if_quiet(self) -> None:
        """A busy machine slows models unequally, so both the order of the queue and the speed-up may be wrong."""
        testbed, outcome = self._testbed, self._outcome
        doubtful = [
            t for t in testbed.trials if t in testbed.disturbed and t.status in ("not scored", "in budget", "no faster")
        ]
        if not testbed.time_again(doubtful, self._seconds(3, 0.03)):
            return
        if outcome.busy and outcome.winner is not self._baseline:
            self._checks.time_winner_again(self._seconds(4, 0.05))
        if self._goal.policy.takes_first and outcome.winner is not self._baseline:
            return
        for trial in doubtful:
            if trial.status == "no faster":
                trial.status, trial.note = "not scored", ""
                self._queue.append(trial)
        self._work_through_queue()

    def _next(self) -> Trial | None:
        while waiting := self._waiting():
            best = min(map(self._worth, waiting))
            tied = [trial for trial in waiting if self._worth(trial) <= self._tie * best]
            # With time for only one more try, it goes to the candidate that is likeliest to pass.
            short = self._scoring_seconds > 0 and self._clock.remaining < 4 * self._scoring_seconds
            last_chance = self._by_the_clock([self._testbed.keys[trial] for trial in waiting], short)
            if checked := [trial for trial in (waiting if last_chance else tied) if self._checks.quick_check(trial)]:
                if self._goal.by_size and not last_chance:
                    return min(checked, key=self._pace)
                return min(checked, key=self._checks.output_errors.__getitem__)
        return None

    def _fall_back(self, trial: Trial, excess: float) -> None:
        fallback = self._fallbacks_of.get(trial)
        if (
            not fallback
            or not self._fallback_planner
            or not trial.plan.widenable_layers
            or len(self._parents) >= _MOST_FALLBACKS
        ):
            return
        # A lean plan's best repair is already in the queue: the same plan with all of its smoothing.
        if self._outcome.winner is not self._baseline or fallback.recipe.lean:
            return
        if not fallback.widened:  # its layers are ranked on the samples that it failed on
            self._fallbacks_of[trial] = fallback = replace(
                fallback, evidence=tuple(self._checks.evidence.get(trial, ()))
            )
        try:
            # Each miss shows that the prediction is too hopeful, so each step is bolder than the last.
            safer = self._fallback_planner.safer(fallback, keep=0.95 * 0.7**fallback.steps / excess)
        except TrialError as error:
            stop_if_disk_full(error)
            self._outcome.warnings.append(f"The layers could not be ranked, so none was raised: {error}")
            self._fallback_planner = None
            return
        if safer:
            self._add_relative(trial, safer)

    def _try_row_scales(self, missed: Trial) -> None:
        """Once for each target. They cost a few ops, but keep every MatMul in int8."""
        fallback, target = self._fallbacks_of.get(missed), self._testbed.launches[missed].target
        if not fallback or self._outcome.winner is not self._baseline or target.name in self._row_scaled:
            return
        recipe = fallback.recipe
        if recipe.row_scales == "heavy tails" and recipe.activations and not recipe.activations.dynamic:
            self._row_scaled.add(target.name)
            self._add([(target, replace(recipe, row_scales="always", lean=False, note="row scales"))], [])

    def _try_fewer_widened(self, winner: Trial) -> None:
        """A repair that overshot gets one more trial, halfway back to the plan that missed."""
        parent = self._parents.get(winner)
        if parent and self._fallback_planner and self._worth(winner) > _CONTENDER * self._worth(parent):
            fewest, most = self._fallbacks_of[parent].widened, self._fallbacks_of[winner].widened
            if most - fewest > 1 and len(self._parents) < _MOST_FALLBACKS:
                self._add_relative(parent, replace(self._fallbacks_of[winner], widened=(fewest + most) // 2))

    def _add_relative(self, parent: Trial, fallback: Fallback) -> None:
        assert self._fallback_planner is not None
        plan = self._fallback_planner.plan(fallback)
        widened = len({site.layer for site, choice in plan.choices if choice != fallback.whole.at(*site)})
        target = self._testbed.launches[parent].target
        if trial := self._testbed.add(f"{fallback.recipe}, {widened} raised", target, plan, self._planner.statistics):
            self._fallbacks_of[trial], self._parents[trial] = fallback, parent
            self._enqueue([trial], self._seconds(2, 0.02), beside=parent)

    def _score_one_quantized(self) -> None:
        """When nothing lower won, the user should still learn what the best of them would have lost."""
        quantized = [
            trial for trial in self._testbed.trials if trial.quantized and trial.latency and trial.status != "failed"
        ]
        if (
            quantized
            and not any(trial.loss for trial in quantized)
            and self._checks.quick_check(trial := min(quantized, key=milliseconds))
        ):
            try:
                self._checks.score(trial)
            except (TrialError, EvaluatorError) as error:
                self._testbed.fail(trial, str(error))
                self._outcome.warnings.append(str(error))
            if trial.status == "in budget":
                trial.status, trial.note = "no faster", "in budget, but no better than the float model"

    def _explain_unscored(self) -> None:
        for trial in self._testbed.trials:
            timed = trial.latency and self._baseline.latency
            ratio = milliseconds(trial) / milliseconds(self._baseline) if timed else 1.0
            if trial.status == "not scored" and not trial.note and ratio > TIE:
                trial.note = f"slower than the original: it took {ratio:.2f} times as long"

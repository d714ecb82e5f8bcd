"""The search. Timing is cheap and scoring is dear, so candidates are timed first and scored from the fastest down.

One that loses too much comes back with its most sensitive layers in a wider format, and takes its new place in the
queue. The first to pass every check is therefore the fastest that was measured to be in budget.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from narrowcast.errors import EvaluatorError, TrialError, brief
from narrowcast.measure.evaluator import Evaluator
from narrowcast.progress import OutOfTime
from narrowcast.quantization.layer import OUTPUT
from narrowcast.quantization.recipe import Recipe
from narrowcast.runtimes.target import Target
from narrowcast.search.base import Search
from narrowcast.search.candidates import add_original, add_recipe
from narrowcast.search.checks import score_float
from narrowcast.search.climb import Climber
from narrowcast.search.fallback import FAR_OVER, Fallback
from narrowcast.search.float_runs import measure_savings
from narrowcast.search.less_work import LessWork
from narrowcast.search.objective import TIE
from narrowcast.search.offers import Offers
from narrowcast.search.outcome import Goal
from narrowcast.search.recipes import find_occasions
from narrowcast.search.testbed import Testbed
from narrowcast.search.trial import Trial, milliseconds
from narrowcast.store.journal import stop_if_disk_full

_CONTENDER = 1.12
_MOST_FALLBACKS = 10
_AMPLE_TIME = 4
"""With this many times as long to go as has gone, a search need not hurry."""
# Another runtime, or a tidier graph, is not this much faster than the original at the same precision.
_FLOAT_REACH = 2.0
_MIX_REACH = 1.2
"""Putting its slowest layers back in float makes no candidate this much faster."""
_FEWEST_TO_MIX = 16


class QueueSearch(Search):
    def __init__(
        self, testbed: Testbed, evaluator: Evaluator, goal: Goal, baseline: Trial, sample_seconds: float
    ) -> None:
        super().__init__(testbed, evaluator, goal, baseline, sample_seconds)
        self._parents: dict[Trial, Trial] = {}
        self._offers = Offers(())
        self._queue: list[Trial] = []
        self._deferred: list[tuple[Target, Recipe]] = []
        self._last_resorts: list[tuple[Target, Recipe]] = []
        self._row_scaled: set[str] = set()
        self._scoring_seconds = 0.0

    def _search(self) -> None:
        score_float(self._testbed, self._evaluator, self._outcome, notes_rows=not self._goal.policy.at_face_value)
        if self._calibrate():
            self._add_first_recipes()
            self._work_through_queue()
            self._decide_again_if_quiet()
            self._leave_work_out()
            self._score_second_choices()

    def _add_first_recipes(self) -> None:
        testbed, recipes, objective = self._testbed, self._goal.recipes, self._objective
        fitting = find_occasions(
            testbed, self._evaluator.comparison.samples, self._outcome.calibration_samples, objective
        )
        due = [offer for offer in recipes if offer[1].occasion in ("always", *fitting)]
        self._last_resorts = [offer for offer in recipes if fitting and offer[1].family == "w8" and offer not in due]
        guarded = [(t, self._guard_tails(t, recipe)) for t, recipe in due if recipe.family != "f32"]
        self._offers = Offers(guarded, any(layer.gives_floats for layer in self._outcome.layers))
        if objective.timed:  # f32 has no fewer bits than the original
            self._deferred = [offer for offer in recipes if offer[1].family == "f32"]
        alone = self._by_the_clock("one target", self._clock.remaining < 2 * self._clock.elapsed)
        self._add(self._offers.take_hopeful(math.inf, 1) if alone else self._offers.take_firsts(), [self._baseline])

    def _add_hopeful_recipes(self) -> bool:
        """Whether there were any. When time is short they come one by one, after whatever can already be scored."""
        is_short = self._is_short_of_time()
        if is_short and self._waiting():
            return False
        by_speed = self._objective.timed and not self._objective.for_size and not self._is_unopposed()
        to_beat = self._fastest_waiting() if by_speed else math.inf
        if not (offers := self._offers.take_hopeful(to_beat, most=1 if is_short else None)):
            return False
        self._add(offers, [])
        if self._objective.timed and not self._objective.for_size and not is_short:
            contenders = [t for t in self._waiting() if milliseconds(t) <= _CONTENDER * self._fastest_waiting()]
            if len(contenders) > 1:
                group = self._testbed.fitting(sorted(contenders, key=milliseconds))
                self._testbed.time(group, self._seconds(10, 0.08), loads=3)
        return True

    def _is_short_of_time(self) -> bool:
        """So that one candidate that is scored is worth more than several that are only built."""
        progress = [len(self._testbed.trials), len(self._excesses)]
        return self._by_the_clock(progress, self._clock.remaining < _AMPLE_TIME * self._clock.elapsed)

    def _is_unopposed(self) -> bool:
        return self._goal.policy.must_quantize and self._outcome.winner is self._baseline

    def _by_the_clock(self, question: object, answer: bool) -> bool:
        """A resumed search reaches this point sooner, but must turn the same way to meet its stored measurements."""
        limit = self._clock.limit
        return answer if math.isinf(limit) else self._testbed.steer("clock", [question, float(limit)], answer)

    def _add(self, recipes: Sequence[tuple[Target, Recipe]], untimed: list[Trial]) -> None:
        for offer in recipes:
            if added := add_recipe(self._testbed, *offer):
                untimed.append(added[0])
                self._fallbacks[added[0]] = added[1]
                self._offers.note_built(offer, added[0])
        self._enqueue(untimed, self._seconds(3, 0.03))

    def _enqueue(self, trials: Sequence[Trial], seconds: float, beside: Trial | None = None) -> None:
        self._measure_costs(trials, seconds, beside)
        self._queue += [trial for trial in trials if trial is not self._baseline]

    def _add_floats(self) -> None:
        """Full-precision candidates, left until nothing quantized is clearly out of their reach."""
        others = {target for target, _ in self._deferred if target.name != self._baseline.target}
        recipes, self._deferred = self._deferred, []
        if self._evaluator.comparison.samples.fills:  # the original does not fill its padding
            others = set()
        self._add(recipes, [trial for target in others if (trial := add_original(self._testbed, target))])

    def _try_faster_mixes(self) -> None:
        """Where int8 is not far ahead of float, some of its convolutions may be behind. The profiles tell which."""
        maps = {layer.name for layer in self._outcome.layers if OUTPUT in layer.activations}
        timed = sorted((t for t in self._testbed.trials if t.latency and t.status != "failed"), key=milliseconds)
        wholes = [t for t in timed if t in self._fallbacks and t not in self._parents]
        wholes = [t for t in wholes if len(maps & t.plan.widenable_layers) >= _FEWEST_TO_MIX]
        fastest = {(t.target, t.plan.form): t for t in reversed(wholes)}
        for trial in () if self._goal.policy.at_face_value else fastest.values():
            alike = (t for t in timed if (t.target, t.plan.runtime_floats) == (trial.target, trial.plan.runtime_floats))
            unquantized = next((t for t in alike if not t.plan.integer_layers), None)
            if unquantized and milliseconds(trial) < _MIX_REACH * milliseconds(timed[0]):
                self._try_faster_mix(trial, unquantized)

    def _try_faster_mix(self, trial: Trial, unquantized: Trial) -> None:
        testbed, planner = self._testbed, self._fallback_planner
        savings = measure_savings(testbed, trial, unquantized)
        self._fallbacks[trial] = fallback = replace(self._fallbacks[trial], savings=savings)
        if not savings or not planner or not (faster := planner.faster(fallback)):
            return
        name = f"{fallback.recipe}, slow layers in float"
        if mixed := testbed.add(name, testbed.launches[trial].target, faster.whole):
            self._fallbacks[mixed] = faster
            self._enqueue([mixed], self._seconds(2, 0.02), beside=trial)
            if trial in self._queue and mixed.latency and milliseconds(mixed) < milliseconds(trial):
                self._queue.remove(trial)
                trial.note = "it is faster with fewer layers quantized"

    def _waiting(self) -> list[Trial]:
        """Those still to be scored that could beat the best so far."""
        best = math.inf if self._is_unopposed() else self._objective.cost(self._outcome.winner)
        unscored = (t for t in self._queue if t.status == "not scored" and (t.latency or not self._objective.timed))
        return [trial for trial in unscored if self._objective.tie * self._objective.cost(trial) < best]

    def _fastest_waiting(self) -> float:
        return min(map(milliseconds, [*self._waiting(), self._outcome.winner]))

    def _work_through_queue(self) -> None:
        policy, scored = self._goal.policy, 0
        while self._baseline.status != "failed" and scored < policy.most_scored:
            if self._add_hopeful_recipes():
                continue
            in_reach = self._deferred and _FLOAT_REACH * self._fastest_waiting() > milliseconds(self._baseline)
            if in_reach and not self._objective.for_size and not (self._waiting() and self._is_short_of_time()):
                self._add_floats()
                self._try_faster_mixes()
            if not (trial := self._next()):
                if self._add_hopeful_recipes():  # as those that were waiting have failed to run
                    continue
                return
            self._queue.remove(trial)
            started, scored, self._excesses[trial] = self._clock.elapsed, scored + 1, math.inf
            try:
                excess = self._checks.score(trial)
                self._scoring_seconds = self._clock.elapsed - started
                if trial.status == "in budget":
                    excess = self._checks.confirm(trial, self._seconds(4, 0.05))
                self._excesses[trial] = excess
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
            # A lean plan's best fallback is already in the queue: the same plan with all of its smoothing.
            elif excess > 1 and scored < policy.most_scored and not self._is_lean(trial):
                self._fall_back(trial, excess)
                if self._last_resorts and trial.plan.integer_layers and self._outcome.winner is self._baseline:
                    # The weights alone lose less than int8 inputs do.
                    recipes, self._last_resorts = self._last_resorts, []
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
            best = min(map(self._objective.cost, waiting))
            tied = [trial for trial in waiting if self._objective.cost(trial) <= self._objective.tie * best]
            # With time for only one more try, it goes to the candidate that is likeliest to pass.
            short = self._scoring_seconds > 0 and self._clock.remaining < 4 * self._scoring_seconds
            last_chance = self._by_the_clock([self._testbed.keys[trial] for trial in waiting], short)
            if checked := [trial for trial in (waiting if last_chance else tied) if self._checks.quick_check(trial)]:
                errors = self._checks.output_errors
                return min(checked, key=lambda t: errors[t] if last_chance else self._objective.tiebreak(t, errors[t]))
        return None

    def _fall_back(self, trial: Trial, excess: float) -> None:
        fallback = self._fallbacks.get(trial)
        if (
            not fallback
            or not self._fallback_planner
            or not trial.plan.widenable_layers
            or len(self._parents) >= _MOST_FALLBACKS
        ):
            return
        if self._outcome.winner is not self._baseline and not fallback.savings:  # with those, it may cost no time
            return
        if excess > FAR_OVER and self._has_finer_form(fallback.recipe):
            return
        if any(_rounds_alike(trial, parent) for parent in self._parents.values()):  # which was no slower
            return
        if not fallback.widened:  # its layers are ranked on the samples that it failed on
            self._fallbacks[trial] = fallback = replace(
                fallback, evidence=tuple(trial.risk.samples if trial.risk else ())
            )
        try:
            # Each miss shows that the prediction is too hopeful, so each step is bolder than the last.
            safer = self._fallback_planner.safer(fallback, keep=0.95 * 0.7**fallback.steps / excess)
        except TrialError as error:
            stop_if_disk_full(error)
            self._outcome.warnings.append(f"The layers could not be ranked, so none fell back: {error}")
            self._fallback_planner = None
            return
        if safer:
            self._add_relative(trial, safer)

    def _has_finer_form(self, recipe: Recipe) -> bool:
        """It rounds the results of convolutions, and a candidate that leaves them in float is a better start."""
        if recipe.convs_as_matmuls or not any(layer.gives_floats for layer in self._outcome.layers):
            return False
        finer = [t for t, found in self._fallbacks.items() if found.recipe.convs_as_matmuls and t.latency]
        return any(milliseconds(trial) < milliseconds(self._baseline) for trial in finer)

    def _try_row_scales(self, missed: Trial) -> None:
        """Once for each target. They cost a few ops, but keep every MatMul in int8."""
        fallback, target = self._fallbacks.get(missed), self._testbed.launches[missed].target
        if not fallback or self._outcome.winner is not self._baseline or target.name in self._row_scaled:
            return
        recipe = fallback.recipe
        if recipe.row_scales == "heavy tails" and recipe.activations and not recipe.activations.dynamic:
            self._row_scaled.add(target.name)
            self._add([(target, replace(recipe, row_scales="always", lean=False, note="row scales"))], [])

    def _try_fewer_widened(self, winner: Trial) -> None:
        """A fallback that overshot gets one more trial, halfway back to the plan that missed."""
        parent = self._parents.get(winner)
        cost = self._objective.cost
        if parent and self._fallback_planner and cost(winner) > TIE**2 * cost(parent):  # so halfway is no tie
            fewest, most = self._fallbacks[parent].widened, self._fallbacks[winner].widened
            if most - fewest > 1 and len(self._parents) < _MOST_FALLBACKS:
                self._add_relative(parent, replace(self._fallbacks[winner], widened=(fewest + most) // 2))

    def _add_relative(self, parent: Trial, fallback: Fallback) -> None:
        assert self._fallback_planner is not None
        plan = self._fallback_planner.plan(fallback)
        widened = len({site.layer for site, choice in plan.choices if choice != fallback.whole.at(*site)})
        target = self._testbed.launches[parent].target
        if trial := self._testbed.add(f"{fallback.recipe}, {widened} fell back", target, plan):
            self._fallbacks[trial], self._parents[trial] = fallback, parent
            self._enqueue([trial], self._seconds(2, 0.02), beside=parent)

    def _leave_work_out(self) -> None:
        """Merging, pruning and hard-swish, on top of the best so far."""
        outcome, testbed, cost = self._outcome, self._testbed, self._objective.cost
        climber = Climber(testbed, self._checks, self._seconds(2, 0.02), self._is_short_of_time, self._settle)
        less_work = LessWork(testbed, self._evaluator, self._checks, self._goal, outcome, self._sample_seconds)
        for way in less_work.ways:
            try:
                if (base := self._base_to_fit()) and (climb := way(base)):
                    outcome.unfitted = outcome.unfitted if outcome.winner.fit else outcome.winner
                    with closing(climb.ladder):
                        climber.climb(climb, base, 1 - cost(outcome.winner) / cost(base))
            except (TrialError, np.linalg.LinAlgError, MemoryError) as error:  # the result so far still stands
                stop_if_disk_full(error)
                outcome.warnings.append(f"Leaving work out stopped early: {brief(error)}")
        less_work.explain_unused(outcome.winner)

    def _base_to_fit(self) -> Trial | None:
        """The winner, or the next best. A lean recipe spends much of the budget on a little speed."""
        winner = self._outcome.winner
        usable = [t for t in self._testbed.trials if t.status in ("not scored", "in budget", "no faster") and t.latency]
        if winner.plan.form == "original":
            floats = [trial for trial in usable if trial.plan.form == "float" and not (trial.quantized or trial.fit)]
            return min(floats, key=milliseconds, default=None)
        close = [t for t in usable if not self._is_lean(t) and milliseconds(t) <= _CONTENDER * milliseconds(winner)]
        return min(close, key=milliseconds, default=winner) if self._is_lean(winner) else winner

    def _is_lean(self, trial: Trial) -> bool:
        return trial in self._fallbacks and self._fallbacks[trial].recipe.lean

    def _settle(self, trials: Sequence[Trial]) -> Mapping[Trial, float]:
        self._queue += [trial for trial in trials if trial not in self._queue]
        self._work_through_queue()
        return self._excesses

    def _score_second_choices(self) -> None:
        """Each runtime's fastest. Even when nothing quantized won, the user should learn what it would have lost."""
        ran = [t for t in self._testbed.trials if t.quantized and t.latency and t.status != "failed"]
        for trial in sorted(ran, key=milliseconds):
            is_faster = TIE * milliseconds(trial) < milliseconds(self._baseline) and not self._goal.policy.at_face_value
            scored = [other for other in ran if other.loss and (other.target == trial.target or not is_faster)]
            if scored or trial.fit or not self._checks.quick_check(trial):
                continue
            try:
                self._checks.score(trial)
            except (TrialError, EvaluatorError) as error:
                self._testbed.fail(trial, str(error))
                self._outcome.warnings.append(str(error))
                return
            if trial.status == "in budget" and (self._outcome.winner is self._baseline or not is_faster):
                trial.status, trial.note = "no faster", "in budget, but no better than the float model"


def _rounds_alike(one: Trial, other: Trial) -> bool:
    """They differ only in how the same numbers are written."""
    rewritten = replace(one.plan, form=other.plan.form, rewrites=other.plan.rewrites)
    return one.target == other.target and rewritten == other.plan

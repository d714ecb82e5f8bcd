"""The checks that a trial must pass to be chosen. Each sets the trial's status."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

from narrowcast.errors import EvaluatorError, TrialError
from narrowcast.measure.estimate import Estimate
from narrowcast.measure.evaluator import Evaluator
from narrowcast.measure.quality import Quality
from narrowcast.search.objective import TIE
from narrowcast.search.outcome import Goal, Outcome
from narrowcast.search.testbed import Testbed
from narrowcast.search.trial import Trial
from narrowcast.store.journal import NOTE
from narrowcast.store.report import Status

_FAR_AHEAD = 1.2
"""A longer timing seldom takes away a lead of this much."""
_ROOM = 0.85
"""The share of the budget that the search may use. The rest is room for noise."""
_MAY_LOSE_MORE = "fresh samples may lose more than the budget"
_CAUTION = 0.8
"""How far towards the top of its interval an expected loss is taken to lie. Fewer samples make that wider."""
_STEERING_CAUTION = 0.3
"""The same while a fitted trial is searched for. Its final check has twice the samples, and takes the full caution."""


def score_float(testbed: Testbed, evaluator: Evaluator, outcome: Outcome, notes_rows: bool = False) -> None:
    """Never taken from the journal: this score is all that can show that `evaluate` has changed."""
    baseline = outcome.baseline
    baseline.status, baseline.loss = "in budget", Estimate(0.0)
    evaluator.comparison.fit_kinds()
    if evaluator.evaluate:
        with testbed.open(baseline) as runner:
            inputs = [spec.name for spec in testbed.network.inputs] if notes_rows else []
            baseline.score = score = evaluator.score_float(runner, inputs)
        earlier = [note["float_score"] for note in testbed.journal.values(NOTE) if "float_score" in note]
        if earlier and score not in earlier:
            outcome.warnings.append(
                f"evaluate now gives the float model {score!r}, not {earlier[-1]!r}, "
                "so its earlier scores were not reused."
            )
        testbed.steer("float_score", score, score)


class Checks:
    def __init__(self, testbed: Testbed, evaluator: Evaluator, outcome: Outcome, goal: Goal) -> None:
        self._testbed, self._evaluator, self._outcome = testbed, evaluator, outcome
        self._goal, self._objective, self._policy = goal, goal.objective, goal.policy
        self._qualities: dict[Trial, Quality] = {}
        self._finals: dict[Trial, Quality] = {}
        self.output_errors: dict[Trial, float] = {}

    def quick_check(self, trial: Trial) -> bool:
        """Whether the trial runs. If so, it has an output error."""
        if trial not in self.output_errors:
            try:
                with self._testbed.candidate(trial, anywhere=True) as candidate:
                    self.output_errors[trial] = self._evaluator.output_error(candidate)
            except TrialError as error:
                self._testbed.fail(trial, str(error))
        return trial in self.output_errors

    @cached_property
    def _label_free(self) -> Checks:
        """The second judge of a fitted trial, as a score on a few hundred labels cannot see its damage."""
        if (evaluator := self._evaluator.label_free()) is self._evaluator:
            return self
        checks = Checks(self._testbed, evaluator, self._outcome, self._goal)
        checks.output_errors = self.output_errors
        return checks

    def label_free_excess(self, trial: Trial) -> float:
        """What fresh samples may lose, with the trial's status left as it is."""
        with self._testbed.candidate(trial, anywhere=True) as candidate:
            return self._label_free._estimated_excess(self._label_free._evaluator.measure(candidate), 0.0)

    def screen(self, trial: Trial) -> float:
        """The excess that steers pruning and merging. A trial that passes is left to be scored."""
        assert trial.fit is not None
        if not self.quick_check(trial):
            return math.inf
        try:
            excess = self.score(trial) if trial.fit.trusted else self._as_second_judge(trial, self._label_free.score)
        except (TrialError, EvaluatorError) as error:
            self._testbed.fail(trial, str(error))
            return math.inf
        if trial.fit.trusted and excess <= 1 and (excess := max(excess, self._trend_excess(trial))) > 1:
            trial.status, trial.note = "too close", _MAY_LOSE_MORE
        if excess <= 1:
            trial.status, trial.note = "not scored", ""
        return excess

    def _as_second_judge(self, trial: Trial, check: Callable[[Trial], float]) -> float:
        """A trial's own loss stays in the user's terms."""
        own = trial.loss, trial.score
        excess = check(trial)
        if self._label_free is not self:
            if excess > 1:
                trial.note = f"by the label-free loss, {trial.note or 'it is over the budget'}"
            trial.loss, trial.score = own
        return excess

    def _trend_excess(self, trial: Trial) -> float:
        """One score is mostly chance, so the loss is also read from its trend over this and all bolder trials."""
        if self._qualities[trial].expected is not None:
            return 0.0
        errors = self.output_errors
        bolder = [other for other in self._qualities if other.fit and errors[trial] <= errors[other] < math.inf]
        loss, error = sum(self._qualities[other].loss.value for other in bolder), sum(map(errors.__getitem__, bolder))
        return self._excess(errors[trial] * loss / error / _ROOM) if error else 0.0

    def _excess(self, loss: float) -> float:
        if self._policy.any_loss and math.isfinite(loss):
            return 0.0
        allowed = (1.0 if self._policy.at_face_value else _ROOM) * self._evaluator.budget.amount
        return loss / allowed if allowed else math.inf if loss > 0 else 0.0

    def score(self, trial: Trial) -> float:
        """How many times the allowed loss the trial has."""
        sound, evaluator = math.isfinite(self.output_errors[trial]), self._evaluator

        def excesses(quality: Quality) -> tuple[float, float]:
            measured = self._excess(self._steadied(quality)) if sound else math.inf
            return measured, self._estimated_excess(quality, _STEERING_CAUTION if trial.fit else _CAUTION)

        with self._testbed.candidate(trial, anywhere=True) as candidate:
            self._qualities[trial] = quality = evaluator.measure(candidate, lambda found: max(excesses(found)) <= 1)
        trial.loss, trial.score = quality.loss, quality.score
        measured, estimated = excesses(quality)
        if max(measured, estimated) <= 1:
            trial.status = "in budget"
            return self._risk(trial, quality, "over budget") or max(measured, estimated)
        if quality.loss.value > evaluator.budget.amount or math.isinf(measured):
            trial.status = "over budget"
            trial.note = "" if sound else "its outputs have new NaN or inf, or another shape"
        else:
            trial.status = "too close"
            trial.note = "it leaves no room for noise" if measured > 1 else _MAY_LOSE_MORE
        # A count of changed answers is mostly chance, so where the scores suggest less, the next step is a small one.
        return (
            max(estimated, min(measured, max(2 * estimated, 1.2)))
            if 0 < estimated < 1 < measured < 4
            else max(measured, estimated)
        )

    def _steadied(self, quality: Quality) -> float:
        """A loss inside the budget needs less room for noise where the forecast is lower."""
        loss = quality.loss.value
        if quality.expected is None or self._policy.at_face_value or loss > self._evaluator.budget.amount:
            return loss
        return min(loss, (loss + quality.expected.value) / 2)

    def _estimated_excess(self, quality: Quality, caution: float = _CAUTION) -> float:
        """How many times the allowed loss fresh samples may have."""
        if self._policy.at_face_value or (expected := quality.expected) is None:
            return 0.0
        high = expected.interval[1] if expected.interval else 2 * expected.value
        return self._excess(max(expected.value, _ROOM * (expected.value + caution * (high - expected.value))))

    def _risk(self, trial: Trial, quality: Quality, status: Status) -> float:
        """The excess of a risk that rules the trial out, or 0."""
        risk = quality.worst_risk
        if risk is None or self._policy.at_face_value or (excess := self._excess(risk.loss)) <= 1:
            return 0.0
        trial.status = status if risk.loss > self._evaluator.budget.amount else "too close"
        trial.note, trial.risk = f"it loses too much {risk.where}", risk
        return excess

    def confirm(self, trial: Trial, seconds: float) -> float:
        """Time the trial at length beside the original and the best so far, and check it on samples it has not met.

        Whichever is likelier to rule it out comes first.
        """
        objective, outcome, speedup = self._objective, self._outcome, None
        is_close = objective.timed and _FAR_AHEAD * objective.cost(trial) > objective.cost(outcome.winner)
        if not is_close and (excess := self._final_excess(trial)):
            return excess
        if objective.timed and (speedup := self._gain(trial, seconds)) is None:
            return 0.0
        if is_close and (excess := self._final_excess(trial)):
            return excess
        outcome.speedup, outcome.final, outcome.winner = speedup, self._finals[trial], trial
        outcome.guarded = _is_guarded(trial)
        outcome.busy = trial in self._testbed.disturbed
        return 0.0

    def _final_excess(self, trial: Trial) -> float:
        label_free = self._as_second_judge(trial, self._label_free._check_finally) if _is_guarded(trial) else 0.0
        return label_free or self._check_finally(trial)

    def _check_finally(self, trial: Trial) -> float:
        """The excess that rules the trial out, or 0."""
        with self._testbed.candidate(trial) as candidate:
            final = self._qualities[trial] if self._policy.at_face_value else self._evaluator.final_check(candidate)
        self._finals[trial] = final
        if final.loss.value > self._evaluator.budget.amount and self._excess(final.loss.value):
            trial.status, trial.loss, trial.score = "failed final check", final.loss, final.score
            return self._excess(final.loss.value)
        if (excess := self._estimated_excess(final)) > 1:
            trial.status, trial.note, trial.loss = "failed final check", _MAY_LOSE_MORE, final.loss
            return excess
        return self._risk(trial, final, "failed final check")

    def time_winner_again(self, seconds: float) -> None:
        """If it turns out no faster, the original takes its place."""
        outcome = self._outcome
        winner, outcome.winner = outcome.winner, outcome.baseline
        try:
            speedup = self._gain(winner, seconds)
        finally:
            outcome.winner = winner
        if speedup is None:
            outcome.winner, outcome.final, speedup = outcome.baseline, None, Estimate(1.0)
        outcome.speedup, outcome.busy = speedup, outcome.winner in self._testbed.disturbed

    def _gain(self, trial: Trial, seconds: float) -> Estimate | None:
        """Its speed-up over the original. None if the timing rules it out."""
        testbed, outcome = self._testbed, self._outcome
        baseline, best = outcome.baseline, outcome.winner
        entrants = list(dict.fromkeys([baseline, best, trial]))
        together = testbed.fitting(entrants) == entrants
        rivalry = None if together else testbed.time([best, trial], seconds, loads=2)
        timings = testbed.time(entrants if together else [baseline, trial], seconds, loads=2, trusted=True)
        rivalry = rivalry or timings
        if timings.failures or rivalry.failures:
            return None
        if best is not baseline and together:  # its latency now comes from this timing, so its speed-up must too
            outcome.speedup = timings.speedup(best, over=baseline)
        speedup = timings.speedup(trial, over=baseline)
        if self._objective.for_size:
            return speedup
        unsure = speedup.value < TIE or (speedup.interval or (0, 0))[0] <= 1
        if not self._policy.must_quantize and unsure:
            trial.status, trial.note = "no faster", "in budget, but not measurably faster than the original"
            return None
        unopposed = self._policy.must_quantize and best is baseline
        if not unopposed and rivalry.speedup(trial, over=best).value <= 1:
            trial.status, trial.note = "no faster", f"in budget, but no faster than {best.name}"
            return None
        return speedup


def _is_guarded(trial: Trial) -> bool:
    return trial.fit is not None and not trial.fit.trusted

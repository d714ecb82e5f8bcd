"""What a candidate loses: by the user's evaluator, by a named metric, or by its distance from the float model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from narrowcast.errors import EvaluatorError, TrialError, brief
from narrowcast.measure.budget import Budget
from narrowcast.measure.comparison import Comparison, SampleResult
from narrowcast.measure.estimate import Estimate, bootstrap
from narrowcast.measure.fed_rows import FedRows
from narrowcast.measure.in_batch import InBatch
from narrowcast.measure.quality import Candidate, Quality, Risk
from narrowcast.measure.readings import (
    ESTIMATE_SAMPLES,
    FEWEST_TO_TELL,
    MOST_SAMPLES,
    QUICK_SAMPLES,
    STOPS,
    Readings,
    worst,
)
from narrowcast.measure.risks import RiskFinder
from narrowcast.progress import Progress
from narrowcast.runtimes.runner import Runner
from narrowcast.tasks.metrics import Metric
from narrowcast.tasks.output_kind import EXPECTED, LOSS, OUTPUT_ERROR, worst_ratio

Evaluate = Callable[[Runner], float]

_FEW_ANSWERS = 13


class Evaluator:
    def __init__(
        self,
        comparison: Comparison,
        budget: Budget,
        evaluate: Evaluate | None,
        higher_is_better: bool,
        metric: Metric | None,
        progress: Progress,
    ) -> None:
        self.comparison, self.budget, self.evaluate = comparison, budget, evaluate
        self._higher_is_better, self.metric, self._progress = higher_is_better, metric, progress
        self._samples, self._readings = comparison.samples, Readings(comparison, progress)
        self.baseline: float | None = None
        self._most_samples, self._forecast_samples = MOST_SAMPLES, ESTIMATE_SAMPLES
        self.fed_rows: set[bytes] = set()
        """The digests of those that `evaluate` gave the float model."""

    def limit_samples(self, affordable: float) -> None:
        """To about so many for a score. Fewer widen its interval, so the search gets more careful."""
        self._most_samples = int(np.clip(affordable, STOPS[1], MOST_SAMPLES))
        self._forecast_samples = int(np.clip(affordable / 4, 2 * QUICK_SAMPLES, ESTIMATE_SAMPLES))

    def label_free(self) -> Evaluator:
        """One that holds the distance from the float model to the same budget."""
        if not (self.evaluate or self.metric):
            return self
        share = Budget(self.budget.amount / self._full_scale, relative=True)
        return Evaluator(self.comparison, share, None, True, None, self._progress)

    @property
    def _full_scale(self) -> float:
        """What an absolute budget is a share of. A small error rate says nothing of that: it runs up to 1, or 100."""
        score = 0.0 if self.budget.relative else abs(self.baseline or 0.0)
        rises = self.metric.higher_is_better if self.metric else self._higher_is_better
        return 1.0 if score <= 1 else score if rises else max(score, 100.0)

    def guarded(self, quality: Quality) -> Quality:
        """For a saved result whose label-free loss had to be in budget too."""
        if self.label_free() is self or quality.distance is None:
            return quality
        risk = Risk("by the label-free loss", quality.distance.value * self._full_scale, ())
        return replace(quality, risks=[*quality.risks, risk])

    def score_float(self, runner: Runner, inputs: Sequence[str] = ()) -> float:
        """With the names of the model's `inputs`, the rows that are fed are noted."""
        try:
            watched = FedRows(runner, inputs, self.fed_rows) if inputs else runner
            self.baseline = self.evaluated(watched, "the float model")
        except TrialError as error:
            raise EvaluatorError(f"evaluate gave the float model a feed that it cannot run: {error}") from error
        if self.baseline == 0 and self.budget.relative:
            raise EvaluatorError(
                f"evaluate gives the float model 0, so a budget of {self.budget} of it means nothing. "
                "Give an absolute budget, such as 0.005."
            )
        return self.baseline

    def output_error(self, candidate: Candidate) -> float:
        """A quick label-free look, always on the same samples, so that candidates can be compared."""
        indices = _unseen(self._samples.search, candidate)[:QUICK_SAMPLES]
        results = self._readings.read(candidate, indices, "Comparing with the float model")
        return worst(results, OUTPUT_ERROR)

    def measure(self, candidate: Candidate, passes: Callable[[Quality], bool] | None = None) -> Quality:
        """On the search's samples. Its risks are dear to find, so only a quality that `passes` without them has any."""
        search = _unseen(self._samples.search, candidate)
        quality, results = self._measure_until_clear(candidate, search)
        return self._risks.with_risks(candidate, quality, search, results) if passes and passes(quality) else quality

    @property
    def _risks(self) -> RiskFinder:
        return RiskFinder(self._readings, self.budget, self.metric, self.evaluate is not None, self.baseline)

    def _measure_until_clear(self, candidate: Candidate, search: Sequence[int]) -> tuple[Quality, list[SampleResult]]:
        """It stops as soon as the interval lies clearly on one side of the budget."""
        stage = f"Measuring {candidate.name}"
        if self.evaluate:
            count = self._forecast_samples if self.comparison.criteria.is_answer.any() else QUICK_SAMPLES
            results = self._readings.read_in_parts(candidate, search[:count], stage)
            return self._by_evaluator(candidate, results, is_final=False), results
        indices, results, amount = search[: self._most_samples], list[SampleResult](), self.budget.amount
        for stop in STOPS:
            results += self._readings.read(candidate, indices[len(results) : stop], stage)
            quality = self._from_results(candidate, results)
            low, high = quality.loss.interval or (quality.loss.value, math.inf)
            # A fitted trial's figure steers the next step, so it needs more samples than a yes or a no would.
            fails = low > amount and (stop > QUICK_SAMPLES or not candidate.fit)
            passes = high <= amount and stop > (128 if candidate.fit else QUICK_SAMPLES)
            if len(results) == len(indices) or fails or passes:
                break
        return quality, results

    def final_check(self, candidate: Candidate) -> Quality:
        """On samples that the search did not use, if there are any."""
        indices = _unseen(self._samples.held_out or self._samples.search, candidate)
        indices = indices[: self._forecast_samples if self.evaluate else self._most_samples]
        quality = self.check(candidate, indices, "Final check")
        if candidate.fit is None or quality.expected is None:
            return quality
        # The fit took many of the search's samples, so the forecast rests on all that it did not see.
        parts = _unseen(self._samples.search, candidate)[:ESTIMATE_SAMPLES], indices
        results = [result for part in parts for result in self._readings.read_in_parts(candidate, part, "Final check")]
        return replace(quality, expected=self._quality(candidate, results).expected)

    def check(self, candidate: Candidate, indices: Sequence[int], stage: str) -> Quality:
        """On every one of these samples."""
        results = self._readings.read_in_parts(candidate, indices, stage)
        return self._risks.with_risks(candidate, self._quality(candidate, results), indices, results)

    def _quality(self, candidate: Candidate, results: list[SampleResult]) -> Quality:
        if self.evaluate:
            return self._by_evaluator(candidate, results, is_final=True)
        return self._from_results(candidate, results)

    def tells(self, loss: Estimate) -> bool:
        """Whether the samples show, and do not only suggest, that the loss is within the budget."""
        return (
            loss.interval is not None
            and loss.interval[1] <= self.budget.amount
            and (loss.samples or 0) >= FEWEST_TO_TELL
        )

    def _by_evaluator(self, candidate: Candidate, results: list[SampleResult], is_final: bool) -> Quality:
        """The final check is a call of its own."""
        assert self.baseline is not None
        stacker = self._samples.stacker if candidate.mixes_rows else None

        def measure() -> float:
            with candidate.running() as runner:
                return self.evaluated(InBatch(runner, stacker) if stacker else runner, candidate.name)

        score = candidate.score([self.baseline, is_final, *([stacker.rows] if stacker else [])], measure)
        distance, classes = self._distance(results, LOSS), self.comparison.criteria.is_answer
        loss = self.budget.loss(score, self.baseline, self._higher_is_better)
        # A share of the right answers says nothing of an absolute budget on an unknown scale.
        can_estimate = classes.any() and self.budget.relative
        expected = None
        if can_estimate:
            forecast = self._distance(results, EXPECTED, classes).times(self._sharpness)
            expected = self._on_fresh(forecast, candidate, results)
        measured = Estimate(loss if math.isfinite(distance.value) else math.inf)
        return Quality(measured, score, distance, expected, self.baseline)

    @cached_property
    def _sharpness(self) -> float:
        """How much more a changed answer costs than the float model's probabilities say.

        `evaluate` shows no labels. But a model that is right more often than it is sure has more to lose at a near
        miss, and one that is too sure has less.
        """
        if not (self._higher_is_better and self.baseline and 0 < self.baseline <= 100):
            return 1.0
        wrong = 1 - self.baseline / (1 if self.baseline <= 1 else 100)
        unsure = 1 - self.comparison.confidence(self._samples.search[: self._forecast_samples])
        return 1.0 if math.isnan(unsure) else float(np.clip((unsure / max(wrong, 1e-3)) ** 3, 0.5, 8))

    def evaluated(self, runner: Runner, name: str) -> float:
        assert self.evaluate is not None
        with self._progress.stage(f"Evaluating {name}"):
            try:
                returned = self.evaluate(runner)
            except TrialError:
                raise
            except Exception as error:
                raise EvaluatorError(f"evaluate raised {type(error).__name__} on {name}: {brief(error)}") from error
        try:
            score = math.nan if isinstance(returned, str) else float(returned)
        except (TypeError, ValueError):
            score = None
        if score is None or not math.isfinite(score):
            shown = "NaN" if isinstance(returned, float | np.floating) and math.isnan(returned) else f"{returned!r:.80}"
            raise EvaluatorError(f"evaluate returned {shown} for {name}. It must return one finite number.")
        return score

    def _distance(self, results: list[SampleResult], measure: int, parts: np.ndarray | None = None) -> Estimate:
        """Of the worst of `parts`, or of all."""
        terms = np.stack([result.terms[measure] for result in results])
        is_answer, is_channel = self.comparison.criteria.is_answer, self.comparison.criteria.is_channel
        if parts is not None:
            terms, is_answer, is_channel = terms[:, parts], is_answer[parts], is_channel[parts]
        # One changed answer costs about half of a sample's share.
        answers = terms[:, is_answer, 1].sum(axis=0)
        unseen = 0.5 / max(answers.min(), len(terms)) if answers.size and measure == LOSS else 0.0
        # There may be thousands of channels, and their allowance is already their room for noise.
        channels, whole = terms[:, is_channel], terms[:, ~is_channel]
        least = worst_ratio(channels) if channels.size else 0.0
        estimate = bootstrap(whole, lambda rows: max(worst_ratio(rows), least), unseen)
        interval = estimate.interval and (max(estimate.interval[0], 0.0), estimate.interval[1])
        return Estimate(estimate.value, interval, estimate.samples)

    def _from_results(self, candidate: Candidate, results: list[SampleResult]) -> Quality:
        distance, metric, share = self._distance(results, LOSS), self.metric, candidate.unseen_share
        if metric is None or not math.isfinite(distance.value):
            expected = self._distance(results, EXPECTED)
            distance = _with_tail(distance, expected, share)
            if metric is None:
                return Quality(distance, None, distance, self._on_fresh(expected, candidate, results))
        tallies = np.stack([result.tallies for result in results if result.tallies is not None])

        def loss(own: float, other: float) -> float:
            return self.budget.loss(other, own, metric.higher_is_better) if math.isfinite(other) else math.inf

        own, score = map(metric.score_all, tallies.swapaxes(0, 1))
        if self.baseline is None:
            metric.check_float_score(own)
        self.baseline = own
        if not math.isfinite(distance.value):
            return Quality(distance, score, distance, None, own)
        one_answer = 1 / len(tallies) / (max(own, 1e-9) if self.budget.relative else 1)
        unseen = one_answer if metric.counts_answers else 0.0
        measured = bootstrap(tallies, lambda rows: loss(*map(metric.score_all, rows.swapaxes(0, 1))), unseen)
        rows = metric.forecast.rows(np.stack([result.evidence for result in results if result.evidence is not None]))

        def estimated(picks: np.ndarray) -> float:
            baseline = metric.score_all(tallies[picks, 0]) if metric.adds_up else own
            return loss(baseline, metric.forecast.score(baseline, rows[picks]))

        expected = bootstrap(np.arange(len(rows)), estimated)
        fresh = self._on_fresh(expected, candidate, results)
        return Quality(_with_tail(measured, expected, share), score, distance, fresh, own)

    def _on_fresh(self, expected: Estimate, candidate: Candidate, results: list[SampleResult]) -> Estimate:
        """With the loss from rare values, and a wider interval where the answers are so few that none may be close."""
        expected, classes = expected.times(1 + candidate.unseen_share), self.comparison.criteria.is_answer
        if expected.interval is None or not classes.any():
            return expected
        answers = max(sum(result.terms[LOSS][classes, 1].min() for result in results), len(results))
        low, high = expected.interval
        # What a tie costs: with labels, the chance that it flips; without, that times the gap for three.
        output_error = worst(results, OUTPUT_ERROR, classes)
        flips = self.budget.of_share(0.4 * math.sqrt(output_error), self.baseline)
        tie = flips if self.metric or self.evaluate else 1.5 * output_error
        high *= 1 + min((_FEW_ANSWERS / answers) ** 2, 1)
        return replace(expected, interval=(low, math.hypot(high, tie / max(answers, _FEW_ANSWERS))))


def _unseen(indices: Sequence[int], candidate: Candidate) -> Sequence[int]:
    return [index for index in indices if index not in candidate.fit.samples] if candidate.fit else indices


def _with_tail(measured: Estimate, expected: Estimate, share: float) -> Estimate:
    """No resample can show the loss from values that no sample had."""
    if measured.interval is None or expected.interval is None:
        return measured
    low, high = measured.interval
    return replace(measured, interval=(low, high + share * expected.interval[1]))

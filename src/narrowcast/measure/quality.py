"""What a candidate loses: by the user's evaluator, by a named metric, or by its distance from the float model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Protocol

import numpy as np

from narrowcast.errors import EvaluatorError, TrialError, brief
from narrowcast.measure.comparison import Comparison, Reading
from narrowcast.measure.distances import DRIFT, EXPECTED, LOSS, worst_ratio
from narrowcast.measure.estimate import Estimate, bootstrap
from narrowcast.measure.metrics import Metric
from narrowcast.plan.budget import Budget
from narrowcast.progress import Progress
from narrowcast.targets.runner import Runner

Evaluate = Callable[[Runner], float]

_GLANCE_SAMPLES = 48
_FORETELLING_SAMPLES = 128
_MOST_SAMPLES = 1024
_FEWEST_TO_TELL = 20


@dataclass(frozen=True)
class Quality:
    loss: Estimate
    """In the budget's terms."""
    score: float | None
    distance: Estimate | None
    expected: float = 0.0
    """The share of right answers that the changes in class scores foretell to be lost; 0 if the model has none."""
    float_score: float | None = None
    """On the same samples as `score`."""


class Subject(Protocol):
    """A candidate to be judged. It may answer with what `measure` gave for the same key before.

    What it remembers is raw, so it holds for any budget.
    """

    name: str

    def running(self) -> AbstractContextManager[Runner]: ...

    def readings(self, key: object, measure: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]: ...

    def score(self, key: object, measure: Callable[[], float]) -> float: ...


class Judge:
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
        self._higher_is_better, self._metric, self._progress = higher_is_better, metric, progress
        self._samples = comparison.samples
        self.baseline: float | None = None

    def score_float(self, runner: Runner) -> float:
        try:
            self.baseline = self._evaluated(runner, "the float model")
        except TrialError as error:
            raise EvaluatorError(f"evaluate gave the float model a feed that it cannot run: {error}") from error
        if self.baseline == 0 and self.budget.relative:
            raise EvaluatorError(
                f"evaluate gives the float model 0, so a budget of {self.budget} of it means nothing. "
                "Give an absolute budget, such as 0.005."
            )
        return self.baseline

    def drift(self, subject: Subject) -> float:
        """A quick label-free look, always on the same samples, so that candidates can be compared."""
        readings = self._read(subject, self._samples.search[:_GLANCE_SAMPLES], "Comparing with the float model")
        return worst_ratio(np.stack([reading.terms[DRIFT] for reading in readings]))

    def measure(self, subject: Subject) -> Quality:
        """On the search's samples. It stops as soon as the interval lies clearly on one side of the budget."""
        if self.evaluate:
            quality = self._by_evaluator(subject, None)
            if not self._class_parts().any():
                return quality
            readings = self._read(subject, self._samples.search[:_FORETELLING_SAMPLES], f"Measuring {subject.name}")
            return replace(quality, expected=self._expected(readings))
        indices, readings, amount = self._samples.search[:_MOST_SAMPLES], list[Reading](), self.budget.amount
        for stop in (_GLANCE_SAMPLES, 128, 256, _MOST_SAMPLES):
            readings += self._read(subject, indices[len(readings) : stop], f"Measuring {subject.name}")
            quality = self._from_readings(readings)
            low, high = quality.loss.interval or (quality.loss.value, math.inf)
            if len(readings) == len(indices) or low > amount or (high <= amount and len(readings) > _GLANCE_SAMPLES):
                break
        return quality

    def final_check(self, subject: Subject) -> Quality:
        """On samples that the search did not use, if there are any."""
        indices = (self._samples.held_out or self._samples.search)[:_MOST_SAMPLES]
        if self.evaluate:
            return self._by_evaluator(
                subject, self._distance(self._read(subject, indices[:_GLANCE_SAMPLES], "Final check"))
            )
        return self._from_readings(self._read(subject, indices, "Final check"))

    def in_budget_terms(self, share: float) -> float:
        """A share of the right answers, as a loss. It says nothing of an absolute budget on an unknown scale."""
        if self.budget.relative or not (self.evaluate or self._metric):
            return share
        return share * self.baseline if self._metric and self._metric.counts_answers and self.baseline else 0.0

    def tells(self, loss: Estimate) -> bool:
        """Whether the samples show, and do not only suggest, that the loss is within the budget."""
        return (
            loss.interval is not None
            and loss.interval[1] <= self.budget.amount
            and (loss.samples or 0) >= _FEWEST_TO_TELL
        )

    def _read(self, subject: Subject, indices: Sequence[int], description: str) -> list[Reading]:
        def measure() -> dict[str, np.ndarray]:
            self.comparison.prepare(indices)
            readings = []
            with self._progress.stage(description, len(indices)) as advance, subject.running() as runner:
                for reading in runner._map(partial(self.comparison.read, runner), indices):
                    readings.append(reading)
                    advance()
            tallies = [reading.tallies for reading in readings if reading.tallies is not None]
            return {"terms": np.stack([reading.terms for reading in readings]), "tallies": np.array(tallies)}

        arrays = subject.readings(list(indices), measure)
        return [Reading(*pair) for pair in zip_longest(arrays["terms"], arrays["tallies"])]

    def _by_evaluator(self, subject: Subject, distance: Estimate | None) -> Quality:
        """`distance` is given for the final check, which is a call of its own."""
        assert self.baseline is not None

        def measure() -> float:
            with subject.running() as runner:
                return self._evaluated(runner, subject.name)

        score = subject.score([self.baseline, distance is not None], measure)
        loss = self.budget.loss(score, self.baseline, self._higher_is_better)
        sound = distance is None or math.isfinite(distance.value)
        return Quality(Estimate(loss if sound else math.inf), score, distance, float_score=self.baseline)

    def _evaluated(self, runner: Runner, name: str) -> float:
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

    def _class_parts(self) -> np.ndarray:
        gauges = self.comparison.gauges
        return np.repeat([gauge.kind == "classes" for gauge in gauges], [gauge.part_count for gauge in gauges])

    def _expected(self, readings: list[Reading]) -> float:
        terms = np.stack([reading.terms[EXPECTED] for reading in readings])[:, self._class_parts()]
        return worst_ratio(terms) if terms.size else 0.0

    def _distance(self, readings: list[Reading]) -> Estimate:
        terms = np.stack([reading.terms[LOSS] for reading in readings])
        # One changed answer costs about half of a sample's share.
        answers = terms[:, self._class_parts(), 1].sum(axis=0)
        estimate = bootstrap(terms, worst_ratio, unseen=0.5 / max(answers.min(), len(terms)) if answers.size else 0.0)
        interval = estimate.interval and (max(estimate.interval[0], 0.0), estimate.interval[1])
        return Estimate(estimate.value, interval, estimate.samples)

    def _from_readings(self, readings: list[Reading]) -> Quality:
        distance, metric = self._distance(readings), self._metric
        if metric is None:
            return Quality(distance, None, distance, self._expected(readings))
        tallies = np.stack([reading.tallies for reading in readings if reading.tallies is not None])

        def loss(rows: np.ndarray) -> float:
            own, other = map(metric.score, rows.sum(axis=0))
            return self.budget.loss(other, own, metric.higher_is_better) if math.isfinite(other) else math.inf

        self.baseline, score = map(metric.score, tallies.sum(axis=0))
        one_answer = 1 / len(tallies) / (max(self.baseline, 1e-9) if self.budget.relative else 1)
        estimate = bootstrap(tallies, loss, unseen=one_answer if metric.counts_answers else 0.0)
        measured = estimate if math.isfinite(distance.value) else distance
        return Quality(measured, score, distance, self._expected(readings), self.baseline)

"""Losses that a score on the user's samples cannot show: on a slice, in an unread output, or at another shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from narrowcast.data.samples import Probe
from narrowcast.measure.budget import Budget
from narrowcast.measure.comparison import Comparison, SampleResult
from narrowcast.measure.quality import Candidate, Quality, Risk
from narrowcast.measure.readings import FEWEST_TO_TELL, QUICK_SAMPLES, Readings, worst
from narrowcast.measure.slices import Slice, SliceLoss, measure_slices
from narrowcast.tasks.metrics import Metric
from narrowcast.tasks.output_kind import EXPECTED, LOSS, OUTPUT_ERROR, worst_ratio

_DRIFT_ALLOWANCE = 3.0
"""On data of another kind, a fitted model may lose this many times the budget."""
_SAME_DISTANCE = 1.5
"""Distances within this ratio are taken to cost the same by `evaluate`."""
_RUINED = 0.5
"""No score of the user's excuses this distance in an output that it may not read."""


@dataclass(frozen=True)
class RiskFinder:
    readings: Readings
    budget: Budget
    metric: Metric | None
    has_evaluate: bool
    baseline: float | None

    @property
    def comparison(self) -> Comparison:
        return self.readings.comparison

    def _slice_loss(self, results: list[SampleResult]) -> SliceLoss:
        metric, budget = self.metric, self.budget
        if metric is None or not metric.fits_slices:
            terms = np.stack([result.terms[LOSS][~self.comparison.criteria.is_channel] for result in results])
            stands_in = bool(metric or self.has_evaluate)
            share = budget.amount / self._in_budget_terms(1.0) if stands_in else budget.amount
            one_answer = 0.5 if self.comparison.criteria.is_answer.any() else 0.0
            return SliceLoss(terms, lambda total: worst_ratio(total[None]), one_answer, share, True, stands_in)
        overall = abs(self.baseline or 0.0) or 1.0

        def loss(total: np.ndarray) -> float:
            own, other = map(metric.score, total)
            fall = own - other if metric.higher_is_better else other - own
            return fall / (abs(own) or overall) if budget.relative else fall  # the float model may score 0 on a slice

        tallies = np.stack([result.tallies for result in results if result.tallies is not None])
        one_answer = (1 / overall if budget.relative else 1.0) if metric.counts_answers else 0.0
        return SliceLoss(tallies, loss, one_answer, budget.amount, False)

    def with_risks(
        self, candidate: Candidate, quality: Quality, indices: Sequence[int], results: list[SampleResult]
    ) -> Quality:
        """`results` are those of the first `indices`. The probes are spared a candidate that has already failed."""
        if not math.isfinite(quality.loss.value):
            return quality
        classes, lengths = np.stack([result.traits for result in results]).T
        slices = measure_slices(indices[: len(results)], classes, lengths, self._slice_loss(results))
        risks = [self._slice_risk(part) for part in slices if part.ruined]
        if quality.loss.value > self.budget.amount:
            return replace(quality, risks=risks, slices=slices)
        indices = indices[:QUICK_SAMPLES]
        usual = self.readings.read(candidate, indices, "Comparing with the float model")
        if self.has_evaluate and (distance := worst(usual, LOSS)) > _RUINED:
            risks.append(Risk("in a part of its outputs", self._in_budget_terms(distance), indices))
        unscored = ~self.comparison.criteria.is_scored
        if self.metric and unscored.any():
            loss = self._in_budget_terms(worst(usual, EXPECTED, unscored))
            risks.append(Risk("in the outputs that the metric does not read", loss, indices))
        probes = self._probes_for(candidate)
        ahead = [index for probe in probes for index in probe.checks]
        for probe in probes:
            probed = self.readings.read(candidate, probe.checks, f"Checking {candidate.name} {probe.what}", ahead)
            margin = probe.margin / (_DRIFT_ALLOWANCE if candidate.fit and probe.drifts else 1)
            loss = self._probed_loss(quality, usual, probed, margin)
            if candidate.fit and probe.drifts and quality.expected and len(probed) < FEWEST_TO_TELL:
                # One changed answer among so few is chance, so the output error must have grown to match.
                growth = worst(probed, OUTPUT_ERROR) / max(worst(results, OUTPUT_ERROR), 1e-30)
                loss = min(loss, margin * quality.expected.value * growth) if math.isfinite(loss) else loss
            risks.append(Risk(probe.what, loss, probe.checks, probe.is_long))
        return replace(quality, risks=risks, slices=slices)

    def _probes_for(self, candidate: Candidate) -> list[Probe]:
        """Drift is for the label-free check to judge, and a trusted fit is spared it."""
        probes, drift = self.comparison.samples.probes, self.comparison.samples.drift
        if candidate.fit is None:
            return probes
        if candidate.fit.trusted or self.has_evaluate or self.metric:
            return [probe for probe in probes if not probe.drifts]
        return [*probes, drift] if drift else probes

    def _slice_risk(self, part: Slice) -> Risk:
        """It is as many times over the budget as the slice is over its limit."""
        loss = self.budget.amount * part.loss.value / part.limit if self.budget.amount else part.loss.value
        return Risk(f"on {part.name}", loss, part.samples)

    def _probed_loss(
        self, quality: Quality, usual: list[SampleResult], probed: list[SampleResult], margin: float
    ) -> float:
        """A probe has no labels, and few samples. So a score is taken to suffer as much more as the distance grows."""
        whole, probed = (
            ~self.comparison.criteria.is_channel,
            _without_closest_call(probed, self.comparison.criteria.is_answer),
        )
        distance, first = worst(probed, EXPECTED), self.comparison.criteria.is_scored
        if not math.isfinite(distance) or not (self.has_evaluate or self.metric):
            return margin * distance

        def growth(parts: np.ndarray) -> float:
            return worst(probed, OUTPUT_ERROR, parts) / max(worst(usual, OUTPUT_ERROR, parts), 1e-30)

        if self.has_evaluate:
            return min(self._in_budget_terms(distance), self.budget.amount * growth(whole) / _SAME_DISTANCE)
        assert quality.expected is not None
        others = self._in_budget_terms(worst(probed, EXPECTED, ~first))
        return max(quality.expected.value * growth(first & whole), others)

    def _in_budget_terms(self, share: float) -> float:
        return self.budget.of_share(share, self.baseline)


def _without_closest_call(results: list[SampleResult], classes: np.ndarray) -> list[SampleResult]:
    """Joined texts can contradict themselves, and one such tie among a few answers says nothing of the model."""
    is_sound = math.isfinite(worst(results, EXPECTED))
    if len(results) < 4 or not (classes.any() and is_sound) or results[0].terms[LOSS][classes, 1].max() > 1:
        return results
    return sorted(results, key=lambda result: worst([result], EXPECTED, classes))[:-1]

"""What to do next, where a search gained nothing or could not be sure."""

from __future__ import annotations

import math

from narrowcast.measure.budget import Budget
from narrowcast.report.terminal import loss_text
from narrowcast.search.objective import Objective
from narrowcast.search.outcome import Outcome
from narrowcast.search.trial import Trial
from narrowcast.store.report import QualityRecord
from narrowcast.tasks.registry import METRICS

_FEWEST_SAMPLES, _MOST_SAMPLES = 100, 20_000


def advise(
    outcome: Outcome, miss: Trial | None, quality: QualityRecord, budget: Budget, objective: Objective, synthetic: bool
) -> list[str]:
    """`miss` is the quantized trial that came closest."""
    if synthetic:
        return ["Run it again with --data set to a few hundred real inputs."]
    metric = METRICS.get(quality.method or "")
    if metric and quality.float_score is not None and metric.is_useless(quality.float_score):
        return ["The float model itself gets next to nothing right. Check how the labels number the classes."]
    if outcome.winner.quantized or outcome.winner.fit or outcome.ending == "replayed":
        return _more_samples(quality, budget)
    if outcome.ending in ("interrupted", "unprepared"):  # the command and the warnings say what to do
        return []
    if outcome.ending == "out of time":
        return ["Run it again with a longer --time-limit, or none. With the same workdir, it goes on where it stopped."]
    if not outcome.layers:
        return ["`narrowcast inspect` lists the model's ops. Only matmuls, convolutions, RNNs and tables can gain."]
    if miss and objective.cost(miss) >= objective.cost(outcome.winner):
        miss = None  # no budget would make it win
    if miss and miss.risk and miss.risk.on_long_inputs:
        return ["If your inputs are never that long, give their limit with --max-length. Or raise --budget."]
    if miss and miss.loss and miss.status == "too close":
        return ["The nearest miss may be in budget, but these samples cannot show it. Give more, or a larger --budget."]
    if miss and miss.loss and miss.status in ("over budget", "failed final check"):
        steps = []
        if budget.amount < miss.loss.value < math.inf:
            steps.append(f"If you can afford it, give a --budget above {loss_text(miss.loss.value, budget.relative)}.")
        if quality.method == "distance":
            steps.append("With labels and --metric, only changes that make an answer worse count as a loss.")
        return [*steps, "If you do not use every output, name those that you do with --outputs."][:2]
    if objective.for_size:
        return []
    return ["If you serve batches, time those with --batch. For a smaller file, give --objective size."]


def _more_samples(quality: QualityRecord, budget: Budget) -> list[str]:
    loss = quality.loss
    if quality.certain or not quality.in_budget or quality.method == "evaluate" or loss is None:
        return []
    count = "a few hundred"
    if loss.samples and loss.value is not None and loss.high is not None and loss.value < budget.amount:
        # An interval narrows with the root of the number of samples.
        needed = max(loss.samples * ((loss.high - loss.value) / (budget.amount - loss.value)) ** 2, _FEWEST_SAMPLES)
        count = f"roughly {float(f'{needed:.1g}'):,.0f}" if needed < _MOST_SAMPLES else "many thousands of"
    return [f"To be sure of the loss, run `narrowcast check` on the result, with {count} new samples as --data."]

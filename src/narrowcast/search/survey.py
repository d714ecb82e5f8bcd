"""Each layer's sensitivity, for the report of a search that had no need to rank its layers."""

from __future__ import annotations

from functools import partial

import numpy as np

from narrowcast.measure.comparison import Comparison
from narrowcast.progress import OutOfTime
from narrowcast.search.bench import Bench
from narrowcast.search.outcome import Outcome
from narrowcast.search.sensitivity import Sensitivity, group_layers, measure_harms, rounded_to
from narrowcast.targets.target import Target

_MOST_SAMPLES = 8
# A slow model gets this many calls instead of the seconds. Scoring one candidate takes more.
_SECONDS, _FEWEST_CALLS = 1.5, 80
_SHARE_OF_LIMIT = 0.04


def survey(
    analyst: Target, sample_seconds: float, outcome: Outcome, bench: Bench, comparison: Comparison
) -> Sensitivity | None:
    """Of the result's plan or, if that lowers no single layer, of the candidate that lowers most. None if none does."""
    plans = [trial.plan for trial in bench.trials if trial.status != "failed"]
    plan = max(plans, key=lambda plan: len(plan.raisable_layers), default=outcome.winner.plan)
    plan = outcome.winner.plan if outcome.winner.plan.raisable_layers else plan
    lowered, clock = plan.raisable_layers, bench.clock
    if not (layers := [layer for layer in outcome.layers if layer.name in lowered]):
        return None
    seconds = clock.allowance(max(_SECONDS, _FEWEST_CALLS * sample_seconds), _SHARE_OF_LIMIT)
    # Building the model cannot be cut short, so it needs as much time in hand as a candidate took on average.
    if clock.remaining < seconds + clock.elapsed / len(bench.trials):
        raise OutOfTime
    calls = seconds / sample_seconds
    groups = [tuple(layer.name for layer in group) for group in group_layers(layers, max(int(calls), 2))]
    indices = comparison.samples.search[: int(np.clip(calls / len(groups), 1, _MOST_SAMPLES))]
    opener = partial(bench.open_file, analyst)
    harms = measure_harms(bench, plan, outcome.statistics, groups, comparison, indices, opener)
    return Sensitivity(dict(zip(groups, harms, strict=True)), rounded_to(plan), len(indices))

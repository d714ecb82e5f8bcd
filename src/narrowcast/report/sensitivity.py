"""Each layer's sensitivity, for the report of a search that had no need to rank its layers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from narrowcast.measure.comparison import Comparison
from narrowcast.progress import OutOfTime
from narrowcast.runtimes.target import Target
from narrowcast.search.outcome import Outcome
from narrowcast.search.sensitivity import Sensitivity, group_layers, measure_sensitivities, rounded_to
from narrowcast.search.testbed import Testbed

_MOST_SAMPLES = 8
# A slow model gets this many calls instead of the seconds. Scoring one candidate takes more.
_SECONDS, _FEWEST_CALLS = 1.5, 80
_SHARE_OF_LIMIT = 0.04


def rank_layers(
    analyst: Target, sample_seconds: float, outcome: Outcome, testbed: Testbed, comparison: Comparison
) -> Sensitivity | None:
    """Of the result's plan or, if that quantizes no layer, of the candidate that quantizes most."""
    plans = [trial.plan for trial in testbed.trials if trial.status != "failed"]
    plan = max(plans, key=lambda plan: len(plan.widenable_layers), default=outcome.winner.plan)
    plan = outcome.winner.plan if outcome.winner.plan.widenable_layers else plan
    plan = replace(plan, cuts=(), merges=(), hard_swishes=())  # layers are tried in the whole float model
    quantized, clock = plan.widenable_layers, testbed.context.clock
    if not (layers := [layer for layer in outcome.layers if layer.name in quantized]):
        return None
    seconds = clock.allowance(max(_SECONDS, _FEWEST_CALLS * sample_seconds), _SHARE_OF_LIMIT)
    # Building the model cannot be cut short, so it needs as much time in hand as a candidate took on average.
    if clock.remaining < seconds + clock.elapsed / len(testbed.trials):
        raise OutOfTime
    calls = seconds / sample_seconds
    groups = [tuple(layer.name for layer in group) for group in group_layers(layers, max(int(calls), 2))]
    indices = comparison.samples.search[: int(np.clip(calls / len(groups), 1, _MOST_SAMPLES))]
    opener = partial(testbed.open_file, analyst)
    sensitivities = measure_sensitivities(testbed, plan, groups, comparison, indices, opener)
    return Sensitivity(dict(zip(groups, sensitivities, strict=True)), rounded_to(plan), len(indices))

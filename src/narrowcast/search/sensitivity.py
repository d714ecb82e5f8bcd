"""Which layers buy the most quality for what it costs to keep them in a wider format."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.formats.format import Format
from narrowcast.measure.comparison import Comparison
from narrowcast.quantization.layer import INPUT, Layer
from narrowcast.quantization.network import SWITCH
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.statistics import Observation
from narrowcast.runtimes.runner import Runner
from narrowcast.search.objective import Objective
from narrowcast.search.testbed import Testbed
from narrowcast.tasks.output_kind import EXPECTED, OUTPUT_ERROR, worst_ratio

_MOST_GROUPS = 200


@dataclass(frozen=True)
class Unit:
    """Layers that fall back together, because they read one tensor or form one attention."""

    layers: tuple[str, ...]
    sensitivity: float
    """How far the outputs move when these layers alone are quantized."""
    cost: float
    """This unit's share of what quantizing saves."""


@dataclass(frozen=True)
class Sensitivity:
    sensitivities: Mapping[tuple[str, ...], float]
    """How far the outputs move when one group of layers alone is quantized."""
    formats: Sequence[Format]
    """What they were quantized to."""
    samples: int


def rounded_to(plan: Plan) -> list[Format]:
    return [format for format in plan.formats if format.is_scaled] or plan.formats


def group_layers(layers: Sequence[Layer], most: int = _MOST_GROUPS) -> list[list[Layer]]:
    groups: dict[Hashable, list[Layer]] = defaultdict(list)
    attention: Hashable = "attention"
    for layer in layers:
        groups[key := layer.type.group_key(layer, attention)].append(layer)
        attention = key if layer.type.in_attention else attention
    found = list(groups.values())
    # Each group costs a run of the whole model, so ranking them one by one would grow with the square of its size.
    step = max(math.ceil(len(found) / min(most, _MOST_GROUPS)), 1)
    return [[layer for group in found[start : start + step] for layer in group] for start in range(0, len(found), step)]


def costs(
    groups: Sequence[Sequence[Layer]], observations: Mapping[str, Observation], objective: Objective
) -> np.ndarray:
    """Each group's share of what quantizing saves, by estimate."""

    def work(layer: Layer) -> float:
        seen = observations.get(layer.activations.get(INPUT, ""))  # a search among floats does not calibrate
        return objective.layer_cost(layer, seen.rows_per_call if seen else 0)

    amounts = np.array([sum(map(work, group)) for group in groups], np.float64)
    typical = np.median(amounts[amounts > 0]) if amounts.any() else 1.0
    amounts = np.where(amounts > 0, amounts, [typical * group[0].type.least_work for group in groups])
    return np.asarray(amounts / amounts.sum())


def share_of_bits(plan: Plan, layers: Sequence[Layer], observations: Mapping[str, Observation]) -> float:
    """How wide the plan's layers are, as a share of f32, each counted by its work."""
    if not layers:
        return 1.0
    widths = [min(plan.at(*site).format.bits for site in layer.sites) / 32 for layer in layers]
    return float(costs([[layer] for layer in layers], observations, Objective()) @ widths)


def typical_rows(layers: Sequence[Layer], observations: Mapping[str, Observation]) -> float:
    """How many rows a weight of a MatMul met in each call of the calibration, on average."""
    seen = [(layer, observations.get(layer.activations[INPUT])) for layer in layers if layer.type.rowwise]
    met = [(layer.weights, layer.weights * found.rows_per_call) for layer, found in seen if found]
    return sum(products for _, products in met) / sum(weights for weights, _ in met) if met else math.inf


def measure_sensitivities(
    testbed: Testbed,
    plan: Plan,
    groups: Sequence[tuple[str, ...]],
    comparison: Comparison,
    indices: Sequence[int],
    open_runner: Callable[[Path], Runner],
) -> list[float]:
    def build() -> Path:
        return testbed.network.build_switched(testbed.quantizer.calibrated(plan), groups)

    def measure() -> list[float]:
        errors, _ = measure_switched(testbed, "Ranking layers", build, len(groups), comparison, indices, open_runner)
        return list(map(float, errors))

    return testbed.journal.recall(
        "harms", [plan.to_json(), groups, list(indices), comparison.samples.conditions], measure
    )


def measure_switched(
    testbed: Testbed,
    stage: str,
    build: Callable[[], Path],
    count: int,
    comparison: Comparison,
    indices: Sequence[int],
    open_runner: Callable[[Path], Runner],
) -> tuple[np.ndarray, float]:
    """The output error at each position of a model's switch, and the loss for a unit of it.

    All are read on the same few samples, on which one position's own loss would be mostly chance.
    """
    comparison.prepare(indices)
    terms = []
    with testbed.context.progress.stage(stage, count) as advance, open_runner(file := build()) as switched:
        for group in range(count):
            run = partial(_with_switch, switched, group)
            terms.append(np.stack([comparison.read(run, index).terms for index in indices]))
            advance()
    testbed.network.discard(file)
    errors, losses = (
        np.array([min(worst_ratio(own[:, measure]), 1e6) for own in terms]) for measure in (OUTPUT_ERROR, EXPECTED)
    )
    return errors, float(losses.sum() / errors.sum()) if losses.any() and errors.any() else 1.0


def _with_switch(switched: Runner, group: int, feeds: Feeds) -> list[np.ndarray]:
    return switched({**feeds, SWITCH: np.array(group, np.int64)})


def count_to_widen(ranked: Sequence[Unit], widened: int, keep: float) -> int:
    """The shortest run of `ranked`, beyond the first `widened`, that leaves at most the share `keep` of the error."""
    left = np.cumsum([unit.sensitivity for unit in ranked][::-1])[::-1]
    if left[widened] <= 0:  # the samples show no error, so there is nothing to steer by: widen half of the rest
        return widened + max((len(ranked) - widened) // 2, 1)
    return next(
        (count for count in range(widened + 1, len(ranked)) if left[count] <= keep * left[widened]), len(ranked)
    )

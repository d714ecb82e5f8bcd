"""Making a safer plan out of one that lost too much."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

import numpy as np

from narrowcast.data.samples import call_size
from narrowcast.measure.comparison import Comparison
from narrowcast.quantization.layer import Layer
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.recipe import WIDE_GROUPS, Recipe
from narrowcast.runtimes.runner import Runner
from narrowcast.search.float_runs import FloatRuns, Savings
from narrowcast.search.objective import Objective
from narrowcast.search.sensitivity import (
    Sensitivity,
    Unit,
    costs,
    count_to_widen,
    group_layers,
    measure_sensitivities,
    rounded_to,
)
from narrowcast.search.testbed import Testbed

FAR_OVER = 3
"""With this many times the allowed loss, a plan is a poor start for a fallback."""
_MOST_SAMPLES = 32
_FEWEST_PROBES = 2  # each may be a long input, or a whole stream
_LEAST_GAIN = 0.015  # of the time; a profile's noise can show less
_TYPICAL_SAVING = 0.5  # of a float layer's time


@dataclass(frozen=True)
class Fallback:
    """A recipe's full plan, and how many of its units, most sensitive for their cost first, fall back."""

    recipe: Recipe
    whole: Plan
    widened: int = 0
    steps: int = 0
    evidence: tuple[int, ...] = ()
    """The samples on which to rank them, if not the search's own."""
    savings: Savings = field(default_factory=dict)
    """Empty unless they were measured."""


class FallbackPlanner:
    def __init__(
        self,
        testbed: Testbed,
        comparison: Comparison,
        open_runner: Callable[[Path], Runner],
        affordable_calls: float,
        objective: Objective,
    ) -> None:
        self._testbed, self._comparison, self._open = testbed, comparison, open_runner
        self._planner = testbed.quantizer.planner
        self._affordable_calls, self._objective = affordable_calls, objective
        self._sensitivities: dict[object, dict[tuple[str, ...], float]] = {}
        self._rankings: dict[Plan, Sensitivity] = {}
        self._sample_count = 0

    def ranked(self, fallback: Fallback) -> list[Unit]:
        """Each unit is measured once. The int8 recipes round a layer in much the same way, and share the figure."""
        plan, search = fallback.whole, self._comparison.samples.search
        formats = rounded_to(plan)
        unrounded = fallback.recipe.convs_as_matmuls and any(layer.gives_floats for layer in self._planner.layers)
        known = self._sensitivities.setdefault(
            (frozenset(f for f in formats if not f.is_byte_integer), unrounded, fallback.evidence), {}
        )
        groups = self._groups(plan)
        names = [tuple(layer.name for layer in group) for group in groups]
        self._sample_count = self._sample_count or int(np.clip(self._affordable_calls / len(names), 1, _MOST_SAMPLES))
        indices = self._affordable(fallback.evidence) or search[: self._sample_count]
        if missing := [group for group in names if group not in known]:
            found = measure_sensitivities(self._testbed, plan, missing, self._comparison, indices, self._open)
            known |= zip(missing, found, strict=True)
        self._rankings[plan] = Sensitivity({group: known[group] for group in names}, formats, len(indices))
        shares = costs(groups, self._planner.observations, self._objective)
        units = [Unit(group, known[group], float(share)) for group, share in zip(names, shares, strict=True)]
        if not plan.integer_layers or self._objective.for_size or not (runs := self._runs(groups)):
            return sorted(units, key=lambda unit: -unit.sensitivity / unit.cost)
        errors, estimated = np.array([unit.sensitivity for unit in units]), _TYPICAL_SAVING * shares
        if fallback.savings:
            order = list(runs.in_order(errors, _summed(groups, fallback.savings)))
        else:
            order = list(runs.in_order(errors, estimated, least=estimated / 4))
        total = sum(max(cost, 0) for _, cost in order) or 1.0
        return [
            Unit(tuple(name for index in run for name in names[index]), errors[run].sum(), max(cost, 0) / total)
            for run, cost in order
        ]

    def _affordable(self, evidence: Sequence[int]) -> Sequence[int]:
        """As many as cost what the search's own samples would. Two short pieces would rank by chance."""
        if not evidence:
            return evidence
        samples = self._comparison.samples
        size, typical = call_size(samples[evidence[0]].feeds)[0], samples.sizes[samples.median][0]
        return evidence[: int(np.clip(self._sample_count * typical / max(size, 1), _FEWEST_PROBES, _MOST_SAMPLES))]

    def _groups(self, plan: Plan) -> list[list[Layer]]:
        quantized = plan.widenable_layers
        return group_layers([layer for layer in self._planner.layers if layer.name in quantized])

    def _runs(self, groups: Sequence[Sequence[Layer]]) -> FloatRuns:
        return FloatRuns(groups, self._planner.layers, self._planner.observations)

    def faster(self, fallback: Fallback) -> Fallback | None:
        """With the layers that are slower in integers put back in float, if there are any."""
        groups = self._groups(fallback.whole)
        order = self._runs(groups).in_order(np.zeros(len(groups)), _summed(groups, fallback.savings))
        free = takewhile(lambda found: found[1] < -_LEAST_GAIN, order)
        slower = [layer.name for run, _ in free for index in run for layer in groups[index]]
        plan = fallback.whole.widen(dict.fromkeys(slower, "it is faster in float"), fallback.recipe.fallback)
        return replace(fallback, whole=plan) if slower and plan.integer_layers else None

    def sensitivity(self, fallback: Fallback | None) -> Sensitivity | None:
        """What the fallbacks have already measured of this plan, or of any if there is none."""
        for plan, found in self._rankings.items():
            if fallback is None or plan == fallback.whole:
                return found
        return None

    def safer(self, fallback: Fallback, keep: float) -> Fallback | None:
        """One that should have the share `keep` of this one's loss. None if nothing would be left in integers."""
        ranked = self.ranked(fallback)
        widened = count_to_widen(ranked, fallback.widened, keep)
        if fallback.whole.integer_layers - fallback.whole.widenable_layers:  # pinned layers stay, so all others may go
            return replace(fallback, widened=widened, steps=fallback.steps + 1) if widened > fallback.widened else None
        if widened == len(ranked) and fallback.widened < len(ranked) - 1:
            widened -= 1  # the prediction is rough, so the least sensitive unit gets its chance
        return replace(fallback, widened=widened, steps=fallback.steps + 1) if widened < len(ranked) else None

    def plan(self, fallback: Fallback) -> Plan:
        plan, ranked = fallback.whole, self.ranked(fallback)
        total = sum(unit.sensitivity for unit in ranked) or 1.0
        reasons = {
            layer: f"fell back for the budget: {unit.sensitivity / total:.1%} of the error, "
            f"about {unit.cost:.1%} of the gain"
            for unit in ranked[: fallback.widened]
            for layer in unit.layers
        }
        recipe = fallback.recipe
        if recipe.weights is None or recipe.weights.bits > 4:
            return plan.widen(reasons, recipe.fallback)
        # Eight bits take away nearly all of the error of four, for a fraction of what f32 costs.
        wider = self._planner.plan(recipe.in_format(WIDE_GROUPS), WIDE_GROUPS, self._testbed.context.clock)
        choices = tuple(
            (site, replace(wider.at(*site), reason=reasons[site.layer]) if site.layer in reasons else choice)
            for site, choice in plan.choices
        )
        return replace(plan, choices=choices)


def _summed(groups: Sequence[Sequence[Layer]], savings: Savings) -> np.ndarray:
    return np.array([sum(savings.get(layer.name, 0.0) for layer in group) for group in groups])

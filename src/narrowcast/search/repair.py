"""Making a safer plan out of one that lost too much."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from narrowcast.measure.comparison import Comparison
from narrowcast.plan.plan import Plan
from narrowcast.plan.recipe import WIDE_GROUPS, Recipe
from narrowcast.search.bench import Bench
from narrowcast.search.planner import Planner
from narrowcast.search.sensitivity import (
    Sensitivity,
    Unit,
    costs,
    group_layers,
    how_many_to_raise,
    measure_harms,
    rounded_to,
)
from narrowcast.targets.runner import Runner

_MOST_SAMPLES = 32
_MOST_PROBES = 2  # each is a long input, or a whole stream


@dataclass(frozen=True)
class Lineage:
    """A recipe's full plan, and how many of its units, most harmful for their cost first, are raised."""

    recipe: Recipe
    whole: Plan
    raised: int = 0
    steps: int = 0
    evidence: tuple[int, ...] = ()
    """The samples on which to rank them, if not the search's own."""


class Repairer:
    def __init__(
        self,
        bench: Bench,
        planner: Planner,
        comparison: Comparison,
        open_runner: Callable[[Path], Runner],
        affordable_calls: float,
        by_size: bool,
    ) -> None:
        self._bench, self._planner, self._comparison, self._open = bench, planner, comparison, open_runner
        self._affordable_calls, self._by_size = affordable_calls, by_size
        self._harms: dict[object, dict[tuple[str, ...], float]] = {}
        self._rankings: dict[Plan, Sensitivity] = {}
        self._sample_count = 0

    def ranked(self, lineage: Lineage) -> list[Unit]:
        """Each unit is measured once. The int8 recipes round a layer in much the same way, and share the figure."""
        plan, search = lineage.whole, self._comparison.samples.search
        formats = rounded_to(plan)
        known = self._harms.setdefault((frozenset(f for f in formats if not f.is_byte_integer), lineage.evidence), {})
        lowered = plan.raisable_layers
        groups = group_layers([layer for layer in self._planner.layers if layer.name in lowered])
        names = [tuple(layer.name for layer in group) for group in groups]
        self._sample_count = self._sample_count or int(np.clip(self._affordable_calls / len(names), 1, _MOST_SAMPLES))
        indices = lineage.evidence[:_MOST_PROBES] or search[: self._sample_count]
        if missing := [group for group in names if group not in known]:
            statistics = self._planner.statistics
            found = measure_harms(self._bench, plan, statistics, missing, self._comparison, indices, self._open)
            known |= zip(missing, found, strict=True)
        self._rankings[plan] = Sensitivity({group: known[group] for group in names}, formats, len(indices))
        shares = costs(groups, self._planner.observations, self._by_size)
        units = [Unit(group, known[group], float(share)) for group, share in zip(names, shares, strict=True)]
        return sorted(units, key=lambda unit: -unit.harm / unit.cost)

    def sensitivity(self, lineage: Lineage | None) -> Sensitivity | None:
        """What the repairs have already measured of this lineage, or of any if there is none."""
        for plan, found in self._rankings.items():
            if lineage is None or plan == lineage.whole:
                return found
        return None

    def safer(self, lineage: Lineage, keep: float) -> Lineage | None:
        """One that should have the share `keep` of this one's loss. None if nothing would be left in integers."""
        ranked = self.ranked(lineage)
        raised = how_many_to_raise(ranked, lineage.raised, keep)
        if lineage.whole.integer_layers - lineage.whole.raisable_layers:  # pinned layers stay, so all others may go
            return replace(lineage, raised=raised, steps=lineage.steps + 1) if raised > lineage.raised else None
        if raised == len(ranked) and lineage.raised < len(ranked) - 1:
            raised -= 1  # the prediction is rough, so the most harmless unit gets its chance
        return replace(lineage, raised=raised, steps=lineage.steps + 1) if raised < len(ranked) else None

    def plan(self, lineage: Lineage) -> Plan:
        plan, ranked = lineage.whole, self.ranked(lineage)
        total = sum(unit.harm for unit in ranked) or 1.0
        reasons = {
            layer: f"raised for the budget: {unit.harm / total:.1%} of the error, about {unit.cost:.1%} of the gain"
            for unit in ranked[: lineage.raised]
            for layer in unit.layers
        }
        recipe = lineage.recipe
        if recipe.weights is None or recipe.weights.bits > 4:
            return plan.raised(reasons, recipe.fallback)
        # Eight bits take away nearly all of the error of four, for a fraction of what f32 costs.
        wider = self._planner.plan(recipe.in_format(WIDE_GROUPS), WIDE_GROUPS, self._bench.clock)
        choices = tuple(
            (site, replace(wider.at(*site), reason=reasons[site.layer]) if site.layer in reasons else choice)
            for site, choice in plan.choices
        )
        return replace(plan, choices=choices)

"""Making a safer plan out of one that lost too much."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from narrowcast.measure.comparison import Comparison
from narrowcast.networks.network import Network
from narrowcast.plan.plan import Plan
from narrowcast.plan.recipe import Recipe
from narrowcast.progress import Progress
from narrowcast.search.planner import Planner
from narrowcast.search.sensitivity import Unit, costs, group_layers, harms, how_many_to_raise
from narrowcast.targets.runner import Runner

_MOST_SAMPLES = 32


@dataclass(frozen=True)
class Lineage:
    """A recipe's full plan, and how many of its units, most harmful for their cost first, are back in float."""

    recipe: Recipe
    whole: Plan
    raised: int = 0
    steps: int = 0


class Repairer:
    def __init__(
        self,
        network: Network,
        planner: Planner,
        comparison: Comparison,
        open_runner: Callable[[Path], Runner],
        affordable_calls: float,
        by_size: bool,
        progress: Progress,
    ) -> None:
        self._network, self._planner, self._comparison, self._open = network, planner, comparison, open_runner
        self._affordable_calls, self._by_size, self._progress = affordable_calls, by_size, progress
        self._harms: dict[tuple[str, ...], float] = {}
        self._sample_count = 0

    def ranked(self, plan: Plan) -> list[Unit]:
        """Each unit is measured once. Recipes round a layer in much the same way, so they share the figure."""
        lowered = plan.integer_layers
        groups = group_layers([layer for layer in self._planner.layers if layer.name in lowered])
        names = [tuple(layer.name for layer in group) for group in groups]
        if missing := [group for group in names if group not in self._harms]:
            self._sample_count = self._sample_count or int(
                np.clip(self._affordable_calls / len(names), 1, _MOST_SAMPLES)
            )
            indices = self._comparison.samples.search[: self._sample_count]
            self._comparison.prepare(indices)
            with self._progress.stage("Ranking layers", len(missing)) as advance:
                file = self._network.build_switched(plan, self._planner.statistics, missing)
                with self._open(file) as switched:
                    self._harms |= zip(
                        missing, harms(switched, len(missing), self._comparison, indices, advance), strict=True
                    )
            self._network.discard(file)
        shares = costs(groups, self._planner.observations, self._by_size)
        units = [Unit(group, self._harms[group], float(share)) for group, share in zip(names, shares, strict=True)]
        return sorted(units, key=lambda unit: -unit.harm / unit.cost)

    def safer(self, lineage: Lineage, keep: float) -> Lineage | None:
        """One that should have the share `keep` of this one's loss. None if nothing would be left in integers."""
        ranked = self.ranked(lineage.whole)
        raised = how_many_to_raise(ranked, lineage.raised, keep)
        if raised == len(ranked) and lineage.raised < len(ranked) - 1:
            raised -= 1  # the prediction is rough, so the most harmless unit gets its chance
        return replace(lineage, raised=raised, steps=lineage.steps + 1) if raised < len(ranked) else None

    def plan(self, lineage: Lineage) -> Plan:
        plan, ranked = lineage.whole, self.ranked(lineage.whole)
        total = sum(unit.harm for unit in ranked) or 1.0
        reasons = {
            layer: f"raised for the budget: {unit.harm / total:.1%} of the error, about {unit.cost:.1%} of the gain"
            for unit in ranked[: lineage.raised]
            for layer in unit.layers
        }
        return plan.raised(reasons, lineage.recipe.floats)

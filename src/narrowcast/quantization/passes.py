"""A rewrite of a graph, under the name that plans, traces and strategies store."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from narrowcast.quantization.plan import Plan

Condition = Callable[[Plan], object]


@dataclass(frozen=True)
class Pass:
    name: str
    """It is stored in users' files, so it never changes."""
    run: Callable[..., object]
    """Edits a model in place. It may leave new nodes out of order, and dead ones behind."""
    conditions: tuple[Condition, ...] = ()
    """It runs only for a plan that meets them all."""
    optional: bool = False
    """It runs only for a plan that names it among its rewrites."""
    reads_plan: bool = False
    """`run` takes the CalibratedPlan after the model."""
    changes_signature: bool = False
    """The shapes that it leaves on the model's inputs and outputs stand."""

    def when(self, condition: Condition) -> Pass:
        return replace(self, conditions=(*self.conditions, condition))

    def is_due(self, plan: Plan) -> bool:
        return (not self.optional or self.name in plan.rewrites) and all(holds(plan) for holds in self.conditions)


def has_groups(plan: Plan) -> bool:
    return plan.has_groups


@dataclass(frozen=True)
class PassRecord:
    name: str
    seconds: float
    nodes: int
    changes: dict[str, int]
    """How many nodes of each op type the pass added, or took away."""

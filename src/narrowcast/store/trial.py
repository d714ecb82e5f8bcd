"""A Plan on a Target, and what was measured."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

from narrowcast.measure.estimate import Estimate
from narrowcast.quantization.plan import Plan

Status = Literal[
    "chosen", "in budget", "over budget", "too close", "failed final check", "no faster", "not scored", "failed"
]


@dataclass(eq=False)
class Trial:
    name: str
    target: str
    plan: Plan
    status: Status = "not scored"
    note: str = ""
    latency: Estimate | None = None
    """Milliseconds."""
    size: int | None = None
    """Bytes."""
    loss: Estimate | None = None
    score: float | None = None
    unseen_share: float = 0.0
    """The loss to expect from values beyond the samples, as a share of the loss on values like theirs."""

    @property
    def quantized(self) -> bool:
        return self.plan.asks_for_bf16 or any(choice.format.bits < 32 for _, choice in self.plan.choices)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "target": self.target,
            "status": self.status,
            "note": self.note,
            "form": self.plan.form,
            "runtime_options": dict(self.plan.options),
            "integer_layers": len(self.plan.integer_layers),
            "latency_ms": estimate_json(self.latency),
            "size_bytes": self.size,
            "loss": estimate_json(self.loss),
            "score": self.score if self.score is not None and math.isfinite(self.score) else None,
        }


def estimate_json(estimate: Estimate | None) -> dict[str, Any] | None:
    """JSON has no infinity, so a figure without bound is null."""
    if estimate is None:
        return None
    low, high = estimate.interval or (math.nan, math.nan)
    figures = {"value": estimate.value, "low": low, "high": high}
    return {**{key: x if math.isfinite(x) else None for key, x in figures.items()}, "samples": estimate.samples}

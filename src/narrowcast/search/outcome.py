"""What a search is asked for, and what it finds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from narrowcast.measure.estimate import Estimate
from narrowcast.measure.quality import Quality
from narrowcast.quantization.layer import Layer
from narrowcast.quantization.recipe import Recipe
from narrowcast.runtimes.target import Target
from narrowcast.search.objective import Objective
from narrowcast.search.policy import Policy
from narrowcast.search.sensitivity import Sensitivity
from narrowcast.search.trial import Trial


@dataclass(frozen=True)
class Goal:
    recipes: Sequence[tuple[Target, Recipe]]
    analysis_target: Target
    """Runs the calibration and the ranking of layers."""
    objective: Objective
    policy: Policy
    synthetic: bool = False


@dataclass
class Outcome:
    baseline: Trial
    winner: Trial
    speedup: Estimate | None = None
    final: Quality | None = None
    """None if the original is kept, as it is its own reference, or if a plan was replayed without data."""
    guarded: bool = False
    """The winner is fitted, and had to keep the label-free loss in budget too."""
    unfitted: Trial | None = None
    """The best trial that is neither pruned nor merged, if the winner is."""
    layers: Sequence[Layer] = ()
    calibration_samples: int = 0
    busy: bool = False
    """The speed-up was measured on a busy machine."""
    sensitivity: Sensitivity | None = None
    ending: Literal["finished", "out of time", "interrupted", "unprepared", "replayed"] = "finished"
    warnings: list[str] = field(default_factory=list)

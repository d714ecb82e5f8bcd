"""What a search is asked for, and what it finds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from narrowcast.measure.estimate import Estimate
from narrowcast.measure.evaluator import Quality
from narrowcast.quantization.layer import Layer
from narrowcast.quantization.pins import NO_PINS, Pins
from narrowcast.quantization.recipe import Recipe
from narrowcast.quantization.rules import MethodRules
from narrowcast.quantization.statistics import Statistics
from narrowcast.runtimes.target import Target
from narrowcast.search.policy import USUAL, Policy
from narrowcast.search.sensitivity import Sensitivity
from narrowcast.store.trial import Trial

TIE = 1.025
"""Latencies, or sizes, within this ratio count as equal."""


@dataclass(frozen=True)
class Goal:
    recipes: Sequence[tuple[Target, Recipe]]
    analysis_target: Target
    """Runs the calibration and the ranking of layers."""
    rules: MethodRules
    by_size: bool
    pins: Pins = NO_PINS
    policy: Policy = USUAL
    cross: bool = False
    """The target's files run on a stand-in, so nothing is timed, and the most-lowered plan comes first."""


@dataclass
class Outcome:
    baseline: Trial
    winner: Trial
    speedup: Estimate | None = field(default_factory=lambda: Estimate(1.0))
    final: Quality | None = None
    """None if the original is kept, as it is its own reference, or if a plan was replayed without data."""
    layers: Sequence[Layer] = ()
    statistics: Statistics = field(default_factory=dict)
    calibration_samples: int = 0
    busy: bool = False
    """The speed-up was measured on a busy machine."""
    sensitivity: Sensitivity | None = None
    ending: Literal["finished", "out of time", "interrupted", "unprepared", "replayed"] = "finished"
    warnings: list[str] = field(default_factory=list)

"""The one way from a request to a file: calibrate, then plan or validate a given plan, then build."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from narrowcast.errors import InputError, TrialError
from narrowcast.formats.format import F32
from narrowcast.progress import NO_LIMIT, Clock
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.calibration import Calibration
from narrowcast.quantization.capabilities import ALL_FEATURES, Capabilities
from narrowcast.quantization.hard_swish import check_hard_swishes
from narrowcast.quantization.network import AbsMax, Network
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.planner import Planner
from narrowcast.quantization.pruning.block import check_cuts
from narrowcast.quantization.recipe import Recipe
from narrowcast.quantization.rules import Rules
from narrowcast.quantization.statistics import Observation, Statistics
from narrowcast.quantization.validation import (
    align_floats,
    check_for_target,
    check_layers,
    check_statistics,
    complete_plan,
)


class Quantizer:
    def __init__(self, network: Network, rules: Rules | None = None, for_size: bool = False) -> None:
        """With `for_size`, weights are stored quantized even where that makes no layer faster."""
        self.network, self.rules, self._for_size = network, rules or Rules(), for_size
        self.observations: Mapping[str, Observation] = {}
        self.statistics: Statistics = {}
        self.warnings: list[str] = []
        self._calibration: Calibration | None = None
        self._cache = network.new_cache()

    def calibrate(self, calibration: Calibration, ranges: bool = True) -> None:
        """Without `ranges`, the samples only show what would overflow, if a plan comes to need that."""
        self._calibration = calibration
        if ranges:
            self.observations = calibration.observe(self.network)
            self.statistics = {tensor: seen.statistics for tensor, seen in self.observations.items()}

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.network, self.observations, self.rules, self._for_size)

    @cached_property
    def _absmax(self) -> AbsMax | None:
        """A CPU computes f16 ops in f32, so no score there would show an overflow."""
        return self._calibration.absmax(self.network) if self._calibration else None

    def plan(
        self, recipe: Recipe | None, target: Capabilities, clock: Clock = NO_LIMIT, only: Collection[str] | None = None
    ) -> Plan:
        """Of all layers, or `only` of some. Without a recipe, the rules alone give the ops their float types."""
        plan = Plan("float")
        if recipe:
            plan = self.planner.plan(recipe, target.weight_format, clock, only)
            check_layers(plan, self.planner.layers, target)
        plan = replace(plan, unpadding=self.network.unpadding)
        if asked := self.rules.floats(recipe):
            plan, warnings = self.network.choose_floats(
                plan, self.rules, asked, target, lambda: self._absmax if asked.narrows else None
            )
            self.warnings += warnings
        return align_floats(plan) if recipe and recipe.floats_by_layer and plan.narrow_floats else plan

    def validate(self, plan: Plan, statistics: Statistics, target: Capabilities) -> Plan:
        """A stored plan, which its user may have edited, with a choice at every site. Raises InputError."""
        check_for_target(plan, target)
        self.statistics = statistics
        plan = replace(plan, options=tuple({**target.float_options, **dict(plan.options)}.items()))
        if plan.form == "original" and (plan.unpadding or plan.is_fitted):
            raise InputError(
                "The original model cannot be unpadded, pruned, merged or refitted. Set its form to float."
            )
        if plan.form == "original" and not plan.choices:  # the model may be one that cannot be prepared
            return plan
        if plan.unpadding:
            try:
                self.network.unpad(plan.unpadding)
            except TrialError as error:
                raise InputError(f"Its unpadding does not fit the model: {error} Undo your edit.") from error
        if plan.cuts:
            check_cuts(plan.cuts, self.network.blocks())
        if plan.hard_swishes:
            if plan.integer_layers or plan.narrow_floats:
                raise InputError("A plan with 'hard_swishes' must keep every layer in f32. Undo your edit.")
            check_hard_swishes(plan.hard_swishes, self.network.silus())
        layers = self.network.layers()
        in_file = {recipe.floats for recipe in target.recipes(ALL_FEATURES) if recipe.floats_by_layer} - {F32}
        plan, notes = complete_plan(plan, layers, in_file, self.network.op_names())
        check_layers(plan, layers, target)
        for layer in layers:
            if reason := layer.type.refusal(layer, plan, target.recipes(frozenset())):
                raise InputError(f"{reason}. Make it that, or set the weight to f32.")
        check_statistics(plan, statistics, self.network)
        self.warnings += notes
        return plan

    def calibrated(self, plan: Plan, clock: Clock = NO_LIMIT) -> CalibratedPlan:
        return CalibratedPlan(plan, self.statistics, self._cache, clock)

    def build(self, plan: Plan, passes: Sequence[Pass], clock: Clock = NO_LIMIT, file: Path | None = None) -> Path:
        if plan.form == "original":
            return self.network.runnable
        return self.network.build(self.calibrated(plan, clock), passes, file)

    def build_for(self, plan: Plan, target: Capabilities, clock: Clock) -> Path:
        if plan.form == "original":
            return self.network.runnable
        return self.network.build_for(self.calibrated(plan, clock), target)

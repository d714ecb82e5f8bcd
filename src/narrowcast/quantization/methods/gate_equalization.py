"""Equalization through a gate: x / d * sigmoid(x) is SiLU(x) / d, so only the sigmoid needs x at its true size."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from narrowcast.formats.format import Format
from narrowcast.quantization.layer import INPUT, WEIGHT, Layer
from narrowcast.quantization.methods.method import Methods, Values
from narrowcast.quantization.methods.smoothing import ChannelScaling, floor_quiet_channels
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.site_search import SiteSearch
from narrowcast.quantization.statistics import TensorStatistics

# In integers it takes an op of its own, so it must leave no more than this share of the error.
_REPAYS_OP = 0.5
_LINEAR = ("Mul", "GlobalAveragePool")


class GateEqualization(ChannelScaling):
    """A gate's input and its result take the same scales, which fold into the convolutions on either side."""

    name = "equalize_gate"
    exponents = (0.5, 0.75, 1.0)

    def fits(self, layer: Layer, role: str, format: Format) -> bool:
        is_conv = layer.type.models_inputs and not layer.type.rowwise
        return role != WEIGHT and format.is_byte_integer and (is_conv or layer.type.is_gate or layer.op in _LINEAR)

    def is_tried(self, site: SiteSearch) -> bool:
        gate = site.gate_before
        if not gate or site.recipe.gates == "float" or not site.settings.allows(self):
            return False
        return bool(site.observation.statistics.gate_reach.size) and site.maker_takes_scales

    def choose(self, site: SiteSearch, chosen: Methods) -> Methods:
        assert site.gate_before is not None
        if site.tensor != (last := site.gate_before.scaled_tensors[-1]):  # its readers' weights pay, so they decide
            reader = replace(site, layer=site.planner.linear_readers(last)[0], role=INPUT)
            return (*chosen, *(found for found in reader.with_methods(site.format).methods if found.method is self))

        def error(methods: Methods) -> float:
            is_free = methods == chosen or site.recipe.gates == "fused"
            return site.error_model(Choice(site.format, methods)) / (1 if is_free else _REPAYS_OP)

        return site.best(self, self.options(site, chosen), chosen, error)

    def divisor(self, values: Values, seen: TensorStatistics, absmax: np.ndarray) -> np.ndarray | None:
        return floor_quiet_channels(seen.gate_reach) ** values[0] if seen.gate_reach.size else None

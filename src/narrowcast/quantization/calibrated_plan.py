"""A Plan with its statistics, which together give every number that a backend writes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from narrowcast.progress import NO_LIMIT, Clock
from narrowcast.quantization.encoding import Encoding, input_divisor
from narrowcast.quantization.layer import INPUT, WEIGHT, Layer
from narrowcast.quantization.methods.tying import Tying
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.statistics import Statistics
from narrowcast.quantization.weights import (
    QuantizedWeights,
    WeightTensor,
    quantize_channels,
    quantize_groups,
    quantize_table,
)

Quantize = Callable[[], QuantizedWeights]


@dataclass(frozen=True)
class WeightCache:
    """Candidates mostly differ in a few layers, and rounding is the slow step."""

    keep: Callable[[np.ndarray], Callable[[], np.ndarray]] = lambda array: lambda: array
    """Stores an array, perhaps on disk, and gives the way to read it."""
    _kept: dict[Hashable, tuple[Callable[[], np.ndarray], QuantizedWeights]] = field(default_factory=dict)

    def get(self, key: Hashable, quantize: Quantize) -> QuantizedWeights:
        if key not in self._kept:
            weights = quantize()
            self._kept[key] = self.keep(weights.values), weights._replace(values=np.empty(0))
        read, weights = self._kept[key]
        return weights._replace(values=read())


@dataclass(frozen=True)
class CalibratedPlan:
    plan: Plan
    statistics: Statistics
    cache: WeightCache = field(default_factory=WeightCache)
    clock: Clock = NO_LIMIT

    def bind(self, passes: Iterable[Pass]) -> list[Pass]:
        """Those that are due, each ready to be run on a model alone."""
        due = [step for step in passes if step.is_due(self.plan)]
        return [Pass(step.name, partial(step.run, calibrated=self)) if step.reads_plan else step for step in due]

    def encoding(self, layer: Layer, role: str = INPUT) -> Encoding:
        return Encoding.of(self.plan.at(layer.name, role), self.statistics[layer.activations[role]])

    def linear_weights(self, layer: Layer, weights: WeightTensor, bias: np.ndarray | None) -> QuantizedWeights:
        """Laid out as `weights` are or, in groups, as [inputs, outputs]."""
        choice, tensor = self.plan.at(layer.name, WEIGHT), layer.activations[INPUT]
        if choice.format.in_groups:
            seen = self.statistics.get(tensor)
            return self.cached(layer, lambda: quantize_groups(weights.values[:, 0], bias, choice, seen))
        seen = self.statistics[tensor]
        return self.cached(layer, lambda: quantize_channels(weights, bias, choice, self.encoding(layer), seen))

    def table(self, layer: Layer, rows: np.ndarray) -> QuantizedWeights:
        """With a scale for each row, or for each group in a row."""
        return self.cached(layer, lambda: quantize_table(rows, self.plan.at(layer.name, WEIGHT)))

    def reads_head(self, table: Layer, head: Layer) -> bool:
        """Whether a table is looked up in the quantized weights of a MatMul that shares it."""
        choice, offered = self.plan.at(table.name, WEIGHT), self.plan.at(head.name, WEIGHT).format
        own = choice.format
        if not offered.is_integer or not any(isinstance(method, Tying) for method, _ in choice.methods):
            return False
        if not offered.in_groups and self.encoding(head).is_divided:
            return False  # with one scale for a row, smoothing leaves few steps to the columns that it shrinks
        if offered.bits != own.bits:
            return offered.bits > own.bits
        if own.in_groups:
            return offered == own
        return offered.in_groups or offered.granularity in ("channel", own.granularity)

    def divisor_for_groups(self, layer: Layer) -> np.ndarray | None:
        """What the input of a layer with weights in groups is divided by, and the weights multiplied."""
        seen = self.statistics.get(layer.activations[INPUT])
        return None if seen is None else input_divisor(self.plan.at(layer.name, WEIGHT), seen)

    def cached(self, layer: Layer, quantize: Quantize) -> QuantizedWeights:
        if self.plan.cuts and layer.type.linear:  # no two pruned plans share their weights
            return quantize()
        return self.cache.get((layer.name, self.plan.at(layer.name, INPUT), self.plan.at(layer.name, WEIGHT)), quantize)

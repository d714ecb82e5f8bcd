"""Matmuls and convolutions with constant weights."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from narrowcast.formats.format import DYNAMIC_UINT8, FP8_INPUTS, INT8, PAIRED_WEIGHTS, WIDE_INPUTS, Format
from narrowcast.quantization.layer import INPUT, OUTPUT, WEIGHT, Layer
from narrowcast.quantization.layer_types.layer_type import LayerType
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.site_search import SiteSearch

_FP8_WEIGHTS = tuple(replace(format, granularity="channel") for format in FP8_INPUTS)
SLOW_WHEN_DYNAMIC = "dynamic int8 convolutions are slower than float ones"


class _Linear(LayerType):
    linear = models_inputs = takes_wide_formats = True

    def formats(self, role: str) -> tuple[Format, ...]:
        more = {INPUT: (*WIDE_INPUTS, *FP8_INPUTS), WEIGHT: _FP8_WEIGHTS}
        return (*super().formats(role), *more.get(role, ()))


class MatMul(_Linear):
    name = "matmul"
    rowwise = takes_groups = True

    def formats(self, role: str) -> tuple[Format, ...]:
        more = {INPUT: (DYNAMIC_UINT8,), WEIGHT: (PAIRED_WEIGHTS,)}
        return (*super().formats(role), *more.get(role, ()))

    def group_key(self, layer: Layer, previous: Hashable) -> Hashable:
        return "input", layer.activations[INPUT]


class Conv(_Linear):
    name = "conv"

    def why_float(self, site: SiteSearch) -> str | None:
        return SLOW_WHEN_DYNAMIC if site.recipe.is_dynamic else None

    def group_key(self, layer: Layer, previous: Hashable) -> Hashable:
        return "result", layer.activations.get(OUTPUT, layer.name)


class DepthwiseConv(Conv):
    """Each output channel reads one input channel, so its kernels widen each product before they add it."""

    saturates = False


class ConvTranspose(Conv):
    models_inputs = False  # a stride's gaps upset the statistics

    def formats(self, role: str) -> tuple[Format, ...]:
        return LayerType.formats(self, role)

    def choose_activation(self, site: SiteSearch) -> Choice | None:
        if site.role == INPUT and site.observation.statistics.low.min() < 0:
            return Choice(INT8, reason="this kernel takes no zero point")
        return super().choose_activation(site)

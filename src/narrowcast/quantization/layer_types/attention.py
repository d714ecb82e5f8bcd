"""Attention's two matmuls: queries by keys, and probabilities by values. The mask and the Softmax stay in float."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from narrowcast.formats.format import INT8, Format
from narrowcast.quantization.layer import INPUT, Layer
from narrowcast.quantization.layer_types.layer_type import SIGNED_FORMATS, STATIC_FORMATS, LayerType
from narrowcast.quantization.methods.clipping import Clipping
from narrowcast.quantization.methods.method import AppliedMethod
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.site_search import SiteSearch


class _AttentionMatMul(LayerType):
    in_attention = True
    least_work = 0.25  # they gain little from int8, since the Softmax between them does not

    def why_float(self, site: SiteSearch) -> str | None:
        return None if site.recipe.attention else "the recipe leaves attention in float"

    def choose_activation(self, site: SiteSearch) -> Choice | None:
        # The second operand plays the weights' part in the kernel, so it must not saturate either.
        format = INT8 if site.role == INPUT else replace(site.weight_format, granularity="tensor")
        return Choice(format, reason="the recipe")


class QkMatMul(_AttentionMatMul):
    name = "scoring"

    def formats(self, role: str) -> tuple[Format, ...]:
        return (INT8,) if role == INPUT else SIGNED_FORMATS

    def group_key(self, layer: Layer, previous: Hashable) -> Hashable:
        return "attention", layer.name


class PvMatMul(_AttentionMatMul):
    name = "mixing"

    def formats(self, role: str) -> tuple[Format, ...]:
        return STATIC_FORMATS if role == INPUT else SIGNED_FORMATS

    def choose_activation(self, site: SiteSearch) -> Choice | None:
        if site.role != INPUT:
            return super().choose_activation(site)
        headroom = AppliedMethod(Clipping(), (1.0, 1 / float(site.observation.statistics.high.max())))
        return Choice(site.static_format, (headroom,), "a shorter input than any sample can raise a probability to 1")

    def group_key(self, layer: Layer, previous: Hashable) -> Hashable:
        return previous

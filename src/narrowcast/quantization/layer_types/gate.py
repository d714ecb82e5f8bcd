"""Gated activations after a convolution: SiLU and hard-swish, which multiply a value by a sigmoid of itself."""

from __future__ import annotations

from collections.abc import Hashable

from narrowcast.quantization.layer import INPUT, Layer
from narrowcast.quantization.layer_types.elementwise import Elementwise
from narrowcast.quantization.site_search import SiteSearch


class Gate(Elementwise):
    name = "gate"
    is_gate = True

    def why_float(self, site: SiteSearch) -> str | None:
        if site.recipe.gates == "integer":
            return super().why_float(site)
        return "the convolution's kernel computes it" if site.recipe.gates == "fused" else "the recipe"

    def group_key(self, layer: Layer, previous: Hashable) -> Hashable:
        return "result", layer.activations[INPUT]

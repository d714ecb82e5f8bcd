"""The ops that add, join or pool the results of convolutions. In int8 they keep a chain of kernels unbroken."""

from __future__ import annotations

from narrowcast.quantization.layer_types.layer_type import LayerType
from narrowcast.quantization.layer_types.linear import SLOW_WHEN_DYNAMIC
from narrowcast.quantization.site_search import SiteSearch

_WIDEST_JOIN = 8  # the smaller input keeps five of its eight bits


class Elementwise(LayerType):
    name = "glue"
    multiplies = False

    def why_float(self, site: SiteSearch) -> str | None:
        layer = site.layer
        if site.gives_floats:
            return "the convolutions before it give floats"
        inputs = [site.planner.statistics[layer.activations[role]] for role in layer.input_roles]
        sizes = [max(seen.high.max(), -seen.low.min()) for seen in inputs]
        if layer.op == "Concat" and any(0 < _WIDEST_JOIN * size < max(sizes) for size in sizes):
            return "its inputs differ too much in size to share a scale"
        return SLOW_WHEN_DYNAMIC if site.recipe.is_dynamic else None

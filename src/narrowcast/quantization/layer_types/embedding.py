"""Embedding tables, whose rows are only looked up."""

from __future__ import annotations

import math
from dataclasses import replace

from narrowcast.formats.format import INT8_WEIGHTS
from narrowcast.quantization.layer_types.layer_type import LayerType
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.site_search import SiteSearch

# Below this size a table's scales and extra ops outweigh what int8 saves.
_SMALLEST_TABLE = 2048


def is_large_table(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and math.prod(shape) >= _SMALLEST_TABLE and shape[1] >= 8


class Embedding(LayerType):
    name = "embedding"
    multiplies = False
    takes_groups = takes_wide_formats = True

    def choose_weights(self, site: SiteSearch) -> Choice:
        """Groups make a table smaller, and no faster."""
        if site.weight_format.in_groups and (site.planner.for_size or site.pinned):
            return site.with_methods(site.weight_format)
        format = next((format for format in reversed(site.pinned) if format.used_bits), INT8_WEIGHTS)
        format = replace(format, granularity="tensor" if site.recipe.one_weight_scale else "channel")
        return replace(site.with_methods(format), reason="a table is only looked up, so it cannot saturate")

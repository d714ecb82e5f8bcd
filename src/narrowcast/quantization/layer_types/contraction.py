"""Any other sum of products of an input and constant weights: batched weights, weights on the left, or an Einsum."""

from __future__ import annotations

from narrowcast.formats.format import DYNAMIC_UINT8, Format
from narrowcast.quantization.layer import INPUT
from narrowcast.quantization.layer_types.layer_type import STATIC_FORMATS, WEIGHT_FORMATS, LayerType
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.site_search import SiteSearch


class Contraction(LayerType):
    """Its channels may lie along any axes, so its input has one range, and its weights are rounded to nearest."""

    name = "contraction"

    def formats(self, role: str) -> tuple[Format, ...]:
        return (*STATIC_FORMATS, DYNAMIC_UINT8) if role == INPUT else WEIGHT_FORMATS

    def choose_activation(self, site: SiteSearch) -> Choice | None:
        return site.with_methods(site.recipe.activations or site.static_format)

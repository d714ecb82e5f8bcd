"""LSTM and GRU."""

from __future__ import annotations

from collections.abc import Sequence

from narrowcast.formats.format import DYNAMIC_UINT8, UINT8, Format
from narrowcast.quantization.layer import INPUT, WEIGHT, Layer
from narrowcast.quantization.layer_types.layer_type import MEMORY_BOUND_ROWS, STATIC_FORMATS, WEIGHT_FORMATS, LayerType
from narrowcast.quantization.plan import Choice, Plan
from narrowcast.quantization.recipe import Recipe
from narrowcast.quantization.site_search import SiteSearch


class Recurrent(LayerType):
    name = "recurrent"
    clips = False

    def formats(self, role: str) -> tuple[Format, ...]:
        return (*STATIC_FORMATS, DYNAMIC_UINT8) if role == INPUT else WEIGHT_FORMATS

    def choose_activation(self, site: SiteSearch) -> Choice | None:
        format = site.recipe.recurrent or site.recipe.activations
        return Choice(format, reason="the recipe") if format else None

    def refusal(self, layer: Layer, plan: Plan, recipes: Sequence[Recipe]) -> str | None:
        int8_alone = plan.at(layer.name, WEIGHT).format.is_integer and plan.at(layer.name, INPUT).format != UINT8
        if int8_alone and not all(recipe.expands_weights for recipe in recipes):
            return f"The input of {layer.name!r} must be uint8, or the target cannot run its int8 weight"
        return None

    def work(self, layer: Layer, rows: float) -> float:
        return layer.weights * MEMORY_BOUND_ROWS  # its rows are not counted

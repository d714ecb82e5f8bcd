"""Convolutions along one axis that can leave their results in float, and so run as MatMuls."""

from __future__ import annotations

from collections.abc import Sequence

from narrowcast.formats.format import PAIRED_WEIGHTS, Format
from narrowcast.quantization.layer import INPUT, OUTPUT, WEIGHT, Layer
from narrowcast.quantization.layer_types.layer_type import LayerType
from narrowcast.quantization.layer_types.linear import Conv, ConvTranspose
from narrowcast.quantization.plan import Choice, Plan
from narrowcast.quantization.recipe import Recipe
from narrowcast.quantization.site_search import SiteSearch


class _OneAxis(LayerType):
    def formats(self, role: str) -> tuple[Format, ...]:
        return (*super().formats(role), *([PAIRED_WEIGHTS] if role == WEIGHT else []))

    def choose_activation(self, site: SiteSearch) -> Choice | None:
        if site.role == OUTPUT and site.gives_floats:
            return None
        is_plain = site.role == INPUT and site.gives_floats  # whose kernel takes a zero point
        return LayerType.choose_activation(self, site) if is_plain else super().choose_activation(site)

    def refusal(self, layer: Layer, plan: Plan, recipes: Sequence[Recipe]) -> str | None:
        is_matmul = any(recipe.convs_as_matmuls for recipe in recipes)
        is_matmul &= not plan.at(layer.name, OUTPUT).format.is_scaled
        if plan.at(layer.name, WEIGHT).format.paired and not is_matmul:
            return (
                f"The {layer.op} {layer.name!r} does not run as a MatMul here, so its weight must be int8/channel/7bit"
            )
        return None


class OneAxisConv(_OneAxis, Conv):
    pass


class OneAxisConvTranspose(_OneAxis, ConvTranspose):
    pass

"""A scale for each row of an input, found on each call. It costs a few ops, and no outlier is ever clipped."""

from __future__ import annotations

from narrowcast.formats.format import Format
from narrowcast.quantization.layer import INPUT, Layer
from narrowcast.quantization.methods.method import AppliedMethod, Method, Methods, Values
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.site_search import SiteSearch

_HEAVY_TAIL = 0.24


class RowScales(Method):
    name = "row_scale"
    settable = False
    scales_rows = True

    def fits(self, layer: Layer, role: str, format: Format) -> bool:
        return role == INPUT and layer.type.rowwise and not format.dynamic

    def objection(self, values: Values, choice: Choice, weights: Format) -> str | None:
        if not weights.is_byte_integer or any(method.sets_range for method, _ in choice.methods):
            return "A scale for each row takes int8 weights and no clip. Remove one"
        return super().objection(values, choice, weights)

    def is_tried(self, site: SiteSearch) -> bool:
        range_is_free = site.settings.calibration == "auto" and not any(m.sets_range for m in site.settings.given)
        return site.transforms_input and range_is_free and not site.layer.traits and site.recipe.row_scales != "never"

    def choose(self, site: SiteSearch, chosen: Methods) -> Methods:
        wanted = site.recipe.row_scales == "always" or site.error_model.tail.index > _HEAVY_TAIL
        return (*chosen, AppliedMethod(self)) if wanted else chosen

"""A scale for each row of an input, found on each call. It costs a few ops, and no outlier is ever clipped."""

from __future__ import annotations

import numpy as np

from narrowcast.formats.format import Format
from narrowcast.quantization.encoding import LEAST_ROW_SCALE
from narrowcast.quantization.layer import INPUT, Layer
from narrowcast.quantization.methods.method import AppliedMethod, Method, Methods, Values
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.site_search import SiteSearch
from narrowcast.quantization.statistics import Observation

_HEAVY_TAIL = 0.24
_REPAYS_WINDOWS = 2**18
"""A convolution must copy its windows in float to scale them, which takes too long beside fewer weights' work."""
_QUIET = 1 / 5
_STEP = 1 / 128


def _has_quiet_rows(seen: Observation) -> bool:
    """Whether one scale would make a row's steps five times as coarse as its own would, in root mean square."""
    absmax = max(-seen.statistics.low.min(), seen.statistics.high.max())
    shares = np.abs(seen.rows).max(axis=1) / max(absmax, LEAST_ROW_SCALE)
    return bool(np.mean(shares.clip(min=_STEP) ** -2.0) > _QUIET**-2)  # a row loses no more than all of itself


class RowScales(Method):
    name = "row_scale"
    settable = False
    scales_rows = True

    def fits(self, layer: Layer, role: str, format: Format) -> bool:
        has_rows = layer.type.rowwise or (layer.gives_floats and layer.type.models_inputs)
        return role == INPUT and has_rows and not format.dynamic

    def objection(self, values: Values, choice: Choice, weights: Format) -> str | None:
        if not weights.is_byte_integer or any(method.sets_range for method, _ in choice.methods):
            return "A scale for each row takes int8 weights and no clip. Remove one"
        return super().objection(values, choice, weights)

    def is_tried(self, site: SiteSearch) -> bool:
        range_is_free = site.settings.calibration == "auto" and not any(m.sets_range for m in site.settings.given)
        if not site.layer.type.rowwise and not (site.gives_floats and site.layer.weights >= _REPAYS_WINDOWS):
            return False
        return site.transforms_input and range_is_free and not site.layer.traits and site.recipe.row_scales != "never"

    def choose(self, site: SiteSearch, chosen: Methods) -> Methods:
        wanted = site.recipe.row_scales == "always" or site.error_model.tail.index > _HEAVY_TAIL
        wanted = wanted or (not site.layer.type.rowwise and _has_quiet_rows(site.observation))
        return (*chosen, AppliedMethod(self)) if wanted else chosen

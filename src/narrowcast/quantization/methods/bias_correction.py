"""Bias correction: the bias cancels the error that rounded weights make on the mean input."""

from __future__ import annotations

from narrowcast.formats.format import Format
from narrowcast.quantization.layer import WEIGHT, Layer
from narrowcast.quantization.methods.method import Method
from narrowcast.quantization.site_search import SiteSearch


class BiasCorrection(Method):
    name = "correct_bias"
    corrects_bias = True

    def fits(self, layer: Layer, role: str, format: Format) -> bool:
        return role == WEIGHT and layer.type.models_inputs

    def is_tried(self, site: SiteSearch) -> bool:
        # What cancels the mean error of a sound is an error in its silences.
        return site.settings.allows(self) and not site.layer.traits and not site.gives_floats

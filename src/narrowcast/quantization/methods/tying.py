"""Tied weights: a table that is also a model's head is looked up in the head's quantized weights."""

from __future__ import annotations

from narrowcast.formats.format import Format
from narrowcast.quantization.layer import WEIGHT, Layer
from narrowcast.quantization.methods.method import Method
from narrowcast.quantization.site_search import SiteSearch


class Tying(Method):
    """The head may yet fall back, so `CalibratedPlan.reads_head` says whether it can serve as the table."""

    name = "tied"
    needs_statistics = False

    def fits(self, layer: Layer, role: str, format: Format) -> bool:
        return role == WEIGHT and layer.is_tied and format.is_integer

    def is_tried(self, site: SiteSearch) -> bool:
        """A pinned table keeps the format that it was given."""
        return site.settings.demands(self) if site.pinned else site.settings.allows(self)

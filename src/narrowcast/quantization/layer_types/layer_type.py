"""What every type of layer has. A backend finds layers of a type in its graphs, and writes them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import ClassVar

from narrowcast.formats.format import INT7_WEIGHTS, INT8, INT8_WEIGHTS, UINT8, Format
from narrowcast.quantization.layer import INPUT, OUTPUT, WEIGHT, Layer
from narrowcast.quantization.plan import Choice, Plan
from narrowcast.quantization.recipe import Recipe
from narrowcast.quantization.site_search import SiteSearch

STATIC_FORMATS = (UINT8, INT8)
SIGNED_FORMATS = (INT8, Format.parse("int8/7bit"))
WEIGHT_FORMATS = (INT8_WEIGHTS, INT7_WEIGHTS, *SIGNED_FORMATS)
# A layer with fewer rows than this takes as long as its weights take to arrive from memory.
MEMORY_BOUND_ROWS = 16


class LayerType:
    name: ClassVar[str]
    """As `inspect --json` gives it."""
    multiplies: ClassVar[bool] = True
    """It runs on a kernel for matmuls or convolutions."""
    linear: ClassVar[bool] = False
    """Its weights multiply the channels of its input, which is therefore calibrated by channel."""
    rowwise: ClassVar[bool] = False
    """Each row of its input gives one row of its result, so any scale or shift of the input can be undone."""
    models_inputs: ClassVar[bool] = False
    """Its input's statistics describe all that its weights read."""
    clips: ClassVar[bool] = True
    takes_groups: ClassVar[bool] = False
    takes_wide_formats: ClassVar[bool] = False
    """It can be part of a recipe in fp8 or int16."""
    in_attention: ClassVar[bool] = False
    is_gate: ClassVar[bool] = False
    saturates: ClassVar[bool] = True
    """Without VNNI, its kernel adds pairs of products in int16."""
    least_work: ClassVar[float] = 1.0
    """What widening it costs if `work` is 0, as a share of a typical layer: bytes, or a break between int8 kernels."""

    def formats(self, role: str) -> tuple[Format, ...]:
        """The scaled formats that a site can take, other than groups."""
        return WEIGHT_FORMATS if role == WEIGHT else STATIC_FORMATS

    def why_float(self, site: SiteSearch) -> str | None:
        """Why a recipe should leave the layer alone, unless the user pins it."""
        return None

    def choose_weights(self, site: SiteSearch) -> Choice:
        return site.with_methods(site.weight_format)

    def choose_activation(self, site: SiteSearch) -> Choice | None:
        """In an int8 recipe. None leaves the site in float."""
        if self.linear and site.role == INPUT and site.recipe.activations:
            return site.with_methods(site.recipe.activations)
        readers = [reader for reader in site.planner.readers[site.tensor] if not reader.type.is_gate]
        is_read = any(site.recipe.takes(reader.op) for reader in readers)
        if site.role == OUTPUT and not site.recipe.rounds_last_conv and not is_read:
            return None
        return site.with_methods(site.static_format)

    def refusal(self, layer: Layer, plan: Plan, recipes: Sequence[Recipe]) -> str | None:
        """Why a target with these recipes cannot run the layer as a user's plan has it."""
        return None

    def work(self, layer: Layer, rows: float) -> float:
        """Its multiplications in a call that gives it `rows` rows."""
        return layer.weights * max(rows / layer.stride, MEMORY_BOUND_ROWS) if self.multiplies else 0.0

    def group_key(self, layer: Layer, previous: Hashable) -> Hashable:
        """Layers with one key fall back together. `previous` is that of the last layer that is `in_attention`."""
        return "layer", layer.name

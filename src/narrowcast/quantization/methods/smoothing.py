"""Moving range from an input's large channels into the weights: SmoothQuant, and its form for convolutions."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from narrowcast.formats.format import Format
from narrowcast.quantization.layer import INPUT, Layer
from narrowcast.quantization.methods.method import AppliedMethod, Method, Methods, Values
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.site_search import SiteSearch
from narrowcast.quantization.statistics import TensorStatistics

# A channel that was quiet in calibration may not stay so. None is taken as narrower than this share of the median.
_QUIET_CHANNEL = 0.25


def floor_quiet_channels(sizes: np.ndarray) -> np.ndarray:
    live = np.sort(sizes[sizes > 0])
    if not live.size:
        return np.ones_like(sizes)
    median = live[(live.size - 1) // 2] / 2 + live[live.size // 2] / 2  # np.median takes five times as long
    return np.asarray(np.maximum(sizes, _QUIET_CHANNEL * median))


class ChannelScaling(Method):
    """A method whose one value is the exponent of a scale for each input channel."""

    span = (0.0, 1.0)
    exponents: ClassVar[Values] = (0.35, 0.5, 0.65, 0.8)

    def options(self, site: SiteSearch, chosen: Methods) -> list[Methods]:
        fixed = site.settings.value(self)
        exponents = self.exponents if fixed is None else [fixed]
        return [(*chosen, AppliedMethod(self, (exponent,))) for exponent in exponents]

    def objection(self, values: Values, choice: Choice, weights: Format) -> str | None:
        usable = len(values) == 1 and 0 <= values[0] <= 1
        return None if usable else f"Write an exponent from 0 to 1, as in {self.name}=0.5"


class SmoothQuant(ChannelScaling):
    name = "smooth"
    adds_op = True

    def fits(self, layer: Layer, role: str, format: Format) -> bool:
        return role == INPUT and layer.type.rowwise

    def choose(self, site: SiteSearch, chosen: Methods) -> Methods:
        return site.best(self, self.options(site, chosen), chosen)

    def divisor(self, values: Values, seen: TensorStatistics, absmax: np.ndarray) -> np.ndarray:
        inputs, weights = floor_quiet_channels(absmax), floor_quiet_channels(seen.weight_reach)
        return np.asarray(inputs ** values[0] / weights ** (1 - values[0]))


class Equalization(SmoothQuant):
    """Only where it folds into the convolution before, or has floats about it: a Mul would part two integer kernels."""

    name = "equalize"
    adds_op = False

    def fits(self, layer: Layer, role: str, format: Format) -> bool:
        is_conv = layer.type.models_inputs or (layer.gives_floats and layer.type.linear)
        return role == INPUT and is_conv and not layer.type.rowwise

    def is_tried(self, site: SiteSearch) -> bool:
        parts_none = site.gives_floats and site.transforms_input and site.tensor not in site.planner.bounds
        return site.settings.allows(self) and (parts_none or (site.scales_fold and site.maker_takes_scales))

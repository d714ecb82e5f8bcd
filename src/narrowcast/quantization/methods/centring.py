"""Centring each channel of an input on zero. The bias makes up for it, which a convolution's padding would not."""

from __future__ import annotations

import numpy as np

from narrowcast.formats.format import Format
from narrowcast.quantization.layer import INPUT, Layer
from narrowcast.quantization.methods.method import AppliedMethod, Method, Methods
from narrowcast.quantization.methods.smoothing import ChannelScaling
from narrowcast.quantization.site_search import SiteSearch
from narrowcast.quantization.statistics import TensorStatistics


class Centring(Method):
    name = "centre"
    adds_op = True

    def fits(self, layer: Layer, role: str, format: Format) -> bool:
        return role == INPUT and layer.type.rowwise

    def choose(self, site: SiteSearch, chosen: Methods) -> Methods:
        """It changes which smoothing is best, so that is chosen again."""
        scalings = [method for method in site.tried if isinstance(method, ChannelScaling)]
        plain = tuple(applied for applied in chosen if applied.method not in scalings)
        options = [option for scaling in scalings for option in scaling.options(site, plain)]
        if not any(map(site.settings.demands, scalings)):
            options.append(plain)
        return site.best(self, [(*option, AppliedMethod(self)) for option in options], chosen)

    def shift(self, seen: TensorStatistics) -> np.ndarray:
        return np.asarray(seen.low / 2 + seen.high / 2)

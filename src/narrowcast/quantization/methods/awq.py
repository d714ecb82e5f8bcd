"""AWQ: the weights of the busiest inputs grow, and so are rounded more finely. The inputs shrink to match."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.formats.format import Format
from narrowcast.formats.groups import GroupQParams
from narrowcast.quantization.layer import WEIGHT, Layer
from narrowcast.quantization.methods.method import AppliedMethod, Methods, Values
from narrowcast.quantization.methods.smoothing import ChannelScaling, floor_quiet_channels
from narrowcast.quantization.site_search import SiteSearch
from narrowcast.quantization.statistics import TensorStatistics

_COLUMNS = 128
_BALANCED = 0.5


class Awq(ChannelScaling):
    name = "awq"
    exponents = (0.2, 0.35, 0.5, 0.7)

    def fits(self, layer: Layer, role: str, format: Format) -> bool:
        return role == WEIGHT and format.in_groups and layer.type.rowwise

    def is_tried(self, site: SiteSearch) -> bool:
        return site.repays_search(self) or (site.recipe.balanced and site.settings.allows(self))

    def choose(self, site: SiteSearch, chosen: Methods) -> Methods:
        """On a sample of the columns of all the weights that read the input, as they share its scaling."""
        if site.settings.value(self) is not None:
            return super().choose(site, chosen)
        if site.recipe.balanced and site.format.bits == 8:
            return (*chosen, AppliedMethod(self, (_BALANCED,)))
        weights, seen = site.input_weights(), site.observation.statistics
        step = math.ceil(sum(matrix.shape[1] for matrix in weights) / (_COLUMNS * len(weights)))
        columns = np.hstack([matrix[:, ::step] for matrix in weights])
        energy = seen.energy(centred=any(method.corrects_bias for method in site.tried))

        def error(methods: Methods) -> float:
            divisor = _divisor(0 if methods == chosen else methods[-1].values[0], seen)
            qparams = GroupQParams.fit(site.format, scaled := columns * divisor[:, None])
            residue = scaled - qparams.dequantize(qparams.quantize(scaled))
            return float(np.einsum("kn,kn->k", residue, residue, dtype=np.float64) @ (energy / divisor**2))

        return site.best(self, self.options(site, chosen), chosen, error)

    def divisor(self, values: Values, seen: TensorStatistics, absmax: np.ndarray) -> np.ndarray:
        return _divisor(values[0], seen)


def _divisor(exponent: float, seen: TensorStatistics) -> np.ndarray:
    sizes = floor_quiet_channels(np.sqrt(seen.energy(centred=True)))
    return np.asarray((sizes / np.median(sizes)) ** exponent, np.float32)

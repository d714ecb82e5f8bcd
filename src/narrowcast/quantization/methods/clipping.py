"""Quantizing a narrower or a wider range than was seen: of an activation, or of each group of weights."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from narrowcast.formats.format import Format
from narrowcast.formats.groups import GroupQParams
from narrowcast.quantization.encoding import Encoding
from narrowcast.quantization.layer import WEIGHT, Layer
from narrowcast.quantization.methods.method import AppliedMethod, Method, Methods, Values
from narrowcast.quantization.methods.range_estimators import kept_shares
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.site_search import SiteSearch
from narrowcast.quantization.statistics import TensorStatistics

# Headroom is for a tensor whose range the samples had not yet shown in full.
_WIDER, _NARROWER = (1.25, 1.6, 2.0, 2.8, 4.0), (0.85, 0.7, 0.55, 0.4)
_GROUP_SHARES = (1.0, 1.12, 1.06, 1.03, 0.97, 0.94, 0.9, 0.85, 0.8)
_MX_SHARES = (1.0, 2.0)  # an MX scale can only double


class Clipping(Method):
    name = "clip"
    span = (0.01, 4.0)
    needs_statistics = False
    sets_range = True

    def fits(self, layer: Layer, role: str, format: Format) -> bool:
        return format.in_groups if role == WEIGHT else layer.type.clips and not format.dynamic

    def objection(self, values: Values, choice: Choice, weights: Format) -> str | None:
        if choice.format.in_groups:
            usable = len(values) <= 1 and all(0.01 <= share <= 4 for share in values)
            return None if usable else "Write clip alone, for a search in each group, or the share kept, as in clip=0.9"
        usable = len(values) == 2 and all(0 < share < math.inf for share in values)
        return None if usable else "Write the shares kept of the low end and the high end, as in clip=0.8:1"

    def is_tried(self, site: SiteSearch) -> bool:
        return site.repays_search(self) if site.role == WEIGHT else site.settings.allows(self)

    def choose(self, site: SiteSearch, chosen: Methods) -> Methods:
        if site.role == WEIGHT:
            return super().choose(site, chosen)
        if any(applied.method.scales_rows for applied in chosen):
            return chosen
        if site.settings.calibration != "auto":
            return self._by_estimator(site, chosen)
        if (fixed := site.settings.value(self)) is not None:
            return (*chosen, AppliedMethod(self, (fixed, fixed)))
        options = [option for shares in (_WIDER, _NARROWER) for option in self._descend(site, chosen, shares)]
        return site.best(self, options, chosen)

    def _descend(self, site: SiteSearch, chosen: Methods, shares: Values) -> Iterator[Methods]:
        """The error is convex in the share, so none after the first that raises it can be the best."""
        most = _most_headroom(site.observation.statistics, site.bounds)
        last = site.error_model(Choice(site.format, chosen))
        for share in dict.fromkeys(min(share, most) for share in shares):
            # A gate's result has a fixed least value, and is often near it.
            yield (option := (*chosen, AppliedMethod(self, (1.0 if site.gate_before else share, share))))
            if (error := site.error_model(Choice(site.format, option))) > last:
                return
            last = error

    def _by_estimator(self, site: SiteSearch, chosen: Methods) -> Methods:
        seen = site.observation
        transform = Encoding.of(Choice(site.format, chosen), seen.statistics).transformed
        low, high = transform(seen.statistics.low).min(), transform(seen.statistics.high).max()
        shares = kept_shares(site.settings.calibration, transform(seen.rows), float(low), float(high))
        return chosen if shares == (1, 1) else (*chosen, AppliedMethod(self, shares))

    def kept_range(self, values: Values) -> Values:
        return values

    def fit_groups(
        self, values: Values, qparams: GroupQParams, weights: np.ndarray, importance: np.ndarray | None
    ) -> GroupQParams:
        shares = values or (_MX_SHARES if qparams.format.is_mx else _GROUP_SHARES)
        return GroupQParams.fit(qparams.format, weights, shares, importance)


def _most_headroom(seen: TensorStatistics, bounds: tuple[float, float]) -> float:
    """Levels past a Clip's bounds are wasted, and the Clip would no longer fold into an integer kernel."""
    ends = float(seen.low.min()), float(seen.high.max())
    return min((bound / end for bound, end in zip(bounds, ends, strict=True) if bound * end > 0), default=math.inf)

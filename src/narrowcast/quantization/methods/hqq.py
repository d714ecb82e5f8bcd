"""HQQ (Badri and Shaji, 2023): each group's scale and zero point, fitted to its weights with no need of data.

It minimizes an Lp norm of the error with p below 1, which lets a few outliers be wrong so that the rest are closer.
Where there are samples, each input's error counts by its importance.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from narrowcast.formats.format import Format
from narrowcast.formats.groups import GroupQParams, split_groups
from narrowcast.formats.integer import SMALLEST_SCALE
from narrowcast.quantization.layer import WEIGHT, Layer
from narrowcast.quantization.methods.method import Method, Values
from narrowcast.quantization.site_search import SiteSearch

_NORM = 0.7
_PENALTY = 10.0
"""How dearly the solver pays for an error that it does not set aside as an outlier's. Errors are counted in steps."""
_ROUNDS = 20
_TINY = 1e-30


class Hqq(Method):
    name = "hqq"
    needs_statistics = False

    def fits(self, layer: Layer, role: str, format: Format) -> bool:
        return role == WEIGHT and format.in_groups and format.is_integer

    def is_tried(self, site: SiteSearch) -> bool:
        return site.settings.demands(self)

    def fit_groups(
        self, values: Values, qparams: GroupQParams, weights: np.ndarray, importance: np.ndarray | None
    ) -> GroupQParams:
        groups, best = split_groups(weights, qparams.size), qparams
        least = np.full_like(qparams.scale, np.inf)
        by_input = np.ones(len(weights), np.float32) if importance is None else importance
        cost = split_groups(by_input[:, None], qparams.size)  # 0 where the last group is padded
        for _ in range(_ROUNDS):
            quantized = split_groups(qparams.quantize(weights), qparams.size)

            scale, zero_point = qparams.scale[:, None], qparams.zero_point[:, None]
            error = groups / scale - (quantized - zero_point)
            norm = np.sum(cost * np.abs(error * scale) ** _NORM, axis=1)
            if not (better := norm < least).any():
                break
            kept = np.where(better, qparams.scale, best.scale), np.where(better, qparams.zero_point, best.zero_point)
            best, least = replace(best, scale=kept[0], zero_point=kept[1]), np.minimum(norm, least)
            qparams = _refit(qparams, groups - _outliers(error) * scale, quantized, cost)
        return best


def _outliers(error: np.ndarray) -> np.ndarray:
    """The Lp norm's shrinkage: the part of each error that is set aside."""
    size = np.abs(error)
    return np.asarray(np.sign(error) * np.maximum(size - np.maximum(size, 1e-6) ** (_NORM - 1) / _PENALTY, 0))


def _refit(qparams: GroupQParams, wanted: np.ndarray, quantized: np.ndarray, cost: np.ndarray) -> GroupQParams:
    """By least squares. ONNX's zero points are integers, so the scale does what a fractional one would have."""
    zero_point = qparams.zero_point
    if not qparams.format.symmetric:
        offsets = (quantized - wanted / qparams.scale[:, None]) * cost
        zero_point = np.rint(offsets.sum(axis=1) / cost.sum(axis=1).clip(min=_TINY)).clip(*qparams.format.limits)
    steps = quantized - zero_point[:, None]
    scale = np.sum(cost * steps * wanted, axis=1) / np.sum(cost * steps * steps, axis=1).clip(min=_TINY)
    return replace(qparams, scale=np.where(np.abs(scale) < SMALLEST_SCALE, qparams.scale, scale), zero_point=zero_point)

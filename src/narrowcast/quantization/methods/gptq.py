"""GPTQ: each weight absorbs the rounding error of those whose inputs move with its own."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from narrowcast.formats.format import Format
from narrowcast.formats.groups import Rounder
from narrowcast.quantization.layer import WEIGHT, Layer
from narrowcast.quantization.methods.method import Method
from narrowcast.quantization.site_search import SiteSearch

_BLOCK = 64
_DAMPING = 0.01


class Gptq(Method):
    name = "gptq"

    def fits(self, layer: Layer, role: str, format: Format) -> bool:
        return role == WEIGHT and layer.type.models_inputs

    def is_tried(self, site: SiteSearch) -> bool:
        return site.settings.allows(self) and not site.layer.traits

    def rounder(self, variance: np.ndarray, factors: np.ndarray) -> Rounder:
        return ErrorFeedback(variance, factors).round


class ErrorFeedback:
    """Rounds the weights of a layer whose inputs have a known variance, of which `factors` [inputs, k] is shared.

    The covariance is taken as a diagonal plus factors factorsᵀ. All that earlier rows' errors mean for later ones is
    then k numbers for each output, so time and memory grow with the inputs and not with their square.
    """

    def __init__(self, variance: np.ndarray, factors: np.ndarray) -> None:
        # The most active inputs go first, so that the others can make up for them.
        self._order = np.argsort(-variance, kind="stable")
        variance, factors = variance[self._order].astype(np.float64), factors[self._order].astype(np.float64)
        own = np.maximum(variance - np.sum(factors**2, axis=1), 0) + _DAMPING * (variance + variance.mean()) + 1e-300
        # `cost` prices an error in the shared directions, once the rows still to come have done what they can about it.
        cost, gains = np.eye(factors.shape[1]), np.empty_like(factors)
        for end in range(len(factors), 0, -_BLOCK):
            # Each row lowers the cost for those before it. A Cholesky factor does that for a block, last row first.
            rows = np.arange(max(end - _BLOCK, 0), end)[::-1]
            pulls = factors[rows] @ cost
            root = np.linalg.cholesky(pulls @ factors[rows].T + np.diag(own[rows]))
            pulls = np.linalg.solve(root, pulls)
            gains[rows] = pulls / np.diag(root)[:, None]
            cost -= pulls.T @ pulls
        self._factors, self._gains = factors.astype(np.float32), gains.astype(np.float32)

    def round(self, steps: np.ndarray, nearest: Callable[[int, np.ndarray], np.ndarray]) -> np.ndarray:
        """For weights [inputs, outputs]. `nearest` takes a row's index and the values wanted, and rounds those."""
        quantized = np.empty_like(steps)
        shared_error = np.zeros((self._factors.shape[1], steps.shape[1]), np.float32)
        for start in range(0, len(steps), _BLOCK):
            block = slice(start, start + _BLOCK)
            residue = steps[self._order[block]]  # a row holds its weights until it is rounded, and its error afterwards
            wanted = residue + self._gains[block] @ shared_error
            within = self._gains[block] @ self._factors[block].T
            for row, destination in enumerate(self._order[block]):
                quantized[destination] = code = nearest(destination, wanted[row] + within[row, :row] @ residue[:row])
                residue[row] -= code
            shared_error += self._factors[block].T @ residue
        return quantized

"""What a closing layer loses without some of its inputs, once the others are refitted by least squares."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from narrowcast.quantization.pruning.block import Block, Refit

_DAMPING = 0.05
_ROWS_PER_INPUT = 3
"""With fewer rows than this for each unknown, a fit is held closer to the weights that it starts from."""


class Moments:
    """Weighted means and covariances of a layer's inputs, and of the error that a refit should take away."""

    def __init__(self) -> None:
        self.rows = 0
        self._origin: np.ndarray | None = None
        self._sums: list[np.ndarray] = []

    def add(self, inputs: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> None:
        self.rows += len(inputs)
        if self._origin is None:  # near the mean, so that f32 sums do not cancel
            self._origin = weights @ inputs / weights.sum()
        root = np.sqrt(weights)
        inputs, errors = (inputs - self._origin) * root[:, None], errors * root[:, None]
        sums = [weights.sum(), root @ inputs, root @ errors, inputs.T @ inputs, inputs.T @ errors]
        self._sums = [old + new for old, new in zip(self._sums, sums, strict=True)] if self._sums else sums

    def finish(self) -> Covariances:
        offset, mean_error, squares, products = (part / self._sums[0] for part in self._sums[1:])
        squares -= np.outer(offset, offset)
        damping = _DAMPING * max(_ROWS_PER_INPUT * len(squares) / self.rows, 1)
        squares[np.diag_indices_from(squares)] += damping * max(squares.diagonal().mean(), 1e-20)
        return Covariances(self._origin + offset, mean_error, squares, products - np.outer(offset, mean_error))


class Covariances(NamedTuple):
    mean_input: np.ndarray
    mean_error: np.ndarray
    inputs: np.ndarray
    """Damped, so that it can be inverted."""
    with_errors: np.ndarray

    def refit(self) -> Refit:
        return Refit.of(np.linalg.solve(self.inputs, self.with_errors), self.mean_input, self.mean_error)


class Removal(NamedTuple):
    units: np.ndarray
    error: float
    """The mean squared error that this step adds to the layer's result."""
    weights: np.ndarray
    """The refitted weights of the inputs that are left."""


def remove_units(block: Block, covariance: np.ndarray, weights: np.ndarray) -> Iterator[Removal]:
    """A step at a time, always what the rest can best make up for, until one step is left (Optimal Brain Surgeon)."""
    inverse, units, width = np.linalg.inv(covariance), np.arange(block.units), block.unit_width
    while len(units) > block.step:
        by_unit, places = weights.reshape(len(units), width, -1), np.arange(len(units))
        own = inverse.reshape(len(units), width, len(units), width)[places, :, places]
        costs = np.einsum("uio,uio->u", by_unit, np.linalg.inv(own) @ by_unit if width > 1 else by_unit / own)
        # The first step also rounds the width down to whole steps.
        chosen = np.sort(np.argsort(costs, kind="stable")[: len(units) % block.step or block.step])
        gone = (width * chosen[:, None] + np.arange(width)).ravel()
        kept = np.delete(np.arange(len(inverse)), gone)
        stiffness, coupling = np.linalg.inv(inverse[np.ix_(gone, gone)]), inverse[np.ix_(kept, gone)]
        pull = stiffness @ weights[gone]
        error = float(np.vdot(weights[gone], pull))
        weights = weights[kept] - coupling @ pull
        inverse = inverse[kept].take(kept, axis=1)
        inverse -= (coupling @ stiffness) @ coupling.T
        yield Removal(units[chosen], max(error, 0.0), weights)
        units = np.delete(units, chosen)

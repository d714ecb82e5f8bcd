"""The error that quantizing a tensor leaves in its layers' results, estimated on a sample of its rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from narrowcast.formats.format import Format
from narrowcast.quantization.encoding import Encoding
from narrowcast.quantization.layer import UNBOUNDED
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.statistics import Observation
from narrowcast.quantization.tails import Cases, Tail

_MOST_ELEMENTS = 2**20
_ROUNDED_ELEMENTS, _ROUNDED_ROWS = 2**16, 64
_COLUMNS = 96
_ELEMENTS_AT_ONCE = 2**16
# Where a column's largest weight typically lands, when its largest pair sets the scale.
_PAIRED_LEVELS = 105
# The sample can miss a rare row that matters, such as a first token's.
# So each channel's extreme counts once in this many calls.
_CALLS_PER_EXTREME = 16


class Errors(NamedTuple):
    within: float
    """On values like those of the samples."""
    beyond: float


class ErrorModel:
    """The error energy that a choice adds to the results of the layers that read one tensor."""

    def __init__(
        self,
        seen: Observation,
        weights: Sequence[np.ndarray],
        weight_format: Format,
        bounds: tuple[float, float] = UNBOUNDED,
    ) -> None:
        channels = len(seen.statistics.low)
        self._rows = rows = seen.rows[:: -(seen.rows.size // -_MOST_ELEMENTS)]
        # Any few rows show the noise of rounding, but it takes all of them to find those that are clipped.
        self._few_rows = rows[:: max(min(rows.size // _ROUNDED_ELEMENTS, len(rows) // _ROUNDED_ROWS), 1)].copy()
        self._cases = Cases(rows, rows, np.full(len(rows), 1 / len(rows)))
        self._statistics = replace(seen.statistics, low=seen.unseen_range[0], high=seen.unseen_range[1])
        self._extremes = np.stack(seen.unseen_range)
        self._extreme_share = 1 / (seen.rows_per_call * _CALLS_PER_EXTREME)
        self._levels = _PAIRED_LEVELS if weight_format.paired else weight_format.limits[1]
        self._one_scale = weight_format.granularity == "tensor"
        input_sizes = np.abs(self._extremes).max(axis=0)
        self._columns = [
            (w, np.ones(w.shape[1])) if self._one_scale else _sample_columns(w, input_sizes) for w in weights
        ]
        self._gain = (
            sum(np.einsum("kn,kn->k", w, w, dtype=np.float64) for w in weights) if weights else np.ones(channels)
        )
        self._weight_errors: dict[bytes, float] = {}
        self._errors: dict[Choice, Errors] = {}
        self._whole, self.tail = seen.statistics, Tail.of(seen, np.asarray(self._gain), bounds)

    def __call__(self, choice: Choice) -> float:
        return sum(self.parts(choice))

    def parts(self, choice: Choice) -> Errors:
        if choice not in self._errors:
            self._errors[choice] = Errors(self.within_samples(choice), self.beyond_samples(choice))
        return self._errors[choice]

    def beyond_samples(self, choice: Choice) -> float:
        """From clipping values that are rarer than any in calibration."""
        if choice.scales_rows or choice.format.dynamic:
            return 0.0
        encoding = Encoding.of(choice, self._whole)
        return self._in_results(self.tail.extremes.clipping_error(encoding), encoding)

    def within_samples(self, choice: Choice) -> float:
        encoding = Encoding.of(choice, self._statistics)
        if encoding.by_row:  # each row has a noise of its own
            error = _squared_error(encoding, encoding.transformed(self._rows))
        else:
            error = _squared_error(encoding, encoding.transformed(self._few_rows).clip(*encoding.qparams.ends))
            error = error + self._cases.clipping_error(encoding)
        error = error + self._extreme_share * _squared_error(encoding, encoding.transformed(self._extremes))
        return self._in_results(error, encoding) + self._weight_error(encoding.divisor)

    def _in_results(self, error: np.ndarray, encoding: Encoding) -> float:
        return float(error @ (self._gain * encoding.divisor.astype(np.float64) ** 2))

    def _weight_error(self, divisor: np.ndarray) -> float:
        if (key := divisor.tobytes()) not in self._weight_errors:
            squared_steps = 0.0
            for matrix, counts in self._columns:
                absmax = _column_absmax(matrix, divisor)
                if self._one_scale:
                    absmax[:] = absmax.max()
                squared_steps += np.square(absmax / self._levels, dtype=np.float64) @ counts
            # Bias correction takes out the inputs' mean, so only their variance meets the weights' rounding error.
            variance = np.sum(np.square(self._statistics.deviation / divisor, dtype=np.float64))
            self._weight_errors[key] = float(squared_steps / 12 * variance)
        return self._weight_errors[key]


def _squared_error(encoding: Encoding, transformed: np.ndarray) -> np.ndarray:
    error = transformed - encoding.rounded(transformed)
    return np.asarray(np.einsum("rk,rk->k", error, error) / len(error))


def _column_absmax(matrix: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Once each row is multiplied by its factor."""
    absmax, step = np.zeros(matrix.shape[1], np.float32), max(_ELEMENTS_AT_ONCE // matrix.shape[1], 1)
    for rows in (slice(start, start + step) for start in range(0, len(matrix), step)):
        scaled = matrix[rows] * factors[rows, None]
        np.maximum(absmax, np.abs(scaled, out=scaled).max(axis=0), out=absmax)
    return absmax


def _sample_columns(matrix: np.ndarray, input_sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some columns, and how many each stands for.

    One with huge weights is often all that an outlier channel feeds. So a column's chance grows with its share of the
    error, at the two ends between which any smoothing lies, and such a one is always taken.
    """
    if (width := matrix.shape[1]) <= 2 * _COLUMNS:
        return matrix, np.ones(width)
    shares = [np.full(width, 1 / width)]
    for factors in (np.ones_like(input_sizes), input_sizes):
        energy = np.square(_column_absmax(matrix, factors), dtype=np.float64)
        if 0 < energy.sum() < np.inf:
            shares.append(energy / energy.sum())
    chances = np.minimum(_COLUMNS * np.mean(shares, axis=0), 1)
    taken = np.flatnonzero(np.diff(np.rint(np.cumsum(chances)), prepend=0))
    return matrix.take(taken, axis=1), 1 / chances[taken]

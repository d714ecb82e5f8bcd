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
from narrowcast.quantization.tails import Tail

_MOST_ELEMENTS = 2**20
_ROWS_AT_ONCE = 32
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
        self._rows = seen.rows[:: -(seen.rows.size // -_MOST_ELEMENTS)]
        self._statistics = replace(seen.statistics, low=seen.unseen_range[0], high=seen.unseen_range[1])
        self._extremes = np.stack(seen.unseen_range)
        self._extreme_share = 1 / (seen.rows_per_call * _CALLS_PER_EXTREME)
        # Every column counts: one with huge weights is often all that an outlier channel feeds.
        self._weights, self._levels = weights, weight_format.limits[1]
        self._one_scale = weight_format.granularity == "tensor"
        self._gain = (
            sum(np.einsum("kn,kn->k", w, w, dtype=np.float64) for w in weights) if weights else np.ones(channels)
        )
        self._weight_errors: dict[bytes, float] = {}
        self._whole, self.tail = seen.statistics, Tail.of(seen, np.asarray(self._gain), bounds)

    def __call__(self, choice: Choice) -> float:
        return self.within_samples(choice) + self.beyond_samples(choice)

    def parts(self, choice: Choice) -> Errors:
        return Errors(self.within_samples(choice), self.beyond_samples(choice))

    def beyond_samples(self, choice: Choice) -> float:
        """From clipping values that are rarer than any in calibration."""
        encoding = Encoding.of(choice, self._whole)
        if encoding.by_row or choice.format.dynamic:
            return 0.0
        return float(self.tail.clipping_error(encoding) @ (self._gain * encoding.divisor.astype(np.float64) ** 2))

    def within_samples(self, choice: Choice) -> float:
        encoding = Encoding.of(choice, self._statistics)
        error = self._squared_error(encoding, self._rows) + self._extreme_share * self._squared_error(
            encoding, self._extremes
        )
        return float(error @ (self._gain * encoding.divisor.astype(np.float64) ** 2)) + self._weight_error(
            encoding.divisor
        )

    @staticmethod
    def _squared_error(encoding: Encoding, rows: np.ndarray) -> np.ndarray:
        error = encoding.transformed(rows)
        error -= encoding.rounded(error)
        return np.asarray(np.einsum("rk,rk->k", error, error) / len(rows))

    def _weight_error(self, divisor: np.ndarray) -> float:
        if (key := divisor.tobytes()) not in self._weight_errors:
            squared_steps = 0.0
            for matrix in self._weights:
                absmax = np.zeros(matrix.shape[1], np.float32)
                for rows in (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(matrix), _ROWS_AT_ONCE)):
                    np.maximum(absmax, np.abs(matrix[rows] * divisor[rows, None]).max(axis=0), out=absmax)
                if self._one_scale:
                    absmax[:] = absmax.max()
                squared_steps += np.sum(np.square(absmax / self._levels, dtype=np.float64))
            # Bias correction takes out the inputs' mean, so only their variance meets the weights' rounding error.
            variance = np.sum(np.square(self._statistics.deviation / divisor, dtype=np.float64))
            self._weight_errors[key] = float(squared_steps / 12 * variance)
        return self._weight_errors[key]

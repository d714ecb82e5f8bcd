"""What a named metric has. It scores a model's first output against the labels in the data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from narrowcast.data.samples import Labels
from narrowcast.errors import InputError


@dataclass(frozen=True)
class Forecast:
    """The score to expect on many samples. On a few, whether an error happens to help or to hurt is mostly chance."""

    evidence: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    """From one sample's float output, other output and label."""
    score: Callable[[float, np.ndarray], float]
    """From the float model's score, and the `rows` of any of the samples."""
    rows: Callable[[np.ndarray], np.ndarray] = np.asarray
    """From the evidence of all of them."""


@dataclass(frozen=True)
class Metric:
    tally: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """One sample's counts. They add up over the samples."""
    score: Callable[[np.ndarray], float]
    higher_is_better: bool
    forecast: Forecast
    counts_answers: bool = False
    fits_slices: bool = True
    """It means the same on a part of the samples. A mean over the classes does not."""
    labels: Labels = "given"


def label_mismatch(output: np.ndarray, label: np.ndarray, wanted: str) -> InputError:
    return InputError(
        f"The labels ({label.dtype}{list(label.shape)} for one sample) do not fit the model's first output "
        f"({output.dtype}{list(output.shape)}). This metric needs {wanted}."
    )


def mean_of(counts: np.ndarray) -> float:
    return float(counts[0] / max(counts[1], 1))

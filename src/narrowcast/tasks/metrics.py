"""What a named metric has. It scores a model's first output, or its task's answer, against the labels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from narrowcast.data.samples import Labels
from narrowcast.errors import InputError

_USELESS_SCORE, _USELESS_RATE = 0.02, 0.9


@dataclass(frozen=True)
class Forecast:
    """The score to expect on many samples. On a few, whether an error happens to help or to hurt is mostly chance."""

    evidence: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray] | None
    """From one sample's float output, other output and label. None stands for the task's own expected terms."""
    score: Callable[[float, np.ndarray], float]
    """From the float model's score, and the `rows` of any of the samples."""
    rows: Callable[[np.ndarray], np.ndarray] = np.asarray
    """From the evidence of all of them."""


@dataclass(frozen=True)
class Metric:
    meaning: str
    tally: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """One sample's counts."""
    score: Callable[[np.ndarray], float]
    """From their sum or, unless the metric `adds_up`, from their stack."""
    higher_is_better: bool
    forecast: Forecast
    counts_answers: bool = False
    fits_slices: bool = True
    """It means the same on a part of the samples. A mean over the classes does not."""
    labels: Labels = "given"
    adds_up: bool = True
    why_useless: str = ""
    """For a score that runs up to 1: the likely causes, if the float model's is next to the worst."""

    @property
    def is_error_rate(self) -> bool:
        return bool(self.why_useless) and not self.higher_is_better

    def is_useless(self, score: float) -> bool:
        return score > _USELESS_RATE if self.is_error_rate else self.higher_is_better and score < _USELESS_SCORE

    def check_float_score(self, score: float) -> None:
        """Beside a useless score, any loss would look small."""
        if self.why_useless and self.is_useless(score):
            raise InputError(f"The float model itself scores {score:.3f} by {self.meaning}. {self.why_useless}")

    def score_all(self, tallies: np.ndarray) -> float:
        return self.score(tallies.sum(axis=0) if self.adds_up else tallies)


def label_mismatch(output: np.ndarray, label: np.ndarray, wanted: str) -> InputError:
    return InputError(
        f"The labels ({label.dtype}{list(label.shape)} for one sample) do not fit the model's first output "
        f"({output.dtype}{list(output.shape)}). This metric needs {wanted}."
    )


def mean_of(counts: np.ndarray) -> float:
    return float(counts[0] / max(counts[1], 1))


BY_TASK = Forecast(None, lambda score, rows: score * (1 - mean_of(rows.sum(axis=0))))
"""For a task whose label-free loss is an estimate of the share of this score that is lost."""

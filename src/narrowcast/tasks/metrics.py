"""Named metrics that score a model's first output against the labels in the data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from narrowcast.data.signature import kind_of
from narrowcast.errors import InputError
from narrowcast.tasks.near_misses import answers_lost, label_evidence, log_probabilities

_IGNORED = -100  # Hugging Face's label for a position that does not count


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


def _mismatch(output: np.ndarray, label: np.ndarray, wanted: str) -> InputError:
    return InputError(
        f"The labels ({label.dtype}{list(label.shape)} for one sample) do not fit the model's first output "
        f"({output.dtype}{list(output.shape)}). This metric needs {wanted}."
    )


def _classified(output: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scores [n, classes] and their class numbers [n]."""
    scores = output.reshape(-1, output.shape[-1] if output.ndim else 1)
    classes = scores.shape[1]
    if kind_of(label.dtype) not in "iubf" or label.size != len(scores) or classes < 2 or (label != label // 1).any():
        raise _mismatch(output, label, "one class number for each row of scores")
    numbers = label.ravel().astype(np.int64)
    counted = numbers != _IGNORED
    if ((numbers[counted] < 0) | (numbers[counted] >= classes)).any():
        raise _mismatch(output, label, f"class numbers from 0 to {classes - 1}")
    return scores[counted].astype(np.float64), numbers[counted]


def top_k(k: int) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def tally(output: np.ndarray, label: np.ndarray) -> np.ndarray:
        scores, numbers = _classified(output, label)
        hits = (np.argsort(-scores, axis=1, kind="stable")[:, :k] == numbers[:, None]).any(axis=1)
        return np.array([np.sum(hits & ~np.isnan(scores).any(axis=1)), len(numbers)])

    return tally


def _confusion(output: np.ndarray, label: np.ndarray) -> np.ndarray:
    scores, numbers = _classified(output, label)
    answers, classes = scores.argmax(axis=1), scores.shape[1]
    found = [numbers[answers == numbers], np.concatenate([answers, numbers])]
    return np.concatenate([np.bincount(part, minlength=classes) for part in found])


def _macro_f1(counts: np.ndarray) -> float:
    right, named = counts.reshape(2, -1)
    return float(np.mean(2 * right[named > 0] / named[named > 0]))


def _error(power: int) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def tally(output: np.ndarray, label: np.ndarray) -> np.ndarray:
        if kind_of(label.dtype) not in "iubf" or label.size != output.size:
            raise _mismatch(output, label, "one number for each value of the output")
        return np.array([np.sum(np.abs(output.ravel().astype(np.float64) - label.ravel()) ** power), label.size])

    return tally


def _mean(counts: np.ndarray) -> float:
    return float(counts[0] / max(counts[1], 1))


def _class_evidence(own: np.ndarray, other: np.ndarray, label: np.ndarray) -> np.ndarray:
    (scores, numbers), changed = _classified(own, label), _classified(other, label)[0]
    probabilities = bool((scores >= 0).all() and np.allclose(scores.sum(axis=1), 1, atol=1e-2))
    own, other = (log_probabilities(np.nan_to_num(x).clip(-1e30, 1e30), probabilities) for x in (scores, changed))
    return label_evidence(own, other, numbers)


def _change(own: np.ndarray, other: np.ndarray, label: np.ndarray) -> np.ndarray:
    return np.array([np.sum(np.square(other.astype(np.float64) - own)), own.size])


def _absolute_error_with(error: float, changes: np.ndarray) -> float:
    """Exact for normal errors and changes."""
    each = np.sqrt(error**2 + 2 / np.pi * changes[:, 0] / changes[:, 1].clip(min=1))
    return float(each @ changes[:, 1] / max(changes[:, 1].sum(), 1))


_ANSWERS = Forecast(_class_evidence, lambda score, rows: score - _mean(rows.sum(axis=0)), answers_lost)
# Rounding errors are all but independent of the model's own, so their squares add.
_SQUARES = Forecast(_change, lambda score, rows: score + _mean(rows.sum(axis=0)))
_ROOT = Forecast(_change, lambda score, rows: _SQUARES.score(score**2, rows) ** 0.5)

METRICS = {
    "accuracy": Metric(top_k(1), _mean, True, _ANSWERS, counts_answers=True),
    "top5": Metric(top_k(5), _mean, True, _ANSWERS, counts_answers=True),
    "f1": Metric(_confusion, _macro_f1, True, _ANSWERS, counts_answers=True),
    "mae": Metric(_error(1), _mean, False, Forecast(_change, _absolute_error_with)),
    "mse": Metric(_error(2), _mean, False, _SQUARES),
    "rmse": Metric(_error(2), lambda counts: _mean(counts) ** 0.5, False, _ROOT),
}

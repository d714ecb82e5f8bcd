"""The loss by class and by length, since a good mean can hide a slice of the samples that is ruined."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from narrowcast.data.samples import Sample
from narrowcast.data.signature import kind_of
from narrowcast.measure.estimate import Estimate, jackknife

_TIMES_BUDGET = 3
"""What a slice may lose."""
UNKNOWN = -1
"""The class or the length of a sample that has none."""
_FEWEST_SAMPLES = 5
_BANDS = 4
_MASK = re.compile("(attention_|input_|^)mask", re.IGNORECASE)

Dimension = Literal["class", "length"]
_Group = tuple[Dimension, str, np.ndarray]


@dataclass(frozen=True)
class Slice:
    by: Dimension
    name: str
    samples: Sequence[int]
    loss: Estimate
    """Its interval holds together with those of all the other slices."""
    limit: float
    is_distance: bool
    """The loss and the limit are distances, and not in the terms of a metric."""

    @property
    def ruined(self) -> bool:
        return self.loss.interval is not None and self.loss.interval[0] > self.limit


@dataclass(frozen=True)
class SliceLoss:
    """How the loss of any of the samples is computed."""

    rows: np.ndarray
    """One for each sample."""
    of_sum: Callable[[np.ndarray], float]
    one_answer: float
    """What a changed answer costs in a single sample."""
    budget: float
    is_distance: bool
    stands_in: bool = False
    """The budget is for a score that cannot be sliced. That score may excuse a distance that all slices share."""

    def estimate(self, members: np.ndarray, tail: float) -> Estimate:
        rows = self.rows[members]
        loss = jackknife(rows, self.of_sum, tail, self.one_answer / len(rows))
        if self.is_distance and loss.interval:
            return Estimate(loss.value, (max(loss.interval[0], 0.0), loss.interval[1]), loss.samples)
        return loss

    def limit(self, members: np.ndarray, tail: float) -> float:
        if not self.stands_in:
            return _TIMES_BUDGET * self.budget
        rest = self.estimate(~members, tail)
        return max(_TIMES_BUDGET * max(self.budget, rest.value), rest.interval[1] if rest.interval else math.inf)


def measure_slices(indices: Sequence[int], classes: np.ndarray, lengths: np.ndarray, loss: SliceLoss) -> list[Slice]:
    groups = [group for group in (*_by_class(classes), *_by_length(lengths)) if not group[2].all()]
    tail = 0.025 / max(len(groups), 1)  # Bonferroni: among many slices, some look bad by chance
    return [
        Slice(
            by,
            name,
            np.asarray(indices)[members].tolist(),
            loss.estimate(members, tail),
            loss.limit(members, tail),
            loss.is_distance,
        )
        for by, name, members in groups
    ]


def _by_class(classes: np.ndarray) -> Iterator[_Group]:
    """Classes with too few samples to judge are taken together."""
    known = classes != UNKNOWN
    numbers, counts = np.unique(classes[known], return_counts=True)
    common = numbers[counts >= _FEWEST_SAMPLES]
    for number in common:
        yield "class", f"class {number}", classes == number
    if (rare := known & ~np.isin(classes, common)).sum() >= _FEWEST_SAMPLES:
        yield "class", "rare classes", rare


def _by_length(lengths: np.ndarray) -> Iterator[_Group]:
    """Bands of equal ratio, which keep a few long samples apart. One with too few joins its neighbour."""
    left = lengths != UNKNOWN
    if left.sum() < _FEWEST_SAMPLES:
        return
    for edge in [*np.geomspace(max(lengths[left].min(), 1), max(lengths.max(), 1), _BANDS + 1)[1:-1], math.inf]:
        band = left & (lengths <= edge)
        rest = left & ~band
        if band.sum() >= _FEWEST_SAMPLES and not 0 < rest.sum() < _FEWEST_SAMPLES:
            least, most = lengths[band].min(), lengths[band].max()
            yield "length", f"length {least}" if least == most else f"lengths {least} to {most}", band
            left = rest


def class_of(sample: Sample, answers: Iterable[int | None]) -> int:
    """Its label, or else the float model's answer, where an output gives one answer for the sample."""
    if (answer := next((answer for answer in answers if answer is not None), None)) is None:
        return UNKNOWN
    label = sample.label
    is_number = label is not None and label.size == 1 and kind_of(label.dtype) in "iubf"
    return int(label.item()) if label is not None and is_number and label.item() % 1 == 0 else answer


def length_of(sample: Sample, shapes: Mapping[str, tuple[list[int], list[int]]]) -> int:
    """Its real tokens in a row or, without a mask, its size along the longest axis that varies among `shapes`."""
    if sample.sequence:
        return int(sample.sequence.tokens.shape[1])
    for name, mask in sample.feeds.items():
        if _MASK.search(name) and mask.ndim == 2 and mask.size and np.isin(mask, (0, 1)).all():
            return round(np.count_nonzero(mask) / len(mask))
    sizes = [
        size
        for name, array in sample.feeds.items()
        for axis, (size, least, most) in enumerate(zip(array.shape, *shapes[name], strict=False))
        if least < most and (axis or array.ndim == 1)
    ]
    return max(sizes, default=UNKNOWN)

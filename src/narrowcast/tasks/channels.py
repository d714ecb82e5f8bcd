"""A watch on each channel of an output, so that a small one cannot be ruined behind a good average."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

ALLOWANCE = 0.1
"""Channels differ, so each may lose this share of its own variance, or of its class's answers, before it counts."""
_MOST_CHANNELS = 1024  # along one axis; more are watched in runs of neighbours
_FEWEST_ROWS = 4
_FEWEST_ANSWERS = 16
# As shares of the median channel's variance: the least that a channel is taken to have.
_DEAD, _RARELY_FIRING = 1e-6, 0.1


@dataclass(frozen=True)
class Channels:
    """The positions along one axis of a float output."""

    axis: int
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def along_each_axis(cls, examples: Sequence[np.ndarray]) -> tuple[Channels, ...]:
        """Every axis but the batch that has one length in all of `examples`, which hold no NaN or inf."""
        found, rank = [], examples[0].ndim
        for axis in range(min(rank - 1, 1), rank) if rank else ():
            if len({e.shape[axis] if e.ndim == rank else 0 for e in examples}) > 1 or examples[0].shape[axis] < 2:
                continue
            rows = np.concatenate([_by_channel(example, axis) for example in examples])
            if len(rows) >= _FEWEST_ROWS:
                variance = rows.var(axis=0, dtype=np.float64)
                typical = np.median(variance[variance > 0]) if variance.any() else 0.0
                least = typical * np.where((rows == 0).any(axis=0), _RARELY_FIRING, _DEAD)
                # A constant channel has no variance to lose, so its size is the measure.
                mean = rows.mean(axis=0, dtype=np.float64)
                found.append(cls(axis, mean, np.maximum(np.where(variance > 0, variance, mean**2), least)))
        return tuple(found)

    @property
    def _starts(self) -> np.ndarray:
        return np.arange(0, len(self.mean), -(len(self.mean) // -_MOST_CHANNELS))

    def __len__(self) -> int:
        return len(self._starts)

    def terms(self, reference: np.ndarray, output: np.ndarray) -> np.ndarray:
        """[channel, (error energy, variance)]"""
        if reference.shape[self.axis : self.axis + 1] != self.mean.shape:
            return np.zeros((len(self), 2))
        wanted, got = _by_channel(reference, self.axis), _by_channel(output, self.axis)
        # Half from the examples, as a few rows can lie near a channel's mean by chance.
        variance = (np.square(wanted - self.mean).sum(axis=0) + len(wanted) * self.variance) / 2
        return np.add.reduceat(np.stack([np.square(got - wanted).sum(axis=0), variance], -1), self._starts)


@dataclass(frozen=True)
class Answers:
    """The classes of an output that holds many answers, as a detector's or a segmenter's does."""

    classes: np.ndarray

    @classmethod
    def common_in(cls, examples: Sequence[np.ndarray]) -> Answers:
        """One changed answer says nothing of a class that has few."""
        classes, counts = np.unique(np.concatenate([np.ravel(example) for example in examples]), return_counts=True)
        return cls(classes[counts >= _FEWEST_ANSWERS][:_MOST_CHANNELS])

    def __len__(self) -> int:
        return len(self.classes)

    def terms(self, answers: np.ndarray, lost: np.ndarray, worth: np.ndarray) -> np.ndarray:
        """[class, (lost, worth)], summed over the float model's `answers`."""
        watched = np.isin(answers, self.classes)
        places = np.searchsorted(self.classes, answers[watched])
        return np.stack([np.bincount(places, amount[watched], len(self)) for amount in (lost, worth)], -1)


def _by_channel(array: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])

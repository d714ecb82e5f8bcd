"""A measured figure and how far it can be trusted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

_RESAMPLES = 400
_ANGLES = 20_000


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None = None
    """95%. None where there is a single observation."""
    samples: int | None = None

    def times(self, factor: float) -> Estimate:
        interval = self.interval and (self.interval[0] * factor, self.interval[1] * factor)
        return Estimate(self.value * factor, interval, self.samples)


def bootstrap(observations: np.ndarray, statistic: Callable[[np.ndarray], float], unseen: float = 0.0) -> Estimate:
    """`statistic` of the rows, with its interval.

    A resample can only repeat what was seen, so the interval of a rare event would collapse when it never happened.
    `unseen` is how far one such event would move the figure, and widens the interval by about two of them.
    """
    value, count = float(statistic(observations)), len(observations)
    if count < 2 or not np.isfinite(value):
        return Estimate(value, None, count)
    random = np.random.default_rng(0)
    values = np.sort([statistic(observations[random.integers(count, size=count)]) for _ in range(_RESAMPLES)])
    low, high = values[int(0.025 * _RESAMPLES)], values[int(0.975 * _RESAMPLES)]
    small_sample = np.sqrt(count / (count - 1)) * (1 + 1.25 / (count - 1))  # about Student's t over the normal's 1.96
    below, above = max(value - low, 0) * small_sample, np.hypot(max(high - value, 0) * small_sample, 1.96 * unseen)
    return Estimate(value, (float(value - below), float(value + above)), count)


def jackknife(
    observations: np.ndarray, of_sum: Callable[[np.ndarray], float], tail: float, unseen: float = 0.0
) -> Estimate:
    """A statistic of the rows' sum, whose interval leaves out `tail` at each end: less than a bootstrap can resolve.

    A few rows can agree by chance, so the interval allows for one more that adds nothing. `unseen` is as above.
    """
    total, count = observations.sum(axis=0), len(observations)
    value = float(of_sum(total))
    if count < 2 or not np.isfinite(value):
        return Estimate(value, None, count)
    groups = min(count, _RESAMPLES)  # many rows are left out a few at a time
    error = np.sqrt(groups - 1) * np.std([of_sum(total - observations[n::groups].sum(axis=0)) for n in range(groups)])
    below, above = student_t(tail, groups - 1) * np.hypot(error, [value / count, unseen])
    return Estimate(value, (float(value - below), float(value + above)) if np.isfinite(error) else None, count)


def student_t(tail: float, freedom: float) -> float:
    """The value that Student's t exceeds with the probability `tail`, for at least one degree of freedom."""
    # With t = sqrt(freedom) * tan(angle), the density is a power of the cosine on a finite range.
    edges = np.linspace(0, np.pi / 2, _ANGLES + 1)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(1 - 2 * tail, mass / mass[-1], edges[1:])))


def geometric_mean(observations: Sequence[float]) -> Estimate:
    """Of a few independent figures, too few to resample."""
    logs, count = np.log(observations), len(observations)
    value = float(np.exp(logs.mean()))
    if count < 2:
        return Estimate(value, None, count)
    factor = float(np.exp(student_t(0.025, count - 1) * logs.std(ddof=1) / np.sqrt(count)))
    return Estimate(value, (value / factor, value * factor), count)

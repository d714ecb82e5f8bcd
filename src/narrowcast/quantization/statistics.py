"""What calibration learns about a tensor, gathered in memory that does not grow with the samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

_COMPONENTS = 64
_BLOCKS = 32
# The sampled rows can miss a rare one that matters, such as a first token's. So a channel's extreme counts this often.
_EXTREME_SHARE = 1 / 1024
# How many times wider than its own a range may be that a tensor shares with others: two bits.
_MOST_WIDENING = 4
RARE_SHARE = 1 / 4
"""Where more of the samples than this hold inf or NaN, that is how the model works."""


@dataclass(frozen=True)
class TensorStatistics:
    """One entry for each channel. With a Plan, these determine the quantized model."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    components: np.ndarray
    """[k, channels]. The correlation matrix is taken as componentsᵀ components, with ones on its diagonal."""
    weight_reach: np.ndarray
    """How large the weights that read each channel are, beside the largest of their output channel."""
    gate_reach: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    """For the tensors that one scale can pass through, from a gate's input on: that input's absmax. Otherwise empty."""

    def of_channels(self, kept: np.ndarray) -> TensorStatistics:
        return TensorStatistics(**{name: array[..., kept] for name, array in vars(self).items() if array.shape[-1]})

    def energy(self, centred: bool) -> np.ndarray:
        """What an error in a weight costs, for each input channel. A corrected bias takes care of the mean."""
        mean = self.mean.astype(np.float64)
        extreme = np.maximum(self.high - mean, mean - self.low)
        energy = np.square(self.deviation, dtype=np.float64) + _EXTREME_SHARE * extreme**2
        return np.asarray(energy if centred else energy + mean**2)


Statistics = Mapping[str, TensorStatistics]


@dataclass(frozen=True)
class Observation:
    """A tensor's statistics, and what the search needs besides to choose its methods."""

    statistics: TensorStatistics
    rows: np.ndarray
    """A uniform sample of rows [n, channels] from every other feed."""
    block_ranges: np.ndarray
    """[blocks, (low, high), channels]. The feeds are dealt into the blocks in turn."""
    rows_per_call: float
    """A tensor that no weights read has no channels, and each element counts as a row."""
    row_count: float
    """In all the feeds."""
    bad_calls: int = 0
    """The feeds on which it held inf or NaN. They count for nothing else."""

    @property
    def unseen_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The channels' range on the feeds that gave no `rows`. Trying it on them shows how it fares on new data."""
        others = self.block_ranges[1::2] if len(self.block_ranges) > 1 else self.block_ranges
        return others[:, 0].min(axis=0), others[:, 1].max(axis=0)


class Observer:
    """Accumulates one tensor's summaries, feed by feed."""

    def __init__(self) -> None:
        self._ranges: list[tuple[np.ndarray, np.ndarray]] = []
        self._rows: tuple[list[np.ndarray], list[np.ndarray]] = ([], [])
        self._total: np.ndarray | float = 0.0
        self._count = 0
        self._calls = 0
        self._bad_calls = 0
        self._usable = True

    def add(self, low: np.ndarray, high: np.ndarray, total: np.ndarray, count: int, rows: np.ndarray) -> None:
        """`rows` is this feed's share of the row sample; the caller keeps their total fixed."""
        if not count:
            return
        if not np.isfinite([low, high, total]).all():
            self._bad_calls += 1
            return
        self._usable &= not self._ranges or low.shape == self._ranges[0][0].shape
        if not self._usable:
            return
        block = self._calls % _BLOCKS
        if len(self._ranges) == block:
            self._ranges.append((low, high))
        self._ranges[block] = np.minimum(self._ranges[block][0], low), np.maximum(self._ranges[block][1], high)
        if len(rows):
            self._rows[block % 2].append(rows[:count])
        self._total = self._total + total.astype(np.float64)
        self._count += count
        self._calls += 1

    @property
    def is_usable(self) -> bool:
        return self._usable and bool(self._rows[0]) and self._bad_calls <= RARE_SHARE * (self._calls + self._bad_calls)

    @classmethod
    def pooled(cls, observers: Sequence[Observer]) -> Observer | None:
        """As if they had watched one tensor. None if one range would be too coarse for any of them."""
        ranges = [np.array(observer._ranges) for observer in observers]
        ends = np.array([(min(blocks.min(), 0), max(blocks.max(), 0)) for blocks in ranges])
        if len({blocks.shape[2:] for blocks in ranges}) > 1 or np.ptp(ends) > _MOST_WIDENING * np.diff(ends).min():
            return None
        pool = cls()
        for block in range(max(map(len, ranges))):
            lows, highs = np.stack([blocks[block] for blocks in ranges if block < len(blocks)], axis=1)
            pool._ranges.append((lows.min(axis=0), highs.max(axis=0)))
        for observer in observers:
            pool._rows = (pool._rows[0] + observer._rows[0], pool._rows[1] + observer._rows[1])
            pool._total = pool._total + observer._total
            pool._count += observer._count
            pool._calls += observer._calls
        return pool

    def finish(self, weight_reach: np.ndarray | None) -> Observation | None:
        """None if the tensor often held inf or NaN, or nothing at all: no scale would be right for it."""
        if not self.is_usable:
            return None
        mean = np.asarray(self._total / self._count, np.float32)
        centred = np.concatenate([*self._rows[0], *self._rows[1]]) - mean
        deviation = np.sqrt(np.mean(np.square(centred, dtype=np.float64), axis=0)).astype(np.float32)
        if weight_reach is None:
            weight_reach, components = np.ones_like(mean), np.zeros((0, len(mean)), np.float16)
        else:
            components = _leading_components(centred / np.where(deviation > 0, deviation, 1))
        blocks = np.array(self._ranges)
        low, high = blocks[:, 0].min(axis=0), blocks[:, 1].max(axis=0)
        statistics = TensorStatistics(low, high, mean, deviation, components, weight_reach)
        rows = np.concatenate(self._rows[0])
        return Observation(statistics, rows, blocks, self._count / self._calls, self._count, self._bad_calls)


def _leading_components(standardized: np.ndarray) -> np.ndarray:
    """By subspace iteration. Components that the rows are too few to tell from chance are left out."""
    count, channels = standardized.shape
    rank = min(_COMPONENTS, channels, count // 8)
    basis = standardized[:: max(count // max(rank, 1), 1)][:rank].T
    for _ in range(2):
        basis = standardized.T @ np.linalg.qr(standardized @ basis)[0]
    return np.asarray(basis.T / np.sqrt(count), np.float16)

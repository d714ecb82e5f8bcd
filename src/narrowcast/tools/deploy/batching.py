"""Splitting a batch into micro-batches, and joining their outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.errors import InputError

Axes = Mapping[str, int]
"""The batch's axis, for each tensor that has one."""


def count_rows(feeds: Feeds, axes: Axes) -> int:
    counts = {name: feeds[name].shape[axis] for name, axis in axes.items()}
    if len(sizes := set(counts.values())) > 1 or 0 in sizes:
        listed = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise InputError(f"Each input must have the same number of rows, and at least one, but {listed}.")
    return int(sizes.pop())


def take_rows(feeds: Feeds, axes: Axes, rows: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
    """A row past the end is the last again, which the model is known to take, and which changes no range."""
    return {name: x.take(rows, axes[name], mode="clip") if name in axes else x for name, x in feeds.items()}


def split(feeds: Feeds, axes: Axes, size: int) -> list[dict[str, np.ndarray]]:
    """Full micro-batches are views, as every device would wait while a large batch was copied."""
    rows = count_rows(feeds, axes)
    full = rows - rows % size
    pieces = [
        {name: rows_between(x, axes[name], start, start + size) if name in axes else x for name, x in feeds.items()}
        for start in range(0, full, size)
    ]
    return pieces if full == rows else [*pieces, take_rows(feeds, axes, np.arange(full, full + size))]


def stack(batches: Sequence[Feeds], axes: Axes) -> dict[str, np.ndarray]:
    """What has no rows is taken from the first."""
    return {
        name: np.concatenate([feeds[name] for feeds in batches], axes[name]) if name in axes else first
        for name, first in batches[0].items()
    }


def can_stack(feeds: Feeds, other: Feeds, axes: Axes) -> bool:
    def row_shape(array: np.ndarray, axis: int) -> tuple[int, ...]:
        return array.shape[:axis] + array.shape[axis + 1 :]

    return all(
        row_shape(x, axes[name]) == row_shape(other[name], axes[name])
        if name in axes
        else np.array_equal(x, other[name])
        for name, x in feeds.items()
    )


def rows_between(array: np.ndarray, axis: int, start: int, stop: int) -> np.ndarray:
    return array[(*[slice(None)] * axis, slice(start, stop))]

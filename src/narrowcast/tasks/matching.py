"""Pairing the rows of two lists that differ in length or order, as a graph that picks its own rows gives them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from narrowcast.data.signature import TensorSpec, kind_of

_MOST_PAIRS = 2**22
"""Past this, rows are paired by their places, which can only make the loss greater."""


def pair_up(gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns, each at most once, from the greatest gain down to the last that is above 0."""
    gains, rows, columns = gains.copy(), [np.zeros(0, int)], [np.zeros(0, int)]
    while gains.size and gains.max() > 0:
        best, every = gains.argmax(axis=1), np.arange(len(gains))
        mutual = every[(gains.argmax(axis=0)[best] == every) & (gains[every, best] > 0)]
        rows.append(mutual)
        columns.append(best[mutual])
        gains[mutual] = gains[:, best[mutual]] = 0
    return np.concatenate(rows), np.concatenate(columns)


def align_rows(
    specs: Mapping[int, TensorSpec], references: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], list[np.ndarray], dict[int, int]]:
    """Both sides with their picked rows in one order, and how many of each output's face a blank one."""
    lone: dict[int, int] = {}
    wanted, got, groups = list(references), list(outputs), dict[tuple[int, int], dict[int, int]]()
    for place, spec in specs.items():
        if (axis := _picked_axis(spec, wanted[place], got[place])) is not None:
            groups.setdefault((wanted[place].shape[axis], got[place].shape[axis]), {})[place] = axis
    for (own_count, other_count), axes in groups.items():
        sides = [[np.moveaxis(side[place], axis, 0) for place, axis in axes.items()] for side in (wanted, got)]
        own = other = np.arange(min(own_count, other_count))
        # Frames and tokens keep their places, since their order is part of the answer.
        if all(specs[place].picks_rows for place in axes) and 0 < own_count * other_count <= _MOST_PAIRS:
            own, other = pair_up(sum(map(_gains, *sides), np.zeros((own_count, other_count))))
        extra = np.setdiff1d(np.arange(other_count), other)
        order = np.r_[np.full(own_count, other_count), extra]
        order[own] = other
        lone |= dict.fromkeys(axes, own_count - len(own) + len(extra))
        for (place, axis), reference, output in zip(axes.items(), *sides, strict=True):
            wanted[place] = np.moveaxis(_with_blanks(reference, len(extra)), 0, axis)
            got[place] = np.moveaxis(_with_blanks(output, 1)[order], 0, axis)
    return wanted, got, lone


def _picked_axis(spec: TensorSpec, reference: np.ndarray, output: np.ndarray) -> int | None:
    if not spec.computed_shape or reference.ndim != output.ndim or kind_of(reference.dtype) not in "iubf":
        return None
    free = [axis for axis in range(reference.ndim) if spec.fixed(axis) is None]
    if differing := [axis for axis in range(reference.ndim) if reference.shape[axis] != output.shape[axis]]:
        return differing[0] if len(differing) == 1 else None
    return next((axis for axis in free if reference.shape[axis] > 1), None) if spec.is_ranked else None


def _gains(reference: np.ndarray, output: np.ndarray) -> np.ndarray:
    """The error that pairing two rows saves over leaving both alone, as a share of a typical row."""
    own, other = (np.nan_to_num(rows.reshape(len(rows), -1).astype(np.float64)) for rows in (reference, output))
    with np.errstate(all="ignore"):
        error = np.square(own).sum(axis=1)[:, None] + np.square(other).sum(axis=1) - 2 * own @ other.T
        if kind_of(reference.dtype) != "f":
            return np.asarray(error == 0, float)
        return np.asarray(np.nan_to_num(2 - error / (np.square(own).sum(axis=1).mean() or 1.0)))


def _with_blanks(rows: np.ndarray, count: int) -> np.ndarray:
    blank = np.full((count, *rows.shape[1:]), 0 if kind_of(rows.dtype) in "fb" else -1)  # 0 is a common label
    return np.concatenate([rows, blank.astype(rows.dtype)])

"""Values with the noise that rounding may have added to them, worked on a block at a time in float64."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from narrowcast.tools.onednn.case import Shape
from narrowcast.tools.onednn.dtypes import F8, FLOATS, INDICES, NUMPY, describe_type, limits

MARGIN = 4
"""A result may be this many times its noise from the reference."""
UNIT = 2.0**-24
"""The most that one rounding to f32 changes a value, as a share of it."""
_BLOCK = 2**14

Index = tuple[slice, ...]
Block = tuple[np.ndarray, np.ndarray | None]
"""Values, and the squares of their noise. None says that they are exact."""


@dataclass(frozen=True)
class Noisy:
    values: np.ndarray
    noise: np.ndarray | None = None
    rounding: str | None = None
    """A float type that the values are yet to be rounded to. A runtime may do that, or fuse the rounding away."""

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @classmethod
    def blank(cls, shape: Shape, dtype: str) -> Noisy:
        values = np.empty(shape, NUMPY[dtype] if dtype in INDICES else np.float32)
        return cls(values, np.zeros(shape, np.float32), dtype if dtype in FLOATS else None)

    def move(self, move: Callable[[np.ndarray], np.ndarray]) -> Noisy:
        return Noisy(move(self.values), None if self.noise is None else move(self.noise), self.rounding)

    def reshape(self, shape: Sequence[int]) -> Noisy:
        return self.move(lambda array: array.reshape(shape))

    def transpose(self, order: Sequence[int]) -> Noisy:
        return self.move(lambda array: array.transpose(order))

    def read(self, index: Index = ()) -> Block:
        """`index` is for the last axes. An axis of size 1 broadcasts, so it is taken whole."""
        pairs = list(zip(index[::-1], self.shape[::-1], strict=False))[::-1]
        own: Any = (..., *(part if size != 1 else slice(None) for part, size in pairs))
        values = self.values[own].astype(np.float64)
        squares = None if self.noise is None else np.square(self.noise[own], dtype=np.float64)
        if self.rounding is None:
            return values, squares
        # The square of `half_step`, in fewer passes.
        added, (share, least, largest) = np.asarray(np.square(values)), _squared_limits(self.rounding)
        if not added.max(initial=0) <= largest:
            added = np.where(np.isfinite(added), np.where(added > largest, np.inf, added), 0)
        added += least
        added *= share
        if squares is not None:
            added += squares
        return values, added

    def write(self, index: Index, block: Block) -> None:
        values, squares = block
        self.values[index] = values
        if squares is not None and self.noise is not None:
            noise = np.sqrt(squares)
            self.noise[index] = np.where(np.isnan(noise), np.inf, noise) if np.isnan(noise.max()) else noise


@cache
def _squared_limits(dtype: str) -> tuple[float, float, float]:
    info = describe_type(dtype)
    return (float(info.eps) / 2) ** 2, float(info.smallest_normal) ** 2, float(info.max) ** 2


def half_step(values: np.ndarray, dtype: str) -> np.ndarray:
    """The most that rounding to a float type changes each value."""
    return np.asarray(
        float(describe_type(dtype).eps) / 2 * (np.abs(values) + float(describe_type(dtype).smallest_normal))
    )


def round_to(values: np.ndarray, dtype: str) -> np.ndarray:
    """To the nearest value of the type, ties to even. Integers and f8 saturate."""
    if dtype not in FLOATS:
        values = np.clip(values, *limits(dtype))
    return np.asarray(values.astype(NUMPY[dtype]).astype(np.float64) if dtype in (*FLOATS, *F8) else np.rint(values))


def blocks(shape: Shape, whole: Collection[int] = (), elements: int = _BLOCK) -> Iterator[Index]:
    """Indices that cover `shape` in parts of about `elements`, and cut none of the axes in `whole`."""
    if 0 in shape:
        return
    room = elements // math.prod(shape[axis] for axis in whole)
    cuts = []
    for axis, size in reversed(list(enumerate(shape))):
        step = size if axis in whole else max(min(size, room), 1)
        room //= 1 if axis in whole else size
        cuts.append([slice(start, start + step) for start in range(0, size, step)] if step < size else [slice(None)])
    yield from itertools.product(*cuts[::-1])


def map_blocks(
    rule: Callable[..., Sequence[Block]], operands: Sequence[Noisy], dtypes: Sequence[str], whole: Collection[int] = ()
) -> list[Noisy]:
    """Applies `rule` to blocks of the broadcast operands. Its results may have size 1 along the axes in `whole`."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    results: list[Noisy] = []
    exact = True
    for index in blocks(shape, whole):
        found = rule(*(operand.read(index) for operand in operands))
        for (values, _), dtype in () if results else zip(found, dtypes, strict=False):
            sizes = tuple(values.shape[axis] if axis in whole else size for axis, size in enumerate(shape))
            results.append(Noisy.blank(sizes, dtype))
        for result, block in zip(results, found, strict=False):
            result.write(index, block)
            exact &= block[1] is None
    return [replace(result, noise=None) for result in results] if exact else results


def propagate(function: Callable[..., np.ndarray], *operands: Block) -> Block:
    """An elementwise function. Each operand is moved by its whole margin both ways, which also finds any step."""
    points = [values for values, _ in operands]
    result = np.asarray(function(*points), np.float64)
    total = None
    for place, (values, squares) in enumerate(operands):
        if squares is None or squares.max() == 0:
            continue
        margin = MARGIN * np.sqrt(squares)
        ends = [function(*points[:place], end, *points[place + 1 :]) for end in (values - margin, values + margin)]
        change = np.maximum(np.abs(ends[0] - result), np.abs(ends[1] - result))
        if np.isnan(change.max()):
            steady = same(ends[0], result) & same(ends[1], result)
            change = np.where(steady, 0, np.where(np.isnan(change), np.inf, change))
        total = plus(total, np.square(change / MARGIN))
    return result, total


def same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a == b) | (np.isnan(a) & np.isnan(b)))


def plus(squares: np.ndarray | None, more: np.ndarray) -> np.ndarray:
    return more if squares is None else np.asarray(squares + more)


def add_error(block: Block, error: np.ndarray | float) -> Block:
    """Adds an op's own error, where its result is finite."""
    values, squares = block
    added = np.square(error)
    return values, plus(squares, added if np.isfinite(added.max()) else np.where(np.isfinite(values), added, 0))


def summing_error(terms: int) -> float:
    """The squared relative error of a sum in f32, whose roundings add up as a random walk."""
    return UNIT**2 * (terms + 16)

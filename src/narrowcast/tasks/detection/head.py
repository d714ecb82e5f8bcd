"""How a detector's outputs are read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Size = tuple[int, int]
"""The height and width of the model's input."""
MOST_SHARE = 2.0
"""Coordinates up to this are shares of the image, and not pixels."""


@dataclass(frozen=True)
class Head:
    name: str
    places: tuple[int, ...]
    read: Callable[[Sequence[np.ndarray], Size], np.ndarray]
    """To [images, rows, (box, class, score)], or to [images, anchors, (box, each class's score)]."""
    has_anchors: bool = False
    """Each row belongs to a place in the image, and overlapping ones are still to be suppressed."""


def image_size(feeds: Mapping[str, np.ndarray]) -> Size | None:
    """Channels come first, unless the last axis holds one or three."""
    by_size = sorted(feeds.values(), key=lambda array: -array.size)
    for array in by_size:
        if array.ndim in (3, 4) and {1, 3} & {array.shape[-3], array.shape[-1]}:
            height, width = (
                array.shape[-2:] if array.shape[-3] in (1, 3) and array.shape[-1] > 3 else array.shape[-3:-1]
            )
            return height, width
    return next(((array.shape[2], array.shape[3]) for array in by_size if array.ndim == 4), None)


def are_scores(values: np.ndarray) -> bool:
    return bool(((values > -1e-3) & (values < 1.001)).all())


def are_whole(values: np.ndarray) -> bool:
    return bool((values % 1 == 0).all())

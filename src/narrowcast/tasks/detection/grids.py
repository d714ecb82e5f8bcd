"""YOLO's heads: one output, with a row for each cell of its grids, or three."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from narrowcast.tasks.detection.boxes import from_centres
from narrowcast.tasks.detection.head import MOST_SHARE, Head, Size, are_scores, are_whole

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


def _cells(size: Size, strides: Sequence[int]) -> np.ndarray:
    """[cells, (column, row, stride)]"""
    grids = [np.indices([math.ceil(side / stride) for side in size]).reshape(2, -1) for stride in strides]
    return np.concatenate([np.c_[x, y, np.full(len(x), stride)] for (y, x), stride in zip(grids, strides, strict=True)])


def grid_head(place: int, output: np.ndarray, size: Size) -> Head | None:
    counts = {len(_cells(size, strides)) * each: (strides, each) for strides in _STRIDES[::-1] for each in (3, 1)}
    if output.ndim != 3 or (axis := next((axis for axis in (1, 2) if output.shape[axis] in counts), None)) is None:
        return None
    rows, (strides, each) = np.moveaxis(output, axis, 1), counts[output.shape[axis]]
    if rows.shape[2] < 5 or not are_scores(rows[..., 4:]):
        return None
    if rows.shape[2] == 6 and are_whole(rows[..., 5]) and not rows[..., 5].all():  # class numbers, and so a list
        return None
    largest = rows[..., :4].max()
    has_log_sizes = (rows[..., 2:4] < 0).any() and largest < min(size) / 2  # centres in pixels would reach further
    is_raw = each == 1 and bool(has_log_sizes or MOST_SHARE < largest < min(size) / 4)
    # Beside an objectness, the classes' scores stay high on the background.
    stays_high = rows.shape[2] > 5 and np.median(rows[..., 5:].max(axis=2)) > 0.01
    has_objectness = rows.shape[2] > 5 and (each == 3 or is_raw or stays_high or (rows[..., 4] == 1).all())
    are_shares = not is_raw and largest <= MOST_SHARE

    def read(outputs: Sequence[np.ndarray], size: Size) -> np.ndarray:
        rows = np.moveaxis(outputs[0], axis, 1)
        boxes = rows[..., :4] * (np.tile(size[::-1], 2) if are_shares else 1)
        if is_raw:
            cells = _cells(size, strides)
            boxes = (
                np.concatenate([boxes[..., :2] + cells[:, :2], np.exp(boxes[..., 2:].clip(max=10))], -1) * cells[:, 2:]
            )
        scores = rows[..., 5:] * rows[..., 4:5] if has_objectness else rows[..., 4:]
        return np.concatenate([from_centres(boxes), scores], axis=-1, dtype=np.float32)

    return Head("YOLOv5" if each == 3 else "YOLOX" if has_objectness else "YOLOv8", (place,), read, True)

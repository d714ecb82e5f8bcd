"""The forms in which detectors give their boxes, and how each is recognized and read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from narrowcast.tasks.detection.boxes import MOST_DETECTIONS, from_centres
from narrowcast.tasks.model_task import Clues
from narrowcast.tasks.near_misses import log_probabilities

Size = tuple[int, int]
"""The height and width of the model's input."""
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_TABLES = ("bbbbs", "bbbbsc", "bbbbcs", "csbbbb", "ibbbbcs", "ibbbbsc", "icsbbbb")
"""The columns of a list of detections: image, box, class and score."""
_MOST_SHARE = 2.0
"""Coordinates up to this are shares of the image, and not pixels."""


@dataclass(frozen=True)
class Head:
    name: str
    places: tuple[int, ...]
    read: Callable[[Sequence[np.ndarray], Size], np.ndarray]
    """To [images, rows, (box, class, score)], or to [images, anchors, (box, each class's score)]."""
    has_anchors: bool = False
    """Each row belongs to a place in the image, and overlapping ones are still to be suppressed."""


def image_size(feeds: dict[str, np.ndarray]) -> Size | None:
    for array in sorted(feeds.values(), key=lambda array: -array.size):
        if array.ndim in (3, 4) and {1, 3} & {array.shape[-3], array.shape[-1]}:
            height, width = (
                array.shape[-2:] if array.shape[-3] in (1, 3) and array.shape[-1] > 3 else array.shape[-3:-1]
            )
            return height, width
    return None


def find_head(clues: Clues) -> Head | None:
    if (size := image_size(dict(clues.examples[0].feeds))) is None:
        return None
    numeric = [p for p, one in enumerate(clues.examples[0].outputs) if np.asarray(one).dtype.kind in "iuf"]
    numeric.sort(key=lambda place: "box" not in clues.outputs[place].name.lower())  # four classes look like a box
    outputs = {place: [np.asarray(e.outputs[place], np.float32) for e in clues.examples] for place in numeric}
    heads = [*(_yolo(place, parts[0], size) for place, parts in outputs.items()), *_with_boxes(outputs)]
    return next(filter(None, heads), None)


def _are_scores(values: np.ndarray) -> bool:
    return bool(((values > -1e-3) & (values < 1.001)).all())


def _are_whole(values: np.ndarray) -> bool:
    return bool((values % 1 == 0).all())


def _cells(size: Size, strides: Sequence[int]) -> np.ndarray:
    """[cells, (column, row, stride)]"""
    grids = [np.indices([math.ceil(side / stride) for side in size]).reshape(2, -1) for stride in strides]
    return np.concatenate([np.c_[x, y, np.full(len(x), stride)] for (y, x), stride in zip(grids, strides, strict=True)])


def _yolo(place: int, output: np.ndarray, size: Size) -> Head | None:
    """It has a row for each cell of its grids, or three."""
    counts = {len(_cells(size, strides)) * each: (strides, each) for strides in _STRIDES[::-1] for each in (3, 1)}
    if output.ndim != 3 or (axis := next((axis for axis in (1, 2) if output.shape[axis] in counts), None)) is None:
        return None
    rows, (strides, each) = np.moveaxis(output, axis, 1), counts[output.shape[axis]]
    if rows.shape[2] < 5 or not _are_scores(rows[..., 4:]) or (_are_whole(rows[..., 5:6]) and rows.shape[2] == 6):
        return None
    is_raw = each == 1 and bool((rows[..., 2:4] < 0).any() or _MOST_SHARE < rows[..., :4].max() < min(size) / 4)
    # Beside an objectness, the classes' scores stay high on the background.
    has_objectness = rows.shape[2] > 5 and (each == 3 or is_raw or np.median(rows[..., 5:].max(axis=2)) > 0.01)
    are_shares = not is_raw and rows[..., :4].max() <= _MOST_SHARE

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


def _with_boxes(outputs: dict[int, list[np.ndarray]]) -> Iterator[Head]:
    """The heads whose boxes are an output of their own, or the columns of a table."""
    for place, parts in outputs.items():
        if parts[0].ndim not in (2, 3) or len({part.shape[-1] for part in parts}) > 1:
            continue
        rows = np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])
        beside = {
            other: np.concatenate([one.reshape(-1, one.shape[-1] if one.ndim == parts[0].ndim else 1) for one in ones])
            for other, ones in outputs.items()
            if other != place and all(_has_rows_of(one, part) for one, part in zip(ones, parts, strict=True))
        }
        singles = [other for other, values in beside.items() if values.shape[1] == 1]
        classes = [other for other in singles if _are_whole(beside[other])][:1]
        scores = [other for other in singles if _are_scores(beside[other]) and other not in classes][:1]
        counts = [p for p, ones in outputs.items() if p not in beside and ones[0].size == 1 and _are_whole(ones[0])]
        if rows.shape[1] == 4 and (wide := [other for other in beside if other not in singles]) and not scores:
            if box_reader := _box_reader(rows):
                yield _with_class_scores((place, wide[0]), box_reader, beside[wide[0]])
            continue
        tables = [columns for columns in _TABLES if len(columns) == rows.shape[1] and _fits(rows, columns)]
        for columns in tables or ["bbbb"] * (rows.shape[1] == 4 and bool(scores)):
            first = columns.index("b")
            if box_reader := _box_reader(rows[:, first : first + 4]):
                joined = [(other, kind) for kind, found in (("s", scores), ("c", classes)) for other in found]
                joined = [(other, kind) for other, kind in joined if kind not in columns]
                columns += "".join(kind for _, kind in joined)
                read = partial(_read_list, columns, box_reader, 1 + len(joined))
                yield Head("a list of boxes", (place, *(other for other, _ in joined), *counts[:1]), read)


def _has_rows_of(other: np.ndarray, boxes: np.ndarray) -> bool:
    rank = boxes.ndim - 1
    return other.shape[:rank] == boxes.shape[:rank] and other.ndim <= boxes.ndim and 0 not in other.shape[rank:]


def _fits(rows: np.ndarray, columns: str) -> bool:
    scores = rows[:, columns.index("s")]
    numbers = rows[:, [index for index, kind in enumerate(columns) if kind in "ic"]]
    return _are_scores(scores) and not _are_whole(scores) and _are_whole(numbers)


BoxReader = Callable[[np.ndarray, Size], np.ndarray]


def _box_reader(boxes: np.ndarray) -> BoxReader | None:
    """To corners in pixels. None if these are no boxes."""
    are_corners = bool(len(boxes)) and (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() > 0.98
    if not len(boxes) or not (are_corners or (boxes[:, 2:] >= 0).all()):
        return None
    are_shares = boxes.max() <= _MOST_SHARE
    return lambda given, size: (
        (given if are_corners else from_centres(given)) * (np.tile(size[::-1], 2) if are_shares else 1)
    )


def _read_list(
    columns: str, box_reader: BoxReader, joined: int, outputs: Sequence[np.ndarray], size: Size
) -> np.ndarray:
    """The first `joined` outputs are the `columns`. Another is the count of the rows that are in use."""
    shape = outputs[0].shape[:-1]
    table = np.concatenate([outputs[0], *(part.reshape(*shape, 1) for part in outputs[1:joined])], axis=-1)
    table = table if table.ndim == 3 else table[None]
    first, scores = columns.index("b"), table[..., columns.index("s")]
    classes = table[..., columns.index("c")] if "c" in columns else np.zeros_like(scores)
    if outputs[joined:]:
        scores = scores * (np.arange(table.shape[1]) < outputs[joined].reshape(-1, 1))
    found = np.dstack([box_reader(table[..., first : first + 4], size), classes, scores])
    if "i" not in columns:
        return found
    images = table[0, :, columns.index("i")]
    return np.stack([found[0] * (images == image)[:, None] for image in range(int(images.max(initial=0)) + 1)])


def _with_class_scores(places: tuple[int, int], box_reader: BoxReader, examples: np.ndarray) -> Head:
    """Probabilities belong to anchors, as in SSD. Logits belong to DETR's queries, which need no suppression."""
    are_logits, width = not _are_scores(examples), examples.shape[1]
    has_background = not are_logits and np.allclose(examples.sum(axis=1), 1, atol=1e-2)
    has_no_object = (examples.argmax(axis=1) == width - 1).mean() > 0.3

    def read(outputs: Sequence[np.ndarray], size: Size) -> np.ndarray:
        boxes, scores = (part if part.ndim == 3 else part[None] for part in outputs)
        boxes = box_reader(boxes, size)
        if not are_logits:
            return np.concatenate([boxes, scores[..., int(has_background) :]], axis=-1, dtype=np.float32)
        scores = np.exp(log_probabilities(scores))[..., :-1] if has_no_object else 1 / (1 + np.exp(-scores))
        flat = (scores * (scores == scores.max(-1, keepdims=True)) if has_no_object else scores).reshape(len(boxes), -1)
        best = np.argsort(-flat, axis=1, kind="stable")[:, :MOST_DETECTIONS]
        queries, classes = np.divmod(best, scores.shape[-1])
        return np.dstack([np.take_along_axis(boxes, queries[..., None], 1), classes, np.take_along_axis(flat, best, 1)])

    return Head("DETR" if are_logits else "SSD", places, read, not are_logits)

"""COCO's mean average precision: over the classes, and over overlaps from 0.5 to 0.95."""

from __future__ import annotations

import numpy as np

from narrowcast.errors import InputError
from narrowcast.tasks.detection.boxes import MOST_DETECTIONS, area, intersection, iou
from narrowcast.tasks.metrics import BY_TASK, Metric

_OVERLAPS, _RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
_CLASS, _SCORE, _TRUE_CLASS, _TRUE_COUNT, _HITS = 0, 1, 2, 3, slice(4, None)
_IGNORED = -1


def _tally(detections: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """From [images, rows, (box, class, score)], best first, and [images, rows, (box, class, crowd)].

    A class below 0 marks an unused row. Each image's table has its detections and, beside them, its counts of objects.
    """
    tables = np.zeros((len(detections), MOST_DETECTIONS, 4 + len(_OVERLAPS)), np.float32)
    tables[..., _CLASS] = -1
    for table, found, objects in zip(tables, detections, truth, strict=True):
        found, objects = found[found[:, 4] >= 0], objects[objects[:, 4] >= 0]
        classes, counts = np.unique(objects[objects[:, 5] == 0, 4], return_counts=True)
        if len(classes) > MOST_DETECTIONS:
            raise InputError(f"An image has objects of {len(classes)} classes. map takes {MOST_DETECTIONS} at most.")
        table[: len(classes), _TRUE_CLASS], table[: len(classes), _TRUE_COUNT] = classes, counts
        table[: len(found), : _SCORE + 1], table[: len(found), _HITS] = found[:, 4:], _match(found, objects)
    return tables


def _match(found: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """[detections, overlaps]: 1 for a hit and 0 for a false one. One that lies inside a crowd is ignored."""
    boxes, is_crowd = found[:, None, :4], objects[:, 5] > 0
    same_class = found[:, None, 4] == objects[:, 4]
    inside = intersection(boxes, objects[:, :4]) / area(boxes).clip(min=1e-12) * (same_class & is_crowd)
    hits = np.where(inside.max(axis=1, initial=0)[:, None] >= _OVERLAPS, _IGNORED, 0)
    overlaps = iou(boxes, objects[:, :4]) * (same_class & ~is_crowd & (area(boxes) > 0))
    free = np.ones((len(_OVERLAPS), len(objects)), bool)
    for row in np.flatnonzero(overlaps.max(axis=1, initial=0) >= _OVERLAPS[0]):
        fits = free * overlaps[row]
        is_hit = fits.max(axis=1) >= _OVERLAPS
        free[is_hit, fits.argmax(axis=1)[is_hit]], hits[row, is_hit] = False, 1
    return hits


def _score(tallies: np.ndarray) -> float:
    rows = tallies.reshape(-1, tallies.shape[-1])
    counted = rows[rows[:, _TRUE_COUNT] > 0]
    classes, places = np.unique(counted[:, _TRUE_CLASS], return_inverse=True)
    objects = np.bincount(places, counted[:, _TRUE_COUNT])
    rows = rows[np.isin(rows[:, _CLASS], classes)]
    if not len(rows):
        return 0.0
    rows = rows[np.lexsort((-rows[:, _SCORE], rows[:, _CLASS]))]
    hits, owners = rows[:, _HITS].T, np.searchsorted(classes, rows[:, _CLASS])
    overlap, row = np.nonzero(hits > 0)
    start = np.searchsorted(owners, owners[row])

    def so_far(flags: np.ndarray) -> np.ndarray:
        """At each hit, within its class."""
        totals = np.pad(flags.cumsum(axis=1), ((0, 0), (1, 0)))
        return np.asarray(totals[overlap, row + 1] - totals[overlap, start])

    right, curve = so_far(hits > 0), overlap * len(classes) + owners[row]
    # The offsets keep each curve's running maximum from reaching into the curve before it.
    precision = np.maximum.accumulate((right / so_far(hits != _IGNORED) - curve)[::-1])[::-1] + curve
    reached, before = (np.searchsorted(_RECALLS, count / objects[owners[row]], "right") for count in (right, right - 1))
    return float(precision @ (reached - before * (right > 1)) / (len(_RECALLS) * len(_OVERLAPS) * len(classes)))


_WHY_USELESS = (
    "Check --letterbox, --pixel-scale and --channel-order, and that the labels number their classes as the model does."
)
MAP = Metric(
    "COCO's mean average precision",
    _tally,
    _score,
    True,
    BY_TASK,
    fits_slices=False,
    adds_up=False,
    why_useless=_WHY_USELESS,
)

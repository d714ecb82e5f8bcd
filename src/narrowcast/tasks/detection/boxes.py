"""Boxes, as their corners: x1, y1, x2, y2."""

from __future__ import annotations

import numpy as np

MOST_DETECTIONS = 100
LEAST_SCORE, _MOST_CANDIDATES, _MOST_OVERLAP = 0.01, 1000, 0.65


def from_centres(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], axis=-1)


def area(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(axis=-1))


def intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    return np.asarray(sides.clip(min=0).prod(axis=-1))


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union, with broadcasting. It is 1 for two boxes that have no area."""
    shared = intersection(first, second)
    return np.asarray((shared + 1e-12) / (area(first) + area(second) - shared + 1e-12))


def suppress(boxes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and classes that non-maximum suppression keeps within each class, from scores [rows, classes]."""
    classes, best = scores.argmax(axis=1), scores.max(axis=1)
    left = np.flatnonzero(best > LEAST_SCORE)
    left, kept = left[np.argsort(-best[left], kind="stable")[:_MOST_CANDIDATES]], list[int]()
    while len(left) and len(kept) < MOST_DETECTIONS:
        kept.append(row := left[0])
        left = left[1:]
        left = left[(classes[left] != classes[row]) | (iou(boxes[row], boxes[left]) < _MOST_OVERLAP)]
    return np.array(kept, int), classes[kept]

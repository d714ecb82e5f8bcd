"""Boxes with classes and scores. The loss estimates the share of the average precision that is lost."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import ClassVar, Self

import numpy as np

from narrowcast.data.drivers.decoder import Arrays
from narrowcast.data.readers.boxes import COCO_IDS
from narrowcast.data.signature import kind_of
from narrowcast.errors import InputError
from narrowcast.tasks.detection.average_precision import MAP
from narrowcast.tasks.detection.boxes import LEAST_SCORE, MOST_DETECTIONS, iou, suppress
from narrowcast.tasks.detection.grids import grid_head
from narrowcast.tasks.detection.head import Head, image_size
from narrowcast.tasks.detection.lists import list_heads
from narrowcast.tasks.matching import pair_up
from narrowcast.tasks.output_kind import Terms
from narrowcast.tasks.task import FIRST_EXAMPLES, Clues, Example, Task

_BOXES = re.compile("box|det", re.IGNORECASE)
_FORMS = "an image, and the outputs of YOLO, YOLOX, DETR or SSD, or a list of boxes with their scores"
_OWN_ERROR = 0.2
"""1 - IoU of a detector's typical hit with its true box."""
_LEAST_WORTH = 0.05
"""For each image, so that one without objects has something to lose."""
_LEAST_FOUND = 0.05
_USUAL_THRESHOLD = 0.3
"""A few examples may all be sure ones, so a higher threshold is believed only if the graph states it."""
_MOST_COMPARED = 1000
_MOST_EXAMPLES = 64
_NUMBERINGS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "": lambda places, ids: places,
    "their ids": lambda places, ids: ids,
    "1 added": lambda places, ids: places + 1,
    "1 taken off": lambda places, ids: places - 1,
    "1 taken off their ids": lambda places, ids: ids - 1,
    "their places among COCO's 80": lambda places, ids: np.searchsorted(COCO_IDS, ids),
}
"""The model's class, from a class's place among those of the labels, and from its id."""


def find_head(clues: Clues) -> Head | None:
    if (size := image_size(clues.examples[0].feeds)) is None:
        return None
    numeric = [place for place, one in enumerate(clues.examples[0].outputs) if kind_of(np.asarray(one).dtype) in "iuf"]
    outputs = {place: [np.asarray(e.outputs[place], np.float32) for e in clues.examples] for place in numeric}
    grids = (grid_head(place, parts[0], size) for place, parts in outputs.items())
    return next(filter(None, chain(grids, list_heads(outputs, [spec.name for spec in clues.outputs]))), None)


def _box_loss(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The share of a hit's precision that moving its box costs: up to 2, for a miss and a false detection.

    The move is independent of the box's own error, so their squares add. A hit counts at the overlaps below its own.
    """
    added = np.hypot(_OWN_ERROR, 1 - iou(first, second)) - _OWN_ERROR
    return np.asarray(np.minimum(added / (0.5 - _OWN_ERROR), 2))


@dataclass(frozen=True)
class Detection(Task):
    name = "detection"
    meaning = "an estimate of the share of average precision that is lost, from the float model's own detections"
    metrics: ClassVar = {"map": MAP}
    picks_answers = True
    follows_picks = True

    head: Head
    images: int
    """In a call."""
    threshold: float = 0.0
    """The score below which the graph itself drops a detection."""
    best_score: float = 1.0
    numbering: str = ""
    is_y_first: bool = False

    @classmethod
    def is_plain(cls, clues: Clues) -> bool:
        is_named = any(
            _BOXES.search(spec.name) or (spec.is_ranked and (spec.picks_rows or len(spec.shape or ()) == 3))
            for spec in clues.outputs
        )
        takes_image = any(len(spec.shape or ()) == 4 for spec in clues.inputs)
        if not takes_image or not (is_named or any(len(spec.shape or "bnc") == 3 for spec in clues.outputs)):
            return False
        return (head := find_head(clues)) is not None and (is_named or head.name.startswith("YOLO"))

    @classmethod
    def of(cls, clues: Clues) -> Self:
        if (head := find_head(clues)) is None:
            raise clues.lacks(cls.name, _FORMS)
        names = " and ".join(clues.outputs[place].name for place in head.places)
        images = max(clues.examples[0].feeds.values(), key=np.size)
        task = cls(head.places, f"{names}, read as {head.name}", head, len(images) if images.ndim == 4 else 1)
        examples = [*clues.examples, *clues.run_examples(_with_other_classes(clues.first_labels()))]
        scores = task._scores(examples)
        if not (scores > _LEAST_FOUND).any():  # most images may be empty
            examples += clues.run_examples(range(FIRST_EXAMPLES, _MOST_EXAMPLES))
            scores = task._scores(examples)
        if not (scores > _LEAST_FOUND).any():
            raise InputError(f"The float model finds nothing in the first images. {MAP.why_useless}")
        if any(clues.outputs[place].computed_shape for place in head.places) and np.ptp(scores):
            below = 2 * np.ptp(scores) / len(scores)  # a few scores do not reach down to it
            most = max(_USUAL_THRESHOLD, clues.outputs[head.places[0]].least_score)
            task = replace(task, threshold=float(np.clip(scores.min() - below, 0, most)), best_score=scores.max())
        return task._fit_to_labels(examples) if all(_has_boxes(example.label) for example in examples) else task

    def _scores(self, examples: Sequence[Example]) -> np.ndarray:
        decoded = (self.keep_decoded(example.feeds, example.outputs) for example in examples)
        scores = np.concatenate([[], *(self._detections(one)[..., 5].ravel() for one in decoded if one.ndim)])
        return np.asarray(scores[scores > 0])

    def _fit_to_labels(self, examples: Sequence[Example]) -> Self:
        """With the numbering of the classes, and the order of the axes, under which the float model does best."""

        def precision(way: Detection) -> float:
            pairs = ((way.keep_decoded(e.feeds, e.outputs), np.asarray(e.label)) for e in examples)
            tallies = [MAP.tally(*way.for_metric(decoded, label)) for decoded, label in pairs if decoded.ndim]
            return MAP.score(np.concatenate(tallies))

        ways = product(_NUMBERINGS, (False, True))
        task = max((replace(self, numbering=how, is_y_first=flag) for how, flag in ways), key=precision)
        numbered = f", for the labels' classes with {task.numbering}" if task.numbering else ""
        return replace(task, reading=f"{task.reading}{numbered}{', with y before x' if task.is_y_first else ''}")

    def decode(self, feeds: Arrays, outputs: Sequence[np.ndarray]) -> np.ndarray:
        size = image_size(feeds)
        assert size is not None
        return self.head.read(outputs, size[::-1] if self.is_y_first else size)

    def _detections(self, decoded: np.ndarray, images: int = 0, most: int = MOST_DETECTIONS) -> np.ndarray:
        """[images, rows, (box, class, score)], best first. An unused row has the class -1."""
        found = np.zeros((max(len(decoded), images), most, 6))
        found[..., 4] = -1
        for table, rows in zip(found, decoded, strict=False):
            if self.head.has_anchors:
                kept, classes = suppress(rows[:, :4], rows[:, 4:])
                rows = np.c_[rows[kept, :4], classes, rows[kept, 4 + classes]]
            rows = rows[rows[:, 5] > 0]
            table[: len(rows)] = rows[np.argsort(-rows[:, 5], kind="stable")[:most]]
        return found

    def is_comparable(self, reference: np.ndarray, output: np.ndarray) -> bool:
        return reference.shape[2:] == output.shape[2:]

    def compare(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        """If scores are probabilities, a detection is worth its score squared, and loses its change squared."""
        images = max(len(reference), len(output))
        if self.head.has_anchors and reference.shape == output.shape:
            lost, worth = np.sum(list(map(_compare_anchors, reference, output)), axis=0)
        else:
            lists = [self._detections(side, images, _MOST_COMPARED) for side in (reference, output)]
            lost, worth = np.sum(list(map(self._compare_lists, *lists)), axis=0)
        return (np.nan_to_num(lost, nan=np.inf), worth), 0

    def _compare_lists(self, own: np.ndarray, other: np.ndarray) -> tuple[float, float]:
        own, other = (rows[rows[:, 5] > max(self.threshold, LEAST_SCORE)] for rows in (own, other))
        # Counted from the threshold, so that a detection which slips under it costs next to nothing.
        wanted, got = own[:, 5] - self.threshold, other[:, 5] - self.threshold
        gains = np.outer(wanted, got) * (2 - _box_loss(own[:, None, :4], other[:, :4]))
        gains *= own[:, None, 4] == other[:, 4]
        lost = wanted @ wanted + got @ got - gains[pair_up(gains)].sum()
        return max(lost, 0.0), wanted @ wanted + _LEAST_WORTH * (self.best_score - self.threshold) ** 2

    def for_metric(self, decoded: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not _has_boxes(label) or len(label) != self.images:
            raise InputError("map needs the images' boxes. Give a folder of images with YOLO label files or COCO JSON.")
        order = [1, 0, 3, 2] if self.is_y_first else [0, 1, 2, 3]
        truth = label[..., [*order, 4, 6]]
        truth[..., 4] = np.where(label[..., 4] < 0, -1, _NUMBERINGS[self.numbering](label[..., 4], label[..., 5]))
        return self._detections(decoded, len(label)), truth


def _has_boxes(label: np.ndarray | None) -> bool:
    return label is not None and label.ndim == 3 and label.shape[2] == 7 and label.dtype.kind == "f"


def _with_other_classes(labels: Iterable[np.ndarray | None]) -> list[int]:
    """The places of a few more samples, each with a class that is in none before it."""
    places, seen = [], {-1.0}
    for place, label in enumerate(labels):
        classes = set(label[..., 4].flat) if label is not None and _has_boxes(label) else set()
        places += [place] if place >= FIRST_EXAMPLES and classes - seen else []
        seen |= classes
        if len(places) == FIRST_EXAMPLES:
            break
    return places


def _compare_anchors(own: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """Each detection of either model, against the other's score and box at the same anchor."""
    kept = [np.stack(suppress(side[:, :4], side[:, 4:])) for side in (own, other)]
    rows, classes = np.unique(np.concatenate(kept, axis=1), axis=1)
    wanted, got = own[rows, 4 + classes].astype(float), other[rows, 4 + classes].astype(float)
    moved = _box_loss(own[rows, :4].astype(float), other[rows, :4].astype(float))
    worth = np.square(own[kept[0][0], 4 + kept[0][1]]).sum(dtype=float) + _LEAST_WORTH
    return np.sum(np.square(got - wanted) + wanted * got * moved), worth

"""The heads whose boxes are an output of their own, or the columns of a table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from narrowcast.tasks.detection.boxes import from_centres
from narrowcast.tasks.detection.head import MOST_SHARE, Head, Size, are_scores, are_whole
from narrowcast.tasks.near_misses import log_probabilities

_TABLES = ("bbbbs", "bbbbsc", "bbbbcs", "csbbbb", "ibbbbcs", "ibbbbsc", "icsbbbb")
"""The columns of a list of detections: image, box, class and score."""
BoxReader = Callable[[np.ndarray, Size], np.ndarray]


def list_heads(outputs: Mapping[int, Sequence[np.ndarray]], names: Sequence[str]) -> Iterator[Head]:
    """From a few examples of each output, by its place. The likeliest comes first."""

    def by_name(places: Iterable[int], *words: str) -> list[int]:
        return sorted(places, key=lambda place: not any(word in names[place].lower() for word in words))

    for place in by_name(outputs, "box"):  # four classes look like a box
        parts = outputs[place]
        if parts[0].ndim not in (2, 3) or (rows := _join_rows(parts, parts)) is None:
            continue
        joined = {other: _join_rows(ones, parts) for other, ones in outputs.items() if other != place}
        beside = {other: values for other, values in joined.items() if values is not None}
        singles = [other for other, values in beside.items() if values.shape[1] == 1]
        classes = [other for other in by_name(singles, "class", "label") if are_whole(beside[other])][:1]
        scores = [other for other in by_name(singles, "score") if are_scores(beside[other]) and other not in classes][
            :1
        ]
        counts = [p for p in joined if p not in beside and outputs[p][0].size == 1 and are_whole(outputs[p][0])]
        wide = [other for other in by_name(beside, "logit", "score") if outputs[other][0].ndim == parts[0].ndim]
        tables = [columns for columns in _TABLES if len(columns) == rows.shape[1] and _fits(rows, columns)]
        for columns in tables or ["bbbb"] * (rows.shape[1] == 4 and bool(scores)):
            first = columns.index("b")
            if box_reader := _box_reader(rows[:, first : first + 4]):
                added = {
                    kind: found[0] for kind, found in (("s", scores), ("c", classes)) if found and kind not in columns
                }
                read = partial(_read_list, columns + "".join(added), box_reader, 1 + len(added))
                yield Head("a list of boxes", (place, *added.values(), *counts[:1]), read)
        if rows.shape[1] >= 4 and (box_reader := _box_reader(rows[:, :4])):
            if rows.shape[1] == 4 and wide:
                yield _with_class_scores((place, wide[0]), box_reader, beside[wide[0]])
            elif rows.shape[1] > 5 and parts[0].ndim == 3 and are_scores(rows[:, 4:]):
                yield Head("RT-DETR", (place,), partial(_read_queries, box_reader))


def _join_rows(parts: Sequence[np.ndarray], boxes: Sequence[np.ndarray]) -> np.ndarray | None:
    """[rows, values], if each of `parts` has as many values for each of its `boxes`."""
    rank = boxes[0].ndim - 1
    widths = {part.shape[rank:] for part in parts}
    is_alike = all(part.shape[:rank] == own.shape[:rank] for part, own in zip(parts, boxes, strict=True))
    if not is_alike or len(widths) > 1 or len(width := widths.pop()) > 1 or 0 in width:
        return None
    return np.concatenate([part.reshape(-1, *(width or (1,))) for part in parts])


def _fits(rows: np.ndarray, columns: str) -> bool:
    scores = rows[:, columns.index("s")]
    numbers = rows[:, [index for index, kind in enumerate(columns) if kind in "ic"]]
    return are_scores(scores) and not are_whole(scores) and are_whole(numbers)


def _box_reader(boxes: np.ndarray) -> BoxReader | None:
    """To corners in pixels. None if these are no boxes."""
    are_corners = bool(len(boxes)) and (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() > 0.98
    if not len(boxes) or not (are_corners or (boxes[:, 2:] >= 0).all()):
        return None
    are_shares = boxes.max() <= MOST_SHARE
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


def _read_queries(box_reader: BoxReader, outputs: Sequence[np.ndarray], size: Size) -> np.ndarray:
    return _best_classes(box_reader(outputs[0][..., :4], size), outputs[0][..., 4:])


def _best_classes(boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Two for each box, so that a near tie between them is no missed object."""
    classes = np.argsort(-scores, axis=-1, kind="stable")[..., :2]
    ranked = [classes[..., [rank]] for rank in range(classes.shape[-1])]
    return np.concatenate([np.dstack([boxes, one, np.take_along_axis(scores, one, -1)]) for one in ranked], axis=1)


def _with_class_scores(places: tuple[int, int], box_reader: BoxReader, examples: np.ndarray) -> Head:
    """Probabilities belong to anchors, as in SSD. Logits belong to DETR's queries, which need no suppression."""
    are_logits = not are_scores(examples)
    has_background = not are_logits and np.allclose(examples.sum(axis=1), 1, atol=1e-2)
    # Most queries find nothing. Then all logits for a sigmoid are low, and the last for a softmax is high.
    last = examples[:, -1]
    has_no_object = examples.shape[1] > 1 and ((last > -1) & (last == examples.max(axis=1))).mean() > 0.3

    def read(outputs: Sequence[np.ndarray], size: Size) -> np.ndarray:
        boxes, scores = (part if part.ndim == 3 else part[None] for part in outputs)
        boxes = box_reader(boxes, size)
        if not are_logits:
            return np.concatenate([boxes, scores[..., int(has_background) :]], axis=-1, dtype=np.float32)
        scores = np.exp(log_probabilities(scores))[..., :-1] if has_no_object else 1 / (1 + np.exp(-scores))
        return _best_classes(boxes, scores)

    return Head("DETR" if are_logits else "SSD", places, read, not are_logits)

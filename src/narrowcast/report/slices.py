"""The loss by class and by length, for a report."""

from __future__ import annotations

from collections.abc import Sequence

from narrowcast.measure.slices import Slice
from narrowcast.store.report import finite
from narrowcast.store.slices import SliceRecord, Slices

_MOST_CLASSES = 10


def describe_slices(slices: Sequence[Slice]) -> Slices:
    classes = sorted((s for s in slices if s.by == "class"), key=lambda s: (not s.ruined, -s.loss.value))
    listed = [*classes[:_MOST_CLASSES], *(s for s in slices if s.by != "class")]
    is_distance = all(s.is_distance for s in slices)
    return Slices(is_distance=is_distance, measured=len(slices), listed=list(map(_describe_slice, listed)))


def _describe_slice(part: Slice) -> SliceRecord:
    low, high = part.loss.interval or (None, None)
    return SliceRecord(
        by=part.by,
        name=part.name,
        samples=len(part.samples),
        loss=finite(part.loss.value),
        low=finite(low),
        high=finite(high),
        limit=finite(part.limit),
        ruined=part.ruined,
    )

"""The loss by class and by length: its part of a report, and its table."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console

from narrowcast.measure.slices import Slice
from narrowcast.report.terminal import loss_text, say, table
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


def slice_table(slices: Slices, budget: str) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """Its columns and its rows."""

    def text(loss: float | None) -> str:
        return loss_text(loss, slices.is_distance or budget.endswith("%"))

    rows: list[tuple[str, ...]] = [
        (
            part.name,
            str(part.samples),
            text(part.loss),
            "" if part.low is None else f"{text(part.low)} to {text(part.high)}",
            text(part.limit),
            "ruined" if part.ruined else "",
        )
        for part in slices.listed
    ]
    return ("Slice", "Samples", "Distance" if slices.is_distance else "Loss", "Interval", "Limit", ""), rows


def show_slices(out: Console, slices: Slices, budget: str) -> None:
    if not slices.listed:
        return
    columns, rows = slice_table(slices, budget)
    out.print()
    out.print(table(columns, rows, right=columns[1:5]))
    if more := slices.measured - len(slices.listed):
        say(out, f"These are the worst classes. {more} more were measured.")

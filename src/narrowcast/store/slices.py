"""The loss by class and by length, as reports store it."""

from __future__ import annotations

from pydantic import BaseModel

from narrowcast.measure.slices import Dimension


class SliceRecord(BaseModel):
    """A figure without bound is null."""

    by: Dimension
    name: str
    samples: int
    loss: float | None
    low: float | None
    high: float | None
    """The intervals of all the slices that were measured hold together, at 95%."""
    limit: float | None
    ruined: bool
    """The whole interval is above the limit."""


class Slices(BaseModel):
    is_distance: bool = True
    """Otherwise the losses are those of the metric, in the budget's terms."""
    measured: int = 0
    listed: list[SliceRecord] = []
    """The worst classes, and every band of lengths."""

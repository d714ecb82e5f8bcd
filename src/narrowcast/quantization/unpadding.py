"""Skipping the work on padding: what a graph allows, and what a Plan asks for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

LOW_LOGIT = -1e4
"""Softmax gives it no weight, and a few of them still add up to a finite number in f16."""


@dataclass(frozen=True)
class Padding:
    """A graph in which no real token depends on a padded one."""

    mask: str
    """The input [batch, tokens] that is 0 at padding."""
    outputs: Mapping[str, tuple[int, int]]
    """The batch axis and the token axis of each output that holds padded positions."""


@dataclass(frozen=True)
class Unpadding:
    mask: str
    pack: bool = False
    """Whether row-wise layers run on the real tokens alone. Either way, columns that no row uses are dropped."""
    fills: tuple[tuple[str, float], ...] = ()
    """Each output that holds padded positions, and the value that they get."""

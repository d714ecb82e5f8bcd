"""Telling whoever is waiting what is going on, and stopping when their time is up."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_KIND = re.compile(r"\w+ing\b(?! (?:the|with|for) )|[^:\d]*")


def stage_kind(description: str) -> str:
    """What repeats of a stage have in common. "Building qdq" is "Building", but "Reading the samples" stays whole.

    A phrase that stays whole ends at a colon or a figure, so its details go there.
    """
    return (match[0].strip() if (match := _KIND.match(description)) else "") or description


class Progress:
    """Keeps each stage's time, and shows nothing. The terminal's bars are a subclass."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        """By kind of stage, in the order of their first start. A stage inside another counts only as itself."""

    @contextmanager
    def stage(self, description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
        """Yields a function to call after each of `total` steps."""
        kind, started, counted = stage_kind(description), time.monotonic(), sum(self.seconds.values())
        try:
            with self._showing(description, total) as advance:
                self.seconds.setdefault(kind, 0.0)
                yield advance
        finally:
            inner = sum(self.seconds.values()) - counted
            own = max(time.monotonic() - started - inner, 0.0)
            self.seconds[kind] = self.seconds.get(kind, 0.0) + own
        self._finished(description, own)

    def flush(self) -> None:
        """Show what was held back."""

    @contextmanager
    def _showing(self, description: str, total: int | None) -> Iterator[Callable[[], None]]:
        yield lambda: None

    def _finished(self, description: str, seconds: float) -> None:
        pass


class OutOfTime(BaseException):
    """Not an Exception, so that it passes through a user's `evaluate` whatever that catches."""


class Clock:
    def __init__(self, limit: float | None = None) -> None:
        self.limit = math.inf if limit is None else limit
        self._started = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def remaining(self) -> float:
        return self.limit - self.elapsed

    def allowance(self, seconds: float, share: float) -> float:
        """How long a stage may take: `seconds`, or less under a time limit."""
        return min(seconds, share * self.limit)

    def check(self) -> None:
        if self.remaining <= 0:
            raise OutOfTime


NO_LIMIT = Clock()

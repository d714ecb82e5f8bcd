"""Telling whoever is waiting what is going on, and stopping when their time is up."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Progress:
    """Shows nothing. The terminal's bars are a subclass."""

    @contextmanager
    def stage(self, description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
        """Yields a function to call after each of `total` steps."""
        yield lambda: None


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

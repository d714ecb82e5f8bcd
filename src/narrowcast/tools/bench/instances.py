"""Timing several copies of a model that run at once, each on its own cores."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from narrowcast.data.feeds import Feeds
from narrowcast.measure.cores import CAN_PIN
from narrowcast.progress import NO_LIMIT, Clock
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner


class Instances:
    """One worker on each share of the CPUs. An empty share is not pinned. Raises TrialError if a worker fails."""

    def __init__(self, launch: Launch, shares: Sequence[Sequence[int]], clock: Clock = NO_LIMIT) -> None:
        with ExitStack() as stack:
            # The workers close first, which frees the pool's threads after Ctrl-C.
            self._pool = stack.enter_context(ThreadPoolExecutor(len(shares)))
            self.runners = [stack.enter_context(RemoteRunner(launch, clock, own if CAN_PIN else ())) for own in shares]
            self.close = stack.pop_all().close

    def time(self, batches: Sequence[Feeds], warmup: int, calls: int, seconds: float = 0.0) -> list[list[float]]:
        """The one timer, in all of them at once."""
        return list(self._pool.map(lambda runner: runner._time_calls(batches, warmup, calls, seconds), self.runners))

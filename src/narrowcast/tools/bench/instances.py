"""The latency and throughput of several copies of a model that run at once, each on its own cores."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.data.serving import rows_in
from narrowcast.measure.cores import CAN_PIN
from narrowcast.measure.reservation import moved_to_free
from narrowcast.progress import NO_LIMIT, Clock
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner


@dataclass(frozen=True)
class Rates:
    seconds: np.ndarray
    """[instances, calls]"""
    rows: np.ndarray
    """The samples in each call."""

    @property
    def milliseconds_per_call(self) -> float:
        return 1000 * float(self.seconds.mean())

    @property
    def milliseconds_per_sample(self) -> float:
        return self.milliseconds_per_call / float(self.rows.mean())

    @property
    def samples_per_second(self) -> float:
        """Of all instances together."""
        return float(np.sum(self.rows.sum() / self.seconds.sum(axis=1)))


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


def time_instances(
    launch: Launch, shares: Sequence[Sequence[int]], batches: Sequence[Feeds], warmup: int, calls: int
) -> Rates:
    """Each instance goes round `batches`."""
    with moved_to_free(shares) as free, closing(Instances(launch, free)) as instances:
        instances.time(batches[:warmup], warmup, 0)  # all are warm before any is timed, so that timed calls overlap
        seconds = instances.time(batches, 0, calls)
    return Rates(np.array(seconds), np.resize([rows_in(feeds) for feeds in batches], calls))

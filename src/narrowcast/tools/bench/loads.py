"""A model's speed, from several fresh loads of it. Two loads of one file differ, so each is one observation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.measure.timing import middle
from narrowcast.progress import Clock
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.tools.bench.control import Control
from narrowcast.tools.bench.instances import Instances
from narrowcast.tools.bench.memory import PeakMemory

FEWEST_LOADS, MOST_LOADS = 6, 16
_WANTED_ERROR = 0.01  # the standard error of the rate, at which no more loads are needed
_ENOUGH_SECONDS = 45.0  # for one model, after which no more loads are begun than the fewest
_LOAD_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 1.5, 4, 12
_RUN_SECONDS, _CONTROL_SECONDS = 0.04, 0.02
_WARM_CALLS, _WARM_SECONDS = 2, 0.1
_REWARM_SECONDS = 0.015


@dataclass(frozen=True)
class Schedule:
    """What is None is settled by the clock and by the noise."""

    warmup: int | None = None
    iterations: int | None = None
    loads: int | None = None
    timeout: float = math.inf

    @property
    def fixed_loads(self) -> int | None:
        if self.iterations is None:
            return self.loads
        return min(self.loads or FEWEST_LOADS, self.iterations)


@dataclass(frozen=True)
class Load:
    calls_per_second: float
    """Of all instances together."""
    control_per_second: float | None
    seconds: np.ndarray
    """Of each timed call."""
    load_seconds: float
    peak_bytes: int


@dataclass
class Sampling:
    """The loads of one model so far."""

    launch: Launch
    shares: Sequence[Sequence[int]]
    feeds: Feeds
    schedule: Schedule
    control: Control | None
    loads: list[Load] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def done(self) -> bool:
        count = len(self.loads)
        if fixed := self.schedule.fixed_loads:
            return count >= fixed
        if count < FEWEST_LOADS:
            return False
        paced = np.log([load.calls_per_second / (load.control_per_second or 1) for load in self.loads])
        settled = bool(paced.std(ddof=1) / math.sqrt(count) <= _WANTED_ERROR)
        return settled or count >= MOST_LOADS or self.seconds > _ENOUGH_SECONDS

    def add_load(self) -> None:
        """Raises TrialError if the model fails, and OutOfTime if it outlasts the timeout."""
        clock, warmup = Clock(self.schedule.timeout), self.schedule.warmup
        with ExitStack() as stack:
            with PeakMemory() as peak:
                model = stack.enter_context(closing(Instances(self.launch, self.shares, clock)))
                calls, seconds = (_WARM_CALLS, _WARM_SECONDS) if warmup is None else (warmup, 0.0)
                warm = model.time([self.feeds], 0, calls, seconds)[0]
            # The control empties the caches, which a short call needs a few more to refill.
            rewarm = min(int(_REWARM_SECONDS / warm[-1]), len(warm)) if warm else 0
            control = self.control and stack.enter_context(
                closing(Instances(self.control.launch(self.launch.threads), self.shares, clock))
            )
            runs, paces = [], []
            for calls, seconds in self._runs(warm[-1] if warm else 0.0):
                runs.append(model.time([self.feeds], rewarm, calls, seconds))
                if control and self.control:
                    paces.append(control.time([self.control.feeds], 2, 2, _CONTROL_SECONDS))
            peak.sample()
        durations = np.concatenate([calls for timed_run in runs for calls in timed_run])
        loaded = max(runner.load_seconds for runner in model.runners)
        self.loads.append(Load(_rate(runs), _rate(paces) if paces else None, durations, loaded, peak.bytes))
        self.seconds += clock.elapsed

    def _runs(self, call_seconds: float) -> list[tuple[int, float]]:
        """The least calls and seconds of each run of the next load."""
        if (iterations := self.schedule.iterations) is None:
            count = round(_LOAD_SECONDS / max(call_seconds, _RUN_SECONDS))
            return [(1, _RUN_SECONDS)] * min(max(count, _FEWEST_RUNS), _MOST_RUNS)
        calls = _split(iterations, self.schedule.fixed_loads or 1)[len(self.loads)]
        return [(share, 0.0) for share in _split(calls, min(calls, _MOST_RUNS))]


def _split(total: int, parts: int) -> list[int]:
    return [(total + part) // parts for part in range(parts)]


def _rate(runs: Sequence[Sequence[Sequence[float]]]) -> float:
    """Calls a second of all instances, in a typical run."""
    return middle(np.array([sum(len(calls) / sum(calls) for calls in timed_run) for timed_run in runs]))

"""A model's speed, from several fresh loads of it. Two loads of one file differ, so each is one observation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.measure.estimate import geometric_mean
from narrowcast.measure.timing import middle
from narrowcast.progress import Clock
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.store.report import Figure
from narrowcast.tools.bench.bench_file import Interval, Latency, LoadRecord, Speed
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


@dataclass
class Sampling:
    """The loads of one model so far."""

    launch: Launch
    shares: Sequence[Sequence[int]]
    feeds: Feeds
    schedule: Schedule
    control: Control | None
    batch: int = 1
    loads: list[LoadRecord] = field(default_factory=list)
    durations: list[float] = field(default_factory=list)
    """Of each timed call, in seconds."""
    seconds: float = 0.0

    @property
    def done(self) -> bool:
        count = len(self.loads)
        if fixed := self.schedule.fixed_loads:
            return count >= fixed
        if count < FEWEST_LOADS:
            return False
        paced = np.log([load.rate / (load.control_rate or 1) for load in self.loads])
        has_settled = bool(paced.std(ddof=1) / math.sqrt(count) <= _WANTED_ERROR)
        return has_settled or count >= MOST_LOADS or self.seconds > _ENOUGH_SECONDS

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
            for calls, seconds in self._plan_runs(warm[-1] if warm else 0.0):
                runs.append(model.time([self.feeds], rewarm, calls, seconds))
                if control and self.control:
                    paces.append(control.time([self.control.feeds], 2, 2, _CONTROL_SECONDS))
            peak.sample()
        durations = [duration for timed_run in runs for calls in timed_run for duration in calls]
        record = LoadRecord(
            rate=self.batch * _rate(runs),
            control_rate=_rate(paces) if paces else None,
            calls=len(durations),
            latency_ms=_latency(durations),
            load_seconds=max(runner.load_seconds for runner in model.runners),
            peak_bytes=peak.bytes,
        )
        self.loads.append(record)
        self.durations += durations
        self.seconds += clock.elapsed

    def summarize(self) -> Speed:
        rate = Figure.of(geometric_mean([load.rate for load in self.loads]))
        return Speed(
            rate=Interval.model_validate(rate, from_attributes=True),
            calls=len(self.durations),
            latency_ms=_latency(self.durations),
            load_seconds=float(np.median([load.load_seconds for load in self.loads])),
            peak_bytes=max(load.peak_bytes for load in self.loads),
            loads=self.loads,
        )

    def _plan_runs(self, call_seconds: float) -> list[tuple[int, float]]:
        """The least calls and seconds of each run of the next load."""
        if (iterations := self.schedule.iterations) is None:
            count = round(_LOAD_SECONDS / max(call_seconds, _RUN_SECONDS))
            return [(1, _RUN_SECONDS)] * min(max(count, _FEWEST_RUNS), _MOST_RUNS)
        calls = _split(iterations, self.schedule.fixed_loads or 1)[len(self.loads)]
        return [(share, 0.0) for share in _split(calls, min(calls, _MOST_RUNS))]


def _latency(seconds: Sequence[float]) -> Latency:
    p50, p90, p99 = 1000 * np.percentile(seconds, (50, 90, 99))
    return Latency(p50=p50, p90=p90, p99=p99)


def _split(total: int, parts: int) -> list[int]:
    return [(total + part) // parts for part in range(parts)]


def _rate(runs: Sequence[Sequence[Sequence[float]]]) -> float:
    """Calls a second of all instances, in a typical run."""
    return middle(np.array([sum(len(calls) / sum(calls) for calls in timed_run) for timed_run in runs]))

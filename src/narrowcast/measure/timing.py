"""Timing models against each other on a machine whose speed drifts."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.errors import TrialError
from narrowcast.measure.contention import Contention
from narrowcast.measure.estimate import Estimate, bootstrap
from narrowcast.runtimes.runner import Runner, Wrapper

Key = TypeVar("Key")

_RUN_SECONDS = 0.03
_SLOW_SECONDS = 0.1
"""A call that takes this long refills the processor's caches many times, so nothing is gained by warming them."""
_FEWEST_ROUNDS, _FEWEST_OVER_LOADS = 4, 6
_MOST_ROUNDS = 40
_FEWEST_QUIET = 0.1
_PACE_PERCENTILE = 10
"""A shared machine flips between two speeds. The middle of the rounds flips with it, and a low percentile does not."""


@dataclass(frozen=True)
class Timings(Generic[Key]):
    """Milliseconds a call, by round. Every model runs briefly in each, so a change in the machine's speed hits all."""

    rounds: Mapping[Key, np.ndarray]
    failures: Mapping[Key, str]
    busy: bool = False
    """Other programs took the cores, and no quiet rounds could be had."""

    def latency(self, key: Key) -> Estimate:
        pace = np.exp(np.mean(np.log(list(self.rounds.values())), axis=0))
        return bootstrap(self.rounds[key] / pace, middle).times(float(np.percentile(pace, _PACE_PERCENTILE)))

    def speedup(self, key: Key, over: Key) -> Estimate:
        return bootstrap(self.rounds[over] / self.rounds[key], middle)


class Step(Wrapper):
    """Lets the timer time some use of a Runner that brings its own inputs."""

    def __init__(self, runner: Runner, use: Callable[[], list[np.ndarray]]) -> None:
        super().__init__(runner)
        self._use = use

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        return self._use()


def middle(values: np.ndarray) -> float:
    """The mean of the middle half: as deaf to outliers as a median, and steadier."""
    quarter = len(values) // 4
    return float(np.sort(values)[quarter : len(values) - quarter].mean())


def time_interleaved(
    openers: Mapping[Key, Callable[[], Runner]],
    feeds: Feeds | Sequence[Feeds],
    seconds: float,
    loads: int = 1,
    patience: float = 0.0,
    threads: int | None = None,
) -> Timings[Key]:
    """Several `feeds` are called one after another, and their mean counts.

    Two loads of one file can differ by several percent, so a close call takes more than one.

    A round in which other programs took the cores that `threads` need is run again, for up to `patience` more seconds.
    """
    calls = [feeds] if isinstance(feeds, Mapping) else feeds
    quiet: list[dict[Key, float]] = []
    disturbed: list[dict[Key, float]] = []
    failures: dict[Key, str] = {}
    fewest = min(math.ceil(_FEWEST_OVER_LOADS / loads), _FEWEST_ROUNDS)
    for _ in range(loads):
        with ExitStack() as stack:
            runners, shortest = {}, math.inf
            for key in openers.keys() - failures.keys():
                try:
                    runners[key] = stack.enter_context(openers[key]())
                    # The first calls allocate and compile.
                    shortest = min(shortest, *runners[key]._time(calls, _RUN_SECONDS, len(calls) == 1))
                except TrialError as error:
                    failures[key] = str(error)
            contention, order = Contention(threads), list(openers)
            counted, left = 0, seconds / loads
            while counted < _MOST_ROUNDS and (counted < fewest or left > 0):
                started = time.monotonic()
                times = _round(runners, order, calls, shortest < _SLOW_SECONDS, failures)
                is_busy, took = contention.was_busy(), time.monotonic() - started
                (disturbed if is_busy else quiet).append(times)
                if is_busy and patience > 0:
                    patience -= took
                else:
                    counted, left = counted + 1, left - took
                order.reverse()
    # A few rounds that look quiet among many that do not are more likely misread.
    busy = len(quiet) < max(_FEWEST_ROUNDS - 1, _FEWEST_QUIET * len(disturbed))
    rounds = [*quiet, *disturbed] if busy else quiet
    by_key = {key: np.array([times[key] for times in rounds]) for key in openers if key not in failures}
    return Timings(by_key, failures, busy)


def _round(
    runners: Mapping[Key, Runner], order: list[Key], calls: Sequence[Feeds], warm_up: bool, failures: dict[Key, str]
) -> dict[Key, float]:
    times = {}
    for key in (key for key in order if key not in failures):
        try:
            durations = runners[key]._time(calls, _RUN_SECONDS, warm_up)
            each = [np.median(durations[place :: len(calls)]) for place in range(len(calls))]
            times[key] = 1000 * float(np.mean(each))
        except TrialError as error:
            failures[key] = str(error)
    return times

"""Timing models against each other on a machine whose speed drifts."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from narrowcast.errors import TrialError
from narrowcast.measure.estimate import Estimate, bootstrap
from narrowcast.targets.runner import Feeds, Runner

Key = TypeVar("Key")

_BURST_SECONDS = 0.03
_FEWEST_ROUNDS = 4
_MOST_ROUNDS = 40


@dataclass(frozen=True)
class Race(Generic[Key]):
    """Milliseconds for each round, in which every model ran one short burst. Drift hits a round's figures alike."""

    rounds: Mapping[Key, np.ndarray]
    failures: Mapping[Key, str]

    def latency(self, key: Key) -> Estimate:
        pace = np.exp(np.mean(np.log(list(self.rounds.values())), axis=0))
        return bootstrap(self.rounds[key] / pace, middle).times(middle(pace))

    def speedup(self, key: Key, over: Key) -> Estimate:
        return bootstrap(self.rounds[over] / self.rounds[key], middle)


class Step(Runner):
    """Lets the timer time some use of a Runner that brings its own inputs."""

    def __init__(self, runner: Runner, use: Callable[[], list[np.ndarray]]) -> None:
        self._runner, self._use = runner, use

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        return self._use()

    @property
    def model(self) -> Any:
        return self._runner.model


def middle(values: np.ndarray) -> float:
    """The mean of the middle half: as deaf to outliers as a median, and steadier."""
    quarter = len(values) // 4
    return float(np.sort(values)[quarter : len(values) - quarter].mean())


def race(openers: Mapping[Key, Callable[[], Runner]], feeds: Feeds, seconds: float, loads: int = 1) -> Race[Key]:
    """Two loads of one file can differ by several percent, so a close call takes more than one."""
    rounds: dict[Key, list[float]] = {key: [] for key in openers}
    failures: dict[Key, str] = {}
    for _ in range(loads):
        with ExitStack() as stack:
            runners = {}
            for key in rounds.keys() - failures.keys():
                try:
                    runners[key] = stack.enter_context(openers[key]())
                    runners[key]._time(feeds, _BURST_SECONDS)  # the first calls allocate and compile
                except TrialError as error:
                    failures[key] = str(error)
            until, order = time.monotonic() + seconds / loads, list(rounds)
            for number in range(_MOST_ROUNDS):
                if number >= _FEWEST_ROUNDS and time.monotonic() > until:
                    break
                for key in (key for key in order if key not in failures):
                    try:
                        rounds[key].append(1000 * float(np.median(runners[key]._time(feeds, _BURST_SECONDS))))
                    except TrialError as error:
                        failures[key] = str(error)
                order.reverse()
    return Race({key: np.array(times) for key, times in rounds.items() if key not in failures}, failures)

"""The one interface to a model that is ready to run."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.errors import InputError

Item = TypeVar("Item")
Value = TypeVar("Value")
Source = str | os.PathLike[str] | Sequence[Mapping[str, Any]]
"""A prompt, the path of a sound file, or chat messages."""

_IDLE_WAIT_SECONDS = 0.016  # one tick of the coarsest process clock, Windows'
_MOST_IDLE_WAITS = 20


class Runner(ABC):
    """`runner(feeds)` returns the model's outputs in their order, as arrays that later calls leave alone."""

    @abstractmethod
    def __call__(self, feeds: Feeds) -> list[np.ndarray]: ...

    @property
    @abstractmethod
    def model(self) -> Any:
        """The framework's own object: an InferenceSession, an OpenVINO CompiledModel or an nn.Module."""

    def close(self) -> None:  # noqa: B027 (a runner in this process has nothing to release)
        pass

    def stream(self, batches: Iterable[Feeds]) -> Iterator[list[np.ndarray]]:
        """The outputs of each feed, in order. One with several devices reads ahead."""
        return map(self, batches)

    def generate(
        self, source: Source, max_new_tokens: int | None = None, language: str | None = None, raw: bool = False
    ) -> str:
        """The answer to a prompt or to chat messages, or the words in a sound file. See docs/generating.md."""
        return "".join(self.generate_stream(source, max_new_tokens, language, raw))

    def generate_stream(
        self, source: Source, max_new_tokens: int | None = None, language: str | None = None, raw: bool = False
    ) -> Iterator[str]:
        """As `generate`, piece by piece."""
        raise InputError(
            "This result is one graph, and does not generate. Give `optimize` the hub name or the folder of a "
            "language or speech model, and not one of its files."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _map(self, work: Callable[[Item], Value], items: Sequence[Item]) -> Iterator[Value]:
        """`work`, which calls this Runner, for each item in order. One that has several workers does many at once."""
        return map(work, items)

    def _time(self, calls: Sequence[Feeds], seconds: float, warm_up: bool = True) -> list[float]:
        """How long each call takes, going round `calls` at least once."""
        return self._time_calls(calls, int(warm_up), max(len(calls), 1 + warm_up), seconds)

    def _time_calls(self, batches: Sequence[Feeds], warmup: int, calls: int, seconds: float) -> list[float]:
        """The one timer. After `warmup` calls it goes round `batches`, for at least `calls` calls and `seconds`."""
        for number in range(-warmup, 0):  # up to the last batch, so that the first timed call changes shape too
            self(batches[number % len(batches)])
        durations: list[float] = []
        until = time.perf_counter() + seconds
        while len(durations) < calls or time.perf_counter() < until:
            feeds = batches[len(durations) % len(batches)]
            started = time.perf_counter()
            self(feeds)
            durations.append(time.perf_counter() - started)
        _wait_until_idle()
        return durations


class Wrapper(Runner):
    """Stands in front of another Runner, which closing this one leaves open."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        return self._runner(feeds)

    @property
    def model(self) -> Any:
        return self._runner.model

    def generate_stream(
        self, source: Source, max_new_tokens: int | None = None, language: str | None = None, raw: bool = False
    ) -> Iterator[str]:
        return self._runner.generate_stream(source, max_new_tokens, language, raw)


class Borrowed(Wrapper):
    """It is timed where the model runs, without the way to its worker."""

    def _time(self, calls: Sequence[Feeds], seconds: float, warm_up: bool = True) -> list[float]:
        return self._runner._time(calls, seconds, warm_up)


def _wait_until_idle() -> None:
    """A runtime's threads spin for a while after a call, and would slow whichever model is timed next."""
    for _ in range(_MOST_IDLE_WAITS):
        used = time.process_time()
        time.sleep(_IDLE_WAIT_SECONDS)
        if time.process_time() - used < _IDLE_WAIT_SECONDS / 4:
            return

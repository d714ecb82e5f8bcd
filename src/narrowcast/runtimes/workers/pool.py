"""One model on several workers, as one Runner. What a worker fails at is done by another, or in the end here."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.errors import TrialError, WorkerLost
from narrowcast.progress import Clock, OutOfTime
from narrowcast.runtimes.runner import Item, Runner, Value

_PATIENCE_SECONDS = 0.25


class PoolListener(Protocol):
    """It is called from several threads."""

    def answered(self, worker: str | None) -> None:
        """None is this machine."""

    def failed(self, worker: str, error: Exception) -> None: ...


class Pool(Runner):
    """Each call goes to a worker that is free. They open side by side, and no call waits for a slow one to."""

    def __init__(
        self,
        openers: Mapping[str, Callable[[Clock], Runner]],
        open_here: Callable[[], Runner],
        clock: Clock,
        listener: PoolListener,
    ) -> None:
        self._open_here, self._listener = open_here, listener
        self._clock = Clock(clock.remaining)  # closing runs it out, which stops whatever waits on a worker
        self._change, self._turn_here = threading.Condition(), threading.Lock()
        self._usable, self._free, self._opened = len(openers), deque[tuple[str, Runner]](), list[Runner]()
        self._local: Runner | None = None
        # One thread feeds a worker while another deals with its last answer.
        self._threads = ThreadPoolExecutor(2 * len(openers) or 1)
        for worker, opener in openers.items():
            threading.Thread(target=self._open, args=(worker, opener), daemon=True).start()

    def _open(self, worker: str, opener: Callable[[Clock], Runner]) -> None:
        try:
            runner = opener(self._clock)
        except (Exception, OutOfTime) as error:
            self._drop(worker, error)
            return
        with self._change:
            self._opened.append(runner)
            if self._clock.remaining <= 0:
                runner.close()
        self._release(worker, runner)

    def _release(self, worker: str, runner: Runner) -> None:
        with self._change:
            self._free.append((worker, runner))
            self._change.notify()

    def _drop(self, worker: str, error: BaseException) -> None:
        if isinstance(error, Exception) and self._clock.remaining > 0:
            self._listener.failed(worker, error)
        with self._change:
            self._usable -= 1
            self._change.notify_all()

    def _take(self) -> tuple[str, Runner] | None:
        with self._change:
            while self._usable and not self._free:
                self._clock.check()
                self._change.wait(_PATIENCE_SECONDS)
            return self._free.popleft() if self._free else None

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        while taken := self._take():
            worker, runner = taken
            try:
                outputs = runner(feeds)
            except WorkerLost as error:
                self._drop(worker, error)
            except TrialError as error:
                self._release(worker, runner)
                outputs = self._call_here(feeds)  # only a failure here counts against the model
                self._listener.failed(worker, error)
                return outputs
            except BaseException:
                self._release(worker, runner)
                raise
            else:
                self._release(worker, runner)
                self._listener.answered(worker)
                return outputs
        return self._call_here(feeds)

    def _call_here(self, feeds: Feeds) -> list[np.ndarray]:
        outputs = self._here()(feeds)
        self._listener.answered(None)
        return outputs

    def _here(self) -> Runner:
        with self._turn_here:
            self._clock.check()
            self._local = self._local or self._open_here()
            return self._local

    def _map(self, work: Callable[[Item], Value], items: Sequence[Item]) -> Iterator[Value]:
        return self._threads.map(work, items)

    @property
    def model(self) -> Any:
        return self._here().model

    def close(self) -> None:
        with self._change:
            self._clock.limit = 0
            for runner in self._opened:
                runner.close()
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._turn_here:
            if self._local:
                self._local.close()
        self._threads.shutdown()

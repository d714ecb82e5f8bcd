"""Moving micro-batches from stage to stage. Each device has a thread here, which opens it, feeds it and mends it.

The replicas of a stage share its queue, so a device that is slow, or is being replaced, holds up no micro-batch.
"""

from __future__ import annotations

import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from narrowcast.errors import TrialError, WorkerLost
from narrowcast.runtimes.runner import Runner
from narrowcast.tools.deploy.callbacks import Answer, Callbacks, DeviceThread
from narrowcast.tools.deploy.deployment import Deployment

Tensors = dict[str, np.ndarray]

_TRIES = 3
_CLOSED = partial(TrialError, "The Runner is closed.")


class Site(Protocol):
    """Where the devices are."""

    def open(self, stage: int, replica: int) -> Runner:
        """Called again, from the same thread, once that Runner is lost."""

    def close(self) -> None: ...


@dataclass(eq=False)
class _Call:
    pieces: Sequence[Tensors]
    """For each micro-batch, the tensors that are still needed."""
    join: Callable[[Sequence[Tensors]], list[np.ndarray]]
    unfinished: int
    answer: Answer

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):  # it was cancelled, or another of its micro-batches failed first
            self.answer.set_exception(error)


@dataclass(eq=False)
class _Piece:
    call: _Call
    tensors: Tensors
    losses: int = 0


class StagePipeline:
    def __init__(self, deployment: Deployment, site: Site) -> None:
        """Returns once every device has loaded its stage."""
        self._stages, self._replicas, self._site = deployment.stages, deployment.replicas, site
        self._changed, self._pid = threading.Condition(), os.getpid()
        self._waiting = deque[_Piece]()
        self._queues = [deque[_Piece]() for _ in self._stages]
        self._room = deployment.replicas * deployment.in_flight
        self._calls: set[_Call] = set()
        self._callbacks = Callbacks()
        self._living = [deployment.replicas] * len(self._stages)
        self._end: Callable[[], TrialError] | None = None
        """Makes the error for every call from now on."""
        self.runners: dict[tuple[int, int], Runner] = {}
        """By stage and replica."""
        places = [(stage, replica) for stage in range(len(self._stages)) for replica in range(self._replicas)]
        loads = [Future[None]() for _ in places]
        self._threads = [
            DeviceThread(target=self._attend, args=(*place, loaded), daemon=True)
            for place, loaded in zip(places, loads, strict=True)
        ]
        try:
            for thread in self._threads:
                thread.start()
            for loaded in loads:
                loaded.result()
        except BaseException as error:
            self.stop()
            if isinstance(error, Exception):
                self.join()
            raise

    def put(self, pieces: Sequence[Tensors], join: Callable[[Sequence[Tensors]], list[np.ndarray]]) -> Answer:
        if os.getpid() != self._pid:
            raise TrialError("A compiled model's Runner does not survive a fork. Load it in the new process.")
        call = _Call(pieces, join, len(pieces), Answer(self._callbacks))
        with self._changed:
            if self._end:
                raise self._end()
            self._calls.add(call)
            self._waiting.extend(_Piece(call, tensors) for tensors in pieces)
            self._admit()
        call.answer.add_cleanup(partial(self._forget, call))
        return call.answer

    def _forget(self, call: _Call) -> None:
        with self._changed:
            self._calls.discard(call)
        if call.answer.cancelled():  # or `concurrent.futures.wait` would never see that
            call.answer.set_running_or_notify_cancel()
        call.pieces, call.join = (), lambda _: []  # the future keeps its callbacks, and so the call

    def _admit(self) -> None:
        while self._room and self._waiting:
            self._room -= 1
            self._queues[0].append(self._waiting.popleft())
        self._changed.notify_all()

    def _attend(self, stage: int, replica: int, loaded: Future[None]) -> None:
        while not self._end:
            try:
                with self._open(stage, replica) as runner:
                    with self._changed:
                        self.runners[stage, replica] = runner
                    if not loaded.done():
                        loaded.set_result(None)
                    while piece := self._next(stage):
                        self._run(runner, stage, piece)
            except _Replace:
                continue
            except BaseException as error:
                if loaded.done():
                    self._retire(stage, error)
                else:
                    loaded.set_exception(error)
                return

    def _open(self, stage: int, replica: int) -> Runner:
        for _ in range(_TRIES - 1):
            with suppress(WorkerLost):
                return self._site.open(stage, replica)
        return self._site.open(stage, replica)

    def _next(self, stage: int) -> _Piece | None:
        with self._changed:
            self._changed.wait_for(lambda: self._end or self._queues[stage])
            return None if self._end else self._queues[stage].popleft()

    def _run(self, runner: Runner, index: int, piece: _Piece) -> None:
        stage, call = self._stages[index], piece.call
        try:
            if not call.answer.done():
                outputs = runner({name: piece.tensors[name] for name in stage.inputs})
                piece.tensors.update(zip(stage.outputs, outputs, strict=True))
                for name in stage.releases:
                    del piece.tensors[name]
        except WorkerLost as error:
            piece.losses += 1
            # Every worker may have died before it came. Beyond that, this micro-batch is what kills them.
            if piece.losses >= _TRIES + len(self._threads):
                call.fail(TrialError(f"{self._name(index)} lost its worker on every try: {error}."))
            with self._changed:
                self._queues[index].appendleft(piece)
                self._changed.notify_all()
            raise _Replace from error
        except Exception as error:
            call.fail(TrialError(f"{self._name(index)} failed: {error}"))
        self._pass_on(piece, index + 1)

    def _pass_on(self, piece: _Piece, stage: int) -> None:
        call = piece.call
        with self._changed:
            if stage < len(self._stages) and not call.answer.done():
                self._queues[stage].append(piece)
            else:
                self._room += 1
                call.unfinished -= 1
            self._admit()
            finished = not call.unfinished
        if finished and not call.answer.done():
            try:
                call.answer.set_result(call.join(call.pieces))
            except Exception as error:
                call.fail(error)

    def _name(self, stage: int) -> str:
        return f"Stage {stage + 1} of {len(self._stages)}"

    def _retire(self, stage: int, error: BaseException) -> None:
        with self._changed:
            self._living[stage] -= 1
            was_last = not self._living[stage]
        problem = f"{self._name(stage)} lost its worker, and no other could take its place: {error}"
        if was_last:
            self.stop(partial(WorkerLost, problem))
        elif not self._end:
            warnings.warn(f"{problem.rstrip('.')}. Its other replicas go on.", stacklevel=1)

    def stop(self, failure: Callable[[], TrialError] = _CLOSED) -> None:
        """Ends the workers, and fails the calls that have no answer yet."""
        if os.getpid() != self._pid:  # after a fork they are still the parent's
            return
        with self._changed:
            if self._end:
                return
            self._end, calls, runners = failure, list(self._calls), list(self.runners.values())
            for queue in (self._waiting, *self._queues):
                queue.clear()
            self._changed.notify_all()
        for call in calls:
            call.fail(failure())
        for runner in runners:
            runner.close()
        self._site.close()

    def stop_soon(self) -> None:
        """For the garbage collector, whose thread may hold any lock."""
        if not self._end:
            threading.Thread(target=self.stop, daemon=True).start()

    def join(self) -> None:
        """After `stop`: a device that was still loading has ended too, and every callback has run."""
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()
        if os.getpid() == self._pid:
            self._callbacks.join()


class _Replace(Exception):
    """This device's worker is gone."""

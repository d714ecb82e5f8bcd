"""A Runner in a process of its own, so that a runtime which refuses a model, or crashes, costs only that model."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.errors import TrialError, WorkerLost, brief
from narrowcast.progress import Clock
from narrowcast.quantization.capabilities import Options
from narrowcast.runtimes.engine_cache import CacheWarning, EngineCache
from narrowcast.runtimes.runner import Runner, Source
from narrowcast.runtimes.runtime import KernelRun
from narrowcast.runtimes.target import Target

KILLED = "the runtime was killed from outside"
_ENDED_BY_OTHERS = (-1, -2, -9, -15)  # SIGHUP, SIGINT, SIGKILL and SIGTERM
_DYING_SECONDS = 10


@dataclass(frozen=True)
class Launch:
    """A file and how to run it."""

    target: Target
    file: Path
    options: Options
    threads: int | None
    cache: EngineCache | None = None

    def open(self) -> Runner:
        """In this process. Where the cache cannot serve, it warns and does without."""
        runtime = self.target.runtime
        if self.cache is None:
            return runtime.open(self.file, self.options, self.threads)
        if not (reason := runtime.cache_refusal(self.options)):
            try:
                return runtime.open_cached(self.file, self.options, self.threads, self.cache)
            except Exception as error:  # if the model is at fault, the plain way says so next
                reason = brief(error)
        runner = runtime.open(self.file, self.options, self.threads)
        warnings.warn(f"The engine cache in {self.cache.folder} was not used: {reason}", CacheWarning, stacklevel=2)
        return runner


class Channel(Protocol):
    """The way to a Runner that is somewhere else."""

    def call(self, method: str, *arguments: object) -> Any: ...

    def close(self) -> None: ...


class _Parts(list[bytes]):
    """A pickle that is whole before any of it is sent, and in which large arrays are not copied."""

    def write(self, part: bytes) -> None:
        self.append(part)


class WorkerProcess:
    def __init__(self, clock: Clock, cpus: Sequence[int] = ()) -> None:
        clock.check()
        self._clock, self._lock, self._closed = clock, threading.Lock(), threading.Event()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
        started = Future[subprocess.Popen[bytes]]()
        threading.Thread(target=self._keep, args=(started, cpus), daemon=True).start()
        self._process = started.result()
        self.pid = self._process.pid

    def _keep(self, started: Future[subprocess.Popen[bytes]], cpus: Sequence[int]) -> None:
        """Linux ends a worker with the thread that started it, so that thread is one which lasts as long."""
        try:
            # A fresh interpreter that runs our module: nothing is forked, and the user's script is not imported again.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "narrowcast.runtimes.workers.serve", str(os.getpid()), *map(str, cpus)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pipesize=2**20,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        self._closed.wait(min(self._clock.remaining, threading.TIMEOUT_MAX))
        process.kill()

    def open(self, launch: Launch) -> tuple[float, list[str]]:
        """Keeps the Runner for later calls. Returns the seconds that it took to load, and the cache's warnings."""
        # This imports the runtime, which is no part of a model's load.
        self.call("version", on=launch.target.runtime.executor)
        started = time.perf_counter()
        notices = self.call("open", on=replace(launch, options=dict(launch.options)), keep=True)
        return time.perf_counter() - started, notices

    def call(self, method: str, *arguments: object, on: object = None, keep: bool = False) -> Any:
        """Call a method of `on`, or of the object that an earlier call kept."""
        assert self._process.stdin and self._process.stdout
        pickle.dump((keep, on, method, arguments), request := _Parts(), protocol=pickle.HIGHEST_PROTOCOL)
        with self._lock:
            try:
                self._process.stdin.writelines(request)
                self._process.stdin.flush()
                failure, value = pickle.load(self._process.stdout)
            except (EOFError, OSError, ValueError, pickle.UnpicklingError):
                self._clock.check()
                raise WorkerLost(self._last_words()) from None
            except KeyboardInterrupt:
                self._process.kill()  # or the next call would get this one's reply
                raise
        if failure:
            raise TrialError(failure)
        return value

    def _last_words(self) -> str:
        if self._closed.is_set():
            return "the runtime was closed"
        try:
            status = self._process.wait(_DYING_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return "the runtime stopped answering"
        if status in _ENDED_BY_OTHERS:
            return f"{KILLED} (signal {-status}), perhaps for lack of memory"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f"the runtime crashed (exit status {status})" + (f": {lines[-1][:300]}" if lines else "")

    def kill(self) -> None:
        self._closed.set()
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with self._lock:  # a call on another thread fails first
            with suppress(OSError, ValueError):
                self._process.communicate()
            self._log.close()


class ProxyRunner(Runner):
    """It raises WorkerLost if the other side has died, and a plain TrialError for the model's own error."""

    def __init__(self, launch: Launch, worker: Channel, load_seconds: float, notices: Sequence[str]) -> None:
        self.launch, self._worker, self.load_seconds = launch, worker, load_seconds
        for notice in notices:
            warnings.warn(notice, CacheWarning, stacklevel=2)

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        outputs: list[np.ndarray] = self._worker.call("__call__", dict(feeds))
        return outputs

    def generate_stream(
        self, source: Source, max_new_tokens: int | None = None, language: str | None = None, raw: bool = False
    ) -> Iterator[str]:
        return iter([self._worker.call("generate", source, max_new_tokens, language, raw)])

    def _time_calls(self, batches: Sequence[Feeds], warmup: int, calls: int, seconds: float) -> list[float]:
        durations: list[float] = self._worker.call("_time_calls", list(map(dict, batches)), warmup, calls, seconds)
        return durations

    @cached_property
    def model(self) -> Any:
        """A runtime's object cannot cross processes, so asking for it opens the file here as well."""
        return self.launch.open().model

    def close(self) -> None:
        self._worker.close()


class RemoteRunner(ProxyRunner):
    def __init__(self, launch: Launch, clock: Clock, cpus: Sequence[int] = ()) -> None:
        """With `cpus`, the worker and all of its threads run on those alone."""
        worker = WorkerProcess(clock, cpus)
        self.pid = worker.pid
        try:
            super().__init__(launch, worker, *worker.open(launch))
        except BaseException:
            worker.close()
            raise


def profile(launch: Launch, feeds: Feeds, clock: Clock) -> list[KernelRun]:
    arguments = launch.file, launch.options, launch.threads, feeds
    with closing(WorkerProcess(clock)) as worker:
        runs: list[KernelRun] = worker.call("profile", *arguments, on=launch.target.runtime)
    return runs

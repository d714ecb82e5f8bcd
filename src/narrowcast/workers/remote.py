"""A Runner in a process of its own, so that a runtime which refuses a model, or crashes, costs only that model."""

from __future__ import annotations

import math
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.errors import TrialError
from narrowcast.progress import Clock
from narrowcast.targets.runner import Feeds, Runner
from narrowcast.targets.target import KernelRun, Options, Target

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

    def open(self) -> Runner:
        """In this process."""
        return self.target.open(self.file, self.options, self.threads)


class _Worker:
    def __init__(self, clock: Clock, cpus: Sequence[int] = ()) -> None:
        clock.check()
        self._clock, self._lock = clock, threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
        # A fresh interpreter that runs our module: nothing is forked, and the user's script is not imported again.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "narrowcast.workers.serve", str(os.getpid()), *map(str, cpus)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            pipesize=2**20,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        )
        self.pid = self._process.pid
        self._alarm = threading.Timer(min(clock.remaining, threading.TIMEOUT_MAX), self._process.kill)
        self._alarm.daemon = True
        if math.isfinite(clock.remaining):
            self._alarm.start()

    def call(self, method: str, *arguments: object, on: object = None, keep: bool = False) -> Any:
        """Call a method of `on`, or of the object that an earlier call kept."""
        assert self._process.stdin and self._process.stdout
        request = pickle.dumps((keep, on, method, arguments), protocol=pickle.HIGHEST_PROTOCOL)
        with self._lock:
            try:
                self._process.stdin.write(request)
                self._process.stdin.flush()
                failure, value = pickle.load(self._process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                self._clock.check()
                raise TrialError(self._last_words()) from None
            except KeyboardInterrupt:
                self._process.kill()  # or the next call would get this one's reply
                raise
        if failure:
            raise TrialError(failure)
        return value

    def _last_words(self) -> str:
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

    def close(self) -> None:
        self._alarm.cancel()
        self._process.kill()
        with suppress(OSError):
            self._process.communicate()
        self._log.close()


class RemoteRunner(Runner):
    def __init__(self, launch: Launch, clock: Clock, cpus: Sequence[int] = ()) -> None:
        """With `cpus`, the worker and all of its threads run on those alone."""
        self.launch, self._worker = launch, _Worker(clock, cpus)
        self.pid = self._worker.pid
        try:
            self._worker.call("version", on=launch.target)  # imports the runtime, which is no part of a model's load
            started = time.perf_counter()
            self._worker.call("open", on=replace(launch, options=dict(launch.options)), keep=True)
            self.load_seconds = time.perf_counter() - started
        except BaseException:
            self.close()
            raise

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        outputs: list[np.ndarray] = self._worker.call("__call__", dict(feeds))
        return outputs

    def _time_calls(self, batches: Sequence[Feeds], warmup: int, calls: int, seconds: float) -> list[float]:
        durations: list[float] = self._worker.call("_time_calls", list(map(dict, batches)), warmup, calls, seconds)
        return durations

    @cached_property
    def model(self) -> Any:
        """A runtime's object cannot cross processes, so asking for it opens the file here as well."""
        return self.launch.open().model

    def close(self) -> None:
        self._worker.close()


def profile(launch: Launch, feeds: Feeds, clock: Clock) -> list[KernelRun]:
    worker = _Worker(clock)
    try:
        runs: list[KernelRun] = worker.call(
            "profile", launch.file, launch.options, launch.threads, feeds, on=launch.target
        )
        return runs
    finally:
        worker.close()

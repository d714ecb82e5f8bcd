"""A session of onnxruntime-web as a Runner."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.errors import InputError, WorkerLost
from narrowcast.progress import NO_LIMIT, Clock
from narrowcast.runtimes.contents import onnx_weights
from narrowcast.runtimes.runner import Runner, Wrapper
from narrowcast.runtimes.web.node import shared_node

_WARMUP_CALLS, _WARMUP_SECONDS, _MOST_WARMUPS = 5, 0.25, 4


class WebRunner(Runner):
    def __init__(self, path: Path, settings: Mapping[str, object], threads: int, clock: Clock = NO_LIMIT) -> None:
        """`settings` are the session's options, as JavaScript spells them."""
        self._path, self._settings, self._threads, self._clock = path.absolute(), settings, threads, clock
        self._is_closed = False
        self._open()

    def _open(self) -> None:
        weights = {name: str(file) for name, file in onnx_weights(self._path).items()}
        node, self._is_warm = shared_node(self._threads), False
        self._session = node.call("open", self._clock, file=str(self._path), weights=weights, settings=self._settings)
        self._node = node

    def _call(self, method: str, **arguments: object) -> Any:
        if not self._node.is_running and not self._is_closed:  # another model may have crashed it
            self._open()
        return self._node.call(method, self._clock, session=self._session, **arguments)

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        return self.run_timed(feeds)[0]

    def run_timed(self, feeds: Feeds) -> tuple[list[np.ndarray], float]:
        """With the seconds that the call took inside Node."""
        tensors = {name: _encode(np.asarray(array)) for name, array in feeds.items()}
        reply = self._call("run", feeds=tensors)
        return [_decode(**tensor) for tensor in reply["outputs"]], reply["seconds"]

    def warm_up(self, batches: Sequence[Feeds], seconds: float) -> None:
        """Until V8 has optimized the kernels, which run several times slower before that."""
        for _ in range(_MOST_WARMUPS):
            super()._time_calls(batches, 0, _WARMUP_CALLS, seconds)
            if not self._call("wait_until_idle"):
                break
        self._is_warm = True

    def _time_calls(self, batches: Sequence[Feeds], warmup: int, calls: int, seconds: float) -> list[float]:
        """The usual calls, but by Node's clock, as a page has no pipe to cross."""
        if not self._is_warm:
            self.warm_up(batches, _WARMUP_SECONDS)
        recorder = _Recorder(self)
        recorder._time_calls(batches, warmup, calls, seconds)
        self._call("wait_until_idle")
        return recorder.durations[warmup:]

    def end_profiling(self) -> str:
        return str(self._call("end_profiling"))

    @property
    def model(self) -> Any:
        raise InputError("The session of ort-web is a JavaScript object, which Python cannot hold. Call the Runner.")

    def close(self) -> None:
        self._is_closed = True
        with suppress(WorkerLost):
            self._node.call("release", session=self._session)


class _Recorder(Wrapper):
    _runner: WebRunner

    def __init__(self, runner: WebRunner) -> None:
        super().__init__(runner)
        self.durations: list[float] = []

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        outputs, seconds = self._runner.run_timed(feeds)
        self.durations.append(seconds)
        return outputs


def _encode(array: np.ndarray) -> dict[str, object]:
    if array.dtype.kind in "OU":
        return {"type": "string", "dims": array.shape, "data": array.ravel().tolist()}
    return {"type": array.dtype.name, "dims": array.shape, "data": base64.b64encode(array.tobytes()).decode()}


def _decode(type: str, dims: list[int], data: Any) -> np.ndarray:
    flat = np.array(data, object) if type == "string" else np.frombuffer(bytearray(base64.b64decode(data)), type)
    return flat.reshape(dims)

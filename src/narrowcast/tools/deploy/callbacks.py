"""Running users' done-callbacks apart from the devices, so that a callback may wait for a device."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import numpy as np


class DeviceThread(threading.Thread):
    """One that feeds a device, and so must never run a user's code."""


class _CallbackThread(threading.Thread):
    pass


class Callbacks:
    """They run one at a time, in order, on a thread that lasts only while there are any."""

    def __init__(self) -> None:
        self._pending, self._idle = deque[Callable[[], object]](), threading.Condition()

    def run(self, callback: Callable[[Answer], object], answer: Answer) -> None:
        if not isinstance(threading.current_thread(), DeviceThread):
            callback(answer)
            return
        with self._idle:
            self._pending.append(partial(callback, answer))
            if len(self._pending) == 1:
                _CallbackThread(target=self._drain, daemon=True).start()

    def _drain(self) -> None:
        while True:
            try:
                self._pending[0]()
            except BaseException:  # even SystemExit must not cost the others their turn
                logging.getLogger("concurrent.futures").exception("A done-callback raised.")
            with self._idle:
                self._pending.popleft()
                if not self._pending:
                    self._idle.notify_all()
                    return

    def join(self) -> None:
        """A callback does not wait for callbacks, as it may be one of them."""
        if not isinstance(threading.current_thread(), _CallbackThread):
            with self._idle:
                self._idle.wait_for(lambda: not self._pending)


class Answer(Future[list[np.ndarray]]):
    def __init__(self, callbacks: Callbacks) -> None:
        super().__init__()
        self._callbacks = callbacks

    def add_done_callback(self, fn: Callable[[Answer], object]) -> None:
        super().add_done_callback(lambda _: self._callbacks.run(fn, self))

    def add_cleanup(self, cleanup: Callable[[], object]) -> None:
        """It runs as soon as the answer is done, on whichever thread that is, so it must not wait."""
        super().add_done_callback(lambda _: cleanup())

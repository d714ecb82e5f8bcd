"""The most memory that workers held."""

from __future__ import annotations

import itertools
import threading
from contextlib import suppress
from typing import Self

import psutil

_SAMPLE_SECONDS = 0.01
_SAMPLES_FOR_A_LISTING = 10  # listing processes costs far more than reading one's size


class PeakMemory:
    """Samples the resident bytes of all processes that this one starts inside the block, and of theirs."""

    def __init__(self) -> None:
        self.bytes = 0
        self._earlier = set(psutil.Process().children(recursive=True))
        self._processes: set[psutil.Process] = set()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def _watch(self) -> None:
        for number in itertools.count():
            last = self._ended.wait(_SAMPLE_SECONDS)
            if last or number % _SAMPLES_FOR_A_LISTING == 0:
                self._processes = set(filter(_has_started, psutil.Process().children(recursive=True))) - self._earlier
            self.sample()
            if last:
                return

    def sample(self) -> None:
        """After the block, this still counts the processes that were started in it."""
        held = 0
        for process in self._processes:
            with suppress(psutil.Error):
                held += process.memory_info().rss
        self.bytes = max(self.bytes, held)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._thread.join()


def _has_started(process: psutil.Process) -> bool:
    """Until a new process runs its own program, it shows its parent's command and its parent's memory."""
    with suppress(psutil.Error):
        return process.cmdline() != psutil.Process(process.ppid()).cmdline()
    return False

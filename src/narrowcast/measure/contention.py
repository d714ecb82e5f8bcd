"""Noticing that other programs are using the cores that a model is being timed on."""

from __future__ import annotations

import time
from contextlib import suppress

import psutil

from narrowcast.measure.cores import usable_cpus

# In cores. The clocks that it is read from tick about 100 times a second, so less cannot be told from none.
_TOLERATED, _TOLERATED_SHARE = 0.25, 0.05


class Contention:
    """Start it once the workers are open."""

    def __init__(self, threads: int | None = None) -> None:
        self._cpus = usable_cpus()
        self._ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
        logical = psutil.cpu_count() or 1
        cores = len(self._cpus) * (psutil.cpu_count(logical=False) or logical) / logical
        spare = max(cores - (threads or cores), 0)
        self._tolerated = spare + max(_TOLERATED, _TOLERATED_SHARE * cores)
        self._last = self._read()

    def _read(self) -> tuple[float, float]:
        """The time, and the CPU seconds that others have had."""
        times, ours = psutil.cpu_times(percpu=True), 0.0
        for process in self._ours:
            with suppress(psutil.Error):
                ours += sum(process.cpu_times()[:2])
        used = (times[cpu] for cpu in self._cpus if cpu < len(times))
        return time.monotonic(), sum(cpu.user + cpu.system + getattr(cpu, "nice", 0) for cpu in used) - ours

    def was_busy(self) -> bool:
        """Since the last call."""
        (then, before), (now, after) = self._last, self._read()
        self._last = now, after
        return after - before > self._tolerated * (now - then)

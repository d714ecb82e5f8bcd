"""Sharing out the CPUs that this process may use, and keeping to a share."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from narrowcast.errors import InputError

CAN_PIN = hasattr(psutil.Process, "cpu_affinity")  # macOS cannot


def usable_cpus() -> list[int]:
    return list((psutil.Process().cpu_affinity() if CAN_PIN else None) or range(psutil.cpu_count() or 1))


def cores_first() -> list[int]:
    """The usable CPUs: one of each physical core, and then their second threads."""
    threads, places = Counter[str](), {}
    for cpu in usable_cpus():
        places[cpu] = threads[core := _core_of(cpu)]
        threads[core] += 1
    return sorted(places, key=places.__getitem__)


def share_out(instances: int, cores_each: int | None) -> list[list[int]]:
    """The CPUs of each instance. By default the physical cores are split evenly. Their second threads come last."""
    order = cores_first()
    each = cores_each or max(len(set(map(_core_of, order))) // instances, 1)
    if instances * each > len(order):
        raise InputError(
            f"{instances} instances on {each} cores each need {instances * each} CPUs, and this process may use "
            f"{len(order)}. Ask for fewer instances, or fewer cores for each."
        )
    return [order[start : start + each] for start in range(0, instances * each, each)]


def _core_of(cpu: int) -> str:
    """Linux says which CPUs share a core. Windows numbers them side by side."""
    with suppress(OSError):
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text(encoding="ascii")
    logical = psutil.cpu_count() or 1
    return str(cpu // (logical // (psutil.cpu_count(logical=False) or logical)))


@contextmanager
def confined(cpus: Sequence[int]) -> Iterator[None]:
    """This process runs on `cpus` alone for the length of the block, where the system allows that."""
    if not CAN_PIN:
        yield
        return
    before = psutil.Process().cpu_affinity() or []
    _pin(cpus)
    try:
        yield
    finally:
        _pin(before)


def _pin(cpus: Sequence[int]) -> None:
    process = psutil.Process()
    # Linux pins one thread at a time.
    for thread in [thread.id for thread in process.threads()] if sys.platform == "linux" else [process.pid]:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(thread).cpu_affinity(list(cpus))

"""Keeping programs that pin themselves off each other's CPUs."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from narrowcast.measure import cores

_BUSY_PERCENT, _WATCHED_SECONDS = 50, 0.05


@contextmanager
def reserved(sizes: Sequence[int]) -> Iterator[list[list[int]]]:
    """A share of each size, of CPUs that no other reservation has. It is empty where too few are left."""
    with ExitStack() as locks:
        free = _by_preference(sum(sizes)) if cores.CAN_PIN and any(sizes) else []
        remaining, shares = iter(free), []
        for size in sizes:
            with ExitStack() as own:
                held = (cpu for cpu in remaining if _lock(cpu, own))
                share = [cpu for _, cpu in zip(range(size), held, strict=False)]
                shares.append(share if len(share) == size else [])
                if shares[-1]:
                    locks.push(own.pop_all())
        yield shares


@contextmanager
def moved_to_free(shares: Sequence[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
    """For timing, which is pinned in any case: `shares` as they are, unless there is room for all on free CPUs."""
    with reserved([len(share) for share in shares]) as free:
        yield list(free if all(free) else shares)


@contextmanager
def announced(cpus: Sequence[int]) -> Iterator[None]:
    """For CPUs that the user chose. Later reservations avoid them."""
    with ExitStack() as locks:
        for cpu in set(cpus) if cores.CAN_PIN else ():
            _lock(cpu, locks)
        yield


def _by_preference(wanted: int) -> list[int]:
    """Busy ones come last: other software, and a program in another container, take no lock that shows here."""
    order = cores.cores_first()
    if wanted >= len(order):
        return order
    loads = psutil.cpu_percent(_WATCHED_SECONDS, percpu=True)
    busy = {cpu for cpu, load in enumerate(loads) if load > _BUSY_PERCENT}
    return sorted(order, key=busy.__contains__)


def _lock(cpu: int, locks: ExitStack) -> bool:
    """False if another has the CPU. The system lets go for a process that dies."""
    try:
        if sys.platform == "linux":
            locks.enter_context(_locked_in_sysfs(cpu))
        else:
            file = Path(tempfile.gettempdir()) / f"narrowcast-cpu{cpu}.lock"
            locks.enter_context(FileLock(file, timeout=0, thread_local=False))
    except (BlockingIOError, Timeout):
        return False
    except OSError:  # where nothing can be locked, only the load tells CPUs apart
        pass
    return True


if sys.platform == "linux":
    import fcntl

    @contextmanager
    def _locked_in_sysfs(cpu: int) -> Iterator[None]:
        """The CPU's own folder is the same for every user and every TMPDIR, and leaves no file behind."""
        folder = os.open(f"/sys/devices/system/cpu/cpu{cpu}", os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        finally:
            os.close(folder)

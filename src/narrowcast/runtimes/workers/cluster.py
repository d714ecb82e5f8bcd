"""Runners on the workers of a dask.distributed cluster."""

from __future__ import annotations

import asyncio
import importlib.util
import re
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self

from narrowcast.errors import InputError, TrialError, WorkerLost, brief
from narrowcast.progress import NO_LIMIT, Clock
from narrowcast.runtimes.contents import Contents, Weights
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.runtime import Runtime
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.host import ShippedLaunch
from narrowcast.runtimes.workers.link import Link, Loop, Visit, wait_patiently
from narrowcast.runtimes.workers.remote import Launch, ProxyRunner

_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[0-9a-f:.]+\]):\d{1,5}", re.IGNORECASE)
_SCHEDULER_SECONDS = 10
_FIRST_WORKER_SECONDS = 10
_SHUNNED_SECONDS = 60
_BLOCK_BYTES = 8 * 2**20


class Cluster:
    """A connection to a scheduler. It and its Runners may be used from any thread."""

    def __init__(self, address: str) -> None:
        if not (isinstance(address, str) and _ADDRESS.fullmatch(address.strip().rstrip("/"))):
            raise InputError(f"{address!r} is not the address of a dask scheduler. Write it as tcp://HOST:PORT.")
        if not importlib.util.find_spec("distributed"):
            raise InputError(
                "A cluster needs dask.distributed. "
                "Install narrowcast with its cluster extra, as in pip install '.[cluster]'."
            )
        self.address = address.strip().rstrip("/").lower()
        self._links: dict[str, Link] = {}
        self._shunned: dict[str, float] = {}
        self._contents: dict[Path, tuple[Contents, dict[str, Path]]] = {}
        self._reading = threading.Lock()
        self._features: dict[tuple[Link, str], frozenset[str]] = {}
        self._client: Any = None
        importlib.import_module("distributed")  # here, where the time that it takes is not held against the scheduler
        self._loop, self._closed = Loop(), False
        try:
            self._loop.run(self._connect())
        except BaseException:
            self.close()
            raise

    async def _connect(self) -> None:
        from distributed import Client

        try:
            self._client = Client(self.address, asynchronous=True, set_as_default=False, timeout=_SCHEDULER_SECONDS)
            await wait_patiently(self._client, _SCHEDULER_SECONDS)
        except Exception as error:  # what answers may be anything but a scheduler
            why = "" if isinstance(error, OSError) else f" ({brief(error, 120)})"
            raise InputError(
                f"No dask scheduler answers at {self.address}{why}. Check the address, or start `dask scheduler` there."
            ) from error
        try:
            await wait_patiently(self._client.wait_for_workers(1), _FIRST_WORKER_SECONDS)
        except OSError:
            raise InputError(
                f"The cluster at {self.address} has no workers. Start some with `dask worker {self.address}`."
            ) from None

    def workers(self) -> list[str]:
        """The addresses of those that are there now. None, once the scheduler has gone."""
        return self._loop.run(self._workers())

    async def _workers(self) -> list[str]:
        if self._client.status != "running":
            return []
        try:
            listed = await wait_patiently(self._client.nthreads(), _SCHEDULER_SECONDS)
        except OSError:
            return []
        return sorted(worker for worker in listed if not self._is_shunned(worker))

    def _is_shunned(self, worker: str) -> bool:
        """The scheduler lists a worker for minutes after it falls silent. But a new one may come at the same port."""
        if (link := self._links.get(worker)) is None or not isinstance(link.end, WorkerLost):
            return False
        if time.monotonic() < self._shunned.setdefault(worker, time.monotonic() + _SHUNNED_SECONDS):
            return True
        del self._links[worker], self._shunned[worker]
        return False

    async def _link(self, worker: str) -> Link:
        if not self._is_shunned(worker) and worker not in self._links:
            self._links[worker] = Link(self._client, worker)
        await (link := self._links[worker]).greeted()
        return link

    def features(self, target: Target, worker: str, clock: Clock = NO_LIMIT) -> frozenset[str]:
        """What the target can do on that worker's CPU. Raises as `open` does."""
        link, runtime = self._loop.run(self._link(worker), clock), target.runtime.executor.with_libraries(())
        if (link, runtime.name) not in self._features:
            with closing(Visit(self._loop, link, clock)) as visit:
                _check_runtime(visit, runtime)
                self._features[link, runtime.name] = visit.ask("ask", runtime, "probe")
        return self._features[link, runtime.name]

    def open(self, launch: Launch, worker: str, clock: Clock = NO_LIMIT) -> Runner:
        """With `launch.threads` unset, it takes as many as the worker has. The worker's CPU features are not checked.

        Raises InputError if the worker's software differs, WorkerLost if it is gone, or the model's own TrialError.
        """
        visit = Visit(self._loop, self._loop.run(self._link(worker), clock), clock)
        try:
            target = launch.target.with_libraries(())
            _check_runtime(visit, target.runtime.executor)
            sources = launch.target.runtime.sources(launch.file).items()
            file, *libraries = [self._ship(visit, source, weights) for source, weights in sources]
            cache = (str(launch.cache.folder), launch.cache.key) if launch.cache else None
            shipped = ShippedLaunch(target, file, libraries, dict(launch.options), launch.threads, cache)
            return ProxyRunner(launch, visit, *visit.ask("open", shipped))
        except BaseException:
            visit.close()
            raise

    def _read(self, file: Path, weights: Weights) -> tuple[Contents, dict[str, Path]]:
        with self._reading:  # once, for all the workers that are about to get it
            known = self._contents.get(file)
            if not (known and known[0].is_settled and known[0].is_current):
                try:
                    named = weights(file)
                    known = self._contents[file] = Contents.of(file, lambda _: named), named
                except Exception as error:  # as a runtime would, had it been given the file
                    raise TrialError(f"{file} cannot be read: {brief(error)}") from error
            return known

    def _ship(self, visit: Visit, file: Path, weights: Weights) -> str:
        """Where the file lies on the worker, with its weights beside it. The same content is sent only once."""
        (contents, parts), link = self._read(file, weights), visit.link
        with link.shipping:
            for name, part in {file.name: file, **parts}.items():
                place, size = f"{contents.digest}/{name}", part.stat().st_size
                with part.open("rb") as stream:
                    while place not in link.shipped or link.shipped[place] < size:
                        offset = stream.seek(link.shipped.get(place, 0))
                        visit.ask("write", place, offset, stream.read(_BLOCK_BYTES))
                        link.shipped[place] = offset + _BLOCK_BYTES
        return f"{contents.digest}/{file.name}"

    def close(self) -> None:
        """Ends its Runners. The workers then remove its files."""

        async def leave() -> None:
            with suppress(Exception):
                await asyncio.wait_for(self._client.close(), 2)

        if not self._closed:
            self._closed = True
            self._loop.run(leave())
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _check_runtime(visit: Visit, runtime: Runtime) -> None:
    worker = visit.link.worker
    if reason := visit.ask("ask", runtime, "absence"):
        raise InputError(f"The target {runtime.name} cannot run on the worker {worker}: {reason}.")
    if not runtime.absence() and (theirs := visit.ask("ask", runtime, "version")) != (ours := runtime.version()):
        raise InputError(
            f"The worker {worker} has {runtime.module} {theirs}, and this machine has {ours}, so their results could "
            "differ. Install the same version on both."
        )

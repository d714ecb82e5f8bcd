"""The part of a cluster that lives in a dask worker. It keeps each client's files, and a process for each model.

All that a client has here hangs on its connections, so one that is killed leaves nothing behind.
"""

from __future__ import annotations

import asyncio
import pickle
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from narrowcast.errors import TrialError, WorkerLost, brief
from narrowcast.progress import NO_LIMIT
from narrowcast.quantization.capabilities import Options
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.runtime import Runtime
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.remote import Launch, WorkerProcess
from narrowcast.version import __version__

STAY, VISIT = "narrowcast-stay", "narrowcast-visit"


class ShippedLaunch(NamedTuple):
    """A Launch without this machine's paths. Files are named as they were shipped."""

    target: Target
    file: str
    libraries: list[str]
    options: Options
    threads: int | None
    cache: tuple[str, str] | None


def install(dask_worker: Any) -> str:
    """Dask's own ways to call a worker either move the call when that worker dies, or connect anew for each."""
    if STAY not in dask_worker.handlers:
        host = _Host(Path(dask_worker.local_directory), dask_worker.state.nthreads)
        dask_worker.handlers.update({STAY: host.stay, VISIT: host.visit})
    return __version__


class _Host:
    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._threads = folder, threads
        self._connections = Counter[str]()

    async def stay(self, comm: Any, client: str) -> None:
        """Holds the client's files between its visits, and shows it that this worker is alive."""
        self._arrive(client)
        try:
            with suppress(OSError):
                while True:
                    await comm.write(await comm.read())
        finally:
            comm.abort()
            await self._leave(client)

    async def visit(self, comm: Any, client: str) -> None:
        """Answers calls, in a thread, and goes on listening: a client that hangs up ends even a runtime that hangs."""
        from distributed.protocol import to_serialize

        guest, loop = _Guest(self._arrive(client), self._threads), asyncio.get_running_loop()
        thread, request = ThreadPoolExecutor(1), asyncio.ensure_future(comm.read())
        try:
            with suppress(OSError):
                while True:
                    reply = loop.run_in_executor(thread, guest.answer, await request)
                    request = asyncio.ensure_future(comm.read())
                    await asyncio.wait([reply, request], return_when=asyncio.FIRST_COMPLETED)
                    if reply.done():
                        await comm.write(to_serialize(reply.result()))
        finally:
            request.cancel()
            comm.abort()
            guest.process.kill()
            await loop.run_in_executor(thread, guest.process.close)
            thread.shutdown(wait=False)
            await self._leave(client)

    def _arrive(self, client: str) -> Path:
        self._connections[client] += 1
        return self._folder / f"narrowcast-{client}"

    async def _leave(self, client: str) -> None:
        self._connections -= Counter([client])
        if not self._connections[client]:
            await asyncio.to_thread(shutil.rmtree, self._folder / f"narrowcast-{client}", ignore_errors=True)


class _Guest:
    """What a client can call. No runtime is ever imported here, as its crash would end the dask worker."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._threads, self.process = folder, threads, WorkerProcess(NO_LIMIT)

    def answer(self, request: bytes) -> bytes:
        reply: tuple[TrialError | None, Any]
        try:
            method, arguments = pickle.loads(request)
            reply = None, getattr(self, method)(*arguments)
        except TrialError as error:
            reply = error, None
        except OSError as error:  # its disk is full, say, which is no fault of the model's
            reply = WorkerLost(f"it cannot keep the model's files ({type(error).__name__} {error.errno})"), None
        except Exception as error:
            reply = TrialError(brief(error)), None
        return pickle.dumps(reply, protocol=pickle.HIGHEST_PROTOCOL)

    def write(self, name: str, offset: int, block: bytes) -> None:
        (file := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        with file.open("r+b") as stream:
            stream.seek(offset)
            stream.write(block)

    def ask(self, runtime: Runtime, method: str) -> Any:
        return self.process.call(method, on=runtime)

    def open(self, shipped: ShippedLaunch) -> tuple[float, list[str]]:
        target = shipped.target.with_libraries(tuple(self._folder / name for name in shipped.libraries))
        # A worker that names a folder for engines knows its own disk better than the client does.
        cache = shipped.cache and (EngineCache.named(key=shipped.cache[1]) or EngineCache.named(*shipped.cache))
        threads = shipped.threads or self._threads
        return self.process.open(Launch(target, self._folder / shipped.file, shipped.options, threads, cache))

    def call(self, method: str, *arguments: object) -> Any:
        return self.process.call(method, *arguments)

"""A client's connections to one dask worker. Nothing here waits for ever."""

from __future__ import annotations

import asyncio
import concurrent.futures
import pickle
import threading
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from narrowcast.errors import InputError, TrialError, WorkerLost, brief
from narrowcast.progress import NO_LIMIT, Clock
from narrowcast.runtimes.workers import host
from narrowcast.version import __version__

Value = TypeVar("Value")

SILENT_SECONDS = 30
_TICK_SECONDS = 0.25


async def wait_patiently(work: Awaitable[Value], seconds: float) -> Value:
    """Time is counted in ticks, so that a client which was itself suspended does not blame the other side."""
    task = asyncio.ensure_future(work)
    try:
        for _ in range(round(seconds / _TICK_SECONDS)):
            if (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
                return task.result()
        raise TimeoutError(f"no answer in {seconds:g} s")
    finally:
        task.cancel()


class Loop:
    """Dask's connections all belong to one event loop, which has a thread of its own."""

    def __init__(self) -> None:
        self._loop, self._open, self._turn = asyncio.SelectorEventLoop(), True, threading.Lock()
        self._thread = threading.Thread(target=self._loop.run_forever, name="narrowcast-cluster", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, Value], clock: Clock = NO_LIMIT) -> Value:
        with self._turn:
            if not self._open:
                work.close()
                raise WorkerLost("the connection to the cluster was closed")
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            while not future.done():
                clock.check()
                with suppress(TimeoutError):
                    future.exception(_TICK_SECONDS)
            return future.result()
        except concurrent.futures.CancelledError:
            raise WorkerLost("the connection to the cluster was closed") from None
        finally:
            future.cancel()

    def soon(self, action: Callable[[], None]) -> None:
        with self._turn:
            if self._open:
                self._loop.call_soon_threadsafe(action)

    def close(self) -> None:
        async def cancel_all() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        with self._turn:
            self._open = False
        asyncio.run_coroutine_threadsafe(cancel_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Link:
    """Made on the loop. It greets the worker, and then keeps asking whether it is there."""

    def __init__(self, client: Any, worker: str) -> None:
        self.worker, self._client, self._name = worker, client, uuid.uuid4().hex
        self.shipped: dict[str, int] = {}
        """How many bytes of each file the worker has. A transfer that was cut off goes on from there."""
        self.shipping = threading.Lock()
        self.end: Exception | None = None
        """Why the worker is of no more use."""
        self._comms: set[Any] = set()
        self._ready = asyncio.Event()
        self._life = asyncio.ensure_future(self._live())

    async def _live(self) -> None:
        try:
            comm = await wait_patiently(self._unless_gone(self._greet()), SILENT_SECONDS)
            while True:
                await comm.write("there?")
                await wait_patiently(comm.read(), SILENT_SECONDS)
                self._ready.set()
                await asyncio.sleep(2 * _TICK_SECONDS)
        except InputError as error:
            self.end = error
        except Exception as error:
            self.end = self.lost(error)
        finally:
            self.end = self.end or self.lost("the connection to the cluster was closed")
            self._ready.set()
            for comm in self._comms:
                comm.abort()

    async def _greet(self) -> Any:
        fix = f"Install narrowcast {__version__} there, with its cluster extra, and start the worker again."
        try:
            version = (await self._client.run(host.install, workers=[self.worker]))[self.worker]
        except OSError:
            raise
        except Exception as error:  # dask passes on only its text
            raise InputError(f"The worker {self.worker} cannot import narrowcast ({brief(error)}). {fix}") from error
        if version != __version__:
            raise InputError(f"The worker {self.worker} has narrowcast {version}. {fix}")
        return await self._connect(host.STAY)

    async def _unless_gone(self, work: Awaitable[Value]) -> Value:
        """Dask goes on trying to reach a worker that has died, but its scheduler knows at once."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
                if self.worker not in await self._client.nthreads():
                    raise OSError("the scheduler does not list it")
            return task.result()
        finally:
            task.cancel()

    async def _connect(self, op: str) -> Any:
        from distributed.comm import connect

        comm = await connect(self.worker, **self._client.connection_args)
        self._comms = {comm, *(other for other in self._comms if not other.closed())}
        await comm.write({"op": op, "client": self._name, "reply": False})
        return comm

    async def greeted(self) -> None:
        await self._ready.wait()
        if self.end:
            raise type(self.end)(str(self.end))

    async def visit(self) -> Any:
        await self.greeted()
        try:
            return await wait_patiently(self._unless_gone(self._connect(host.VISIT)), SILENT_SECONDS)
        except Exception as error:  # dask has several, for a scheduler that has gone
            raise self.lost(error) from None

    def lost(self, why: object) -> WorkerLost:
        from distributed.comm import CommClosedError

        reason = "its connection closed" if isinstance(why, CommClosedError) else why
        return WorkerLost(str(self.end or f"the worker {self.worker} was lost: {reason}"))


class Visit:
    """One connection, and the process that the worker starts for it. Calls take turns."""

    def __init__(self, loop: Loop, link: Link, clock: Clock) -> None:
        self.link, self._loop, self._clock, self._turn = link, loop, clock, threading.Lock()
        self._comm = loop.run(link.visit(), clock)

    def ask(self, method: str, *arguments: object) -> Any:
        request = pickle.dumps((method, arguments), protocol=pickle.HIGHEST_PROTOCOL)
        with self._turn:
            try:
                reply = self._loop.run(self._exchange(request), self._clock)
            except BaseException:
                self.close()  # or the next call would get this one's reply
                raise
        failure: TrialError | None
        failure, value = pickle.loads(reply)
        if isinstance(failure, WorkerLost):
            raise WorkerLost(f"on the worker {self.link.worker}, {failure}")
        if failure:
            raise failure
        return value

    async def _exchange(self, request: bytes) -> Any:
        from distributed.protocol import to_serialize

        try:
            await self._comm.write(to_serialize(request))
            return await self._comm.read()
        except OSError as error:
            raise self.link.lost(error) from None

    def call(self, method: str, *arguments: object) -> Any:
        return self.ask("call", method, *arguments)

    def close(self) -> None:
        self._loop.soon(self._comm.abort)

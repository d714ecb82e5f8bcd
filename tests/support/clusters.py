"""A dask scheduler and its workers, as processes of their own on 127.0.0.1."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_SERVE = """
import asyncio, distributed
{prelude}
async def serve():
    async with distributed.{kind}({arguments}host="127.0.0.1", protocol="tcp://", dashboard_address=None) as server:
        print(server.address, flush=True)
        await server.finished()
asyncio.run(serve())
"""


class LoopbackCluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self.address = self._address_of(self._start("Scheduler", "port=0, "))

    def _start(self, kind, arguments, prelude="", **variables):
        code = _SERVE.format(kind=kind, arguments=arguments, prelude=prelude)
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **variables}
        with (self.folder / "dask.log").open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=log, env=environment, cwd=self.folder
            )

    def _address_of(self, process):
        address = process.stdout.readline().decode().strip()
        assert address, (self.folder / "dask.log").read_text()
        self.processes[address] = process
        return address

    def add_workers(self, count=1, prelude="", **variables):
        """`prelude` is code that each runs first, and `variables` go in its environment."""
        arguments = f"{self.address!r}, nthreads=1, local_directory={str(self.folder)!r}, "
        started = [self._start("Worker", arguments, prelude, **variables) for _ in range(count)]
        return list(map(self._address_of, started))

    def runtimes(self, worker):
        return psutil.Process(self.processes[worker].pid).children()

    def shipped(self):
        return sorted(file for file in self.folder.glob("**/narrowcast-*/**/*") if file.is_file())

    def kill(self, address):
        with self.processes.pop(address) as process:
            process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for address in list(self.processes):
            self.kill(address)


def eventually(condition, seconds=30):
    for _ in range(int(seconds * 50)):
        with suppress(OSError):
            if condition():
                return True
        time.sleep(0.02)
    return False

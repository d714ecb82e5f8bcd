"""A Node process that runs `serve.cjs`."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from narrowcast.errors import TrialError, WorkerLost
from narrowcast.progress import NO_LIMIT, Clock

_SCRIPT = Path(__file__).with_name("serve.cjs")


class Node:
    """It raises WorkerLost if Node has died, and a plain TrialError for the script's own error."""

    def __init__(self) -> None:
        self._lock, self._log = threading.Lock(), tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        command = ["node", str(_SCRIPT)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self._stop = weakref.finalize(self, _stop, self._process, self._log)

    def call(self, method: str, clock: Clock = NO_LIMIT, **arguments: object) -> Any:
        clock.check()
        assert self._process.stdin and self._process.stdout
        request = json.dumps({"method": method, **arguments}).encode() + b"\n"
        alarm = threading.Timer(min(clock.remaining, threading.TIMEOUT_MAX), self._process.kill)
        alarm.daemon = True
        with self._lock:
            try:
                alarm.start()
                self._process.stdin.write(request)
                self._process.stdin.flush()
                reply = json.loads(self._process.stdout.readline())
            except (OSError, ValueError):
                self._process.kill()
                self._process.wait()
                clock.check()
                raise WorkerLost(self._last_words()) from None
            except KeyboardInterrupt:
                self.close()  # or the next call would get this one's reply
                raise
            finally:
                alarm.cancel()
        if "error" in reply:
            raise TrialError(reply["error"])
        return reply["value"]

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def _last_words(self) -> str:
        if not self._stop.alive:
            return "the runtime was closed"
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
        return f"Node ended (exit status {self._process.returncode})" + (f": {last}" if last else "")

    def close(self) -> None:
        self._stop()


_shared: dict[tuple[Path, int], Node] = {}
_starting = threading.Lock()


def shared_node(threads: int) -> Node:
    """Sessions share one, as on a page, since it takes seconds to compile the WebAssembly. That fixes its threads."""
    key = Path.cwd(), threads
    with _starting:
        if key not in _shared or not _shared[key].is_running:
            (node := Node()).call("start", threads=threads, parent=os.getpid())
            _shared.clear()  # an earlier one lasts as long as its Runners
            _shared[key] = node
        return _shared[key]


def _stop(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    process.kill()
    with suppress(OSError, ValueError):
        process.communicate()
    log.close()

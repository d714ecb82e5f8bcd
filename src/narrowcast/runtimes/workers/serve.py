"""The worker process: it answers pickled calls from its parent, on its standard streams, until they close."""

from __future__ import annotations

import ctypes
import os
import pickle
import signal
import sys
import threading
import warnings
from contextlib import suppress
from typing import Any

import psutil

from narrowcast.errors import brief
from narrowcast.runtimes.engine_cache import CacheWarning

_PR_SET_PDEATHSIG = 1


def _die_with(parent: int) -> None:
    """A worker that is busy, or hangs, would not see its input close."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # this also ends a runtime that hangs while it holds the interpreter's lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    parent, *cpus = map(int, sys.argv[1:])
    if cpus:  # before any thread starts, as each inherits it
        psutil.Process().cpu_affinity(cpus)
    _die_with(parent)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a runtime prints must not land among the replies
    kept: Any = None
    reply: tuple[str | None, Any]
    while True:
        try:
            keep, target, method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            call = getattr(target or kept, method)
            if keep:
                with warnings.catch_warnings(record=True, action="always", category=CacheWarning) as caught:
                    kept = call(*arguments)
                reply = None, [str(warning.message) for warning in caught if warning.category is CacheWarning]
            else:
                reply = None, call(*arguments)
        except Exception as error:
            reply = brief(error), None
        pickle.dump(reply, replies, protocol=pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    main()

"""Targets that misbehave on quantized files. A worker imports them from here."""

import ctypes
import json
import os
import sys
import time
from pathlib import Path

from narrowcast.errors import TrialError
from narrowcast.runtimes.ort.capabilities import OrtCpu
from narrowcast.runtimes.ort.runner import OrtRunner
from narrowcast.runtimes.ort.runtime import OrtRuntime
from narrowcast.runtimes.target import Target


class CrashesOnIntegerOps(OrtRuntime):
    def open(self, path, options, threads):
        if b"MatMulIntegerToFloat" in path.read_bytes():
            os._exit(139)
        if b"DynamicQuantizeMatMul" in path.read_bytes():
            raise RuntimeError("no kernel for that")
        return super().open(path, options, threads)


class RefusesAll(OrtRuntime):
    features = frozenset()

    def open(self, path, options, threads):
        raise TrialError("no such op")


class Hangs(OrtRuntime):
    def open(self, path, options, threads):
        if b"MatMulIntegerToFloat" in path.read_bytes():
            time.sleep(3600)
        return super().open(path, options, threads)


class HangsHoldingTheLock(OrtRuntime):
    """As a runtime's native code may. It first writes its process id in `hanging.pid`."""

    def open(self, path, options, threads):
        if b"MatMulIntegerToFloat" in path.read_bytes():
            Path("pid").write_text(str(os.getpid()))
            Path("pid").replace("hanging.pid")
            (ctypes.PyDLL(None) if sys.platform == "linux" else time).sleep(3600)
        return super().open(path, options, threads)


class Misbehaves(OrtRuntime):
    """Its process ends on a feed named `crash`. On one named `hang`, it makes the file that this names, and hangs."""

    def open(self, path, options, threads):
        return _Misbehaving(super().open(path, options, threads).model)


class _Misbehaving(OrtRunner):
    def __call__(self, feeds):
        if "crash" in feeds:
            os._exit(139)
        if "hang" in feeds:
            Path(str(feeds["hang"])).touch()
            time.sleep(3600)
        return super().__call__(feeds)


class Logged(OrtRuntime):
    """Each call adds a line to the file that CALL_LOG names. Its features are those that FEATURES names."""

    features = frozenset(os.environ.get("FEATURES", "").split())

    def open(self, path, options, threads):
        runner = _Logging(super().open(path, options, threads).model)
        runner.quantized = b"QuantizeLinear" in path.read_bytes()
        return runner


class _Logging(OrtRunner):
    def __call__(self, feeds):
        call = {"pid": os.getpid(), "parent": os.getppid(), "lowered": self.quantized, "from": time.time()}
        time.sleep(float(os.environ.get("CALL_SECONDS", 0)))
        with Path(os.environ["CALL_LOG"]).open("a") as log:
            log.write(json.dumps(call | {"to": time.time(), "first": float(feeds["x"].flat[0])}) + "\n")
        return super().__call__(feeds)


def on_ort(runtime):
    """The target ort-cpu, with this class for its runtime."""
    return Target(capabilities := OrtCpu(), runtime(capabilities))


def unprobed(device):
    """A twin of a device's target that has found out nothing about this machine yet."""
    capabilities = type(device.capabilities)(device.capabilities.device)
    return Target(capabilities, type(device.runtime)(capabilities))

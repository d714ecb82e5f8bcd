"""Targets that misbehave on lowered files. A worker imports them from here."""

import os
import time

from narrowcast.targets.ort import OrtCpu


class CrashesOnIntegerOps(OrtCpu):
    def open(self, path, options, threads):
        if b"MatMulIntegerToFloat" in path.read_bytes():
            os._exit(139)
        if b"DynamicQuantizeMatMul" in path.read_bytes():
            raise RuntimeError("no kernel for that")
        return super().open(path, options, threads)


class Hangs(OrtCpu):
    def open(self, path, options, threads):
        if b"MatMulIntegerToFloat" in path.read_bytes():
            time.sleep(3600)
        return super().open(path, options, threads)

"""PyTorch, with Inductor's kernels."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from narrowcast.backends.torch import INSTALL
from narrowcast.data.feeds import Feeds
from narrowcast.quantization.capabilities import Options
from narrowcast.quantization.plan import VNNI
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.runtime import KernelRun, Runtime
from narrowcast.runtimes.torch.capabilities import COMPILER, EAGER, INDUCTOR, Torch

if TYPE_CHECKING:
    from narrowcast.runtimes.torch.engines import Engine

_INTEGER = re.compile("qlinear|qconv")
_PROFILED_CALLS = 5


class TorchRuntime(Runtime):
    module = "torch"
    capabilities: Torch

    @property
    def device(self) -> str:
        return self.capabilities.device

    def absence(self) -> str | None:
        if missing := [name for name in ("torch", "torchao") if not importlib.util.find_spec(name)]:
            return f"{missing[0]} is not installed ({INSTALL})"
        if not any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"])):
            return "Inductor finds no C++ compiler (install g++, or name one in CXX)"
        return None

    def sums_exactly(self, options: Options) -> bool:
        """The worst case, on the kernel that Inductor calls."""
        import torch

        if not torch.backends.mkldnn.is_available():
            return False
        width, ops = 64, torch.ops.onednn
        rows = torch.full((width, width), 255, dtype=torch.uint8)
        weights = ops.qlinear_prepack(torch.full((width, width), 127, dtype=torch.int8), [width, width])
        qparams = torch.ones(width), torch.zeros(width, dtype=torch.int64)
        sums = ops.qlinear_pointwise(rows, 1.0, 0, weights, *qparams, None, 1.0, 0, torch.float32, "none", [], "")
        return bool((sums == width * 255 * 127).all())

    def _has_bf16(self) -> bool:
        import torch

        found = torch.cpu.get_capabilities()
        return any(found.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))

    def options_without(self, feature: str, options: Options) -> Options | None:
        # Uncompiled, the quantized values are expanded and multiplied in f32. bf16 is emulated where the CPU lacks it.
        return EAGER if feature == VNNI else options

    def open(self, path: Path, options: Options, threads: int | None) -> Runner:
        from narrowcast.runtimes.torch import engines as torch_engines

        if dict(options) not in ({}, EAGER, INDUCTOR):
            raise ValueError(f"{self.name} has one option, {COMPILER}, which is inductor or none.")
        start = torch_engines.compiled if dict(options) == INDUCTOR else torch_engines.eager
        return self._runner(path, start, threads)

    def cache_refusal(self, options: Options) -> str | None:
        return None if dict(options) == INDUCTOR else f"{self.name} runs this model without compiling it"

    def open_cached(self, path: Path, options: Options, threads: int | None, cache: EngineCache) -> Runner:
        from narrowcast.runtimes.torch import engines as torch_engines

        return self._runner(path, partial(torch_engines.compiled, cache=cache), threads)

    def _runner(self, path: Path, start: Callable[[Path, str, bool], Engine], threads: int | None) -> Runner:
        from narrowcast.backends.torch.calls import Calls
        from narrowcast.runtimes.torch.runner import Program, TorchRunner

        calls = Calls.read(path)
        return TorchRunner(Program(calls, start(path, self.device, bool(calls.integer_layers)), self.device), threads)

    def profile(self, path: Path, options: Options, threads: int | None, feeds: Feeds) -> list[KernelRun]:
        import torch

        from narrowcast.backends.torch.calls import Calls

        (runner := self.open(path, options, threads))(feeds)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            for _ in range(_PROFILED_CALLS):
                runner(feeds)
        kernels = [event for event in profiler.events() if event.cpu_parent is None]
        # The kernels do not name their layers, so these are accounted for only if there is a kernel for each.
        layers, count = Calls.read(path).integer_layers, sum(bool(_INTEGER.search(event.name)) for event in kernels)
        named = tuple(layers) if count >= _PROFILED_CALLS * len(layers) else ()
        runs = []
        for event in kernels:
            integer, milliseconds = bool(_INTEGER.search(event.name)), event.cpu_time_total / 1000 / _PROFILED_CALLS
            precision = "int8" if integer else "float"
            nodes = named if integer else ()
            runs.append(KernelRun(nodes, event.name, integer or not named, integer, milliseconds, precision))
        return runs

    def plain_code(self, path: str, options: Options, threads: int | None) -> list[str]:
        device = [f"program = torch.export.passes.move_to_device_pass(program, {self.device!r})"]
        compiling = [
            "package = torch._inductor.aoti_compile_and_package(program, inductor_configs={'freezing': True})",
            "model = torch._inductor.aoti_load_package(package)",
        ]
        return [
            "import torch, torch.export.passes, torchao.quantization.pt2e.quantizer.x86_inductor_quantizer",
            *([f"torch.set_num_threads({threads})"] if threads else []),
            "torch.set_grad_enabled(False)",
            f"program = torch.export.load({path!r})",
            *(device if self.device != "cpu" else []),
            *(compiling if dict(options) == INDUCTOR else ["model = program.module()"]),
            f"outputs = model(*(torch.as_tensor(array, device={self.device!r}) for array in feeds.values()))",
        ]


class TorchGpuRuntime(TorchRuntime):
    names_kernels = False  # the profile is of the CPU, which only starts the kernels

    def absence(self) -> str | None:
        if reason := super().absence():
            return reason
        import torch

        if not getattr(torch, self.device).is_available():
            build = "a CUDA build of torch" if self.device == "cuda" else "the XPU build of torch"
            return f"torch {torch.__version__} sees no such device (install the GPU's driver and {build})"
        return None

    def sums_exactly(self, options: Options) -> bool:
        return True  # only x86 kernels add pairs in int16

    def _has_bf16(self) -> bool:
        import torch

        return bool(getattr(torch, self.device).is_bf16_supported())

"""PyTorch, with Inductor's kernels."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from narrowcast.data.signature import Feeds
from narrowcast.formats import format as formats
from narrowcast.quantization.recipe import Recipe
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import BF16, VNNI, KernelRun, Options, Target

if TYPE_CHECKING:
    from narrowcast.backends.onnx.pipeline import Pass
    from narrowcast.backends.onnx.writers.qdq import CalibratedPlan
    from narrowcast.runtimes.torch.engines import Engine

INSTALL = "install narrowcast with its torch extra, as in pip install '.[torch]'"
_COMPILER = "compiler"
_INDUCTOR = ((_COMPILER, "inductor"),)
_INTEGER = re.compile("qlinear|qconv")
_PROFILED_CALLS = 5


class TorchCpu(Target):
    name = "torch-cpu"
    module = "torch"
    reads = "torch"
    device = "cpu"
    activations = formats.UINT8
    float_options: ClassVar[Options] = {_COMPILER: "none"}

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
        all_qparams = torch.ones(width), torch.zeros(width, dtype=torch.int64)
        sums = ops.qlinear_pointwise(rows, 1.0, 0, weights, *all_qparams, None, 1.0, 0, torch.float32, "none", [], "")
        return bool((sums == width * 255 * 127).all())

    def _has_bf16(self) -> bool:
        import torch

        found = torch.cpu.get_capabilities()
        return any(found.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))

    def options_without(self, feature: str, options: Options) -> Options | None:
        # Uncompiled, the codes are expanded and multiplied in f32. bf16 is emulated where the CPU lacks it.
        return self.float_options if feature == VNNI else options

    def scaled_refusal(self, format: formats.Format) -> str | None:
        unwritten = format.is_scaled and (format.in_groups or not format.is_byte_integer)
        return f"{self.name} takes int8 and bf16, and not {format}" if unwritten else None

    def recipes(self, features: frozenset[str]) -> list[Recipe]:
        # Each costs a compilation, so there are few.
        int8 = Recipe("qdq", "qdq", self.activations, options=_INDUCTOR, floats_by_layer=True)
        halves = [
            replace(int8, floats=formats.BF16),
            Recipe("bf16", "float", floats=formats.BF16, options=_INDUCTOR, floats_by_layer=True),
        ]
        return [
            int8,
            *(halves if BF16 in features else []),
            replace(int8, family="dynamic", activations=formats.DYNAMIC_UINT8, occasion="request"),
            Recipe("f32", "float", options=_INDUCTOR),
        ]

    def passes(self, calibrated: CalibratedPlan) -> list[Pass]:
        return []  # every device takes the same program, and Inductor has passes of its own

    def open(self, path: Path, options: Options, threads: int | None) -> Runner:
        from narrowcast.runtimes.torch import engines as torch_engines

        if dict(options) not in ({}, self.float_options, dict(_INDUCTOR)):
            raise ValueError(f"{self.name} has one option, {_COMPILER}, which is inductor or none.")
        start = torch_engines.compiled if dict(options) == dict(_INDUCTOR) else torch_engines.eager
        return self._runner(path, start, threads)

    def cache_refusal(self, options: Options) -> str | None:
        return None if dict(options) == dict(_INDUCTOR) else f"{self.name} runs this model without compiling it"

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
            runs.append(KernelRun(named * integer, event.name, integer or not named, integer, milliseconds, precision))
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
            *(compiling if dict(options) == dict(_INDUCTOR) else ["model = program.module()"]),
            "outputs = model(*tensors)  # in the order of the original's arguments",
        ]


class _TorchGpu(TorchCpu):
    build: ClassVar[str]
    stand_in = TorchCpu.name
    names_kernels = False  # the profile is of the CPU, which only starts the kernels

    def options_on_stand_in(self, options: Options) -> Options:
        return self.float_options  # nothing is timed there, so compiling would gain nothing

    def absence(self) -> str | None:
        if reason := super().absence():
            return reason
        import torch

        if not getattr(torch, self.device).is_available():
            return f"torch {torch.__version__} sees no such device (install the GPU's driver and {self.build})"
        return None

    def sums_exactly(self, options: Options) -> bool:
        return True  # only x86 kernels add pairs in int16

    def _has_bf16(self) -> bool:
        import torch

        return bool(getattr(torch, self.device).is_bf16_supported())


class TorchCuda(_TorchGpu):
    name, device, build = "torch-cuda", "cuda", "a CUDA build of torch"


class TorchXpu(_TorchGpu):
    name, device, build = "torch-xpu", "xpu", "the XPU build of torch"
    activations = formats.INT8  # as in torchao's xpu_inductor_quantizer.py

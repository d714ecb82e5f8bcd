"""OpenVINO."""

from __future__ import annotations

import json
import os
import platform
import re
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.formats import format as formats
from narrowcast.quantization.capabilities import Options
from narrowcast.quantization.plan import BF16_KERNELS
from narrowcast.runtimes.device import DeviceCapabilities, DeviceRuntime
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.openvino.checks import check_widths, integer_ranges
from narrowcast.runtimes.openvino.runner import THREADS, OpenVinoRunner
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.runtime import KernelRun, Runtime

if TYPE_CHECKING:  # most workers have no need of these
    from narrowcast.data.drivers.decoder import Decoder
    from narrowcast.runtimes.steps import OpenDecoder

_QUANTIZED_TYPES = ("u8", "i8", "u4", "i4", "f4e2m1")
# Subgraph is attention.
_MULTIPLYING = ("FullyConnected", "MatMul", "Convolution", "Deconvolution", "RNNSeq", "Subgraph")
_PROFILED_CALLS = 10


@cache
def _map_file(file: Path, inode: int) -> np.ndarray:
    """For good: an imported model and its requests read their weights from here, but do not keep it alive."""
    return np.memmap(file, np.uint8, "c")


class OpenVinoRuntime(Runtime):
    module = "openvino"
    device_name = "CPU"

    @cached_property
    def _core(self) -> Any:
        import openvino

        return openvino.Core()

    def _has_bf16(self) -> bool:
        # Without the instructions, the bf16 hint is accepted and f32 runs.
        return "BF16" in self._core.get_property(self.device_name, "OPTIMIZATION_CAPABILITIES")

    def options_without(self, feature: str, options: Options) -> Options | None:
        return {**options, **self.capabilities.float_options} if feature == BF16_KERNELS else None

    def float_note(self, format: formats.Format) -> str:
        if format.is_simulated:
            return f"The simulation of {format} is only known to be exact on ONNX Runtime."
        if format == formats.BF16:
            lacks = " This CPU has no bf16: with AVX-512 it is emulated, far slower than f32, and otherwise widened."
            return f"That option sets the precision of every float op.{'' if self._has_bf16() else lacks}"
        return f"It widens {format}, and that option sets the precision of every float op."

    def scaled_note(self, format: formats.Format) -> str:
        if format.in_groups and not format.dynamic and (format.is_integer or format.bits == 4):
            return f"Its FullyConnected kernel reads {format.element} weights as they are."
        return f"{refusal}." if (refusal := self.capabilities.scaled_refusal(format)) else super().scaled_note(format)

    def open(self, path: Path, options: Options, threads: int | None) -> OpenVinoRunner:
        config = self._config(options, threads)
        with self._custom_ops(self._core.add_extension):
            model = self._core.read_model(str(path))
            check_widths(model)
            compiled = self._core.compile_model(model, self.device_name, config)

        def reopen() -> Any:
            """Not from the file, which may be gone or replaced by now."""
            return self._core.import_model(compiled.export_model(), self.device_name, config)

        return OpenVinoRunner(compiled, reopen, integer_ranges(model))

    def open_decoder(self, path: Path, decoder: Decoder, options: Options, threads: int | None) -> OpenDecoder:
        from narrowcast.runtimes.openvino.stateful import StatefulDecoder, make_stateful

        if decoder.branches:  # its first step makes a part of the cache that later ones do not return
            return super().open_decoder(path, decoder, options, threads)
        with self._custom_ops(self._core.add_extension):
            make_stateful(model := self._core.read_model(str(path)), decoder)
            # Left to itself, the runtime would round the cache to int8.
            config = {"KV_CACHE_PRECISION": "f32", **self._config(options, threads)}
            return StatefulDecoder(self._core.compile_model(model, self.device_name, config), decoder)

    def cache_refusal(self, options: Options) -> str | None:
        return None

    def open_cached(self, path: Path, options: Options, threads: int | None, cache: EngineCache) -> Runner:
        import openvino

        config = self._config(options, threads)

        def build(folder: Path) -> None:
            runner = self.open(path, options, threads)
            (folder / "blob").write_bytes(runner.model.export_model().getbuffer())
            (folder / "ranges.json").write_text(json.dumps(runner.ranges))

        def load(folder: Path) -> Runner:
            blob = openvino.Tensor(_map_file(folder / "blob", (folder / "blob").stat().st_ino), shared_memory=True)
            reopen = partial(self._core.import_model, blob, self.device_name, config)
            with self._custom_ops(self._core.add_extension):
                return OpenVinoRunner(reopen(), reopen, json.loads((folder / "ranges.json").read_text()))

        # The runtime shapes its graph for the number of threads.
        settings = [self.name, openvino.__version__, config, threads or os.cpu_count()]
        return cache.engine(self.sources(path), settings, build, load)

    def _config(self, options: Options, threads: int | None) -> dict[str, str]:
        config = {**self.capabilities.float_options, **options}
        if self.device_name == "CPU" and platform.machine().lower() in ("aarch64", "arm64"):
            config["LP_TRANSFORMS_MODE"] = "NO"  # its int8 kernels there give garbage for one layer after another
        if threads:
            config[THREADS] = str(threads)
            config["ENABLE_CPU_PINNING"] = "NO"  # or two programs with few threads each would both take the first cores
        if threads == 1:
            # With no stream, a call runs on the caller's thread as it does with one, but its errors are raised.
            config["NUM_STREAMS"] = "0"
        return config

    def profile(self, path: Path, options: Options, threads: int | None, feeds: Feeds) -> list[KernelRun]:
        runner = self.open(path, {**options, "PERF_COUNT": "YES"}, threads)
        # Its counters are means over every call so far, and the first call also compiles kernels.
        runner(feeds)
        nodes = runner.model.get_runtime_model().get_ordered_ops()
        first = {node.get_friendly_name(): node.get_rt_info()["execTimeMcs"].astype(str) for node in nodes}
        for _ in range(_PROFILED_CALLS):
            runner(feeds)
        runs = []
        for node in runner.model.get_runtime_model().get_ordered_ops():
            info = {key: value.astype(str) for key, value in node.get_rt_info().items()}
            if info["execTimeMcs"] != "not_executed":
                names = tuple(info["originalLayersNames"].split(","))
                precision = info["runtimePrecision"].lower()
                cold = first.get(node.get_friendly_name(), "not_executed")
                total = float(info["execTimeMcs"]) * (_PROFILED_CALLS + 1) - float(cold.replace("not_executed", "0"))
                op, milliseconds = info["layerType"], max(total, 0) / _PROFILED_CALLS / 1000
                spelled = re.sub(r"^[ui](?=\d)", "int", precision)
                runs.append(
                    KernelRun(names, op, op in _MULTIPLYING, precision in _QUANTIZED_TYPES, milliseconds, spelled)
                )
        return runs

    def plain_code(self, path: str, options: Options, threads: int | None) -> list[str]:
        return [
            "import openvino as ov",
            f"config = {self._config(options, threads)!r}",
            "core = ov.Core()",
            *(f"core.add_extension({str(library)!r})" for library in self.libraries),
            f"model = core.compile_model({path!r}, {self.device_name!r}, config)",
            "request = model.create_infer_request()",
            "request.start_async(feeds)  # on a single core, infer() would hide an error",
            "request.wait()  # if this raises, compile the model again before the next call",
            "outputs = request.results.to_tuple()",
        ]


class OpenVinoPlugin(DeviceRuntime, OpenVinoRuntime):
    def __init__(self, capabilities: DeviceCapabilities, libraries: tuple[Path, ...] = ()) -> None:
        super().__init__(capabilities, libraries)
        self.device_name = capabilities.device.selectors[0]

    def _problem(self) -> str | None:
        # Several of a kind are listed as GPU.0, GPU.1 and so on.
        seen = {name.partition(".")[0] for name in self._core.available_devices}
        return None if self.device_name in seen else f"OpenVINO sees no {self.device_name}"

    def _config(self, options: Options, threads: int | None) -> dict[str, str]:
        return super()._config(options, None)  # only the CPU takes a number of threads

"""OpenVINO."""

from __future__ import annotations

import json
import os
import re
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowcast.data.signature import Feeds
from narrowcast.formats import format as formats
from narrowcast.quantization import layer
from narrowcast.quantization.recipe import Recipe
from narrowcast.runtimes.devices import PRECISION
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.openvino.checks import EXACT_INTEGERS, check_widths, integer_ranges
from narrowcast.runtimes.openvino.runner import THREADS, OpenVinoRunner
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import BF16, VNNI, KernelRun, Options, Target

if TYPE_CHECKING:
    import onnx_ir as ir

    from narrowcast.backends.onnx.pipeline import Pass
    from narrowcast.backends.onnx.writers.qdq import CalibratedPlan

# Always stated: with VNNI, the kernel for weights in groups would by itself round its input to int8, in groups of 32.
_INPUT_GROUPS = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_QUANTIZED_TYPES = ("u8", "i8", "u4", "i4", "f4e2m1")
_PRODUCTS = ("FullyConnected", "MatMul", "Convolution", "Deconvolution", "RNNSeq", "Subgraph")  # the last is attention
_NO_KERNEL = (
    layer.GROUPED_TRANSPOSED_CONV,
    layer.LATE_RESET_GRU,
    layer.FIXED_RECURRENCE,
    layer.UNUSUAL_RECURRENCE,
    layer.VECTOR_MATMUL,
)
_PROFILED_CALLS = 10


def _in_floats(recipe: Recipe, floats: formats.Format) -> Recipe:
    return replace(recipe, floats=floats, options=((PRECISION, floats.element),))


@cache
def _mapped(file: Path, inode: int) -> np.ndarray:
    """For good: an imported model and its requests read their weights from here, but do not keep it alive."""
    return np.memmap(file, np.uint8, "c")


class OpenVinoCpu(Target):
    name = "openvino-cpu"
    module = "openvino"
    device_name = "CPU"
    sets_floats_itself = True

    @property
    def float_options(self) -> Options:
        return {PRECISION: "f32"}

    @cached_property
    def _core(self) -> Any:
        import openvino

        return openvino.Core()

    def _has_bf16(self) -> bool:
        # Without the instructions, the bf16 hint is accepted and f32 runs.
        return "BF16" in self._core.get_property(self.device_name, "OPTIMIZATION_CAPABILITIES")

    def options_without(self, feature: str, options: Options) -> Options | None:
        return {**options, **self.float_options} if feature == BF16 else None

    def options_for(self, whole: formats.Format) -> Options:
        return {PRECISION: "bf16"} if whole == formats.BF16 else self.float_options

    def float_refusal(self, op: str, opset: int, format: formats.Format) -> str | None:
        lacks = f"{self.name} lacks the 64-bit integers that stochastic rounding needs"
        return lacks if format.rounding == "stochastic" else None

    def forced_float(self, options: Options) -> str | None:
        return None if options.get(PRECISION, "f32") == "f32" else options[PRECISION]

    def model_refusal(self, model: ir.Model, options: Options) -> str | None:
        from narrowcast.backends.onnx.analysis.integers import large_integer_use

        if use := large_integer_use(model, EXACT_INTEGERS):
            return f"{self.name} is exact only for integers up to 2^24, and {use} may meet larger ones. Use ort-cpu."
        return super().model_refusal(model, options)

    def float_note(self, format: formats.Format) -> str:
        if format.is_simulated:
            return f"The simulation of {format} is only known to be exact on ONNX Runtime."
        if format == formats.BF16:
            lacks = " This CPU has no bf16: with AVX-512 it is emulated, far slower than f32, and otherwise widened."
            return f"That option sets the precision of every float op.{'' if self._has_bf16() else lacks}"
        return f"It widens {format}, and that option sets the precision of every float op."

    def scaled_refusal(self, format: formats.Format) -> str | None:
        dropped = format.is_integer and format.bits == 16
        return f"{self.name} takes 16-bit rounding out of a model, and computes in float" if dropped else None

    def scaled_note(self, format: formats.Format) -> str:
        if format.in_groups and not format.dynamic and (format.is_integer or format.bits == 4):
            return f"Its FullyConnected kernel reads {format.element} weights as they are."
        return f"{refusal}." if (refusal := self.scaled_refusal(format)) else super().scaled_note(format)

    def recipes(self, features: frozenset[str]) -> list[Recipe]:
        # The runtime fuses a scale, a shift and the rounding after them by itself, and takes float results from a
        # convolution, so it needs fewer rewrites and fewer integer sites than ONNX Runtime.
        int8 = Recipe("qdq", "qdq", formats.UINT8, rounds_last_conv=False, no_kernel=_NO_KERNEL, expands_weights=False)
        attention = replace(int8, attention=True, rewrites=("transpose_keys_late",), note="attention")
        merged = replace(attention, rewrites=(*attention.rewrites, "merge_projections"), note="attention, merged")
        floats = formats.BF16 if BF16 in features else formats.F32
        stated = ((PRECISION, "f32"), (_INPUT_GROUPS, "32" if VNNI in features else "0"))
        return [
            _in_floats(int8, floats),
            _in_floats(attention, floats),
            _in_floats(attention, formats.F32),
            _in_floats(merged, formats.F32),
            _in_floats(Recipe(floats.element, "float"), floats),
            _in_floats(Recipe("f32", "float"), formats.F32),
            *replace(int8, options=stated).in_other_formats(lambda format: not self.scaled_refusal(format)),
        ]

    def passes(self, calibrated: CalibratedPlan) -> list[Pass]:
        from narrowcast.backends.onnx.passes.attention import transpose_keys_late
        from narrowcast.backends.onnx.passes.gains import fold_gains
        from narrowcast.backends.onnx.passes.pools import shield_padded_pools
        from narrowcast.backends.onnx.passes.preparation import PREPARATION
        from narrowcast.backends.onnx.passes.projections import merge_projections
        from narrowcast.backends.onnx.passes.scales import fold_scales
        from narrowcast.backends.onnx.pipeline import Pass
        from narrowcast.backends.onnx.writers.qdq import quantize_before_pools, write_qdq
        from narrowcast.runtimes.ort.matmul_nbits import fill_last_groups

        return [
            *PREPARATION,
            Pass("lower_to_qdq", partial(write_qdq, calibrated=calibrated)),
            *calibrated.for_groups(fold_gains),
            Pass("fold_smoothing", fold_scales),
            Pass.of(quantize_before_pools),
            Pass.of(shield_padded_pools),
            *calibrated.chosen(transpose_keys_late, merge_projections),
            *calibrated.for_groups(fill_last_groups),
        ]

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
            blob = openvino.Tensor(_mapped(folder / "blob", (folder / "blob").stat().st_ino), shared_memory=True)
            reopen = partial(self._core.import_model, blob, self.device_name, config)
            with self._custom_ops(self._core.add_extension):
                return OpenVinoRunner(reopen(), reopen, json.loads((folder / "ranges.json").read_text()))

        # The runtime shapes its graph for the number of threads.
        settings = [self.name, openvino.__version__, config, threads or os.cpu_count()]
        return cache.engine(self.sources(path), settings, build, load)

    def _config(self, options: Options, threads: int | None) -> dict[str, str]:
        config = {**self.float_options, **options}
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
                runs.append(KernelRun(names, op, op in _PRODUCTS, precision in _QUANTIZED_TYPES, milliseconds, spelled))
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

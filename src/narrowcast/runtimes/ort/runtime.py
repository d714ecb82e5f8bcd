"""ONNX Runtime."""

from __future__ import annotations

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.formats.format import BF16, F16, Format
from narrowcast.quantization.capabilities import Options
from narrowcast.quantization.plan import INT8_PAIRS, VNNI
from narrowcast.runtimes.devices import provider_prefix
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.ort.runner import OrtRunner
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.runtime import KernelRun, Runtime

if TYPE_CHECKING:  # most workers have no need of these
    from narrowcast.data.drivers.decoder import Decoder
    from narrowcast.runtimes.steps import OpenDecoder

_INTEGER_OPS = (
    "QLinear",
    "MatMulInteger",
    "ConvInteger",
    "DynamicQuantizeMatMul",
    "DynamicQuantizeLSTM",
    "QGemm",
    "QAttention",
    "MatMulNBits",
)
_MULTIPLYING = re.compile("MatMul|Gemm|Conv|Attention|LSTM|GRU")
_FLOATS = {"float": "f32", "float16": "f16", "bfloat16": "bf16", "double": "f64"}
_PROFILED_CALLS = 5
# Weights in a file of their own are mapped, not parsed. The runtime aligns only those past 1 MiB there.
_WEIGHTS_APART = {
    "session.optimized_model_external_initializers_file_name": "weights",
    "session.optimized_model_external_initializers_min_size_in_bytes": str(2**20 + 1),
}


def _precision(kernel: Mapping[str, Any]) -> str:
    """From a line of the profile, which gives the types that the kernel was handed after the runtime's own casts."""
    if kernel["op_name"].startswith(_INTEGER_OPS):
        return "packed" if kernel["op_name"] == "MatMulNBits" else "int8"
    types = [name for side in ("input", "output") for port in kernel.get(f"{side}_type_shape", ()) for name in port]
    other = types[0].removeprefix("u") if types else "unknown"
    return next((_FLOATS[name] for name in types if name in _FLOATS), other)


class OrtRuntime(Runtime):
    module = "onnxruntime"
    providers: tuple[str, ...] = ("CPUExecutionProvider",)
    yielding_options: Options = MappingProxyType({"session.force_spinning_stop": "1"})

    def options_without(self, feature: str, options: Options) -> Options | None:
        # This moves s8 weights to the slower u8 x u8 kernel, which cannot saturate.
        safe = {**options, "session.x64quantprecision": "1"}
        return safe if feature in (VNNI, INT8_PAIRS) and self.sums_exactly(safe) else None

    def float_note(self, format: Format) -> str:
        note = f"It computes in f32 where it has no {format} kernel, as for most arithmetic on x86."
        return note if format in (F16, BF16) else ""

    def scaled_note(self, format: Format) -> str:
        if format.is_integer and format.in_groups:
            return "Its MatMulNBits kernel, for groups of a multiple of 16, rounds each call's input to int8."
        return super().scaled_note(format)

    def open(self, path: Path, options: Options, threads: int | None) -> Runner:
        return OrtRunner(self._session(path, options, threads))

    def open_decoder(self, path: Path, decoder: Decoder, options: Options, threads: int | None) -> OpenDecoder:
        from narrowcast.runtimes.generation.manifest import GENAI_CONFIG
        from narrowcast.runtimes.ort.genai import GenAiDecoder

        if path.with_name(GENAI_CONFIG).is_file() and find_spec("onnxruntime_genai") and not self.libraries:
            return GenAiDecoder(path.parent, options, threads)
        return super().open_decoder(path, decoder, options, threads)

    def cache_refusal(self, options: Options) -> str | None:
        return None

    def open_cached(self, path: Path, options: Options, threads: int | None, cache: EngineCache) -> Runner:
        """The engine is the graph as the runtime has optimized it for this CPU."""
        import onnxruntime

        def build(folder: Path) -> None:
            self._session(path, {**options, **_WEIGHTS_APART}, 1, optimized_model_filepath=str(folder / "graph.onnx"))

        def load(folder: Path) -> Runner:
            level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            return OrtRunner(self._session(folder / "graph.onnx", options, threads, graph_optimization_level=level))

        settings = [self.name, onnxruntime.get_build_info(), self.version(), dict(options)]
        return cache.engine(self.sources(path), settings, build, load)

    def _settings(self, threads: int | None) -> dict[str, object]:
        """Attributes of SessionOptions."""
        return {"intra_op_num_threads": threads} if threads else {}

    def _split_options(self, options: Options) -> tuple[dict[str, str], list[str | tuple[str, dict[str, str]]]]:
        """The session's own options, and the providers, each with those that are meant for it."""
        entries, providers = dict(options), list[str | tuple[str, dict[str, str]]]()
        for provider in self.providers:
            prefix = provider_prefix(provider)
            own = {key.removeprefix(prefix): entries.pop(key) for key in options if key.startswith(prefix)}
            providers.append((provider, own) if own else provider)
        return entries, providers

    def _session(self, path: Path, options: Options, threads: int | None, **attributes: object) -> Any:
        import onnxruntime

        settings, (entries, providers) = onnxruntime.SessionOptions(), self._split_options(options)
        for name, setting in (self._settings(threads) | attributes).items():
            setattr(settings, name, setting)
        settings.log_severity_level = 4  # failures arrive as exceptions
        for key, value in entries.items():
            settings.add_session_config_entry(key, value)
        with self._custom_ops(settings.register_custom_ops_library):
            return onnxruntime.InferenceSession(str(path), settings, providers=providers, enable_fallback=False)

    def profile(self, path: Path, options: Options, threads: int | None, feeds: Feeds) -> list[KernelRun]:
        with tempfile.TemporaryDirectory() as folder:
            prefix = str(Path(folder) / "profile")
            session = self._session(path, options, threads, enable_profiling=True, profile_file_prefix=prefix)
            for _ in range(_PROFILED_CALLS):
                session.run(None, dict(feeds))
            events = json.loads(Path(session.end_profiling()).read_bytes())
        microseconds: dict[tuple[str, str], list[int]] = defaultdict(list)
        precisions = {}
        for event in events:
            if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
                node = event["name"].removesuffix("_kernel_time")
                microseconds[node, event["args"]["op_name"]].append(event["dur"])
                precisions[node] = _precision(event["args"])
        # A node in a loop runs many times a call, and the time of control flow is that of the nodes inside it.
        each_call = {key: float(np.median(times)) * len(times) / _PROFILED_CALLS for key, times in microseconds.items()}
        return [
            KernelRun(
                (node,), op, bool(_MULTIPLYING.search(op)), op.startswith(_INTEGER_OPS), time / 1000, precisions[node]
            )
            for (node, op), time in each_call.items()
            if op not in ("If", "Loop", "Scan")
        ]

    def plain_code(self, path: str, options: Options, threads: int | None) -> list[str]:
        entries, providers = self._split_options(options)
        return [
            "import onnxruntime as ort",
            "options = ort.SessionOptions()",
            *(f"options.{name} = {setting!r}" for name, setting in self._settings(threads).items()),
            *(f"options.add_session_config_entry({key!r}, {value!r})" for key, value in entries.items()),
            *(f"options.register_custom_ops_library({str(library)!r})" for library in self.libraries),
            f"session = ort.InferenceSession({path!r}, options, providers={providers!r})",
            "outputs = session.run(None, feeds)",
        ]

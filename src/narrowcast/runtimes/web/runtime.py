"""onnxruntime-web, from npm, under Node."""

from __future__ import annotations

import json
import shutil
from contextlib import closing
from pathlib import Path
from typing import Any

from narrowcast.data.feeds import Feeds
from narrowcast.errors import TrialError
from narrowcast.formats.format import Format
from narrowcast.progress import Clock
from narrowcast.quantization.capabilities import Options
from narrowcast.quantization.plan import INT8_PAIRS, VNNI
from narrowcast.runtimes.contents import onnx_weights
from narrowcast.runtimes.ort.runtime import OrtRuntime
from narrowcast.runtimes.runtime import KernelRun, Runtime
from narrowcast.runtimes.web.node import Node
from narrowcast.runtimes.web.runner import WebRunner

_INSTALL = "npm install --ignore-scripts onnxruntime-web"
_THREADS = 1  # a page has no more, unless it is cross-origin isolated
_SHARED_BYTES = 300 * 2**20  # models that are timed together must fit in WebAssembly's 4 GiB


class WebRuntime(OrtRuntime):
    module = "onnxruntime-web"
    on_request = True
    features = frozenset({VNNI, INT8_PAIRS})  # its kernels widen to int16 before they multiply, on any CPU
    open_decoder, cache_refusal = Runtime.open_decoder, Runtime.cache_refusal

    def absence(self) -> str | None:
        if not shutil.which("node"):
            return f"Node is not installed (install Node.js, then run `{_INSTALL}` in this folder)"
        try:
            self.package()
        except TrialError as error:
            return f"{error} (run `{_INSTALL}` in this folder)"
        return None

    def package(self) -> dict[str, str]:
        """The `folder` and `version` of the one that Node finds from the current folder."""
        with closing(Node()) as node:
            return dict(node.call("find"))

    def version(self) -> str:
        return self.package()["version"].partition("-")[0]

    def scaled_note(self, format: Format) -> str:
        in_groups = format.is_integer and format.in_groups
        return (
            "It expands the weights as it loads, and multiplies in f32." if in_groups else super().scaled_note(format)
        )

    def open(self, path: Path, options: Options, threads: int | None) -> WebRunner:
        return WebRunner(path, _settings(options), threads or _THREADS)

    def open_isolated(self, path: Path, options: Options, threads: int | None, clock: Clock) -> WebRunner | None:
        """A Node for each worker would spend most of a search compiling the same WebAssembly."""
        size = sum(file.stat().st_size for file in (path, *onnx_weights(path).values()))
        return WebRunner(path, _settings(options), threads or _THREADS, clock) if size < _SHARED_BYTES else None

    def profile(self, path: Path, options: Options, threads: int | None, feeds: Feeds) -> list[KernelRun]:
        with self.open(path, options, threads) as runner:
            runner.warm_up([feeds], 0.0)
        return super().profile(path, options, threads, feeds)

    def _session(self, path: Path, options: Options, threads: int | None, **attributes: object) -> Any:
        runner = WebRunner(path, {**_settings(options), "enableProfiling": True}, threads or _THREADS)
        return _ProfiledSession(runner, Path(str(attributes["profile_file_prefix"])))

    def plain_code(self, path: str, options: Options, threads: int | None) -> list[str]:
        """JavaScript, for a page. `feeds` maps each input's name to an ort.Tensor."""
        settings: dict[str, object] = {"executionProviders": ["wasm"], **_settings(options)}
        if (file := Path(path)).is_file() and (weights := onnx_weights(file)):
            settings["externalData"] = [{"path": name, "data": at.as_posix()} for name, at in weights.items()]
        arguments = ", ".join(map(json.dumps, (file.as_posix(), settings)))
        return [
            'import * as ort from "onnxruntime-web";',
            f"ort.env.wasm.numThreads = {threads or _THREADS};",
            f"const session = await ort.InferenceSession.create({arguments});",
            "const outputs = await session.run(feeds);",
        ]


def _settings(options: Options) -> dict[str, object]:
    return {"extra": dict(options)} if options else {}


class _ProfiledSession:
    """As much of an InferenceSession as `OrtRuntime.profile` uses."""

    def __init__(self, runner: WebRunner, file: Path) -> None:
        self._runner, self._file = runner, file

    def run(self, outputs: None, feeds: Feeds) -> None:
        self._runner(feeds)

    def end_profiling(self) -> Path:
        with self._runner:
            self._file.write_bytes(self._runner.end_profiling().encode())
        return self._file

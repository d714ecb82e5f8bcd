"""ONNX Runtime with another execution provider than the CPU's."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from narrowcast.quantization.capabilities import Options
from narrowcast.runtimes.device import DeviceCapabilities, DeviceRuntime
from narrowcast.runtimes.devices import CUDA
from narrowcast.runtimes.ort.runner import OrtRunner, SequentialRunner
from narrowcast.runtimes.ort.runtime import OrtRuntime
from narrowcast.runtimes.runner import Runner


class OrtProvider(DeviceRuntime, OrtRuntime):
    def __init__(self, capabilities: DeviceCapabilities, libraries: tuple[Path, ...] = ()) -> None:
        super().__init__(capabilities, libraries)
        self.device = capabilities.device
        self.providers = (*self.device.selectors, *OrtRuntime.providers)
        self._fell_back = f"ONNX Runtime could not start {self.providers[0]}, and fell back"

    def _problem(self) -> str | None:
        return self.start_problem(self.capabilities.float_options)

    def start_problem(self, options: Options) -> str | None:
        import onnxruntime

        from narrowcast.runtimes.probe import start_failure

        if self.providers[0] not in onnxruntime.get_available_providers():
            return f"this build of ONNX Runtime has no {self.providers[0]}"
        # A provider is listed even where its libraries or its hardware are missing.
        return start_failure(lambda path: self._code(path, options, 1))

    def open(self, path: Path, options: Options, threads: int | None) -> Runner:
        return (SequentialRunner if self.device.sequential else OrtRunner)(self._session(path, options, threads))

    def _settings(self, threads: int | None) -> dict[str, object]:
        return super()._settings(threads) | ({"enable_mem_pattern": False} if self.device.sequential else {})

    def _session(self, path: Path, options: Options, threads: int | None, **attributes: object) -> Any:
        import onnxruntime

        if CUDA in self.providers:
            onnxruntime.preload_dlls()  # or CUDA's libraries are not found where pip put them
        session = super()._session(path, {**self.capabilities.float_options, **options}, threads, **attributes)
        if self.providers[0] not in session.get_providers():
            raise RuntimeError(f"{self._fell_back} to {session.get_providers()[0]} ({self.device.setup}).")
        return session

    def plain_code(self, path: str, options: Options, threads: int | None) -> list[str]:
        return self._code(path, {**self.capabilities.float_options, **options}, threads)

    def _code(self, path: str, options: Options, threads: int | None) -> list[str]:
        start, *lines, run = super().plain_code(path, options, threads)
        check = f"if {self.providers[0]!r} not in session.get_providers(): raise RuntimeError({self._fell_back!r})"
        return [start, *(["ort.preload_dlls()"] if CUDA in self.providers else []), *lines, check, run]

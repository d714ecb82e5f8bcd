"""ONNX Runtime with another execution provider than the CPU's."""

from __future__ import annotations

from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from narrowcast.runtimes.device_capabilities import OnDevice
from narrowcast.runtimes.devices import CUDA, Device
from narrowcast.runtimes.ort.runner import OrtRunner, SequentialRunner
from narrowcast.runtimes.ort.runtime import OrtCpu
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import Options

if TYPE_CHECKING:
    from narrowcast.backends.onnx.pipeline import Pass
    from narrowcast.backends.onnx.writers.qdq import CalibratedPlan


class OrtDevice(OnDevice, OrtCpu):
    def __init__(self, device: Device, libraries: tuple[Path, ...] = ()) -> None:
        super().__init__(device, libraries)
        self.providers = (*device.selectors, *OrtCpu.providers)
        self._fell_back = f"ONNX Runtime could not start {device.selectors[0]}, and fell back"

    def _problem(self) -> str | None:
        import onnxruntime

        from narrowcast.runtimes.probe import start_failure

        if self.providers[0] not in onnxruntime.get_available_providers():
            return f"this build of ONNX Runtime has no {self.providers[0]}"
        # A provider is listed even where its libraries or its hardware are missing.
        return start_failure(lambda path: self.plain_code(path, self.float_options, 1))

    @cached_property
    def float_options(self) -> Options:
        if not self.device.preferred_options:
            return self.device.options
        import onnxruntime

        from narrowcast.runtimes.probe import start_failure

        preferred = {**self.device.options, **self.device.preferred_options}
        listed = self.providers[0] in onnxruntime.get_available_providers()
        starts = listed and not start_failure(lambda path: self._code(path, preferred, 1))
        return preferred if starts else self.device.options

    def forced_float(self, options: Options) -> str | None:
        return "f16" if self.device.mixed_options.keys() & options.keys() else None

    def passes(self, calibrated: CalibratedPlan) -> list[Pass]:
        from narrowcast.backends.onnx.passes.preparation import PREPARATION
        from narrowcast.backends.onnx.pipeline import Pass
        from narrowcast.backends.onnx.writers import standard
        from narrowcast.backends.onnx.writers.qdq import widen_biases
        from narrowcast.runtimes.ort.qoperator import fuse_integer_ops

        fuse = Pass("fuse_integer_ops", partial(fuse_integer_ops, microsoft_ops=self.device.microsoft_ops))
        own = [fuse] if calibrated.plan.form == "qoperator" else [Pass.of(widen_biases)] * self.device.float_bias
        return [*PREPARATION, *standard.passes(calibrated, own)]

    def open(self, path: Path, options: Options, threads: int | None) -> Runner:
        return (SequentialRunner if self.device.sequential else OrtRunner)(self._session(path, options, threads))

    def _settings(self, threads: int | None) -> dict[str, object]:
        return super()._settings(threads) | ({"enable_mem_pattern": False} if self.device.sequential else {})

    def _session(self, path: Path, options: Options, threads: int | None, **attributes: object) -> Any:
        import onnxruntime

        if CUDA in self.providers:
            onnxruntime.preload_dlls()  # or CUDA's libraries are not found where pip put them
        session = super()._session(path, {**self.float_options, **options}, threads, **attributes)
        if self.providers[0] not in session.get_providers():
            raise RuntimeError(f"{self._fell_back} to {session.get_providers()[0]} ({self.device.setup}).")
        return session

    def plain_code(self, path: str, options: Options, threads: int | None) -> list[str]:
        return self._code(path, {**self.float_options, **options}, threads)

    def _code(self, path: str, options: Options, threads: int | None) -> list[str]:
        start, *lines, run = super().plain_code(path, options, threads)
        check = f"if {self.providers[0]!r} not in session.get_providers(): raise RuntimeError({self._fell_back!r})"
        return [start, *["ort.preload_dlls()"] * (CUDA in self.providers), *lines, check, run]

"""Building for a device that is not here."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from narrowcast.data.signature import Feeds
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import VNNI, KernelRun, Options, Target

if TYPE_CHECKING:
    import onnx_ir as ir

    from narrowcast.backends.onnx.pipeline import Pass
    from narrowcast.backends.onnx.writers.qdq import CalibratedPlan
    from narrowcast.formats.format import Format
    from narrowcast.quantization.layer import Layer
    from narrowcast.quantization.plan import Plan
    from narrowcast.quantization.recipe import Recipe


class Cross(Target):
    """Its files are the device's, and they run on the device's stand-in. So they can be scored, but not timed."""

    names_kernels = False

    def __init__(self, device: Target, cpu: Target) -> None:
        super().__init__(cpu.libraries)
        self._device, self._cpu = device, cpu
        self.name, self.reads, self.shapes, self.stand_in = device.name, device.reads, device.shapes, cpu.name
        self.features = device.assumed_features

    def __reduce__(self) -> tuple[type[Target], tuple[Any, ...]]:
        return type(self), (self._device, self._cpu)

    def with_libraries(self, libraries: tuple[Path, ...]) -> Target:
        return Cross(self._device.with_libraries(libraries), self._cpu.with_libraries(libraries))

    @property
    def float_options(self) -> Options:
        return self._device.float_options

    @property
    def runs_on(self) -> Target:
        return self._cpu

    @property
    def on_cpu(self) -> bool:
        return self._device.on_cpu

    def absence(self) -> str | None:
        return self._cpu.absence()

    def float_refusal(self, op: str, opset: int, format: Format) -> str | None:
        return self._device.float_refusal(op, opset, format)

    def forced_float(self, options: Options) -> str | None:
        return self._device.forced_float(options)

    def model_refusal(self, model: ir.Model, options: Options) -> str | None:
        return self._device.model_refusal(model, options)

    def scaled_refusal(self, format: Format) -> str | None:
        return self._device.scaled_refusal(format)

    def layer_refusal(self, layer: Layer, plan: Plan) -> str | None:
        return self._device.layer_refusal(layer, plan)

    def recipes(self, features: frozenset[str]) -> list[Recipe]:
        return self._device.recipes(features)

    def passes(self, calibrated: CalibratedPlan) -> list[Pass]:
        return self._device.passes(calibrated)

    def open(self, path: Path, options: Options, threads: int | None) -> Runner:
        return self._cpu.open(path, self._here(options), threads)

    def profile(self, path: Path, options: Options, threads: int | None, feeds: Feeds) -> list[KernelRun]:
        return self._cpu.profile(path, self._here(options), threads, feeds)

    def plain_code(self, path: str, options: Options, threads: int | None) -> list[str]:
        return self._device.plain_code(path, options, threads)

    def _here(self, options: Options) -> Options:
        """The device's weights keep all eight bits, which this CPU's kernels may not sum without saturating."""
        options = self._device.options_on_stand_in(options)
        if VNNI not in self.features or VNNI in self._cpu.features:
            return options
        if (safe := self._cpu.options_without(VNNI, options)) is None:
            raise RuntimeError(f"{self._cpu.name} saturates int8 sums on this CPU, so it cannot stand in.")
        return safe

"""Running the files of a device that is not here."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from narrowcast.data.feeds import Feeds
from narrowcast.quantization.capabilities import Options
from narrowcast.quantization.plan import VNNI
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.runtime import KernelRun, Runtime


class StandIn(Runtime):
    names_kernels, stands_in = False, True

    def __init__(self, device: Runtime, cpu: Runtime) -> None:
        super().__init__(device.capabilities, cpu.libraries)
        self._device, self._cpu = device, cpu
        self.features = device.capabilities.assumed_features

    def __reduce__(self) -> tuple[type[Runtime], tuple[Any, ...]]:
        return type(self), (self._device, self._cpu)

    def with_libraries(self, libraries: tuple[Path, ...]) -> Runtime:
        return StandIn(self._device.with_libraries(libraries), self._cpu.with_libraries(libraries))

    @property
    def executor(self) -> Runtime:
        return self._cpu

    def open(self, path: Path, options: Options, threads: int | None) -> Runner:
        return self._cpu.open(path, self._here(options), threads)

    def profile(self, path: Path, options: Options, threads: int | None, feeds: Feeds) -> list[KernelRun]:
        return self._cpu.profile(path, self._here(options), threads, feeds)

    def plain_code(self, path: str, options: Options, threads: int | None) -> list[str]:
        return self._device.plain_code(path, options, threads)

    def _here(self, options: Options) -> Options:
        """The device's weights keep all eight bits, which this CPU's kernels may not sum without saturating."""
        options = self.capabilities.options_on_stand_in(options)
        if VNNI not in self.features or VNNI in self._cpu.features:
            return options
        if (safe := self._cpu.options_without(VNNI, options)) is None:
            raise RuntimeError(f"{self._cpu.name} saturates int8 sums on this CPU, so it cannot stand in.")
        return safe

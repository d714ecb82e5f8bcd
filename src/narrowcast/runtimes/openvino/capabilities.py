"""OpenVINO on a GPU or an NPU."""

from __future__ import annotations

from pathlib import Path

from narrowcast.formats.format import F16, Format
from narrowcast.runtimes.device_capabilities import OnDevice
from narrowcast.runtimes.devices import PRECISION, Device
from narrowcast.runtimes.openvino.runtime import OpenVinoCpu
from narrowcast.runtimes.target import Options


class OpenVinoDevice(OnDevice, OpenVinoCpu):
    def __init__(self, device: Device, libraries: tuple[Path, ...] = ()) -> None:
        super().__init__(device, libraries)
        self.device_name = device.selectors[0]

    def _problem(self) -> str | None:
        # Several of a kind are listed as GPU.0, GPU.1 and so on.
        seen = {name.partition(".")[0] for name in self._core.available_devices}
        return None if self.device_name in seen else f"OpenVINO sees no {self.device_name}"

    def options_for(self, whole: Format) -> Options:
        return {PRECISION: "f16"} if whole == F16 else self.float_options

    def _config(self, options: Options, threads: int | None) -> dict[str, str]:
        return super()._config(options, None)  # only the CPU takes a number of threads

"""The targets, by name."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from narrowcast.errors import InputError, require_one_of
from narrowcast.formats.format import INT8
from narrowcast.runtimes.devices import OPENVINO_DEVICES, ORT_DEVICES
from narrowcast.runtimes.openvino.capabilities import OpenVinoCpu, OpenVinoDevice
from narrowcast.runtimes.openvino.runtime import OpenVinoPlugin, OpenVinoRuntime
from narrowcast.runtimes.ort.capabilities import OrtCpu, OrtDevice
from narrowcast.runtimes.ort.providers import OrtProvider
from narrowcast.runtimes.ort.runtime import OrtRuntime
from narrowcast.runtimes.stand_in import StandIn
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.torch.capabilities import Torch
from narrowcast.runtimes.torch.runtime import TorchGpuRuntime, TorchRuntime
from narrowcast.runtimes.web.capabilities import OrtWeb
from narrowcast.runtimes.web.runtime import WebRuntime

_RUNTIMES = (
    OrtRuntime(OrtCpu()),
    OpenVinoRuntime(OpenVinoCpu()),
    WebRuntime(OrtWeb()),
    *(OrtProvider(OrtDevice(row)) for row in ORT_DEVICES),
    *(OpenVinoPlugin(OpenVinoDevice(row)) for row in OPENVINO_DEVICES),
    TorchRuntime(Torch("cpu")),
    TorchGpuRuntime(Torch("cuda")),
    TorchGpuRuntime(Torch("xpu", INT8)),  # signed inputs, as in torchao's xpu_inductor_quantizer.py
)
TARGETS = {runtime.name: Target(runtime.capabilities, runtime) for runtime in _RUNTIMES}


OpLibraries = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_target(name: str, op_libraries: OpLibraries = (), cross: bool = False) -> Target:
    """With `cross`, one that builds the device's files, present or not, and runs them on the CPU."""
    require_one_of("target", name, TARGETS)
    target, stand_in = TARGETS[name], TARGETS[name].capabilities.stand_in
    if cross:
        if stand_in is None:
            raise InputError(f"--cross builds for a device, and {name} is none. {_choose_a_device()}")
        cpu = find_target(stand_in, op_libraries).runtime
        return Target(target.capabilities, StandIn(target.runtime.with_libraries(cpu.libraries), cpu))
    if reason := target.runtime.absence():
        hint = " `narrowcast optimize --cross` can build for it without running it." if stand_in else ""
        raise InputError(f"The target {name} cannot run here: {reason}.{hint}")
    libraries = [op_libraries] if isinstance(op_libraries, str | os.PathLike) else list(op_libraries or ())
    for library in libraries:
        if not Path(library).is_file():
            raise InputError(f"The op library {library} is not a file. Give the path of a .so, .dll or .dylib.")
    return target.with_libraries(tuple(Path(file).absolute() for file in libraries)) if libraries else target


def find_targets(
    names: str | Iterable[str] | None, op_libraries: OpLibraries = (), cross: bool = False
) -> list[Target]:
    """Those named, or the CPU's own ONNX runtimes. Any other is used only where it is asked for."""
    if names is not None:
        names = list(dict.fromkeys([names] if isinstance(names, str) else names))
    if cross and len(names or ()) != 1:
        raise InputError(f"--cross times nothing, so it needs exactly one --target. {_choose_a_device()}")
    if names is None:
        return cpu_targets("onnx", op_libraries)
    found = [find_target(name, op_libraries, cross) for name in names]
    if not found:
        raise InputError(f"The list of targets is empty. Leave it out, or choose from: {', '.join(TARGETS)}.")
    return found


def cpu_targets(reads: str, op_libraries: OpLibraries = ()) -> list[Target]:
    """Those that run a backend's files here, whatever device a result is for."""
    usual = [t for t in TARGETS.values() if t.capabilities.reads == reads and not t.on_request]
    return [find_target(t.name, op_libraries) for t in [t for t in usual if not t.runtime.absence()] or usual]


def _choose_a_device() -> str:
    return f"Choose from: {', '.join(name for name, target in TARGETS.items() if target.capabilities.stand_in)}."

"""The targets, by name."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from narrowcast.errors import InputError, require_one_of
from narrowcast.runtimes.devices import OPENVINO_DEVICES, ORT_DEVICES
from narrowcast.runtimes.openvino.capabilities import OpenVinoDevice
from narrowcast.runtimes.openvino.runtime import OpenVinoCpu
from narrowcast.runtimes.ort.providers import OrtDevice
from narrowcast.runtimes.ort.runtime import OrtCpu
from narrowcast.runtimes.stand_in import Cross
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.torch.runtime import TorchCpu, TorchCuda, TorchXpu

_ALL = (
    OrtCpu(),
    OpenVinoCpu(),
    *map(OrtDevice, ORT_DEVICES),
    *map(OpenVinoDevice, OPENVINO_DEVICES),
    TorchCpu(),
    TorchCuda(),
    TorchXpu(),
)
TARGETS: dict[str, Target] = {target.name: target for target in _ALL}


OpLibraries = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_target(name: str, op_libraries: OpLibraries = (), cross: bool = False) -> Target:
    """With `cross`, one that builds the device's files, present or not, and runs them on the CPU."""
    require_one_of("target", name, TARGETS)
    target = TARGETS[name]
    if cross:
        if target.stand_in is None:
            raise InputError(f"--cross builds for a device, and {name} is none. {_choose_a_device()}")
        cpu = find_target(target.stand_in, op_libraries)
        return Cross(target.with_libraries(cpu.libraries), cpu)
    if reason := target.absence():
        hint = " `narrowcast optimize --cross` can build for it without running it." if target.stand_in else ""
        raise InputError(f"The target {name} cannot run here: {reason}.{hint}")
    libraries = [op_libraries] if isinstance(op_libraries, str | os.PathLike) else list(op_libraries or ())
    for library in libraries:
        if not Path(library).is_file():
            raise InputError(f"The op library {library} is not a file. Give the path of a .so, .dll or .dylib.")
    return target.with_libraries(tuple(Path(file).absolute() for file in libraries)) if libraries else target


def find_targets(
    names: str | Iterable[str] | None, op_libraries: OpLibraries = (), cross: bool = False
) -> list[Target]:
    """Those named, or the CPU's own ONNX runtimes. A device is used only where it is asked for."""
    if names is not None:
        names = list(dict.fromkeys([names] if isinstance(names, str) else names))
    if cross and len(names or ()) != 1:
        raise InputError(f"--cross times nothing, so it needs exactly one --target. {_choose_a_device()}")
    if names is None:
        usual = [name for name, target in TARGETS.items() if target.reads == "onnx" and target.stand_in is None]
        names = [name for name in usual if not TARGETS[name].absence()] or usual
    found = [find_target(name, op_libraries, cross) for name in names]
    if not found:
        raise InputError(f"The list of targets is empty. Leave it out, or choose from: {', '.join(TARGETS)}.")
    return found


def _choose_a_device() -> str:
    return f"Choose from: {', '.join(name for name, target in TARGETS.items() if target.stand_in)}."

"""Opening a saved result, on this machine or another."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, brief
from narrowcast.store.folder import read_report
from narrowcast.targets.engine_cache import EngineCache
from narrowcast.targets.registry import TARGETS, OpLibraries, find_target
from narrowcast.targets.runner import Runner
from narrowcast.workers.remote import Launch


def load(folder: str | os.PathLike[str], threads: int | None = None, *, op_libraries: OpLibraries = ()) -> Runner:
    """A Runner on the chosen target, with the chosen options and, unless `threads` says otherwise, thread count.

    On a CPU that lacks a feature which the file relies on, it warns and takes a slower path that is right, or raises
    InputError if the runtime has none.
    """
    launch = saved_launch(Path(folder), threads, op_libraries)
    target, file = launch.target, launch.file
    try:
        return launch.open()
    except Exception as error:  # the runtimes share no base class for their errors
        # A library is code, so a folder never gets one loaded by naming it.
        needed = ", ".join(map(str, read_report(Path(folder)).get("op_libraries") or ()))
        fix = (
            f"It was made with {needed}: give that with --op-library." if needed else "Run `narrowcast optimize` again."
        )
        raise InputError(f"{target.name} cannot open {file}: {brief(error)} {fix}") from error


def saved_launch(folder: Path, threads: int | None, op_libraries: OpLibraries) -> Launch:
    """How a saved result runs on this CPU."""
    report = read_report(folder)
    target = find_target(report["target"], op_libraries)
    file, options = folder / report["file"], report["runtime_options"]
    if not file.is_file():
        raise InputError(f"{file} is missing. Copy the whole folder, or run `narrowcast optimize` again.")
    for feature in report["cpu_features"]:
        if feature not in target.features:
            problem = f"{file} relies on the CPU feature {feature}, which {target.name} does not have here"
            if (options := target.options_without(feature, options)) is None:
                raise InputError(
                    f"{problem}, so its results would be wrong. Optimize on this machine, or with --portable."
                )
            warnings.warn(f"{problem}. It runs on a slower path; optimize on this machine for speed.", stacklevel=3)
    return Launch(target, file, options, threads or report.get("threads"), EngineCache.named())


def saved_signature(folder: Path) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """The inputs and the outputs of a saved result."""
    from narrowcast.networks.onnx import OnnxNetwork  # `load` has no need of the graph libraries
    from narrowcast.targets.torch_calls import Calls

    report = read_report(folder)
    if TARGETS[report["target"]].reads == "onnx":
        network = OnnxNetwork(folder / report["file"], folder)
        return network.inputs, network.outputs
    calls = Calls.read(folder / report["file"])
    return [port.spec for port in calls.inputs], [port.spec for port in calls.outputs]

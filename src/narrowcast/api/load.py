"""Opening a saved result or a compiled folder, on this machine or another."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from narrowcast.data import hub
from narrowcast.data.options import Preparation
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, brief
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.registry import TARGETS, OpLibraries, find_target
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import Options, Target
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.store.folder import DEPLOYMENT, read_report


def load(
    folder: str | os.PathLike[str],
    threads: int | None = None,
    *,
    op_libraries: OpLibraries = (),
    cluster: str | None = None,
) -> Runner:
    """A Runner on the chosen target, with the chosen options and, unless `threads` says otherwise, thread count.

    On a CPU that lacks a feature which the file relies on, it warns and takes a slower path that is right, or raises
    InputError if the runtime has none. `cluster` is the address of a dask scheduler, for a folder that `compile` wrote.
    """
    folder = Path(folder)
    report = read_report(folder)
    try:
        if cluster is None:
            return saved_launch(folder, threads, op_libraries).open()
        return _open_on(cluster, folder, threads, op_libraries)
    except InputError:
        raise
    except Exception as error:  # the runtimes share no base class for their errors
        # A library is code, so a folder never gets one loaded by naming it.
        needed = ", ".join(map(str, report.get("op_libraries") or ()))
        again = f"Run `narrowcast {'compile' if report['file'] == DEPLOYMENT else 'optimize'}` again."
        fix = f"It was made with {needed}: give that with --op-library." if needed else again
        raise InputError(f"{report['target']} cannot open {folder / report['file']}: {brief(error)} {fix}") from error


def saved_launch(folder: Path, threads: int | None, op_libraries: OpLibraries) -> Launch:
    """How a saved result runs on this CPU."""
    report = read_report(folder)
    target = find_target(report["target"], op_libraries)
    file, options = folder / report["file"], report["runtime_options"]
    if not file.is_file():
        raise InputError(f"{file} is missing. Copy the whole folder, or run `narrowcast optimize` again.")
    if report["cpu_features"]:
        options = options_on_cpu(target, file, report["cpu_features"], options, target.features)
    if report["file"] == DEPLOYMENT:
        from narrowcast.tools.deploy.artifact import Deployed  # a plain result has no need of it

        return Launch(Deployed(target), file, options, threads)  # each stage has its own engine
    return Launch(target, file, options, threads or report.get("threads"), EngineCache.named())


def options_on_cpu(
    target: Target, file: Path, needed: Iterable[str], options: Options, has: frozenset[str], worker: str | None = None
) -> Options:
    """Those under which a file that relies on the features `needed` is right on a CPU that `has` these."""
    for feature in needed:
        if feature not in has:
            where = f"on {worker}" if worker else "here"
            problem = f"{file} relies on the CPU feature {feature}, which {target.name} does not have {where}"
            if (safe := target.options_without(feature, options)) is None:
                raise InputError(
                    f"{problem}, so its results would be wrong. Optimize on this machine, or with --portable."
                )
            warnings.warn(f"{problem}. It runs on a slower path; optimize on this machine for speed.", stacklevel=4)
            options = safe
    return options


def _open_on(cluster: str, folder: Path, threads: int | None, op_libraries: OpLibraries) -> Runner:
    from narrowcast.tools.deploy.artifact import Deployed

    report = read_report(folder)
    if report["file"] != DEPLOYMENT:
        raise InputError(f"A cluster runs a compiled folder. Make one with `narrowcast compile {folder}`.")
    # The workers need the device, and this machine does not.
    needs_device = report["target"] in TARGETS and TARGETS[report["target"]].stand_in is not None
    libraries = find_target(report["target"], op_libraries, cross=needs_device).libraries
    target, file = TARGETS[report["target"]].with_libraries(libraries), folder / DEPLOYMENT
    options, needed = report["runtime_options"], report["cpu_features"]
    options_for = partial(options_on_cpu, target, file, needed, options) if needed else None
    return Deployed(target).open_on(cluster, file, options, threads, options_for)


def saved_signature(folder: Path) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """The inputs and the outputs of a saved result."""
    from narrowcast.backends.onnx.network import OnnxNetwork  # `load` has no need of the graph libraries
    from narrowcast.backends.torch.calls import Calls
    from narrowcast.tools.deploy.deployment import read_deployment

    report = read_report(folder)
    if report["file"] == DEPLOYMENT:
        deployment = read_deployment(folder / DEPLOYMENT)
        return [port.spec for port in deployment.inputs], [port.spec for port in deployment.outputs]
    if TARGETS[report["target"]].reads == "onnx":
        network = OnnxNetwork(folder / report["file"], folder)
        return network.inputs, network.outputs
    calls = Calls.read(folder / report["file"])
    return [port.spec for port in calls.inputs], [port.spec for port in calls.outputs]


def saved_origin(folder: Path) -> str:
    """The name beside which a saved result's tokenizer or preprocessor may lie."""
    report = read_report(folder)
    name = report.get("origin") or report.get("model") or ""
    return name if name.startswith(hub.SCHEME) else str(folder / report["file"])


def saved_preparation(folder: Path) -> Preparation:
    report = read_report(folder)
    arguments = (report.get("repeat") or {}).get("settings") or {}
    return report.get("preparation") or Preparation(options=arguments, preprocessor=None)

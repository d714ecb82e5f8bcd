"""A model that `verify` compares or `bench` times, and the target that runs it."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowcast.api.load import saved_launch, saved_origin, saved_preparation, saved_signature
from narrowcast.backends.onnx.analysis.precision import formats_in
from narrowcast.backends.onnx.io.files import read_model
from narrowcast.data import hub
from narrowcast.data.options import Preparation
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, TrialError, brief
from narrowcast.formats.format import BF16, F16, F32, INT8, Format
from narrowcast.models.model import Model, model_name, open_network
from narrowcast.progress import NO_LIMIT, Clock
from narrowcast.runtimes.registry import OpLibraries, find_targets
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner
from narrowcast.store.folder import DEPLOYMENT, read_report
from narrowcast.tools.deploy.deployment import read_deployment


@dataclass(frozen=True)
class ComparedModel:
    name: str
    origin: str | None
    """The name beside which its tokenizer may lie."""
    inputs: list[TensorSpec]
    output_specs: list[TensorSpec]
    formats: set[Format]
    launch: Launch
    runner: Runner
    refusals: list[str]
    preparation: Preparation | None

    @property
    def outputs(self) -> list[str]:
        return [spec.name for spec in self.output_specs]

    def json(self) -> dict[str, Any]:
        return {"model": self.name, "target": self.launch.target.name, "runtime_options": dict(self.launch.options)}


def is_saved(name: str) -> bool:
    return Path(name).is_dir() and not hub.is_pretrained(name, or_beside_onnx=False)


def open_compared(
    model: Model,
    target: str | None,
    usual_target: str | None,
    threads: int | None,
    op_libraries: OpLibraries,
    scratch: Path,
    workers: ExitStack,
    clock: Clock = NO_LIMIT,
    as_served: bool = False,
) -> ComparedModel:
    """On `target`; or else a saved result's own; or else `usual_target`; or else the first that can load it.

    With `as_served`, a runtime is told to compute in the file's own floats, and a PyTorch result opens too.
    """
    scratch.mkdir()
    origin, launches = model_name(model), []
    name = origin or "a ModelProto"
    held, signature, preparation = set[Format](), None, None
    if origin is not None and is_saved(origin):
        report = read_report(Path(origin))
        model = Path(origin) / report["file"]
        if model.suffix == ".pt2" and not as_served:
            raise InputError(f"verify compares ONNX models, and {origin} holds a PyTorch program. Give an ONNX file.")
        if target in (None, report["target"]):
            launches = [saved_launch(Path(origin), threads, op_libraries)]
            signature = saved_signature(Path(origin)) if model.suffix == ".pt2" or model.name == DEPLOYMENT else None
            held = set(map(Format.parse, read_deployment(model).formats if model.name == DEPLOYMENT else ()))
        elif model.name == DEPLOYMENT:
            raise InputError(f"{origin} was compiled for {report['target']}. Leave the target out.")
        elif model.suffix == ".pt2":
            raise InputError(f"{origin} holds a PyTorch program for {report['target']}. Leave the target out.")
        origin, preparation = saved_origin(Path(origin)), saved_preparation(Path(origin))
    if signature is None:
        network = open_network(model, scratch)
        held, signature = formats_in(read_model(network.source)), (network.inputs, network.outputs)
    floats = next((half for half in (BF16, F16) if as_served and half in held), F32)
    for found in [] if launches else find_targets(target or usual_target, op_libraries):
        if found.reads != "onnx":
            raise InputError(f"{name} is an ONNX model, which {found.name} does not run. Choose another target.")
        launches.append(Launch(found, network.runnable, network.options_on(found, floats, INT8 in held), threads))
    refusals: list[str] = []
    for launch in launches:
        try:
            runner = workers.enter_context(RemoteRunner(launch, clock))
        except TrialError as error:
            refusals.append(f"{launch.target.name} cannot load {name}: {brief(error, 240)}")
            continue
        formats = held | {format for format in (BF16, F16) if format.element in launch.options.values()}
        return ComparedModel(name, origin, *signature, formats, launch, runner, refusals, preparation)
    raise InputError(f"{' '.join(refusals)} Choose another target, or give its custom ops with --op-library.")

"""A model that `verify` compares or `bench` times, and the target that runs it."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from narrowcast.backends.onnx.analysis.precision import formats_in
from narrowcast.backends.onnx.io.files import read_model
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.noise import name_random_ops, write_fixed_noise
from narrowcast.data.drivers.decoding import RunnableGraph
from narrowcast.data.options import Preparation
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError
from narrowcast.formats.format import BF16, F16, F32, INT8, Format
from narrowcast.models.artifact import Artifact, TorchArtifact, is_saved, open_artifact
from narrowcast.models.model import ModelSource, model_name, open_model
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import find_targets
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.workers.remote import Launch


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
    artifact: Artifact | None
    """The saved folder that it came from."""
    draws_noise: bool = False

    @property
    def preparation(self) -> Preparation | None:
        return self.artifact.preparation if self.artifact else None

    @property
    def graph(self) -> RunnableGraph:
        return RunnableGraph(self.inputs, self.output_specs, lambda: nullcontext(self.runner))

    @property
    def outputs(self) -> list[str]:
        return [spec.name for spec in self.output_specs]

    def json(self) -> dict[str, Any]:
        return {"model": self.name, "target": self.launch.target.name, "runtime_options": dict(self.launch.options)}


def open_compared(
    model: ModelSource,
    target: str | None,
    usual_target: str | None,
    context: Context,
    workers: ExitStack,
    as_served: bool = False,
) -> ComparedModel:
    """On `target`; or else a saved result's own; or else `usual_target`; or else the first that can load it.

    With `as_served`, a runtime is told to compute in the file's own floats, and a PyTorch result opens too.
    """
    origin, launches, saved, signature = model_name(model), [], None, None
    name, draws_noise = origin or "a ModelProto", False
    if origin is not None and is_saved(origin):
        saved = open_artifact(Path(origin))
        if isinstance(saved, TorchArtifact) and not as_served:
            raise InputError(f"verify compares ONNX models, and {origin} holds {saved.holds}. Give an ONNX file.")
        if target in (None, saved.saved.target):
            launches = [saved.launch(context.threads, context.op_libraries)]
        elif saved.holds:
            raise InputError(f"{origin} holds {saved.holds} for {saved.saved.target}. Leave the target out.")
        if saved.holds:
            held, signature = saved.formats(), saved.signature()
        model, origin = saved.file, saved.origin
    if signature is None:
        network: OnnxNetwork = open_model(model, context).network
        held, signature = formats_in(read_model(network.source)), (network.inputs, network.outputs)
        draws_noise = network.draws_noise
    floats = next((half for half in (BF16, F16) if as_served and half in held), F32)
    for found in [] if launches else find_targets(target or usual_target, context.op_libraries):
        if found.capabilities.reads != "onnx":
            raise InputError(f"{name} is an ONNX model, which {found.name} does not run. Choose another target.")
        options = network.options_on(found.capabilities, floats, INT8 in held)
        launches.append(Launch(found, network.runnable, options, context.threads))
    launch, runner, refusals = context.open_first(launches, name)
    formats = held | {format for format in (BF16, F16) if format.element in launch.options.values()}
    workers.enter_context(runner)
    return ComparedModel(name, origin, *signature, formats, launch, runner, refusals, saved, draws_noise)


def share_noise(models: Sequence[ComparedModel], context: Context, workers: ExitStack) -> list[ComparedModel]:
    """The models with their random ops made to draw the same numbers as the first's."""
    if not all(model.draws_noise for model in models):
        return list(models)
    names, fixed = name_random_ops(read_model(models[0].launch.file)), []
    for model in models:
        file = Path(tempfile.mkdtemp(dir=context.scratch)) / "model.onnx"
        write_fixed_noise(model.launch.file, file, names, seeded=False)
        launch, runner, _ = context.open_first([replace(model.launch, file=file, cache=None)], model.name)
        fixed.append(replace(model, launch=launch, runner=workers.enter_context(runner)))
    return fixed

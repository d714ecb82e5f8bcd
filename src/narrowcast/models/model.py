"""The model that a user names: its graphs, and how samples drive them."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from narrowcast.backends.onnx.io.external import external_locations, gather_files
from narrowcast.backends.onnx.io.files import read_model, write_model
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.outputs import keep_outputs
from narrowcast.backends.torch.loading import as_network, capture_module, export_onnx, is_module
from narrowcast.data import hub
from narrowcast.data.drivers.decoder import Decoder
from narrowcast.data.drivers.decoding import Decoding, RunnableGraph
from narrowcast.data.options import DataOptions, Preparation
from narrowcast.data.probes import Prober
from narrowcast.data.readers.model_files import architecture
from narrowcast.data.readers.reading import GUESS, read_json
from narrowcast.data.samples import Data, Generated, Labels, SampleReader, Samples
from narrowcast.errors import InputError, require_one_of
from narrowcast.quantization.calibration import Calibration
from narrowcast.quantization.network import Network
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import cpu_targets
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.same_noise import draws_noise, open_repeatable
from narrowcast.runtimes.target import Target

_MOST_SAMPLES = 256
CAUSAL = ("ForCausalLM", "LMHeadModel")
"""How the names of such architectures end."""

Graph = TypeVar("Graph", bound=Network)


class Module(Protocol):
    """An nn.Module, known without importing torch."""

    def named_modules(self) -> Any: ...


ModelSource = str | os.PathLike[str] | onnx.ModelProto | Module


@dataclass
class Examples:
    """What a PyTorch module can be called with, to be exported."""

    data: Data | None = None
    """Some can be read only once, so opening the model puts an equal in its place."""
    inputs: object = None
    options: DataOptions = field(default_factory=DataOptions)


@dataclass(frozen=True)
class Model(Generic[Graph]):
    network: Graph
    """The graph that is quantized."""
    name: str | None
    """The user's name for it, beside which its tokenizer and its other graphs may lie."""
    context: Context
    cpu_targets: Sequence[Target]
    """Those that run it here, whatever device a result is for."""
    notes: Sequence[str] = ()

    def open_file(self, file: Path) -> Runner:
        """Its own file, or one that was made from it, in float on the first target that loads it."""
        launches = [self.context.float_launch(target, file) for target in self.cpu_targets]
        launch, runner, _ = self.context.open_first(launches, self.name or "the model")
        if not draws_noise(self.network):
            return runner
        runner.close()
        return open_repeatable(self.network, launch, self.context.open)

    @property
    def in_float(self) -> RunnableGraph:
        """Nothing is started until it is needed."""
        return RunnableGraph(self.network.inputs, self.network.outputs, lambda: self.open_file(self.network.runnable))

    def reader(self, data: Data | Generated, options: DataOptions, **settings: Any) -> SampleReader:
        return sample_reader(data, self.in_float, self.name, options, self.context, **settings)

    def calibration(self, samples: Samples, reader: SampleReader) -> Calibration:
        """For a job with no search. Longer inputs are added, so that the ranges hold for those too."""
        with ExitStack() as runners:
            Prober(samples, self.in_float, math.inf, runners).add_lengths(reader)
        return Calibration(samples, self.open_file, self.context.progress, _MOST_SAMPLES, len(samples))


def model_name(source: ModelSource) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def open_model(
    source: ModelSource,
    context: Context,
    reads: str = "onnx",
    examples: Examples | None = None,
    outputs: Sequence[str] = (),
) -> Model[Any]:
    """As a Network of the backend that a target `reads`, and with only these `outputs` if any are named.

    A module is taken only with `examples`.
    """
    name, in_torch, notes = model_name(source), reads == "torch", list[str]()
    network: Network
    if (examples and is_module(source)) or (name is not None and hub.is_pretrained(name, or_beside_onnx=in_torch)):
        given = examples or Examples()
        module, given.data = capture_module(source, name, given.data, given.inputs, given.options)
        network = (
            as_network(module, context.scratch)
            if in_torch
            else OnnxNetwork(export_onnx(module, context.scratch), context.scratch)
        )
        notes += module.notes
        if not in_torch and (hint := hub.offline_hint(name)):
            notes.append(f"No ONNX file of {name} was found, so its PyTorch weights were exported.{hint}")
    elif in_torch:
        raise InputError(
            "A torch target takes an nn.Module, or a Hugging Face model's name or folder. For ONNX, use ort-cpu."
        )
    elif examples and examples.inputs is not None:
        raise InputError("example_inputs is for an nn.Module, and this model is not one. Leave it out.")
    else:
        network = open_onnx(source, context.scratch)
    if outputs:
        network = _with_outputs(network, outputs, context.scratch)
    return Model(network, name, context, cpu_targets(reads, context.op_libraries), notes)


def _with_outputs(network: Network, names: Sequence[str], scratch: Path) -> OnnxNetwork:
    if not isinstance(network, OnnxNetwork):
        raise InputError("--outputs is for ONNX targets. For a torch target, have the module return only those.")
    for name in names:
        require_one_of("output", name, [spec.name for spec in network.outputs])
    keep_outputs(model := read_model(network.source), names)
    write_model(model, file := Path(tempfile.mkdtemp(dir=scratch)) / network.source.name)
    fewer = OnnxNetwork(file, scratch)
    fewer.sha256 = fewer.sha256  # before the user's own files join those that no output may replace
    fewer.source_files += network.source_files
    return fewer


def open_onnx(model: ModelSource, scratch: Path) -> OnnxNetwork:
    if (name := model_name(model)) is not None:
        file = hub.model_file(name)
        network = OnnxNetwork(file, scratch, partial(hub.fetch_beside, name) if name.startswith(hub.SCHEME) else None)
        if all(weights.is_relative_to(file.parent.resolve()) for weights in network.source_files[1:]):
            return network
        network = OnnxNetwork(gather_files(file, Path(tempfile.mkdtemp(dir=scratch))), scratch)
        network.source_files.append(file)  # which no output may replace
        return network
    if not isinstance(model, onnx.ModelProto):
        raise InputError(
            f"The model is a {type(model).__name__}. "
            "Give a path, hf://owner/name or an onnx.ModelProto. `optimize` also takes an nn.Module."
        )
    if locations := external_locations(model):
        raise InputError(f"The ModelProto's weights are still in {locations[0]}. Give the model's path instead.")
    file = scratch / "input.onnx"
    try:
        file.write_bytes(model.SerializeToString())
    except EncodeError:  # over 2 GiB
        write_model(ir.from_proto(model), file)
    return OnnxNetwork(file, scratch)


def sample_reader(
    data: Data | Generated,
    graph: RunnableGraph,
    name: str | None,
    options: DataOptions,
    context: Context,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    capped: bool = True,
    earlier: Preparation | None = None,
    labels: Labels = "given",
    task: str | None = None,
) -> SampleReader:
    """The one way in which a command reads its data. A decoder's steps need its graphs to be run as well."""

    def other_graph(file: str) -> RunnableGraph | None:
        found = hub.sibling(name, file) if name else None
        return open_model(found, context.inside(file)).in_float if found else None

    decoder = Decoder.of(graph.inputs, graph.outputs)
    decoding = Decoding(decoder, graph, other_graph, capped) if decoder else None
    if decoder and task not in (None, GUESS):
        raise InputError(
            f"The task {task} is not for a model with a KV cache. Give the name or folder of the whole model."
        )
    is_causal = not decoder.follows_encoder if decoder else _is_text_file(data) and _continues_text(graph, name)
    settings: dict[str, Any] = {"shapes": shapes, "earlier": earlier, "labels": labels, "is_causal": is_causal}
    return SampleReader(data, graph.inputs, options, name, decoding=decoding, task=task, **settings)


def _is_text_file(data: Data | Generated) -> bool:
    return isinstance(data, str | os.PathLike) and Path(data).suffix.lower() == ".txt"


def _continues_text(graph: RunnableGraph, name: str | None) -> bool:
    """Without a cache, only its config tells a causal model from a masked one."""
    gives_logits = any("logit" in spec.name and len(spec.shape or ()) == 3 for spec in graph.outputs)
    config = hub.companion_file(name, "config.json", beside_model=True) if gives_logits else None
    return config is not None and architecture(read_json(config)).endswith(CAUSAL)

"""The one way in which a command reads its data. A decoder's steps need the model to be run as well."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.data import hub
from narrowcast.data.drivers.decoder import Decoder
from narrowcast.data.drivers.decoding import Decoding, RunnableGraph
from narrowcast.data.options import DataOptions, Preparation
from narrowcast.data.samples import Data, Generated, SampleReader
from narrowcast.errors import InputError, TrialError
from narrowcast.models.model import open_network
from narrowcast.progress import NO_LIMIT
from narrowcast.runtimes.registry import OpLibraries, find_targets
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner

if TYPE_CHECKING:
    from narrowcast.backends.torch.network import TorchNetwork


def cpu_targets(network: OnnxNetwork | TorchNetwork, op_libraries: OpLibraries) -> list[Target]:
    """Those that run this kind of network here, whatever device the result is for."""
    return find_targets(None if isinstance(network, OnnxNetwork) else "torch-cpu", op_libraries)


def in_worker(
    network: OnnxNetwork | TorchNetwork, op_libraries: OpLibraries, threads: int | None = None
) -> RunnableGraph:
    """The float model, on the first target that loads it. Nothing is started until it is needed."""

    def running() -> Runner:
        failures = []
        for target in cpu_targets(network, op_libraries):
            try:
                return RemoteRunner(Launch(target, network.runnable, target.float_options, threads), NO_LIMIT)
            except TrialError as error:
                failures.append(f"{target.name}: {error}")
        raise InputError(f"No target can load {network.source}. {' '.join(failures)} Check it with onnx.checker.")

    return RunnableGraph(network.inputs, network.outputs, running)


def check_keywords(function: str, options: DataOptions) -> None:
    """A mistyped keyword lands among the data's options, which nothing reads unless there is data."""
    if unknown := options.keys() - DataOptions.__annotations__.keys():
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown.pop()!r}")


def sample_reader(
    data: Data | Generated,
    model: RunnableGraph,
    name: str | None,
    options: DataOptions,
    scratch: Path,
    op_libraries: OpLibraries,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    capped: bool = True,
    earlier: Preparation | None = None,
) -> SampleReader:
    """`name` is the user's name for the model, beside which the rest of its export may lie."""
    decoder = Decoder.of(model.inputs, model.outputs)
    decoding = Decoding(decoder, model, partial(_beside, name, scratch, op_libraries), capped) if decoder else None
    return SampleReader(data, model.inputs, options, name, shapes=shapes, decoding=decoding, earlier=earlier)


def _beside(name: str | None, scratch: Path, op_libraries: OpLibraries, file: str) -> RunnableGraph | None:
    if name is None or (found := hub.sibling(name, file)) is None:
        return None
    (scratch / file).mkdir(parents=True)
    return in_worker(open_network(found, scratch / file), op_libraries)

"""An ONNX model as a Network."""

from __future__ import annotations

import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError
from narrowcast.graph.edit import attribute
from narrowcast.graph.files import copy_model, files_of, model_bytes, read_model, source_files, write_model
from narrowcast.graph.pipeline import Pass, Tracer, run_passes
from narrowcast.graph.preparation import PREPARATION
from narrowcast.lower.layers import GraphLayer, find_layers
from narrowcast.lower.qdq import Lowering, RoundedWeights
from narrowcast.lower.switches import add_switches
from narrowcast.lower.weights import Kernel
from narrowcast.networks.network import SWITCH
from narrowcast.networks.taps import Channels, add_taps, read_taps
from narrowcast.plan.layer import INPUT, Layer
from narrowcast.plan.plan import Plan
from narrowcast.plan.statistics import Observation, Statistics
from narrowcast.progress import NO_LIMIT, Clock
from narrowcast.targets.runner import Feeds, Runner
from narrowcast.targets.target import Target


class OnnxNetwork:
    def __init__(self, source: Path, scratch: Path) -> None:
        self.source, self._scratch = source, scratch
        self._model = read_model(source)
        graph = self._model.graph
        self.inputs = [_spec(value, source) for value in graph.inputs if not value.is_initializer()]
        self.outputs = [_spec(value, source) for value in graph.outputs]
        self.opset = self._model.opset_imports.get("")
        self.op_types = [node.op_type for node in graph.all_nodes()]
        self.source_files = source_files(self._model, source)
        self._source_bytes = model_bytes(self._model, source)
        self._rounded: RoundedWeights = {}
        self._numbers = itertools.count()

    @cached_property
    def _prepared(self) -> ir.Model:
        """Prepared in place, so that the weights are held once."""
        run_passes(self._model, PREPARATION)
        return self._model

    @cached_property
    def _layers(self) -> dict[str, GraphLayer]:
        return {found.layer.name: found for found in find_layers(self._prepared.graph)}

    def layers(self) -> list[Layer]:
        return [found.layer for found in self._layers.values()]

    def _kernel(self, layer: str) -> Kernel:
        found = self._layers[layer]
        return Kernel.of(found.weight, attribute(found.node, "group", 1) if found.layer.kind == "conv" else None)

    def weights_by_input(self, layer: str) -> np.ndarray:
        return self._kernel(layer).by_input()

    def observe(
        self, feeds: Iterable[Feeds], count: int, open_runner: Callable[[Path], Runner]
    ) -> dict[str, Observation]:
        tensors: dict[str, Channels | None] = {}
        readers: dict[str, list[Layer]] = defaultdict(list)
        for layer in self.layers():
            tensors |= dict.fromkeys(layer.activations.values())
            if layer.kind in ("matmul", "conv"):
                readers[layer.activations[INPUT]].append(layer)
        reach = {}
        for name, layers in readers.items():
            reach[name] = np.max([self._kernel(layer.name).reach() for layer in layers], axis=0)
            tensors[name] = Channels(len(reach[name]), spatial_axes=self._layers[layers[0].name].weight.ndim - 2)
        if not tensors:
            return {}
        file = self._write([Pass("add_taps", partial(add_taps, tensors=tensors))])
        with open_runner(file) as runner:
            observers = read_taps(runner, tensors, feeds, count)
        self.discard(file)
        return {name: seen for name in tensors if (seen := observers.pop(name).finish(reach.get(name)))}

    def build(self, plan: Plan, statistics: Statistics, target: Target, clock: Clock = NO_LIMIT) -> Path:
        if plan.form == "original":
            return self.source
        passes = target.passes(Lowering(plan, statistics, self._rounded, clock))
        return self._write([step for step in passes if step not in PREPARATION])

    def build_switched(self, plan: Plan, statistics: Statistics, groups: Sequence[Collection[str]]) -> Path:
        lowering = Lowering(plan, statistics, self._rounded)
        return self._write(
            [Pass("add_switches", partial(add_switches, lowering=lowering, groups=groups, input_name=SWITCH))]
        )

    def trace(self, plan: Plan, statistics: Statistics, target: Target, tracer: Tracer) -> None:
        """Build `plan` afresh from the user's file, so that every pass shows its real cost."""
        run_passes(read_model(self.source), target.passes(Lowering(plan, statistics)), tracer)

    def _write(self, passes: Sequence[Pass]) -> Path:
        model = self._prepared.clone()
        run_passes(model, passes)
        file = self._new_file()
        write_model(model, file)
        return file

    def _new_file(self) -> Path:
        # A model names its weight file, so every candidate already has the name that it would be saved under.
        folder = self._scratch / f"candidate{next(self._numbers)}"
        folder.mkdir()
        return folder / "model.onnx"

    def detach(self, file: Path) -> Path:
        """`file` itself or, for the user's own model, a copy that is ready to save."""
        if file == self.source:
            copy_model(self.source, file := self._new_file())
        return file

    def digest(self, file: Path) -> bytes:
        checksum = 0
        for part in files_of(file):
            with part.open("rb") as stream:
                while block := stream.read(2**20):
                    checksum = zlib.crc32(block, checksum)
        return f"{self.size(file)}:{checksum}".encode()

    def discard(self, file: Path) -> None:
        if file != self.source:
            for part in files_of(file):
                part.unlink()

    def size(self, file: Path) -> int:
        return self._source_bytes if file == self.source else sum(part.stat().st_size for part in files_of(file))


def _spec(value: ir.Value, source: Path) -> TensorSpec:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.UNDEFINED):
        raise InputError(
            f"{value.name!r} in {source} is {value.type or 'untyped'}, and only tensors can be fed and compared. "
            "Export the model with tensors as its inputs and outputs."
        )
    shape = None if value.shape is None else tuple(_dimension(size) for size in value.shape)
    return TensorSpec(str(value.name), value.type.dtype.numpy(), shape)


def _dimension(size: int | ir.SymbolicDim) -> int | str:
    return size if isinstance(size, int) else str(size.value or "?")

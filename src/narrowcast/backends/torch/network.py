"""An nn.Module as a Network."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from narrowcast.backends.torch.calls import Calls, Port
from narrowcast.backends.torch.capture import Captured, export, save
from narrowcast.backends.torch.layers import Graph, TorchLayer, find_layers, prepare
from narrowcast.backends.torch.qdq import add_switches, write_layers
from narrowcast.backends.torch.setup import free_recurrence, register_integer_ops, silence_warnings
from narrowcast.data.feeds import Feeds, OpenFile
from narrowcast.errors import InputError, TrialError, brief
from narrowcast.formats.format import BF16, F32, INT8, UINT8
from narrowcast.progress import OutOfTime
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.layer import Layer
from narrowcast.quantization.network import SWITCH, Network
from narrowcast.quantization.observers import PICKS, ObservedChannels, observe_layers, read_observers
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.pins import Claims, SourceOp, match_pins, resolve_claims
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.rules import Rules
from narrowcast.quantization.statistics import Observation, Observer

MODEL = "model.pt2"


@contextmanager
def _as_trial(what: str) -> Iterator[None]:
    try:
        with silence_warnings(), free_recurrence(), torch.no_grad():
            yield
    except (OSError, MemoryError, TrialError, OutOfTime):
        raise
    except Exception as error:  # torch's errors share no base class
        raise TrialError(f"{what} failed: {brief(error).rstrip('.')}.") from error


class TorchNetwork(Network):
    def __init__(self, captured: Captured, scratch: Path) -> None:
        self._program, self._calls, self._scratch = captured.program, captured.calls, scratch
        self._numbers = itertools.count()
        self.inputs = [port.spec for port in self._calls.inputs]
        self.outputs = [port.spec for port in self._calls.outputs]
        self.source, self.source_files = self._new_file(), []
        try:
            save(self._program, self._calls, self.source)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"torch.export cannot save the module: {brief(error)}") from error

    @cached_property
    def sha256(self) -> str:
        """Of the ops and the weights. The file also holds the example's sizes, which do not make it another model."""
        digest = hashlib.sha256(self._program.graph_module.code.encode())
        for tensor in (*self._program.state_dict.values(), *self._program.constants.values()):
            digest.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @cached_property
    def _prepared(self) -> Graph:
        with _as_trial("Preparing the graph"):
            return prepare(self._program)

    @cached_property
    def _layers(self) -> dict[str, TorchLayer]:
        return {found.layer.name: found for found in find_layers(self._prepared)}

    def layers(self) -> list[Layer]:
        return [found.layer for found in self._layers.values()]

    def claims(self, rules: Rules) -> Claims:
        ops = [SourceOp(layer.name, layer.name, layer.op, (), (), frozenset()) for layer in self.layers()]
        for pin in rules.pins:
            if pin.format not in (F32, BF16, INT8, UINT8):
                raise InputError(f"{pin} cannot be applied: a layer of a PyTorch module can be f32, bf16 or int8.")
        found = match_pins(rules.pins, ops)
        return {name: resolve_claims(f"the layer {name!r}", claims) for name, claims in found.items()}

    def weights_by_input(self, layer: str) -> np.ndarray:
        return self._layers[layer].weight_tensor.by_input()

    def observe(self, feeds: Iterable[Feeds], count: int, open_file: OpenFile) -> dict[str, Observation]:
        """In this process, where an interpreter reduces each tensor as it is made."""

        def read(tensors: Mapping[str, ObservedChannels | None]) -> dict[str, Observer]:
            observed = _ObservedModule(Graph(self._prepared.fx, self._prepared.constants), tensors, self._calls)
            return read_observers(observed.summaries, tensors, feeds, count)

        return observe_layers(self._layers.values(), read)

    def build(self, calibrated: CalibratedPlan, passes: Sequence[Pass], file: Path | None = None) -> Path:
        """Every device takes the same program, and Inductor has passes of its own."""
        return self._write(partial(write_layers, calibrated=calibrated), calibrated.plan, self._calls)

    def build_switched(self, calibrated: CalibratedPlan, groups: Sequence[Collection[str]]) -> Path:
        calls = self._calls.model_copy(update={"inputs": [*self._calls.inputs, Port(SWITCH, "int64", [])]})
        return self._write(partial(add_switches, calibrated=calibrated, groups=groups), calibrated.plan, calls)

    def _write(self, edit: Callable[[Graph, list[TorchLayer]], None], plan: Plan, calls: Calls) -> Path:
        layers, graph = list(self._layers.values()), Graph(self._prepared.fx, self._prepared.constants)
        multiplying = {found.layer.name for found in layers if found.layer.type.multiplies} & plan.integer_layers
        calls = calls.model_copy(update={"integer_layers": [name for name in self._layers if name in multiplying]})
        examples = [*self._program.example_inputs[0], torch.tensor(0)][: len(calls.inputs)]
        with _as_trial("Writing the program"):
            register_integer_ops()
            edit(graph, layers)
            if "tensor" in calls.returned:
                (output,) = graph.fx.find_nodes(op="output")
                output.args = (output.args[0][0],)
            save(export(graph.module(), examples, _dimensions(calls)), calls, file := self._new_file())
        return file

    def _new_file(self) -> Path:
        (folder := self._scratch / f"candidate{next(self._numbers)}").mkdir()
        return folder / MODEL

    def digest(self, file: Path) -> bytes:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()


def _dimensions(calls: Calls) -> list[dict[int, Any]]:
    def dimension(name: str) -> Any:
        least, most = calls.ranges.get(name, (None, None))
        return torch.export.Dim.AUTO(min=least if least and least > 2 else None, max=most)

    return [
        {axis: dimension(dim) for axis, dim in enumerate(port.shape) if isinstance(dim, str)} for port in calls.inputs
    ]


class _ObservedModule(torch.fx.Interpreter):  # type: ignore[misc]
    """Gives what `read_observers` reads: each tensor's minimum, maximum, sum, row count and some of its rows."""

    def __init__(self, graph: Graph, tensors: Mapping[str, ObservedChannels | None], calls: Calls) -> None:
        super().__init__(graph.module())
        self._names, self._tensors, self._ports = {graph.nodes[name]: name for name in tensors}, tensors, calls.inputs
        self._found: dict[str, list[np.ndarray]] = {}

    def summaries(self, feeds: Feeds) -> list[np.ndarray]:
        self._picks = torch.from_numpy(feeds[PICKS])
        with _as_trial("Calibration"):
            self.run(*(torch.from_numpy(np.array(feeds[port.name], order="C")) for port in self._ports))
        return [part for name in self._tensors for part in self._found.pop(name)]

    def run_node(self, node: Any) -> Any:
        value = super().run_node(node)
        if name := self._names.get(node):
            channels = self._tensors[name]
            if channels:
                rows = value.movedim(-1 - channels.spatial_axes, -1).reshape(-1, channels.width)
            else:
                rows = value.reshape(-1, 1)
            shares = self._picks[:, 0] if channels else self._picks.flatten()
            count, rows = len(rows), rows if len(rows) else rows.new_zeros(1, rows.shape[1])
            parts = [rows.amin(0), rows.amax(0), rows.sum(0), torch.tensor([count]), rows[(shares * count).long()]]
            self._found[name] = [part.numpy() for part in parts]
        return value

"""A graph cut at its blocks' closing layers, so that each can be refitted before the next one runs."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from pathlib import Path

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.blocks import GraphBlock
from narrowcast.backends.onnx.editing import required
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.pruning.block import Stage


def write_stages(graph: ir.Graph, blocks: Sequence[GraphBlock], write: Callable[[Sequence[Pass]], Path]) -> list[Stage]:
    known, closing = set(graph.inputs), {found.closing for found in blocks}
    parts = []
    for found in blocks:
        residual = found.residual
        if residual is not None and closing & {value.producer() for value in _needed([residual], known)[0]}:
            residual = None  # it is the result of a block that runs beside this one
        wanted = [required(found.closing, 0), *([] if residual is None else [residual])]
        made, read = _needed(wanted, known)
        known |= {*made, found.result}
        parts.append((found, residual, made, read, wanted))
    stages: list[Stage] = []
    later: set[ir.Value] = set()
    for found, residual, made, read, wanted in reversed(parts):
        inputs, outputs = _names(read), _names(made & {*later, *wanted})
        file = write([Pass("cut_stage", partial(_cut, inputs=inputs, outputs=outputs))])
        names = str(wanted[0].name), str(found.result.name), None if residual is None else str(residual.name)
        stages.insert(0, Stage(found.block, file, inputs, outputs, *names, _names(later), found.weights, found.bias))
        later = (later | read | set(wanted)) - made - {found.result}
    return stages


def _needed(wanted: Sequence[ir.Value], known: Container[ir.Value]) -> tuple[set[ir.Value], set[ir.Value]]:
    """What must be computed to get them, and what that reads of the `known`."""
    made, read, waiting = set[ir.Value](), set[ir.Value](), list(wanted)
    while waiting:
        if (value := waiting.pop()) in known:
            read.add(value)
        elif value not in made and (node := value.producer()):
            made.add(value)
            waiting += filter(None, node.inputs)
    return made, read


def _names(values: set[ir.Value]) -> list[str]:
    return sorted(str(value.name) for value in values)


def _cut(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    model.graph = ir.convenience.extract(model.graph, inputs, outputs)

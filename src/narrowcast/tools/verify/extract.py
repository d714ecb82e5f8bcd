"""Cutting a model open: other tensors as its outputs, and given tensors in place of those that it computes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, bodies
from narrowcast.backends.onnx.pipeline import tidy

Row = tuple[int, int, bool]
"""An axis, the one position along it that is taken, and whether the axis stays."""


@dataclass(frozen=True)
class Inlet:
    """A new input, of which `row` is taken and cast to `wanted` to stand for one of the model's tensors."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    wanted: np.dtype
    row: Row | None = None


def take_row(array: np.ndarray, row: Row | None) -> np.ndarray:
    return array if row is None else array.take([row[1]] if row[2] else row[1], row[0])


def tensors_of(model: ir.Model) -> dict[str, ir.Value]:
    computed = (value for node in model.graph for value in node.outputs)
    return {value.name: value for value in (*model.graph.inputs, *computed, *model.graph.outputs) if value.name}


def reads(node: ir.Node) -> list[ir.Value]:
    """Its operands, and whatever its bodies take from the graph around it."""
    nodes = [node, *(inner for body in bodies(node) for inner in body.all_nodes())]
    return [value for reader in nodes for value in reader.inputs if value is not None and value.graph is node.graph]


def expose(model: ir.Model, outputs: Iterable[str], inlets: Mapping[str, Inlet] = {}) -> ir.Model:
    """A copy that returns the tensors `outputs`, and keeps only the ops and inputs that they need.

    The readers of each tensor in `inlets` get the inlet. As an output, such a tensor is still the computed one.
    """
    model = model.clone()
    graph, tensors, editor = model.graph, tensors_of(model), Editor(model)
    model.ir_version = max(model.ir_version, 4)  # before that, every weight had to be an input too
    ports = [tensors[name] for name in outputs]
    graph.outputs.clear()
    graph.outputs.extend(ports)
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    for name, inlet in inlets.items():
        inputs.append(value := ir.val(inlet.name, _type(inlet.dtype), ir.Shape(inlet.shape)))
        value = _row_of(editor, value, inlet.row)
        if inlet.wanted != inlet.dtype:
            value = editor.op("Cast", f"{inlet.name}_cast", value, to=_type(inlet.wanted))
        for reader, index in tuple(tensors[name].uses()):
            reader.replace_input_with(index, value)
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    tidy(model)
    for value in inputs:
        if not value.uses() and not value.is_graph_output():
            graph.inputs.remove(value)
    return model


def give_signature(model: ir.Model, inlets: Iterable[Inlet], name: str, example: np.ndarray, row: Row | None) -> None:
    """Make a model with one output take all of `inlets`, and return `row` of its output as `name`."""
    graph, present = model.graph, {value.name for value in model.graph.inputs}
    graph.inputs.extend(ir.val(i.name, _type(i.dtype), ir.Shape(i.shape)) for i in inlets if i.name not in present)
    editor = Editor(model)
    result = graph.outputs[0] = _row_of(editor, graph.outputs[0], row)
    ports = {name, *(value.name for value in graph.inputs)}
    for value in (*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)):
        if value.name in ports and value is not result:
            value.name = editor.fresh(str(value.name))
    result.name = name
    if result.type is None or isinstance(result.type, ir.TensorType):
        result.type, result.shape = ir.TensorType(_type(example.dtype)), ir.Shape(take_row(example, row).shape)


def _row_of(editor: Editor, value: ir.Value, row: Row | None) -> ir.Value:
    if row is None:
        return value
    index = editor.integers(f"{value.name}_position", [row[1]] if row[2] else row[1])
    return editor.op("Gather", f"{value.name}_row", value, index, axis=row[0])


def _type(dtype: np.dtype) -> ir.DataType:
    return ir.DataType.STRING if dtype.kind in "OU" else ir.DataType.from_numpy(dtype)

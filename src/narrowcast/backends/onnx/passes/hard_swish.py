"""SiLU as a hard-swish, whose coefficients go into the weights of the convolutions before and after it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    axis_size,
    constant,
    is_op,
    is_padded,
    made_by,
    operand,
    required,
    required_constant,
)
from narrowcast.backends.onnx.layers.conv import excitation
from narrowcast.backends.onnx.layers.gate import GateLayer
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer, float_weight
from narrowcast.backends.onnx.layers.registry import find_layers
from narrowcast.backends.onnx.passes.joins import picks_values
from narrowcast.quantization.hard_swish import HardSwish, Silu
from narrowcast.quantization.weights import WeightTensor


class Reader(NamedTuple):
    conv: ir.Node
    start: int
    """The first of its input channels that the tensor fills."""
    takes_offset: bool


@dataclass(frozen=True)
class GraphSilu:
    silu: Silu
    gate: GateLayer
    conv: ir.Node
    readers: Sequence[Reader]
    """Empty unless only convolutions read its result."""


def find_silus(graph: ir.Graph, layers: Iterable[GraphLayer]) -> dict[str, GraphSilu]:
    found = {}
    for gate in layers:
        if not isinstance(gate, GateLayer) or gate.line is not None or gate.graph is not graph:
            continue
        if (conv := made_by(gate.node.inputs[0], "Conv")) and _has_own_weights(conv):
            readers = _readers(gate.result, 0) or []
            foldable = 2 if not readers else 4 if all(reader.takes_offset for reader in readers) else 3
            silu = Silu(gate.layer.name, len(required_constant(conv, 1)), foldable)
            found[silu.name] = GraphSilu(silu, gate, conv, readers)
    return found


def _has_own_weights(conv: ir.Node) -> bool:
    return all(float_weight(value) is not None for value in conv.inputs[1:] if value)


def _readers(value: ir.Value, start: int) -> list[Reader] | None:
    """Through the ops that a scale on each channel passes. None if anything else sees them."""
    readers: list[Reader] = []
    for node, index in value.uses():
        further = None
        if node.graph is not value.graph:
            return None
        if is_op(node, "Conv") and _has_own_weights(node):
            further = [Reader(node, start, not is_padded(node))]  # padding is zeros, and not the offset
        elif is_op(node, "Concat") and attribute(node, "axis") == 1:
            widths = [width for part in node.inputs[:index] if (width := axis_size(part, 1))]
            further = _readers(node.outputs[0], start + sum(widths)) if len(widths) == index else None
        elif (picks_values(node) or is_op(node, "GlobalAveragePool")) and index == 0 and _keeps_channels(node, 0):
            further = _readers(node.outputs[0], start)
        elif (
            excitation(node)[:1] == [value]
            and _keeps_channels(node, index)
            and (after := _readers(node.outputs[0], start))
        ):
            further = [reader._replace(takes_offset=False) for reader in after]
        if further is None:
            return None
        readers += further
    return None if value.is_graph_output() else readers


def _keeps_channels(node: ir.Node, index: int) -> bool:
    channels = axis_size(node.inputs[index], 1)
    return channels is not None and channels == axis_size(node.outputs[0], 1)


def harden_silus(model: ir.Model, fits: Sequence[HardSwish]) -> None:
    editor, silus = Editor(model), find_silus(model.graph, find_layers(model.graph))
    for fit in fits:
        found, (scale, shift, gain, offset) = silus[fit.layer], fit.coefficients
        weight, bias = _parameters(found.conv)
        _set_parameters(editor, found.conv, (weight.T * scale).T, bias * scale + shift)
        for reader, start, _ in found.readers:
            _fold_into_inputs(editor, reader, start, gain, offset)
        editor.take_over(found.gate.result, editor.succeed(found.gate.node, "HardSwish", found.conv.outputs[0]))


def _fold_into_inputs(editor: Editor, conv: ir.Node, start: int, gain: np.ndarray, offset: np.ndarray) -> None:
    weight, bias = _parameters(conv)
    tensor = WeightTensor.of(weight, attribute(conv, "group", 1))
    around = start, weight.shape[1] * tensor.groups - start - len(gain)
    gains, offsets = (
        tensor.spread(np.pad(own, around, constant_values=rest)) for own, rest in ((gain, 1), (offset, 0))
    )
    scaled = (tensor.values * gains).transpose(2, 0, 1).reshape(weight.shape)
    _set_parameters(editor, conv, scaled, bias + (tensor.values * offsets).sum(axis=(0, 1)))


def _parameters(conv: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    weight, bias = required_constant(conv, 1), constant(operand(conv, 2))
    return weight, np.zeros(len(weight), np.float32) if bias is None else bias


def _set_parameters(editor: Editor, conv: ir.Node, weight: np.ndarray, bias: np.ndarray) -> None:
    """New constants, as others may share the old."""
    conv.resize_inputs(3)
    for index, name, array in ((1, "weight", weight), (2, "bias", bias)):
        conv.replace_input_with(index, editor.constant(f"{conv.name}_{name}", np.ascontiguousarray(array, np.float32)))


def add_switched_hard_swishes(model: ir.Model, fits: Sequence[HardSwish], input_name: str) -> None:
    """The new int64 input says which one of `fits` takes its SiLU's place."""
    editor, silus = Editor(model), find_silus(model.graph, find_layers(model.graph))
    model.graph.inputs.append(chosen := ir.val(input_name, ir.DataType.INT64, []))
    for index, fit in enumerate(fits):
        gate, name = silus[fit.layer].gate, fit.layer
        source, shape = required(gate.node, 0), (-1, *[1] * gate.spatial_axes)
        scale, shift, gain, offset = (editor.constant(name, row.reshape(shape)) for row in fit.coefficients)
        hard, plain = (ir.Graph([], [], nodes=[], name=editor.fresh(f"{name}_branch")) for _ in range(2))
        with editor.inside(hard):
            curve = editor.op("HardSwish", name, editor.op("Add", name, editor.op("Mul", name, source, scale), shift))
            hard.outputs.append(editor.op("Add", name, editor.op("Mul", name, curve, gain), offset))
        with editor.inside(plain):
            plain.outputs.append(editor.op("Mul", name, source, editor.op("Sigmoid", name, source)))
        for branch in (hard, plain):
            branch.outputs[0].dtype = ir.DataType.FLOAT
        is_chosen = editor.op("Equal", f"{name}_chosen", chosen, editor.integers(f"{name}_index", index))
        editor.replace(gate.result, editor.op("If", f"{name}_switch", is_chosen, then_branch=hard, else_branch=plain))

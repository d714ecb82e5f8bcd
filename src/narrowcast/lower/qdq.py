"""The lowering: a Plan's integer sites become QuantizeLinear and DequantizeLinear. Other forms start from this one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from narrowcast.graph.edit import (
    Editor,
    attribute,
    constant,
    is_op,
    made_by,
    only_reader,
    operand,
    required,
    scalar,
    split_constant,
)
from narrowcast.graph.pipeline import Pass
from narrowcast.graph.weights import Weight
from narrowcast.lower.layers import GraphLayer, find_layers
from narrowcast.lower.weights import integer_bias, quantize_layer, quantize_table
from narrowcast.plan.encoding import Encoding
from narrowcast.plan.layer import INPUT, OUTPUT, WEIGHT
from narrowcast.plan.plan import CENTRE, EQUALIZE, SMOOTH, Choice, Plan
from narrowcast.plan.statistics import Statistics
from narrowcast.progress import NO_LIMIT, Clock

RoundedWeights = dict[tuple[str, Choice, Choice], tuple[Weight, np.ndarray]]


@dataclass(frozen=True)
class Lowering:
    """What the passes after preparation need besides the graph."""

    plan: Plan
    statistics: Statistics
    rounded: RoundedWeights = field(default_factory=dict)
    """A cache. Candidates mostly differ in a few layers, and rounding is the slow step."""
    clock: Clock = NO_LIMIT

    def chosen(self, *rewrites: Callable[[ir.Model], None]) -> list[Pass]:
        """Those of a target's optional rewrites that the plan names."""
        return [step for step in map(Pass.of, rewrites) if step.name in self.plan.rewrites]


def lower_to_qdq(model: ir.Model, lowering: Lowering) -> None:
    layers = find_layers(model.graph)
    writer = QdqWriter(Editor(model), lowering, layers)
    for layer in layers:
        lowering.clock.check()
        writer.lower(layer)


def pool_on_codes(model: ir.Model) -> None:
    """Rounding commutes with a maximum: repeating a MaxPool's rounding before it lets the pool run in integers."""
    editor = Editor(model)
    for pool in tuple(model.graph):
        if is_op(pool, "MaxPool") and len(pool.outputs) == 1 and not made_by(pool.inputs[0], "DequantizeLinear"):
            quantize = only_reader(pool.outputs[0], "QuantizeLinear")
            if quantize and scalar(quantize.inputs[1]) is not None:
                grid = quantize.inputs[1:]
                codes = editor.op("QuantizeLinear", f"{pool.name}_quantize", pool.inputs[0], *grid)
                pool.replace_input_with(0, editor.op("DequantizeLinear", f"{pool.name}_dequantize", codes, *grid))


class QdqWriter:
    def __init__(self, editor: Editor, lowering: Lowering, layers: list[GraphLayer]) -> None:
        self._editor, self._lowering, self._plan = editor, lowering, lowering.plan
        self._encoded: dict[tuple[ir.Value, Choice, ir.Graph], ir.Value] = {}
        self._tables: dict[tuple[ir.Value, Choice, ir.Graph], tuple[ir.Value, ir.Value]] = {}
        self._read_as = {
            (found.node, index): self._plan.at(found.layer.name, role)
            for found in layers
            for index, role in enumerate(found.layer.input_roles)
        }
        self._served = {found.layer.name for found in layers if self._readers_quantize(found.result)}

    def _readers_quantize(self, value: ir.Value) -> bool:
        """Whether every reader encodes `value` alike, so that their QuantizeLinear serves as the producer's too."""
        choices = {self._read_as.get((node, index)) for node, index in value.uses()}
        choice = choices.pop() if len(choices) == 1 and not value.is_graph_output() else None
        return choice is not None and choice.format.is_integer and not choice.format.dynamic

    def lower(self, found: GraphLayer) -> ir.Value:
        """Returns the layer's result, which is a new value if ops were added after it."""
        layer, node, result = found.layer, found.node, found.result
        for index, role in enumerate(layer.input_roles):
            if (choice := self._plan.at(layer.name, role)).format.is_integer:
                spatial_axes = found.weight.ndim - 2 if layer.kind == "conv" else 0
                encoded = self._encode(required(node, index), layer.activations[role], choice, spatial_axes)
                node.replace_input_with(index, encoded)
        if self._plan.at(layer.name, WEIGHT).format.is_integer:
            lower_weights = {"embedding": self._embedding, "matmul": self._matmul, "conv": self._conv}[layer.kind]
            result = lower_weights(found)
        choice = self._plan.at(layer.name, OUTPUT)
        if choice.format.is_integer and layer.name not in self._served:
            readers = set(result.consumers())
            encoded = self._encode(result, layer.activations[OUTPUT], choice, 0)
            self._editor.replace(result, encoded, keep=[node for node in result.consumers() if node not in readers])
            self._encoded[encoded, choice, self._editor.graph] = result = encoded
        return result

    def _encode(self, value: ir.Value, tensor: str, choice: Choice, spatial_axes: int) -> ir.Value:
        key = (value, choice, self._editor.graph)
        if key not in self._encoded:
            editor, encoding = self._editor, Encoding.of(choice, self._lowering.statistics[tensor])
            shape = (-1, *[1] * spatial_axes)
            if choice.method(SMOOTH, EQUALIZE):
                factors = editor.constant(f"{tensor}_smoothing", (1 / encoding.divisor).reshape(shape))
                value = editor.op("Mul", f"{tensor}_smooth", value, factors)
            if choice.method(CENTRE):
                offsets = editor.constant(f"{tensor}_centring", (-encoding.shift / encoding.divisor).reshape(shape))
                value = editor.op("Add", f"{tensor}_centre", value, offsets)
            self._encoded[key] = self._round_trip(value, tensor, encoding)
        return self._encoded[key]

    def _round_trip(self, value: ir.Value, tensor: str, encoding: Encoding) -> ir.Value:
        editor = self._editor
        if encoding.grid.format.dynamic:
            quantize = editor.node("DynamicQuantizeLinear", f"{tensor}_quantize", [value], outputs=3)
            return editor.op("DequantizeLinear", f"{tensor}_dequantize", *quantize.outputs)
        scale = editor.constant(f"{tensor}_scale", encoding.grid.scale)
        zero_point = editor.constant(f"{tensor}_zero_point", encoding.grid.zero_point)
        codes = editor.op("QuantizeLinear", f"{tensor}_quantize", value, scale, zero_point)
        return editor.op("DequantizeLinear", f"{tensor}_dequantize", codes, scale, zero_point)

    def _rounded(self, found: GraphLayer, groups: int | None, bias: np.ndarray | None) -> tuple[Weight, np.ndarray]:
        name = found.layer.name
        key = (name, self._plan.at(name, INPUT), self._plan.at(name, WEIGHT))
        if key not in self._lowering.rounded:
            if found.layer.kind == "embedding":
                self._lowering.rounded[key] = quantize_table(found.weight, key[2]), np.zeros(0)
            else:
                seen = self._lowering.statistics[found.layer.activations[INPUT]]
                encoding = Encoding.of(key[1], seen)
                self._lowering.rounded[key] = quantize_layer(found.weight, groups, bias, key[2], encoding, seen)
        return self._lowering.rounded[key]

    def _embedding(self, found: GraphLayer) -> ir.Value:
        """Rows are looked up first and scaled afterwards, so that no runtime expands the whole table."""
        editor, name, indices = self._editor, found.layer.name, found.node.inputs[1]
        key = (required(found.node, 0), self._plan.at(name, WEIGHT), editor.graph)
        if key not in self._tables:
            table, _ = self._rounded(found, None, None)
            assert table.scale is not None
            scales = editor.constant(f"{name}_scales", table.scale[:, None])
            self._tables[key] = editor.constant(f"{name}_table", table.values), scales
        codes, scales = self._tables[key]
        rows = editor.op(
            "Cast", f"{name}_cast", editor.succeed(found.node, "Gather", codes, indices), to=ir.DataType.FLOAT
        )
        result = editor.op("Mul", f"{name}_scale", rows, editor.op("Gather", f"{name}_row_scales", scales, indices))
        editor.replace(found.result, result)
        return result

    def _matmul(self, found: GraphLayer) -> ir.Value:
        editor, name = self._editor, found.layer.name
        old_bias = split_constant(found.nodes[1]) if len(found.nodes) > 1 else None
        columns = found.weight.shape[1]
        weight, bias = self._rounded(found, None, np.broadcast_to(old_bias[1].ravel(), columns) if old_bias else None)
        result = editor.succeed(found.node, "MatMul", found.node.inputs[0], weight.emit(editor, f"{name}_weight"))
        result.type, result.shape = found.node.outputs[0].type, found.node.outputs[0].shape
        if bias.any():
            result = editor.op("Add", f"{name}_add", result, editor.constant(f"{name}_bias", bias))
        editor.replace(found.result, result)
        return result

    def _conv(self, found: GraphLayer) -> ir.Value:
        node, name = found.node, found.layer.name
        weight, bias = self._rounded(found, attribute(node, "group", 1), constant(operand(node, 2)))
        assert weight.scale is not None
        seen = self._lowering.statistics[found.layer.activations[INPUT]]
        step = Encoding.of(self._plan.at(name, INPUT), seen).grid.scale * weight.scale
        node.resize_inputs(3)
        node.replace_input_with(1, weight.emit(self._editor, f"{name}_weight"))
        node.replace_input_with(2, integer_bias(bias, step).emit(self._editor, f"{name}_bias"))
        return found.result

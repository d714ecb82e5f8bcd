"""SiLU and hard-swish on a convolution's result, in each of the ways that exporters write them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from narrowcast.backends.onnx.editing import attribute, is_op, only_reader, operand, required, scalar
from narrowcast.backends.onnx.layers.conv import MapLayer, excitation
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer, Surroundings
from narrowcast.backends.onnx.writers.qdq import QdqWriter
from narrowcast.formats.format import UINT8
from narrowcast.formats.integer import QParams
from narrowcast.quantization.layer import INPUT
from narrowcast.quantization.layer_types.gate import Gate

_SIGMOID_REACH = 6.4
"""Past this, a sigmoid in eight bits is 0 or 1."""
Line = tuple[float, float]
"""The slope and the offset of a HardSigmoid."""


def hard_sigmoid_line(node: ir.Node) -> Line:
    return attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)


def _scaled_tensors(result: ir.Value) -> tuple[str, ...]:
    """A scale on each channel reaches convolutions at once, or through squeeze-and-excite's pool and product."""
    ends, readers = [result], sorted(result.consumers(), key=lambda node: node.op_type)
    if len(readers) == 2 and is_op(readers[0], "GlobalAveragePool") and excitation(readers[1])[:1] == [result]:
        ends = [node.outputs[0] for node in readers]
    if not all(not end.is_graph_output() and all(is_op(node, "Conv") for node in end.consumers()) for end in ends):
        return ()
    return tuple(dict.fromkeys(str(value.name) for value in (result, *ends)))


def _spelled_hard_swish(add: ir.Node) -> tuple[list[ir.Node], Line] | None:
    """x * Clip(x + 3, 0, 6) / 6, as exporters wrote it before ONNX had the op. Either factor may be divided."""
    nodes = [add]
    for ops in (("Clip",), ("Mul", "Div"), ("Mul", "Div")):
        if not (reader := only_reader(nodes[-1].outputs[0], *ops)):
            return None
        nodes.append(reader)
    product, scaling = nodes[2:] if add.inputs[0] in nodes[2].inputs else nodes[:1:-1]
    shift, number = scalar(add.inputs[1]), scalar(scaling.inputs[1])
    bottom, top = (scalar(operand(nodes[1], index)) for index in (1, 2))
    if not is_op(product, "Mul") or add.inputs[0] not in product.inputs or not (shift and number and top):
        return None
    slope = 1 / number if is_op(scaling, "Div") else number
    return (nodes, (slope, slope * shift)) if bottom == 0 and math.isclose(slope * top, 1, rel_tol=1e-4) else None


def _gate_at(node: ir.Node) -> tuple[list[ir.Node], Line | None] | None:
    """The nodes of a gate that starts here, and its line if it is a hard one."""
    if is_op(node, "Add"):
        return _spelled_hard_swish(node)
    if is_op(node, "HardSwish"):
        return [node], (1 / 6, 0.5)
    product = only_reader(node.outputs[0], "Mul") if is_op(node, "Sigmoid", "HardSigmoid") else None
    if product is None or node.inputs[0] not in product.inputs:
        return None
    return [node, product], None if is_op(node, "Sigmoid") else hard_sigmoid_line(node)


@dataclass(frozen=True)
class GateLayer(MapLayer):
    line: Line | None = None

    @classmethod
    def match(cls, node: ir.Node, around: Surroundings) -> GraphLayer | None:
        before = around.by_result.get(value) if (value := operand(node, 0)) else None
        if not value or not before or not before.layer.weights or not (gate := _gate_at(node)):
            return None
        nodes, line = gate
        result = nodes[-1].outputs[0]
        # Its input is clipped where the gate shuts, which no other reader may see.
        is_private = {*value.consumers()} <= {*nodes} and not value.is_graph_output()
        if not is_private or result.is_graph_output() or (line and line[0] <= 0):
            return None
        scaled = _scaled_tensors(result) if len(before.nodes) == 1 and is_op(before.node, "Conv") else ()
        floor = -line[1] / line[0] if line else -_SIGMOID_REACH
        found = cls.of(Gate(), nodes, 1, True, scaled_tensors=scaled, floor=floor)
        return replace(found, axes=before.spatial_axes, line=line)

    @property
    def input_uses(self) -> list[tuple[ir.Node, int, str]]:
        return [(node, index, INPUT) for node, index in required(self.node, 0).uses() if node in self.nodes]

    def write(self, writer: QdqWriter) -> ir.Value:
        if not writer.plan.at(self.layer.name, INPUT).format.is_scaled:
            return self.result
        editor, node, name = writer.editor, self.node, self.layer.name
        encoding = writer.calibrated.encoding(self.layer)
        value = writer.encode(required(node, 0), self.layer, INPUT, self.spatial_axes)
        true_size = writer.undivide(value, encoding, self.spatial_axes)
        if self.line is None:
            if encoding.is_divided:
                reach = QParams.covering(UINT8, -_SIGMOID_REACH, _SIGMOID_REACH)
                true_size = writer.round_trips(f"{name}_input", reach, true_size)[0]
            gate = editor.succeed(node, "Sigmoid", true_size)
        else:
            gate = editor.succeed(node, "HardSigmoid", true_size, alpha=self.line[0], beta=self.line[1])
        gate = writer.round_trips(f"{name}_gate", QParams.covering(UINT8, 0, 1), gate)[0]
        result = writer.undivide(editor.op("Mul", f"{name}_product", value, gate), encoding, self.spatial_axes)
        editor.replace(self.result, result)
        return result

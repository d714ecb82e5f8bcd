"""Finding the layers of a prepared graph that can be lowered."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    attribute,
    bodies,
    constant,
    is_op,
    made_by,
    only_reader,
    operand,
    rank,
    required,
    scalar,
)
from narrowcast.backends.onnx.passes.attention import find_attention
from narrowcast.backends.onnx.weights import matmul_bias
from narrowcast.quantization.layer import (
    FIXED_RECURRENCE,
    GROUPED_TRANSPOSED_CONV,
    INPUT,
    LATE_RESET_GRU,
    OUTPUT,
    TRANSPOSED_CONV,
    UNUSUAL_RECURRENCE,
    VECTOR_MATMUL,
    Layer,
    LayerKind,
)
from narrowcast.quantization.weights import WeightTensor, swap_channels

# Below this size a table's scales and extra ops outweigh what int8 saves.
_SMALLEST_TABLE = 2048


@dataclass(frozen=True)
class GraphLayer:
    layer: Layer
    nodes: tuple[ir.Node, ...]
    """The layer's op, then whatever a kernel takes in with it: a bias, an activation, a max-pool."""

    @property
    def node(self) -> ir.Node:
        return self.nodes[0]

    @property
    def graph(self) -> ir.Graph:
        assert isinstance(self.node.graph, ir.Graph)
        return self.node.graph

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def weight(self) -> np.ndarray:
        array = constant(self.node.inputs[0 if self.layer.kind == "embedding" else 1])
        assert array is not None
        return array

    @property
    def kernel(self) -> WeightTensor:
        if self.layer.kind == "matmul":
            return WeightTensor.of(self.weight, None)
        groups = attribute(self.node, "group", 1)
        return WeightTensor.of(
            swap_channels(self.weight, groups) if self.layer.op == TRANSPOSED_CONV else self.weight, groups
        )


def find_layers(graph: ir.Graph) -> list[GraphLayer]:
    """In `graph`, and in the bodies of its control flow."""
    layers: list[GraphLayer] = []
    by_result: dict[ir.Value, GraphLayer] = {}
    attended = {attention.result for attention in find_attention(graph)}
    for node in graph:
        if is_op(node, "If", "Loop", "Scan"):
            layers += [inner for body in bodies(node) for inner in find_layers(body)]
        found = _embedding(node) or _matmul(node, attended) or _attention(node) or _recurrent(node)
        if found := found or _conv(node, by_result) or _glue(node, by_result):
            layers.append(found)
            if OUTPUT in found.layer.activations:
                by_result[found.result] = found
    return layers


def _layer(
    kind: LayerKind, nodes: list[ir.Node], inputs: int, weight: np.ndarray | None = None, scales_fold: bool = False
) -> GraphLayer:
    node = nodes[0]
    activations = {f"{INPUT}{index or ''}": str(required(node, index).name) for index in range(inputs)}
    if kind in ("conv", "glue"):
        activations[OUTPUT] = str(nodes[-1].outputs[0].name)
    weights = 0 if weight is None else weight.size
    stride = math.prod(attribute(node, "strides", ()))
    layer = Layer(str(node.name), node.op_type, kind, activations, weights, stride, scales_fold, bounds=_bounds(nodes))
    return GraphLayer(layer, tuple(nodes))


def _bounds(nodes: list[ir.Node]) -> tuple[float, float]:
    clip = next((node for node in nodes if is_op(node, "Clip")), None)
    low, high = (scalar(operand(clip, index)) if clip else None for index in (1, 2))
    return -math.inf if low is None else low, math.inf if high is None else high


def _described(found: GraphLayer, traits: dict[str, object], **changes: Any) -> GraphLayer:
    fitting = (found.layer.op, *(trait for trait, fits in traits.items() if fits))
    return replace(found, layer=replace(found.layer, traits=fitting, **changes))


def _float_weight(value: ir.Value | None) -> np.ndarray | None:
    array = constant(value)
    usable = array is not None and array.dtype == np.float32 and array.size
    return array if usable and array is not None and np.isfinite(array.sum(dtype=np.float32)) else None


def is_large_table(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and math.prod(shape) >= _SMALLEST_TABLE and shape[1] >= 8


def _embedding(node: ir.Node) -> GraphLayer | None:
    table = _float_weight(node.inputs[0]) if is_op(node, "Gather") and attribute(node, "axis", 0) == 0 else None
    if table is None or not is_large_table(table.shape):
        return None
    return _layer("embedding", [node], 0, table)


def _matmul(node: ir.Node, attended: set[ir.Value]) -> GraphLayer | None:
    weight = _float_weight(node.inputs[1]) if is_op(node, "MatMul") else None
    if weight is None or weight.ndim != 2 or constant(node.inputs[0]) is not None:
        return None
    bias = matmul_bias(node, weight.shape[1])
    data = required(node, 0)
    unshared = not data.is_graph_output() and all(is_op(reader, "MatMul") for reader in data.consumers())
    folds = unshared and (data in attended or made_by(data, "LayerNormalization") is not None)
    found = _layer("matmul", [node, bias[0]] if bias else [node], 1, weight, folds)
    return _described(found, {VECTOR_MATMUL: True}) if rank(data) == 1 else found


def _attention(node: ir.Node) -> GraphLayer | None:
    """The product of queries and keys, or of probabilities and values. The mask and the Softmax stay in float."""
    if not is_op(node, "MatMul") or any(
        v is None or v.dtype != ir.DataType.FLOAT or v.is_initializer() for v in node.inputs
    ):
        return None
    scores = node.outputs[0]
    while step := only_reader(scores, "Mul", "Div", "Add", "Where"):
        scores = step.outputs[0]
    if made_by(node.inputs[0], "Softmax"):
        return _layer("mixing", [node], 2)
    return _layer("scoring", [node], 2) if only_reader(scores, "Softmax") else None


def _recurrent(node: ir.Node) -> GraphLayer | None:
    if not is_op(node, "LSTM", "GRU") or attribute(node, "layout", 0) or constant(node.inputs[0]) is not None:
        return None
    weights = [weight for index in (1, 2) if (weight := _float_weight(node.inputs[index])) is not None]
    if len(weights) < 2:
        return None
    usual = ["sigmoid", "tanh", "tanh"][: 3 if is_op(node, "LSTM") else 2] * len(weights[0])
    own_activations = [name.lower() for name in attribute(node, "activations", usual)] != usual
    shape, state = required(node, 0).shape, operand(node, 5)
    several_rows = shape is not None and isinstance(batch := shape[1], int) and batch > 1
    fixed_state = several_rows and (state is None or constant(state) is not None)
    traits = {
        LATE_RESET_GRU: attribute(node, "linear_before_reset"),
        FIXED_RECURRENCE: shape is None or shape.is_static() or fixed_state,
        UNUSUAL_RECURRENCE: own_activations
        or attribute(node, "clip")
        or attribute(node, "input_forget")
        or operand(node, 4)
        or operand(node, 7),
    }
    return _described(_layer("recurrent", [node], 1), traits, weights=sum(weight.size for weight in weights))


def _with_followers(node: ir.Node) -> list[ir.Node]:
    nodes = [node]
    for ops in (("Relu", "Clip"), ("MaxPool",)):
        follower = only_reader(nodes[-1].outputs[0], *ops)
        if follower and len(follower.outputs) == 1 and follower.inputs[0] is nodes[-1].outputs[0]:
            nodes.append(follower)
    return nodes


def _conv(node: ir.Node, by_result: dict[ir.Value, GraphLayer]) -> GraphLayer | None:
    weight = _float_weight(node.inputs[1]) if is_op(node, "Conv", "ConvTranspose") else None
    if weight is None or constant(node.inputs[0]) is not None:
        return None
    if operand(node, 2) is not None and _float_weight(node.inputs[2]) is None:
        return None
    if is_op(node, "ConvTranspose"):
        traits = {GROUPED_TRANSPOSED_CONV: attribute(node, "group", 1) > 1}
        return _described(_layer("conv", _with_followers(node), 1, weight), traits, stride=1)
    before = by_result.get(required(node, 0))
    folds = before is not None and before.layer.kind == "conv" and all(is_op(n, "Conv", "Relu") for n in before.nodes)
    return _layer("conv", _with_followers(node), 1, weight, folds and only_reader(required(node, 0), "Conv") is node)


def _glue(node: ir.Node, by_result: dict[ir.Value, GraphLayer]) -> GraphLayer | None:
    if not is_op(node, "Add", "Concat", "AveragePool", "GlobalAveragePool") or any(
        v not in by_result for v in node.inputs
    ):
        return None
    nodes = _with_followers(node)
    return None if nodes[-1].outputs[0].is_graph_output() else _layer("glue", nodes, len(node.inputs))

"""Finding the layers of a prepared graph that can be quantized."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.durations import find_duration_nodes
from narrowcast.backends.onnx.editing import bodies, is_op
from narrowcast.backends.onnx.layers import attention, contraction, conv, embedding, gate, matmul, recurrent
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer, Surroundings
from narrowcast.backends.onnx.layers.one_axis import mark_float_results
from narrowcast.backends.onnx.passes.attention import find_attention
from narrowcast.backends.onnx.weights import fingerprint, same_bits
from narrowcast.quantization.layer import OUTPUT

# The first that matches a node takes it.
LAYERS: tuple[type[GraphLayer], ...] = (
    embedding.EmbeddingLayer,
    matmul.MatMulLayer,
    contraction.ContractionLayer,
    attention.AttentionLayer,
    recurrent.RecurrentLayer,
    conv.ConvLayer,
    conv.ConvTransposeLayer,
    gate.GateLayer,
    conv.ElementwiseLayer,
)


def find_layers(graph: ir.Graph) -> list[GraphLayer]:
    """In `graph`, and in the bodies of its control flow."""
    layers, durations = mark_float_results(_pair_twins(_match_layers(graph))), find_duration_nodes(graph)
    layers = [replace(f, layer=replace(f.layer, sets_length=True)) if f.node in durations else f for f in layers]
    return [found.tie(layers) if isinstance(found, embedding.EmbeddingLayer) else found for found in layers]


def _match_layers(graph: ir.Graph) -> list[GraphLayer]:
    layers: list[GraphLayer] = []
    around = Surroundings({found.result for found in find_attention(graph)}, {})
    for node in graph:
        if is_op(node, "If", "Loop", "Scan"):
            layers += [inner for body in bodies(node) for inner in _match_layers(body)]
        if found := next(filter(None, (kind.match(node, around) for kind in LAYERS)), None):
            layers.append(found)
            if OUTPUT in found.layer.activations:
                around.by_result[found.result] = found
    return layers


def _pair_twins(layers: list[GraphLayer]) -> list[GraphLayer]:
    """Where branches read one weight several times each, their first readers are twins, then their second."""
    if len({found.graph for found in layers}) < 2:
        return layers
    families: dict[Hashable, list[list[GraphLayer]]] = defaultdict(list)
    twins = {}
    for found in (found for found in layers if found.layer.type.linear):
        weights = found.weight_tensor.values
        alike = families[fingerprint(weights)]
        for family in alike:
            is_elsewhere = all(other.graph is not found.graph for other in family)
            if is_elsewhere and same_bits(family[0].weight_tensor.values, weights):
                twins[found.node] = family[0].layer.name
                family.append(found)
                break
        else:
            alike.append([found])
    return [replace(found, layer=replace(found.layer, twin=twins.get(found.node))) for found in layers]

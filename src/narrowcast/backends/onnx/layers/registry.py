"""Finding the layers of a prepared graph that can be quantized."""

from __future__ import annotations

import onnx_ir as ir

from narrowcast.backends.onnx.editing import bodies, is_op
from narrowcast.backends.onnx.layers import attention, contraction, conv, embedding, matmul, recurrent
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer, Surroundings
from narrowcast.backends.onnx.passes.attention import find_attention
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
    conv.ElementwiseLayer,
)


def find_layers(graph: ir.Graph) -> list[GraphLayer]:
    """In `graph`, and in the bodies of its control flow."""
    layers: list[GraphLayer] = []
    around = Surroundings({found.result for found in find_attention(graph)}, {})
    for node in graph:
        if is_op(node, "If", "Loop", "Scan"):
            layers += [inner for body in bodies(node) for inner in find_layers(body)]
        if found := next(filter(None, (kind.match(node, around) for kind in LAYERS)), None):
            layers.append(found)
            if OUTPUT in found.layer.activations:
                around.by_result[found.result] = found
    return layers

"""The two MatMuls of an attention."""

from __future__ import annotations

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import is_f32
from narrowcast.backends.onnx.editing import is_op, made_by, only_reader
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer, Surroundings
from narrowcast.quantization.layer_types.attention import PvMatMul, QkMatMul


class AttentionLayer(GraphLayer):
    @classmethod
    def match(cls, node: ir.Node, around: Surroundings) -> GraphLayer | None:
        if not is_op(node, "MatMul") or not all(
            value and is_f32(value) and not value.is_initializer() for value in node.inputs
        ):
            return None
        if made_by(node.inputs[0], "Softmax"):
            return cls.of(PvMatMul(), [node], 2)
        scores = node.outputs[0]
        while step := only_reader(scores, "Mul", "Div", "Add", "Where"):
            scores = step.outputs[0]
        return cls.of(QkMatMul(), [node], 2) if only_reader(scores, "Softmax") else None

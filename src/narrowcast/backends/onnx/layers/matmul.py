"""A MatMul by a matrix of weights, with its bias."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import constant, is_op, made_by, rank, required, split_constant
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer, Surroundings, float_weight
from narrowcast.backends.onnx.weights import Weight, matmul_bias
from narrowcast.backends.onnx.writers.qdq import QdqWriter
from narrowcast.formats.format import WIDE_INPUTS
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.layer import INPUT, VECTOR_MATMUL, WEIGHT
from narrowcast.quantization.layer_types.linear import MatMul
from narrowcast.quantization.weights import WeightTensor


class MatMulLayer(GraphLayer):
    @classmethod
    def match(cls, node: ir.Node, around: Surroundings) -> GraphLayer | None:
        weight = float_weight(node.inputs[1]) if is_op(node, "MatMul") else None
        if weight is None or weight.ndim != 2 or constant(node.inputs[0]) is not None:
            return None
        bias, data = matmul_bias(node, weight.shape[1]), required(node, 0)
        unshared = not data.is_graph_output() and all(is_op(reader, "MatMul") for reader in data.consumers())
        folds = unshared and (data in around.attended or made_by(data, "LayerNormalization") is not None)
        traits = (node.op_type, VECTOR_MATMUL) if rank(data) == 1 else ()
        nodes = [node, bias[0]] if bias else [node]
        return cls.of(MatMul(), nodes, 1, weights=weight.size, scales_fold=folds, traits=traits)

    @property
    def weight_tensor(self) -> WeightTensor:
        return WeightTensor.of(self.weight, None)

    def write_inputs(self, writer: QdqWriter) -> None:
        if writer.plan.at(self.layer.name, WEIGHT).format.in_groups:
            self.node.replace_input_with(
                0, writer.scale_for_groups(required(self.node, 0), self.layer, len(self.weight))
            )
        else:
            super().write_inputs(writer)

    def quantize(self, calibrated: CalibratedPlan) -> tuple[Weight, np.ndarray]:
        """Its weights, and the bias that goes with them."""
        old_bias = split_constant(self.nodes[1]) if len(self.nodes) > 1 else None
        bias = np.broadcast_to(old_bias[1].ravel(), self.weight.shape[1]) if old_bias else None
        quantized = calibrated.linear_weights(self.layer, self.weight_tensor, bias)
        weight = Weight.of(quantized, 1) if quantized.group_size else Weight(quantized.values[:, 0], 1, quantized.scale)
        return weight, quantized.bias

    def write_weights(self, writer: QdqWriter) -> ir.Value:
        editor, node, name = writer.editor, self.node, self.layer.name
        weight, bias = self.quantize(writer.calibrated)
        if writer.plan.at(name, INPUT).format in WIDE_INPUTS:
            # Behind a Transpose, or ONNX Runtime would pick a kernel that rounds the input again, to eight bits.
            matrix = editor.op("Transpose", f"{name}_weight", weight.transposed().emit(editor, f"{name}_weight"))
        else:
            matrix = weight.emit(editor, f"{name}_weight")
        result = editor.succeed(node, "MatMul", node.inputs[0], matrix)
        result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
        if scales := writer.row_scales.get(node.inputs[0]):
            result = editor.op("Mul", f"{name}_row_scale", result, scales)
            result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
        if bias.any():
            result = editor.op("Add", f"{name}_add", result, editor.constant(f"{name}_bias", bias))
        editor.replace(self.result, result)
        return result

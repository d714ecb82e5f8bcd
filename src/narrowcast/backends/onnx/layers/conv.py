"""Convolutions, and the ops that add, join or pool their results."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    constant,
    is_op,
    made_by,
    only_reader,
    operand,
    required,
    required_constant,
)
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer, Surroundings, float_weight, traits_of
from narrowcast.backends.onnx.weights import Weight, integer_bias
from narrowcast.backends.onnx.writers.qdq import QdqWriter
from narrowcast.quantization.layer import GROUPED_TRANSPOSED_CONV, INPUT
from narrowcast.quantization.layer_types.elementwise import Elementwise
from narrowcast.quantization.layer_types.linear import Conv, ConvTranspose, DepthwiseConv
from narrowcast.quantization.weights import WeightTensor


def _with_followers(node: ir.Node) -> list[ir.Node]:
    nodes = [node]
    for ops in (("Relu", "Clip"), ("MaxPool",)):
        follower = only_reader(nodes[-1].outputs[0], *ops)
        if follower and len(follower.outputs) == 1 and follower.inputs[0] is nodes[-1].outputs[0]:
            nodes.append(follower)
    return nodes


class ConvLayer(GraphLayer):
    op: ClassVar[str] = "Conv"

    @classmethod
    def match(cls, node: ir.Node, around: Surroundings) -> GraphLayer | None:
        weight = float_weight(node.inputs[1]) if is_op(node, cls.op) else None
        if weight is None or constant(node.inputs[0]) is not None:
            return None
        if operand(node, 2) is not None and float_weight(node.inputs[2]) is None:
            return None
        return cls._matched(node, weight.size, around.by_result.get(required(node, 0)))

    @classmethod
    def _matched(cls, node: ir.Node, weights: int, before: GraphLayer | None) -> GraphLayer:
        folds = before is not None and all(is_op(other, "Conv", "Relu") for other in before.nodes)
        folds = folds and only_reader(required(node, 0), "Conv") is node
        stride = math.prod(attribute(node, "strides", ()))
        outputs, inputs = required_constant(node, 1).shape[:2]
        kind = DepthwiseConv() if inputs == 1 and 1 < outputs == attribute(node, "group", 1) else Conv()
        return cls.of(kind, _with_followers(node), 1, True, weights=weights, stride=stride, scales_fold=folds)

    @property
    def weight_tensor(self) -> WeightTensor:
        return WeightTensor.of(self.weight, attribute(self.node, "group", 1))

    @property
    def spatial_axes(self) -> int:
        return self.weight.ndim - 2

    def write_weights(self, writer: QdqWriter) -> ir.Value:
        editor, node, name = writer.editor, self.node, self.layer.name
        values, scale, bias, *_ = writer.calibrated.linear_weights(
            self.layer, self.weight_tensor, constant(operand(node, 2))
        )
        filters = Weight(values.transpose(2, 0, 1).reshape(len(bias), -1, *self.weight.shape[2:]), 0, scale)
        node.replace_input_with(1, self._emit(editor, f"{name}_weight", filters))
        read_as, stored_bias = writer.plan.at(name, INPUT).format, Weight(bias, 0)
        if read_as.is_byte_integer and not read_as.dynamic:
            stored_bias = integer_bias(bias, writer.calibrated.encoding(self.layer).qparams.scale * scale)
        node.resize_inputs(3)
        node.replace_input_with(2, stored_bias.emit(editor, f"{name}_bias"))
        return self.result

    def _emit(self, editor: Editor, name: str, filters: Weight) -> ir.Value:
        return filters.emit(editor, name)


class ConvTransposeLayer(ConvLayer):
    op = "ConvTranspose"

    @classmethod
    def _matched(cls, node: ir.Node, weights: int, before: GraphLayer | None) -> GraphLayer:
        traits = traits_of(node, {GROUPED_TRANSPOSED_CONV: attribute(node, "group", 1) > 1})
        return cls.of(ConvTranspose(), _with_followers(node), 1, True, weights=weights, traits=traits)

    @property
    def weight_tensor(self) -> WeightTensor:
        """Its [inputs, outputs of one group, ...] as a Conv's [outputs, inputs of one group, ...]."""
        groups = attribute(self.node, "group", 1)
        by_group = self.weight.reshape(groups, -1, *self.weight.shape[1:]).swapaxes(1, 2)
        return WeightTensor.of(by_group.reshape(-1, *by_group.shape[2:]), groups)

    def _emit(self, editor: Editor, name: str, filters: Weight) -> ir.Value:
        """With groups, no axis of this layout counts the output channels."""
        groups, shape = attribute(self.node, "group", 1), self.weight.shape
        if groups == 1:
            return Weight(filters.values.swapaxes(0, 1), 1, filters.scale).emit(editor, name)
        by_group = editor.integers(f"{name}_groups", [groups, shape[1], shape[0] // groups, -1])
        grouped = editor.op("Reshape", name, filters.emit(editor, name), by_group)
        swapped = editor.op("Transpose", name, grouped, perm=[0, 2, 1, 3])
        return editor.op("Reshape", name, swapped, editor.integers(f"{name}_shape", shape))


def _before_moves(value: ir.Value | None, around: Surroundings) -> ir.Value | None:
    while value not in around.by_result and (node := made_by(value, "MaxPool", "Resize", "Split")):
        value = node.inputs[0]
    return value


def excitation(product: ir.Node) -> list[ir.Value | None]:
    """Squeeze-and-excite multiplies one tensor by a sigmoid of another. Those two, if this node does."""
    for value, weighting in (product.inputs, product.inputs[::-1]) if is_op(product, "Mul") else ():
        if (sigmoid := made_by(weighting, "Sigmoid", "HardSigmoid")) and sigmoid.inputs[0] is not value:
            return [value, sigmoid.inputs[0]]
    return []


@dataclass(frozen=True)
class MapLayer(GraphLayer):
    """One without weights, on the feature maps that convolutions make."""

    axes: int = 0

    @property
    def spatial_axes(self) -> int:
        return self.axes


class ElementwiseLayer(MapLayer):
    @classmethod
    def match(cls, node: ir.Node, around: Surroundings) -> GraphLayer | None:
        if is_op(node, "Add", "Concat"):
            sources = [_before_moves(value, around) for value in node.inputs]
        elif is_op(node, "AveragePool", "GlobalAveragePool"):
            sources = list(node.inputs)
        elif excited := excitation(node):
            sources = excited
        else:
            return None
        if any(value not in around.by_result for value in sources):
            return None
        nodes = _with_followers(node)
        if nodes[-1].outputs[0].is_graph_output():
            return None
        axes = around.by_result[cast(ir.Value, sources[0])].spatial_axes
        return replace(cls.of(Elementwise(), nodes, len(node.inputs), True), axes=axes)

    def write(self, writer: QdqWriter) -> ir.Value:
        """A pool or a product passes on a scale that its input was divided by."""
        self.write_inputs(writer)
        made = result = self.node.outputs[0]
        readers = made.consumers()
        for role in self.layer.input_roles:
            if writer.plan.at(self.layer.name, role).format.is_scaled:
                result = writer.undivide(result, writer.calibrated.encoding(self.layer, role), self.axes)
        if result is not made:
            writer.editor.replace(made, result, keep=[node for node in made.consumers() if node not in readers])
        return result if made is self.result else self.result

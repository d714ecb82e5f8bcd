"""A MatMul with batched or left-hand weights, or an Einsum with a constant. Each is written as an int8 MatMul."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, attribute, constant, is_op, rank, required
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer, Surroundings, float_weight
from narrowcast.backends.onnx.weights import Weight
from narrowcast.backends.onnx.writers.qdq import QdqWriter
from narrowcast.formats.integer import QParams
from narrowcast.quantization.layer import INPUT, WEIGHT, Layer
from narrowcast.quantization.layer_types.contraction import Contraction

# A shorter sum is no layer, but a product such as that of positions and frequencies, which int8 would ruin.
_SHORTEST_SUM = 16


class _Axes(NamedTuple):
    """A label for each axis, as in an Einsum."""

    data: list[str]
    weight: list[str]
    result: list[str]

    def among(self, in_data: bool, in_weight: bool, in_result: bool) -> list[str]:
        labels = dict.fromkeys([*self.result, *self.data, *self.weight])
        return [label for label in labels if tuple(label in side for side in self) == (in_data, in_weight, in_result)]


def _labels(node: ir.Node, ranks: Sequence[int]) -> list[list[str]]:
    """Of both operands, and of the result. Empty if the equation does not fit the operands."""
    equation = attribute(node, "equation", "").replace(" ", "")
    if is_op(node, "MatMul"):
        left, right = ("m" if rank > 1 else "" for rank in ranks)
        equation = f"...{left}k,...k{right and 'n'}->...{left}{right and 'n'}"
    operands, arrow, result = equation.replace("...", ".").partition("->")
    if not arrow:
        result = "." + "".join(sorted(label for label in operands if label.isalpha() and operands.count(label) == 1))
    if len(terms := operands.split(",")) != len(ranks):
        return []
    unnamed = [rank - len(term.replace(".", "")) for term, rank in zip(terms, ranks, strict=True)]
    if any(count < 0 or (count and "." not in term) for term, count in zip(terms, unnamed, strict=True)):
        return []
    return [
        [label for letter in term for label in ([letter] if letter != "." else map(str, range(-count, 0)))]
        for term, count in zip((*terms, result), (*unnamed, max(unnamed)), strict=True)
    ]


@dataclass(frozen=True)
class ContractionLayer(GraphLayer):
    axes: _Axes
    weight_index: int
    shares_inputs = False

    @classmethod
    def match(cls, node: ir.Node, around: Surroundings) -> GraphLayer | None:
        if not is_op(node, "MatMul", "Einsum") or len(node.inputs) != 2:
            return None
        index = int(constant(node.inputs[0]) is None)
        weight, data = float_weight(node.inputs[index]), required(node, 1 - index)
        if weight is None or data.shape is None or constant(data) is not None:
            return None
        if not (labels := _labels(node, [rank(value) or 0 for value in node.inputs])):
            return None
        axes = _Axes(labels[1 - index], labels[index], labels[2])
        sizes, summed = dict(zip(axes.weight, weight.shape, strict=True)), axes.among(True, True, False)
        is_plain = not (axes.among(True, False, False) or axes.among(False, True, False))
        is_plain &= all(len(set(side)) == len(side) for side in axes)  # no diagonal
        is_plain &= not axes.among(False, False, True)
        # An Einsum, unlike a MatMul, may broadcast along an axis that it sums.
        is_plain &= is_op(node, "MatMul") or all(data.shape[axes.data.index(label)] == sizes[label] for label in summed)
        columns = math.prod(sizes[label] for label in axes.among(False, True, True))
        if not is_plain or math.prod(sizes[label] for label in summed) < _SHORTEST_SUM or columns < 2:
            return None
        layer = Layer(
            str(node.name), node.op_type, Contraction(), {INPUT: str(data.name)}, weight.size, weight.size // columns
        )
        return cls(layer, (node,), axes, index)

    def write_inputs(self, writer: QdqWriter) -> None:
        """Its input is quantized with its weights, once it is laid out for the MatMul."""

    def write_weights(self, writer: QdqWriter) -> ir.Value:
        editor, name, axes = writer.editor, self.layer.name, self.axes
        batch, summed = axes.among(True, True, True), axes.among(True, True, False)
        rows, columns = axes.among(True, False, True), axes.among(False, True, True)
        weight = constant(self.node.inputs[self.weight_index])
        assert weight is not None
        weight = weight.transpose([axes.weight.index(label) for label in (*batch, *summed, *columns)])
        column_sizes = weight.shape[len(batch) + len(summed) :]
        weight = weight.reshape(*weight.shape[: len(batch)], -1, math.prod(column_sizes))

        leading = [*rows[:-1], *batch, *rows[-1:]]
        kept, one_row = [0] * len(leading), [] if rows else [1]
        data = _transpose(editor, name, required(self.node, 1 - self.weight_index), axes.data, [*leading, *summed])
        if len(summed) > 1 or one_row:
            data = editor.op(
                "Reshape", name, data, editor.integers(f"{name}_rows", [*kept, *one_row, weight.shape[-2]])
            )
        result = self._multiply(writer, data, weight)
        if len(columns) > 1 or one_row:
            result = editor.op("Reshape", name, result, editor.integers(f"{name}_columns", [*kept, *column_sizes]))
        result = _transpose(editor, name, result, [*leading, *columns], axes.result)
        editor.replace(self.result, result)
        return result

    def _multiply(self, writer: QdqWriter, data: ir.Value, weight: np.ndarray) -> ir.Value:
        """By weights [..., inputs, outputs]."""
        editor, name = writer.editor, self.layer.name
        format = writer.plan.at(name, WEIGHT).format
        if writer.plan.at(name, INPUT).format.is_scaled:
            data = writer.encode(data, self.layer, INPUT)
        absmax = np.abs(weight).max(axis=None if format.granularity == "tensor" else -2, keepdims=True)
        qparams = QParams.covering(format, -absmax, absmax)
        values, scale = qparams.quantize(weight), qparams.scale
        # DequantizeLinear takes scales along one axis, so those of batched weights are applied to the result.
        on_result = scale.size > 1 and weight.ndim > 2
        stored = Weight(values, 1, np.ones((), np.float32) if on_result else scale.squeeze())
        result = editor.succeed(self.node, "MatMul", data, stored.emit(editor, f"{name}_weight"))
        return editor.op("Mul", name, result, editor.constant(f"{name}_scales", scale)) if on_result else result


def _transpose(editor: Editor, name: str, value: ir.Value, labels: list[str], wanted: list[str]) -> ir.Value:
    return value if labels == wanted else editor.op("Transpose", name, value, perm=list(map(labels.index, wanted)))

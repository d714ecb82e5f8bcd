"""Convolutions along one axis whose results need not be rounded.

In models of sound, a result's range is far wider than its quiet parts, and rounding it loses more than rounding the
inputs and the weights does. It only pays where the next convolution reads those integers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import attribute, constant, is_op, operand, required
from narrowcast.backends.onnx.layers.conv import ConvLayer
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer
from narrowcast.backends.onnx.writers.qdq import QdqWriter
from narrowcast.backends.onnx.writers.windows import Windows, multiply_windows, swap_channels
from narrowcast.quantization.encoding import LEAST_ROW_SCALE
from narrowcast.quantization.layer import INPUT, OUTPUT, UNROUNDED_CONV
from narrowcast.quantization.layer_types.one_axis import OneAxisConv, OneAxisConvTranspose

# With fewer columns of weights or shorter sums, moving the data takes longer than the products do.
_FEWEST_COLUMNS = 32
_SHORTEST_SUM = 16


def is_along_one_axis(node: ir.Node, weight_shape: Sequence[int]) -> bool:
    """And of a kind that is worth writing as one MatMul."""
    if len(weight_shape) != 3 or attribute(node, "group", 1) > 1 or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return False
    first, second, taps = weight_shape
    if (second if is_op(node, "Conv") else first) % 2:  # weights that are bounded in pairs would pair across taps
        return False
    if is_op(node, "Conv"):
        return first >= _FEWEST_COLUMNS and second * taps >= _SHORTEST_SUM
    [stride] = attribute(node, "strides", [1])
    is_plain = list(attribute(node, "dilations", [1])) == [1] and not any(attribute(node, "output_padding", ()))
    is_plain &= "output_shape" not in node.attributes
    return is_plain and second * stride >= _FEWEST_COLUMNS and first >= _SHORTEST_SUM


class WindowedConvLayer(ConvLayer):
    """It can take a scale for each window, so that quiet sounds keep as many bits as loud ones. It is then a MatMul."""

    def _scales_rows(self, writer: QdqWriter) -> bool:
        return writer.plan.at(self.layer.name, INPUT).scales_rows

    def write_inputs(self, writer: QdqWriter) -> None:
        if not self._scales_rows(writer):
            super().write_inputs(writer)

    def write_weights(self, writer: QdqWriter) -> ir.Value:
        if not self._scales_rows(writer):
            return super().write_weights(writer)
        editor, node, name, encoding = writer.editor, self.node, self.layer.name, writer.calibrated.encoding(self.layer)
        windows = Windows.of(node, self.weight.shape[2])
        rows = swap_channels(editor, name, required(node, 0))
        if encoding.is_divided:
            rows = editor.op("Mul", f"{name}_smooth", rows, editor.constant(f"{name}_smoothing", 1 / encoding.divisor))
        scales = self._scales(writer, rows, windows)
        rows = editor.op("Div", f"{name}_by_row", windows.cut(editor, name, rows), scales)
        [rows] = writer.round_trips(f"{name}_rows", encoding.qparams, rows)
        old_bias = constant(operand(node, 2))
        values, scale, bias, *_ = writer.calibrated.linear_weights(self.layer, self.weight_tensor, old_bias)
        result = multiply_windows(editor, node, rows, values.swapaxes(0, 1), scale)
        result = editor.op("Mul", f"{name}_row_scale", result, scales)
        if bias.any():
            result = editor.op("Add", f"{name}_add", result, editor.constant(f"{name}_bias", bias))
        editor.replace(node.outputs[0], result := swap_channels(editor, name, result))
        return result if len(self.nodes) == 1 else self.result

    def _scales(self, writer: QdqWriter, rows: ir.Value, windows: Windows) -> ir.Value:
        """From each position's own, which spares a pass over the windows."""
        editor, name = writer.editor, f"{self.layer.name}_row_scale"
        last, least = editor.integers(name, [-1]), editor.constant(name, np.array(LEAST_ROW_SCALE, np.float32))
        low, high = (editor.op(op, name, rows, last) for op in ("ReduceMin", "ReduceMax"))
        absmax = editor.op("Max", name, editor.op("Neg", name, low), high)
        return editor.op("Max", name, editor.op("ReduceMax", name, windows.cut(editor, name, absmax), last), least)


def mark_float_results(layers: list[GraphLayer]) -> list[GraphLayer]:
    """Those convolutions, and the elementwise layers after them."""
    feeding: set[str] = set()
    """The tensors whose integers go on to a layer with weights."""
    for layer in (found.layer for found in reversed(layers)):
        if layer.type.linear or layer.activations.get(OUTPUT) in feeding:
            feeding.update(layer.activations[role] for role in layer.input_roles)
    marked, floats = [], set[str]()
    for found in layers:
        layer = found.layer
        if is_op(found.node, "Conv", "ConvTranspose"):
            fits = is_along_one_axis(found.node, found.weight.shape)
        else:
            fits = any(layer.activations[role] in floats for role in layer.input_roles)
        if fits and (result := layer.activations.get(OUTPUT)) and result not in feeding:
            floats.add(result)
            layer = replace(layer, gives_floats=True)
            if is_op(found.node, "Conv"):
                found = WindowedConvLayer(replace(layer, type=OneAxisConv()), found.nodes)
            else:
                found = replace(found, layer=replace(layer, type=OneAxisConvTranspose()) if layer.weights else layer)
        marked.append(found)
    return [_mark_unfit(found, feeding) for found in marked] if floats else marked


def _mark_unfit(found: GraphLayer, feeding: set[str]) -> GraphLayer:
    """Beside those, one that must round its result for no reader's sake would lose more than all of them."""
    layer = found.layer
    is_unfit = is_op(found.node, "Conv") and found.spatial_axes == 1 and not layer.gives_floats
    if is_unfit and layer.activations[OUTPUT] not in feeding:
        return replace(found, layer=replace(layer, traits=(layer.op, UNROUNDED_CONV)))
    return found

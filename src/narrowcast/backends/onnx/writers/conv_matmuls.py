"""Int8 convolutions along one axis as MatMuls, whose kernel gives floats where QLinearConv must round its result."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, attribute, is_op, operand
from narrowcast.backends.onnx.layers.one_axis import is_along_one_axis
from narrowcast.backends.onnx.weights import Weight
from narrowcast.backends.onnx.writers.qdq import quantized_activation
from narrowcast.backends.onnx.writers.windows import Windows, multiply_windows, swap_channels
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.layer import OUTPUT

_END = np.iinfo(np.int64).max


def convs_as_matmuls(model: ir.Model, calibrated: CalibratedPlan) -> None:
    editor = Editor(model)
    for node in editor.walk():
        if not is_op(node, "Conv", "ConvTranspose") or not quantized_activation(node.inputs[0]):
            continue
        if calibrated.plan.at(str(node.name), OUTPUT).format.is_scaled:
            continue
        weight, bias = Weight.read(node.inputs[1], int(is_op(node, "ConvTranspose"))), Weight.read(operand(node, 2), 0)
        if not weight or weight.values.dtype != np.int8 or not bias or not is_along_one_axis(node, weight.values.shape):
            continue
        name, shift = str(node.name), bias.values if bias.scale is None else np.asarray(bias.values * bias.scale, "f")
        if is_op(node, "ConvTranspose"):
            result = _spread(editor, node, weight, shift)
        else:
            windows, by_tap = Windows.of(node, weight.values.shape[2]), weight.values.transpose(2, 1, 0)
            result = _convolve(editor, node, windows, by_tap, weight.channel_scales, shift)
        editor.replace(node.outputs[0], swap_channels(editor, name, result))


def _convolve(
    editor: Editor, node: ir.Node, windows: Windows, by_tap: np.ndarray, scales: np.ndarray, bias: np.ndarray
) -> ir.Value:
    """The windows are cut from the integers, which are a quarter as much to copy."""
    name, (values, scale, zero_point) = str(node.name), quantized_activation(node.inputs[0]) or ()
    assert values is not None
    rows = windows.cut(editor, name, swap_channels(editor, name, values), zero_point)
    rows = editor.op("DequantizeLinear", f"{name}_dequantize", rows, scale, zero_point)
    product = multiply_windows(editor, node, rows, by_tap, scales)
    return editor.op("Add", f"{name}_add", product, editor.constant(f"{name}_bias", bias))


def _spread(editor: Editor, node: ir.Node, weight: Weight, bias: np.ndarray) -> ir.Value:
    """A ConvTranspose is a convolution in which each window gives `stride` positions of the result, side by side."""
    [stride], (before, after), name = attribute(node, "strides", [1]), attribute(node, "pads", [0, 0]), str(node.name)
    inputs, outputs, size = weight.values.shape
    taps, spare = -(size // -stride), -size % stride
    padded = np.pad(weight.values, ((0, 0), (0, 0), (0, spare))).reshape(inputs, outputs, taps, stride)
    by_tap = padded[:, :, ::-1].transpose(2, 0, 3, 1).reshape(taps, inputs, -1)
    windows = Windows([taps - 1] * 2, range(taps), 1)
    result = _convolve(editor, node, windows, by_tap, np.tile(weight.channel_scales, stride), np.tile(bias, stride))
    result = editor.op("Reshape", f"{name}_positions", result, editor.integers(f"{name}_shape", [0, -1, outputs]))
    bounds = (editor.integers(f"{name}_bounds", [bound]) for bound in (before, -(after + spare) or _END, 1))
    return editor.op("Slice", f"{name}_trim", result, *bounds) if before or after or spare else result

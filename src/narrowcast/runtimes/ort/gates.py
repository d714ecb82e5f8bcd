"""The parts of a gate that ONNX Runtime has no integer op for, written with ops that it has."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    MICROSOFT,
    Editor,
    constant,
    is_added,
    is_op,
    made_by,
    operand,
    private_producer,
    scalar,
    split_constant,
)
from narrowcast.backends.onnx.layers.gate import hard_sigmoid_line
from narrowcast.backends.onnx.writers.qdq import quantized_activation
from narrowcast.runtimes.ort.qoperator import weight_zero_point

_WEIGHT = 64  # the larger it is, the finer the steps of the bias


def fuse_integer_gates(model: ir.Model) -> None:
    """A HardSigmoid is a line that saturates, as rounding does. A scale for each channel is a 1x1 depthwise Conv."""
    editor = Editor(model)
    for quantize in editor.walk():
        if not is_op(quantize, "QuantizeLinear") or not is_added(quantize):
            continue
        value, step, zero_point = quantize.inputs[0], scalar(quantize.inputs[1]), constant(operand(quantize, 2))
        if not step or zero_point is None or zero_point.dtype != np.uint8:
            continue
        name, slope, offset = str(quantize.name), 1.0, 0.0
        if hard := private_producer(value, "HardSigmoid"):
            name, value, (slope, offset) = str(hard.name), hard.inputs[0], hard_sigmoid_line(hard)
            if zero_point or 255 * step > 1 + 1e-6 or slope <= 0 or offset <= 0:
                continue
        product = made_by(value, "Mul")
        value, gains = (product and is_added(product) and split_constant(product)) or (value, None)
        source = quantized_activation(value)
        if not source or (type_of := constant(source[2])) is None or type_of.dtype != np.uint8:
            continue
        result = editor.constant(f"{name}_scale", np.array(step / slope, np.float32)), quantize.inputs[2]
        if gains is not None and gains.ndim > 1 and gains.size == len(gains) > 1:
            scales = gains.ravel() / _WEIGHT
            bias = np.rint(offset / slope / (scales.astype(np.float64) * constant(source[1])))
            if np.abs(bias).max() > 2**30:
                continue
            filters = np.full((len(gains), 1, *gains.shape[1:]), _WEIGHT, np.int8)
            weights = editor.constant(f"{name}_weight", filters), editor.constant(f"{name}_weight_scale", scales)
            rest = weight_zero_point(editor, name), *result, editor.constant(f"{name}_bias", bias.astype(np.int32))
            fused = editor.op("QLinearConv", f"{name}_integer", *source, *weights, *rest, group=len(gains))
        elif hard and gains is None:
            parts = np.array(1, np.uint8), np.array(offset / slope, np.float32), np.array(0, np.uint8)
            added = [editor.constant(f"{name}_offset", part) for part in parts]
            fused = editor.op("QLinearAdd", f"{name}_integer", *source, *added, *result, domain=MICROSOFT)
        else:
            continue
        editor.replace(quantize.outputs[0], fused)

"""Folding a scale or a shift on each channel into the norm or the weights before it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    attributes_of,
    constant,
    is_last_axis,
    is_op,
    made_by,
    only_reader,
    operand,
    per_channel,
    rank,
    required,
    split_constant,
)
from narrowcast.backends.onnx.weights import Weight, matmul_bias

Affine = tuple[np.ndarray, np.ndarray]


def fold_scales(model: ir.Model) -> None:
    """Covers BatchNormalization, a norm's gain and bias, and what smoothing and equalization put before a layer."""
    editor = Editor(model)
    for node in editor.walk():
        if is_op(node, "Conv", "MatMul") or (is_op(node, "LayerNormalization") and _normalizes_last_axis(node)):
            _absorb(editor, node)


def repeat_norms(model: ir.Model) -> None:
    """Where a residual also reads a norm, give its scaled reader a norm of its own: one op, once the scales fold."""
    editor = Editor(model)
    for scale in editor.walk():
        norm = made_by(scale.inputs[0], "LayerNormalization") if is_op(scale, "Mul") and split_constant(scale) else None
        if norm and _normalizes_last_axis(norm) and len(norm.outputs) == 1 and not only_reader(norm.outputs[0], "Mul"):
            repeated = editor.op(norm.op_type, f"{norm.name}_repeated", *norm.inputs, **attributes_of(norm))
            scale.replace_input_with(0, repeated)


def _normalizes_last_axis(norm: ir.Node) -> bool:
    return is_last_axis(attribute(norm, "axis", -1), norm.inputs[0])


def _absorb(editor: Editor, node: ir.Node) -> None:
    is_matmul = is_op(node, "MatMul")
    weight = Weight.read(node.inputs[1], 1 if is_matmul else 0)
    if weight is None or (not is_op(node, "Conv") and weight.values.ndim != (2 if is_matmul else 1)):
        return
    if weight.has_one_scale:  # it has no place for a gain on each channel
        return
    result, bias = node.outputs[0], None
    add = matmul_bias(node, weight.channels) if is_matmul else None
    if add:
        result, bias = add[0].outputs[0], Weight(add[1], 0)
    elif operand(node, 2) is not None and (bias := Weight.read(node.inputs[2], 0)) is None:
        return
    trailing = weight.values.ndim - 2 if is_op(node, "Conv") else 0
    of_rank = weight.values.ndim if is_op(node, "Conv") else rank(node.outputs[0])

    # Follow the chain of affine ops. A positive scale also passes through a Relu, since Relu(x) * s is Relu(x * s).
    gain, shift = np.ones(weight.channels, np.float32), np.zeros(weight.channels, np.float32)
    end, last, relu, has_relu = result, result, False, False
    while reader := only_reader(end, "Mul", "Div", "Add", "Sub", "BatchNormalization", "Relu"):
        if is_op(reader, "Relu"):
            end, relu = reader.outputs[0], True
            continue
        step = _affine(reader, weight.channels, trailing, of_rank)
        if step is None or ((relu or weight.scale is not None) and (step[0] <= 0).any()):
            break
        if step[1].any() and (relu or (bias is not None and bias.scale is not None)):
            break
        gain, shift = gain * step[0], shift * step[0] + step[1]
        end, last, has_relu = reader.outputs[0], reader.outputs[0], relu
    if last is result:
        return

    node.replace_input_with(1, weight.times(gain).emit(editor, f"{node.name}_weight"))
    bias = bias.times(gain) if bias else None
    if shift.any():
        bias = Weight(shift + (bias.values if bias else 0), 0)
    folded = node.outputs[0]
    if bias and is_matmul:
        folded = editor.op("Add", f"{node.name}_add", folded, bias.emit(editor, f"{node.name}_bias"))
    elif bias:
        node.resize_inputs(3)
        node.replace_input_with(2, bias.emit(editor, f"{node.name}_bias"))
    editor.replace(last, editor.op("Relu", f"{node.name}_relu", folded) if has_relu else folded)


def _affine(node: ir.Node, channels: int, trailing: int, of_rank: int | None) -> Affine | None:
    """`node` as x * gain + shift, with one finite entry of each for every channel."""
    if is_op(node, "BatchNormalization"):
        gain, bias, mean, variance = (constant(required(node, index)) for index in range(1, 5))
        on_channels = of_rank == trailing + 2 and not attribute(node, "training_mode", 0)
        if gain is None or bias is None or mean is None or variance is None or not on_channels:
            return None
        gain = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return gain.astype(np.float32), (bias - mean * gain).astype(np.float32)
    parts = split_constant(node)
    vector = per_channel(parts[1], channels, trailing, of_rank) if parts else None
    if vector is None or not np.isfinite(vector).all() or (is_op(node, "Div") and not vector.all()):
        return None
    if is_op(node, "Add", "Sub"):
        return np.ones_like(vector), vector if is_op(node, "Add") else -vector
    return vector if is_op(node, "Mul") else 1 / vector, np.zeros_like(vector)

"""Giving a scale on a layer's input a place to fold into, in the blocks that language models are built from."""

from __future__ import annotations

import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    constant,
    is_last_axis,
    is_op,
    private_producer,
    split_constant,
)
from narrowcast.backends.onnx.weights import private_projection

# For each op, the operands that its result is proportional to, channel by channel.
_GAINS = {"Mul": (0, 1), "RMSNormalization": (1,), "SimplifiedLayerNormalization": (1,)}


def fold_gains(model: ir.Model) -> None:
    """Into the gain of an RMS norm or, through a gate's product, up to the MatMul that `fold_scales` then serves."""
    editor = Editor(model)
    for node in editor.walk():
        parts = split_constant(node) if is_op(node, "Mul") else None
        if not parts or parts[1].ndim != 1 or not (before := private_producer(parts[0], *_GAINS)):
            continue
        factors = parts[1]
        if before.outputs[0] is not parts[0] or not is_last_axis(attribute(before, "axis", -1), parts[0]):
            continue
        for index in _GAINS[before.op_type]:
            operand, name = before.inputs[index], f"{before.name}_gain"
            if (gain := constant(operand)) is not None and gain.shape == factors.shape and gain.dtype == factors.dtype:
                before.replace_input_with(index, editor.constant(name, gain * factors))
            elif _is_projection(operand, len(factors)):
                before.replace_input_with(index, editor.op("Mul", name, operand, editor.constant(name, factors)))
            else:
                continue
            editor.replace(node.outputs[0], parts[0])
            break


def _is_projection(value: ir.Value | None, channels: int) -> bool:
    _, weight = private_projection(value) or (None, None)
    return weight is not None and weight.values.ndim == 2 and weight.channels == channels

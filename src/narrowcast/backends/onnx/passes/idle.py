"""Taking out work that PyTorch's exporter leaves in models of sound and of images."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.editing import (
    Editor,
    attributes_of,
    constant,
    is_op,
    made_by,
    only_reader,
    operand,
    per_channel,
    rank,
    required,
    scalar,
    split_constant,
    trace_back,
)


def drop_open_masks(model: ir.Model) -> None:
    """Given no attention mask, transformers makes one that hides nothing, from `arange(length) >= 0`."""
    editor = Editor(model)
    adds = [node for node in editor.walk() if is_op(node, "Add") and _hides_nothing(node.inputs[1])]
    facts = infer_shapes(model) if adds else None
    for add in adds:
        if facts and (dims := facts.dims(add.inputs[0])) and dims == facts.dims(add.outputs[0]):
            with editor.inside(add.graph):
                editor.replace(add.outputs[0], required(add, 0))


def _hides_nothing(mask: ir.Value | None) -> bool:
    where = made_by(mask, "Where")
    test = made_by(trace_back(operand(where, 0), "Expand", "Unsqueeze"), "GreaterOrEqual")
    count = made_by(trace_back(operand(test, 0), "Unsqueeze"), "Range")
    numbers = operand(where, 1), operand(test, 1), operand(count, 0), operand(count, 2)
    return list(map(scalar, numbers)) == [0, 0, 0, 1]


def fold_instance_gains(model: ir.Model) -> None:
    """A GroupNorm with a group for each channel is exported as an InstanceNormalization, a Mul and an Add."""
    editor = Editor(model)
    for norm in editor.walk():
        if not is_op(norm, "InstanceNormalization") or not (axes := rank(norm.inputs[0])):
            continue
        gain, bias, end = constant(norm.inputs[1]), constant(norm.inputs[2]), norm.outputs[0]
        if gain is None or bias is None:
            continue
        while (step := only_reader(end, "Mul", "Add")) and (parts := split_constant(step)):
            if (vector := per_channel(parts[1], len(gain), axes - 2, axes)) is None or not np.isfinite(vector).all():
                break
            gain, bias = (gain * vector, bias * vector) if is_op(step, "Mul") else (gain, bias + vector)
            end = step.outputs[0]
        if end is not norm.outputs[0]:
            weights = editor.constant(f"{norm.name}_gain", gain), editor.constant(f"{norm.name}_bias", bias)
            editor.take_over(end, editor.succeed(norm, norm.op_type, norm.inputs[0], *weights, **attributes_of(norm)))

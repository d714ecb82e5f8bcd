"""A 1x1 convolution of a Concat is the sum of one on each part. Nothing is then copied, and upsampling can wait."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    attributes_of,
    axis_size,
    constant,
    is_op,
    operand,
    private_producer,
    required_constant,
)
from narrowcast.backends.onnx.passes.joins import picks_values


def split_concats(model: ir.Model) -> None:
    """Only in float, as an integer kernel would round each part's sum."""
    editor = Editor(model)
    for concat in editor.walk():
        if not is_op(concat, "Concat") or attribute(concat, "axis") != 1 or concat.outputs[0].is_graph_output():
            continue
        widths = [width for value in concat.inputs if (width := axis_size(value, 1))]
        readers = concat.outputs[0].consumers()
        if len(widths) < len(concat.inputs) or not all(r.graph is concat.graph and _is_pointwise(r) for r in readers):
            continue
        resizes = [_upsampling(value) for value in concat.inputs]
        for conv in readers:
            name, total = str(conv.name), None
            weights = np.split(required_constant(conv, 1), np.cumsum(widths)[:-1], axis=1)
            for value, resize, weight in zip(concat.inputs, resizes, weights, strict=True):
                bias = () if total else conv.inputs[2:]
                source, part = resize.inputs[0] if resize else value, editor.constant(f"{name}_weight", weight)
                result = editor.op("Conv", f"{name}_part", source, part, *bias, **attributes_of(conv))
                if resize:
                    result = editor.op("Resize", f"{name}_resize", result, *resize.inputs[1:], **attributes_of(resize))
                total = editor.op("Add", f"{name}_sum", total, result) if total else result
            assert total is not None
            editor.replace(conv.outputs[0], total)


def _is_pointwise(conv: ir.Node) -> bool:
    weight = constant(operand(conv, 1)) if is_op(conv, "Conv") else None
    if weight is None or attribute(conv, "group", 1) != 1 or any(attribute(conv, "pads", ())):
        return False
    return {*weight.shape[2:], *attribute(conv, "strides", ())} == {1}


def _upsampling(value: ir.Value | None) -> ir.Node | None:
    """The Resize that makes `value` by repeating positions, whatever the number of channels."""
    resize = private_producer(value, "Resize")
    scales = constant(operand(resize, 2))
    if resize is None or scales is None or not picks_values(resize) or attribute(resize, "axes"):
        return None
    return resize if scales.size > 2 and (scales[:2] == 1).all() and (scales >= 1).all() else None

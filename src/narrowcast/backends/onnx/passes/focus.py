"""YOLO's Focus stem, which deals each 2x2 patch of pixels into channels and then convolves, as one convolution."""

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
    made_by,
    operand,
    private_producer,
)


def fuse_focus(model: ir.Model) -> None:
    """Only in float: an integer kernel is faster on the many channels than on the few."""
    editor = Editor(model)
    for conv in editor.walk():
        concat = private_producer(conv.inputs[0], "Concat") if is_op(conv, "Conv") else None
        weight = constant(operand(conv, 1))
        if not concat or attribute(concat, "axis") != 1 or weight is None or weight.ndim != 4:
            continue
        plain = attribute(conv, "group", 1) == 1 and attribute(conv, "auto_pad", "NOTSET") == "NOTSET"
        phases = [phase for value in concat.inputs if (phase := _phase(value))]
        if not plain or max(attribute(conv, "dilations", [1])) > 1 or len(phases) < len(concat.inputs):
            continue
        if len(images := {image for image, _, _ in phases}) > 1:
            continue
        parts = np.split(weight, len(phases), axis=1)
        fused = np.zeros((*parts[0].shape[:2], 2 * weight.shape[2], 2 * weight.shape[3]), weight.dtype)
        for (_, row, column), part in zip(phases, parts, strict=True):
            fused[:, :, row::2, column::2] += part
        doubled = {
            name: [2 * size for size in attribute(conv, name, default)]
            for name, default in (("strides", [1, 1]), ("pads", [0] * 4), ("kernel_shape", weight.shape[2:]))
        }
        inputs = images.pop(), editor.constant(f"{conv.name}_weight", fused), *conv.inputs[2:]
        editor.replace(conv.outputs[0], editor.succeed(conv, "Conv", *inputs, **attributes_of(conv) | doubled))


def _phase(value: ir.Value | None) -> tuple[ir.Value, int, int] | None:
    """The image, row and column, if `value` is image[:, :, row::2, column::2] and the image's sizes are even."""
    starts: dict[int, int] = {}
    while len(starts) < 2 and (node := made_by(value, "Slice")):
        value = node.inputs[0]
        bounds = [array for index in range(1, 5) if (array := constant(operand(node, index))) is not None]
        if len(bounds) < 4:
            return None
        for start, end, axis, step in zip(*bounds, strict=True):
            size = axis_size(value, int(axis))
            if axis % 4 in starts or step != 2 or start not in (0, 1) or not size or size % 2 or end < size:
                return None
            starts[int(axis % 4)] = int(start)
    return (value, starts[2], starts[3]) if value is not None and starts.keys() == {2, 3} else None

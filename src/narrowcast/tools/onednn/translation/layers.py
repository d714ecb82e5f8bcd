"""Convolutions, pools, interpolation and normalizations."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from narrowcast.tools.onednn.translation.arithmetic import Rule
from narrowcast.tools.onednn.translation.builder import Builder
from narrowcast.tools.onednn.windows import channel_axis, spatial, weight_order, windows


def _pad_or_crop(b: Builder, x: ir.Value, pads: Sequence[int], fill: float = 0.0) -> ir.Value:
    """Pads the spatial axes, and crops them where a pad is negative. All the starts come before the ends."""
    count = len(pads) // 2
    if max(pads) > 0:
        added = [max(pad, 0) for pad in pads]
        x = b("Pad", x, [0, 0, *added[:count], 0, 0, *added[count:]], fill)
    if min(pads) < 0:
        starts, ends = [max(-pad, 0) for pad in pads[:count]], [min(pad, 0) or 2**31 - 1 for pad in pads[count:]]
        x = b("Slice", x, starts, ends, list(range(2, 2 + count)))
    return x


def _convolution(b: Builder) -> list[ir.Value]:
    (x, w, *bias), found = b.operands(), windows(b.case, b.op)
    x, w = b.channels_first(x), b.transpose(w, weight_order(b.op, len(b.shape(1))))
    pads = [*found.before, *found.after]
    attributes = {
        "kernel_shape": list(found.kernel),
        "strides": list(found.strides),
        "dilations": list(found.dilations),
        "group": b.op.attrs["groups"],
        "pads": [max(pad, 0) for pad in pads],
    }
    if b.op.kind == "Convolution":
        y = b("Conv", _pad_or_crop(b, x, [min(pad, 0) for pad in pads]), w, *bias, **attributes)
    elif min(pads) >= 0:
        y = b("ConvTranspose", x, w, *bias, **attributes)
    else:
        y = _pad_or_crop(b, b("ConvTranspose", x, w, **attributes), [max(-pad, 0) for pad in pads])
        y = b("Add", y, b.on_axis(bias[0], 1)) if bias else y
    return [b.channels_back(y)]


def _pool(b: Builder) -> list[ir.Value]:
    x, found = b.channels_first(b.operand(0)), windows(b.case, b.op)
    pads = [*found.before, *found.after]
    # ONNX Runtime takes no pad as large as the kernel.
    inside = [pad if 0 <= pad < size else 0 for pad, size in zip(pads, found.kernel * 2, strict=True)]
    outside = [pad - own for pad, own in zip(pads, inside, strict=True)]
    attributes = {"kernel_shape": list(found.kernel), "strides": list(found.strides), "pads": inside}
    if b.op.kind == "MaxPool":
        y = b("MaxPool", _pad_or_crop(b, x, outside, -math.inf), dilations=list(found.dilations), **attributes)
    else:
        y = b("AveragePool", _pad_or_crop(b, x, outside), count_include_pad=1 - b.op.attrs["exclude_pad"], **attributes)
    return [b.channels_back(y)]


def _interpolate(b: Builder) -> list[ir.Value]:
    x, shape = b.channels_first(b.operand(0)), b.shape()
    old, new = spatial(b.op, shape), spatial(b.op, b.case.shape(b.op.outputs[0]))
    sizes = [shape[0], shape[channel_axis(b.op, len(shape))], *new]
    if b.op.attrs["mode"] != "nearest":
        return [b.channels_back(b("Resize", x, None, None, sizes, mode="linear"))]
    # Twice the distance of each result from the input's edge, times the new size.
    centres = [np.arange(1, 2 * after, 2) * before for before, after in zip(old, new, strict=True)]
    if all((centre % (2 * len(centre))).all() for centre in centres):
        return [b.channels_back(b("Resize", x, None, None, sizes, mode="nearest", nearest_mode="round_prefer_ceil"))]
    # Resize finds positions in floats, so it could take either side of one that lies halfway.
    for axis, centre in enumerate(centres, 2):
        x = b("Gather", x, centre // (2 * len(centre)), axis=axis)
    return [b.channels_back(x)]


def _moments(b: Builder, x: ir.Value, axes: list[int]) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The standardized input, its mean and its variance."""
    mean = b("ReduceMean", x, axes)
    centred = b("Sub", x, mean)
    variance = b("ReduceMean", b("Mul", centred, centred), axes)
    return b("Div", centred, b("Sqrt", b("Add", variance, b.op.attrs["epsilon"]))), mean, variance


def _affine(b: Builder, x: ir.Value, parameters: Sequence[ir.Value]) -> ir.Value:
    for onnx_op, parameter in zip(("Mul", "Add"), parameters, strict=False):
        x = b(onnx_op, x, parameter)
    return x


def _as_outputs(b: Builder, statistics: Sequence[ir.Value]) -> list[ir.Value]:
    return [b.reshape(value, b.case.shape(tensor)) for value, tensor in zip(statistics, b.op.outputs[1:], strict=False)]


def _layer_norm(b: Builder) -> list[ir.Value]:
    (x, *parameters), attrs, shape = b.operands(), b.op.attrs, b.shape()
    first = attrs["begin_norm_axis"] % len(shape)
    axes = list(range(first, len(shape)))
    parameters = [b.reshape(p, shape[first:]) if len(axes) > 1 else p for p in parameters]
    if b.op.kind == "RMSNorm":
        root = b("Sqrt", b("Add", b("ReduceMean", b("Mul", x, x), axes), attrs["epsilon"]))
        return [_affine(b, b("Div", x, root), parameters)]
    parameters = (attrs["use_affine"] and parameters) or [b.constant(np.ones(shape[first:], np.float32))]
    y = b("LayerNormalization", x, *parameters, axis=first, epsilon=attrs["epsilon"])
    return [y, *(_as_outputs(b, _moments(b, x, axes)[1:]) if len(b.op.outputs) > 1 else ())]


def _group_norm(b: Builder) -> list[ir.Value]:
    (x, *parameters), attrs, shape = b.operands(), b.op.attrs, b.shape()
    groups = b.reshape(b.channels_first(x), [shape[0], attrs["groups"], math.prod(shape[1:]) // attrs["groups"]])
    ones = np.ones(attrs["groups"], np.float32)
    y = b("InstanceNormalization", groups, ones, 0 * ones, epsilon=attrs["epsilon"])
    y = b.reshape(y, [shape[0], shape[channel_axis(b.op, len(shape))], *spatial(b.op, shape)])
    y = _affine(b, y, [b.on_axis(parameter, 1) for parameter in parameters if attrs["use_affine"]])
    return [b.channels_back(y), *(_as_outputs(b, _moments(b, groups, [2])[1:]) if len(b.op.outputs) > 1 else ())]


def _batch_norm(b: Builder) -> list[ir.Value]:
    x, *parameters = b.operands()
    return [b.channels_back(b("BatchNormalization", b.channels_first(x), *parameters, epsilon=b.op.attrs["epsilon"]))]


def _batch_norm_training(b: Builder) -> list[ir.Value]:
    (x, *vectors), rank, momentum = b.operands(), len(b.shape()), b.op.attrs["momentum"]
    channel = channel_axis(b.op, rank)
    y, *moments = _moments(b, x, [axis for axis in range(rank) if axis != channel])
    moments = _as_outputs(b, moments)
    running = [
        b("Add", b("Mul", old, momentum), b("Mul", new, 1 - momentum))
        for old, new in zip(vectors[:2], moments, strict=True)
    ]
    return [_affine(b, y, [b.on_axis(vector, channel) for vector in vectors[2:]]), *running, *moments]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Convolution", "ConvTranspose"), _convolution),
    **dict.fromkeys(("MaxPool", "AvgPool"), _pool),
    **dict.fromkeys(("LayerNorm", "RMSNorm"), _layer_norm),
    "Interpolate": _interpolate,
    "GroupNorm": _group_norm,
    "BatchNormInference": _batch_norm,
    "BatchNormForwardTraining": _batch_norm_training,
}

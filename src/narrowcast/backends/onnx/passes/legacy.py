"""Ops from old opsets that ONNX's converter refuses or gets wrong, and how opset 20 spells what they do."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from narrowcast.backends.onnx.editing import Editor, attribute, constant, is_op, required

_END = np.iinfo(np.int64).max


def is_legacy(node: ir.Node, opset: int) -> bool:
    if is_op(node, "Resize"):
        scales = constant(node.inputs[1]) if opset == 10 else np.ones(1)
        return attribute(node, "mode", "nearest") == "nearest" and (scales is None or bool((scales < 1).any()))
    if is_op(node, "BatchNormalization"):
        return not attribute(node, "spatial", 1) and len(node.outputs) == 1
    return is_op(node, *_SPELLINGS) and opset < (13 if is_op(node, "MeanVarianceNormalization") else 10)


def respell(editor: Editor, node: ir.Node) -> None:
    editor.replace(node.outputs[0], _SPELLINGS[node.op_type](editor, node))


def _apply(editor: Editor, node: ir.Node, op: str, value: ir.Value, numbers: ArrayLike) -> ir.Value:
    fixed = editor.constant(f"{node.name}_setting", np.asarray(numbers, (value.dtype or ir.DataType.FLOAT).numpy()))
    result = editor.op(op, f"{node.name}_{op.lower()}", value, fixed)
    result.type = value.type
    return result


def _affine(editor: Editor, node: ir.Node) -> ir.Value:
    if is_op(node, "Affine"):
        gain, shift = attribute(node, "alpha", 1), attribute(node, "beta", 0)
    else:
        gain, shift = attribute(node, "scale", 1), np.reshape(attribute(node, "bias"), (-1, 1, 1))
    return _apply(editor, node, "Add", _apply(editor, node, "Mul", required(node, 0), gain), shift)


def _scaled_activation(editor: Editor, node: ir.Node) -> ir.Value:
    inner = _apply(editor, node, "Mul", required(node, 0), attribute(node, "beta", 1))
    curve = editor.succeed(node, "Tanh" if is_op(node, "ScaledTanh") else "Softplus", inner)
    curve.type = inner.type
    return _apply(editor, node, "Mul", curve, attribute(node, "alpha", 1))


def _crop(editor: Editor, node: ir.Node) -> ir.Value:
    (left, top, right, bottom), size = attribute(node, "border"), attribute(node, "scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or _END, -right or _END]
    bounds = [editor.integers(f"{node.name}_bounds", values) for values in ([top, left], ends, [2, 3])]
    return editor.succeed(node, "Slice", node.inputs[0], *bounds)


def _standardize(editor: Editor, node: ir.Node) -> ir.Value:
    data = node.inputs[0]
    axes = attribute(node, "axes", [0, 1, 2, 3] if attribute(node, "across_channels") else [0, 2, 3])
    if attribute(node, "normalize_variance", 1):
        return editor.succeed(node, node.op_type, data, axes=axes)
    mean = editor.op("ReduceMean", f"{node.name}_mean", data, editor.integers(f"{node.name}_axes", axes))
    return editor.succeed(node, "Sub", data, mean)


def _normalize_each_position(editor: Editor, node: ir.Node) -> ir.Value:
    name, (data, gain, bias, mean) = str(node.name), node.inputs[:4]
    variance = _apply(editor, node, "Add", required(node, 4), attribute(node, "epsilon", 1e-5))
    deviation = editor.op("Sqrt", name, variance)
    scaled = editor.op("Mul", name, editor.op("Sub", name, data, mean), editor.op("Div", name, gain, deviation))
    return editor.succeed(node, "Add", scaled, bias)


def _nearest(editor: Editor, node: ir.Node) -> ir.Value:
    """Opset 10 rounds a position upward on an axis that shrinks, and downward on one that grows."""
    name, scales, mode = str(node.name), required(node, 1), {"coordinate_transformation_mode": "asymmetric"}
    smaller, larger = (_apply(editor, node, op, scales, 1) for op in ("Min", "Max"))
    shrunk = editor.op("Resize", f"{name}_shrink", node.inputs[0], None, smaller, nearest_mode="ceil", **mode)
    return editor.succeed(node, "Resize", shrunk, None, larger, nearest_mode="floor", **mode)


_SPELLINGS: dict[str, Callable[[Editor, ir.Node], ir.Value]] = {
    "Affine": _affine,
    "ImageScaler": _affine,
    "Scale": lambda editor, node: _apply(editor, node, "Mul", required(node, 0), attribute(node, "scale", 1)),
    "ScaledTanh": _scaled_activation,
    "ParametricSoftplus": _scaled_activation,
    "Crop": _crop,
    "DynamicSlice": lambda editor, node: editor.succeed(node, "Slice", *node.inputs),
    "MeanVarianceNormalization": _standardize,
    "BatchNormalization": _normalize_each_position,
    "Resize": _nearest,
}

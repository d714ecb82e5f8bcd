"""Rewrites that turn spelled-out GELU and LayerNorm into the single ops that runtimes have kernels for."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    constant,
    is_op,
    made_by,
    operand,
    rank,
    required,
    scalar,
    split_constant,
)

_POINTS = np.concatenate([np.linspace(-6, 6, 97), [-1e3, -30, 30, 1e3]])
_erf = np.vectorize(math.erf)
_POINTWISE: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power,
    "Tanh": np.tanh, "Erf": _erf,
}  # fmt: skip
_GELUS = {
    "none": _POINTS / 2 * (1 + _erf(_POINTS / math.sqrt(2))),
    "tanh": _POINTS / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))),
}


def fuse_gelu(model: ir.Model) -> None:
    """Exporters spell GELU in many orders, so a chain of scalar arithmetic is known by the curve that it draws."""
    editor = Editor(model)
    curves: dict[ir.Value, tuple[ir.Value, np.ndarray]] = {}
    for node in editor.walk():
        if not is_op(node, *_POINTWISE) or node.outputs[0].dtype != ir.DataType.FLOAT:
            continue
        roots, arguments = set(), list[np.ndarray | float]()
        for value in filter(None, node.inputs):
            if (number := scalar(value)) is not None:
                arguments.append(number)
            else:
                root, curve = curves.get(value, (value, _POINTS))
                roots.add(root)
                arguments.append(curve)
        if len(roots) != 1 or rank(root := roots.pop()) != rank(node.outputs[0]):
            continue
        with np.errstate(all="ignore"):
            curve = _POINTWISE[node.op_type](*arguments)
        match = next((kind for kind, gelu in _GELUS.items() if np.allclose(curve, gelu, rtol=2e-7, atol=2e-7)), None)
        if match:
            editor.replace(node.outputs[0], editor.op("Gelu", f"{node.name}_gelu", root, approximate=match))
        else:
            curves[node.outputs[0]] = root, curve


def fuse_layer_norm(model: ir.Model) -> None:
    """(x - mean) / sqrt(variance + epsilon) over the last axis. `fold_scales` then takes in the gain and the bias."""
    editor = Editor(model)
    for divide in editor.walk():
        if not is_op(divide, "Div") or not (centre := made_by(divide.inputs[0], "Sub")):
            continue
        data, centred = required(centre, 0), centre.outputs[0]
        root = made_by(divide.inputs[1], "Sqrt")
        parts = split_constant(made_by(operand(root, 0), "Add"))
        if not parts or parts[1].size != 1 or parts[1].ndim > 1 or _last_axis_mean_of(centre.inputs[1]) is not data:
            continue
        square = made_by(_last_axis_mean_of(parts[0]), "Pow", "Mul")
        if not square or square.inputs[0] is not centred or data.dtype != ir.DataType.FLOAT:
            continue
        squares = scalar(square.inputs[1]) == 2 if is_op(square, "Pow") else square.inputs[1] is centred
        width = data.shape[-1] if data.shape else None
        if squares and isinstance(width, int):
            gain = editor.constant(f"{divide.name}_gain", np.ones(width, np.float32))
            norm = editor.op("LayerNormalization", f"{divide.name}_norm", data, gain, axis=-1, epsilon=parts[1].item())
            editor.replace(divide.outputs[0], norm)


def _last_axis_mean_of(value: ir.Value | None) -> ir.Value | None:
    mean = made_by(value, "ReduceMean")
    axes = constant(operand(mean, 1))
    if mean is None or axes is None or not attribute(mean, "keepdims", 1):
        return None
    return mean.inputs[0] if axes.tolist() in ([-1], [(rank(mean.inputs[0]) or 0) - 1]) else None

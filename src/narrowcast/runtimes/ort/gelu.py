"""GELU as SiLU, for which ONNX Runtime has the cheaper kernel."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import MICROSOFT, Editor, constant, is_added, is_op, only_reader
from narrowcast.backends.onnx.weights import private_projection

# x * sigmoid(slope * x) has the least squared distance from GELU at this slope. It is off by 0.015 at most.
_SLOPE = np.array(1.78, np.float32)


def approximate_gelu(model: ir.Model) -> None:
    """SiLU(slope * x) / slope, between two layers that take in the two factors: the kernel is slower with its own.

    A GELU whose result is not quantized stays exact, so a layer that falls back to float is rid of this error too.
    """
    editor = Editor(model)
    for node in editor.walk():
        if not is_op(node, "Gelu") or not private_projection(node.inputs[0]):
            continue
        if not (steps := _encoding_steps(node.outputs[0])):
            continue
        steeper = editor.op("Mul", f"{node.name}_steepen", node.inputs[0], editor.constant(f"{node.name}_by", _SLOPE))
        editor.replace(node.outputs[0], editor.succeed(node, "QuickGelu", steeper, domain=MICROSOFT, alpha=1.0))
        for step, array in steps:
            step.replace_input_with(1, editor.constant(f"{step.name}_by", np.asarray(array * _SLOPE)))


def _encoding_steps(value: ir.Value) -> list[tuple[ir.Node, np.ndarray]]:
    """The centring and the rounding that `value` alone goes to, after any smoothing, with their shift and scale."""
    steps = []
    while (step := only_reader(value, "Mul", "Add", "QuantizeLinear")) and is_added(step):
        if (array := constant(step.inputs[1])) is None:
            break
        if not is_op(step, "Mul"):
            steps.append((step, array))
        if is_op(step, "QuantizeLinear"):
            return steps
        value = step.outputs[0]
    return []

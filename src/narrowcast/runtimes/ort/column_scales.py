"""An int8 MatMul's scales, taken out of its kernel.

Given a scale for each column, the kernel makes a new copy of them all on each call, which its other threads must then
fetch. With one row, that can take a quarter of its time, and a Mul takes far less.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, constant, is_added, operand

_SCALE, _BIAS = 2, 4


def scale_columns_apart(model: ir.Model) -> None:
    editor = Editor(model)
    for node in editor.walk():
        if node.op_type != "DynamicQuantizeMatMul" or not is_added(node):
            continue
        name, by_column, bias = f"{node.name}_columns", node.inputs[_SCALE], constant(operand(node, _BIAS))
        if (scales := constant(by_column)) is None or scales.size == 1:
            continue
        if bias is not None:
            with np.errstate(all="ignore"):
                if not np.isfinite(unscaled := bias / scales).all():
                    continue
            node.replace_input_with(_BIAS, editor.constant(f"{name}_bias", unscaled))
        node.replace_input_with(_SCALE, editor.constant(f"{name}_one", np.ones((), np.float32)))
        scaled = editor.node("Mul", name, [node.outputs[0], by_column], 1)
        editor.replace(node.outputs[0], scaled.outputs[0], keep=[scaled])

"""Keeping a stage on integer kernels, for a runtime that chooses them by what else the file holds."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, is_op

_EIGHT_BITS = (ir.DataType.UINT8, ir.DataType.INT8)


def quantizes(model: ir.Model) -> bool:
    return any(is_op(node, "QuantizeLinear") and node.outputs[0].dtype in _EIGHT_BITS for node in model.graph)


def requantize_input(stage: ir.Model) -> None:
    """Quantizes one 8-bit input again, to the same values, if the stage quantizes nothing else.

    OpenVINO takes a file without a QuantizeLinear for a float model with compressed weights. It then multiplies in
    float or, with VNNI, rounds the activations a second time with scales of its own.
    """
    if quantizes(stage):
        return
    for value in stage.graph.inputs:
        readers = [node for node in value.consumers() if is_op(node, "DequantizeLinear") and node.inputs[0] is value]
        if readers and value.dtype is not None and value.dtype in _EIGHT_BITS:
            editor = Editor(stage)
            floats = editor.op("Cast", f"{value.name}_floats", value, to=int(ir.DataType.FLOAT))
            scale = editor.constant(f"{value.name}_unit", np.ones((), np.float32))
            zero_point = editor.constant(f"{value.name}_zero", np.zeros((), value.dtype.numpy()))
            again = editor.op("QuantizeLinear", f"{value.name}_again", floats, scale, zero_point)
            for reader in readers:
                reader.replace_input_with(0, again)
            stage.graph.sort()
            return

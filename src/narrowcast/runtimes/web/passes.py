"""The passes that make a file for onnxruntime-web."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, is_added, is_op, made_by
from narrowcast.backends.onnx.weights import Weight
from narrowcast.backends.onnx.writers.groups import first_columns
from narrowcast.formats.dtypes import from_bytes, to_bytes
from narrowcast.quantization.passes import Pass, has_groups
from narrowcast.runtimes.ort.passes import CPU_PASSES


def expand_groups_on_load(model: ir.Model) -> None:
    """MatMulNBits would expand its weights on each call. These ops the runtime folds, and the download stays small."""
    editor = Editor(model)
    for node in editor.walk():
        dequantize = made_by(node.inputs[1], "DequantizeLinear") if is_op(node, "MatMul") else None
        weight = Weight.read(node.inputs[1], 1) if dequantize and is_added(dequantize) else None
        if weight is None or not weight.block or weight.scale is None:
            continue
        name = f"{node.name}_weight"
        groups = editor.constant(f"{name}_groups", np.arange(len(weight.values), dtype=np.int32) // weight.block)
        values = _in_f32(editor, name, weight.values)
        if weight.zero_point is not None:
            zero_points = editor.op("Gather", name, _in_f32(editor, f"{name}_zero_point", weight.zero_point), groups)
            values = editor.op("Sub", name, values, zero_points)
        scales = editor.op("Gather", name, editor.constant(f"{name}_scale", weight.scale), groups)
        node.replace_input_with(1, editor.op("Mul", name, values, scales))


def _in_f32(editor: Editor, name: str, matrix: np.ndarray) -> ir.Value:
    """The build cannot cast from four bits, so each byte looks its two values up."""
    if matrix.dtype not in (ml_dtypes.int4, ml_dtypes.uint4):
        return editor.op("Cast", name, editor.constant(name, matrix), to=ir.DataType.FLOAT)
    pairs = from_bytes(np.arange(256, dtype=np.uint8), matrix.dtype, (256, 2)).astype(np.float32)
    packed = to_bytes(np.pad(matrix, ((0, 0), (0, matrix.shape[1] % 2)))).reshape(len(matrix), -1)
    indices = editor.op("Cast", name, editor.constant(name, packed), to=ir.DataType.INT32)
    unpacked = editor.op("Gather", name, editor.constant(f"{name}_pairs", pairs), indices)
    return first_columns(editor, editor.op("Flatten", name, unpacked), matrix.shape[1])


_PACKING = [step.name for step in CPU_PASSES].index("pack_weights")
WEB_PASSES = (
    *CPU_PASSES[:_PACKING],
    Pass("expand_groups_on_load", expand_groups_on_load).when(has_groups),
    *CPU_PASSES[_PACKING:],
)

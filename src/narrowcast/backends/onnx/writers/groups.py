"""What layers with weights in groups need besides those weights."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, attribute, constant, is_op, made_by, operand, required
from narrowcast.backends.onnx.writers.simulated import Simulator
from narrowcast.formats.format import Format
from narrowcast.formats.groups import LEAST_MX_EXPONENT, mx_headroom
from narrowcast.quantization.plan import Plan

_MX_DTYPES = (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)


def opset_for(plan: Plan) -> int:
    """e8m0 scales need 24. Groups, 16-bit integers and fp8 without a zero point need 21."""
    formats = {choice.format for _, choice in plan.choices if choice.format.is_scaled}
    return max((24 if f.is_mx else 21 for f in formats if not f.is_byte_integer), default=0)


def simulate_mx(editor: Editor, value: ir.Value, width: int, format: Format) -> ir.Value:
    """Round an activation in blocks along its last axis, with scales found on each call. No CPU kernel does that."""
    name, size, simulator = f"{value.name}_blocks", format.group_size(width), Simulator(editor)
    last = editor.integers(f"{name}_axis", [-1])
    padded = editor.op("Pad", name, value, editor.integers(f"{name}_pads", [0, -width % size]), None, last)
    blocks = editor.op("Reshape", name, padded, editor.integers(f"{name}_shape", [-1, size]))
    absmax = editor.op("ReduceMax", name, editor.op("Abs", name, blocks), last)
    headroom = mx_headroom(format)
    power = simulator.power_below(absmax, LEAST_MX_EXPONENT + headroom)
    scale = editor.op("Mul", name, power, editor.constant(f"{name}_headroom", np.array(2.0**-headroom, np.float32)))
    quantized = simulator.rounded(editor.op("Div", name, blocks, scale), format.code_type)
    dequantized = editor.op("Mul", name, quantized, scale)
    rounded = editor.op("Reshape", name, dequantized, editor.op("Shape", name, padded), allowzero=1)
    bounds = editor.integers(f"{name}_start", [0]), editor.integers(f"{name}_end", [width])
    return editor.op("Slice", name, rounded, *bounds, last)


def expand_mx_on_load(model: ir.Model) -> None:
    """ONNX Runtime cannot read fp4, and would expand fp8 on each call. These ops it folds, and the file stays small."""
    editor, fp4 = Editor(model), ml_dtypes.float4_e2m1fn
    for node in editor.walk():
        quantized = constant(node.inputs[0]) if is_op(node, "DequantizeLinear") else None
        if quantized is None or quantized.dtype not in _MX_DTYPES or not made_by(node.inputs[1], "Cast"):
            continue
        size = attribute(node, "block_size")
        if not size or operand(node, 2) or required(node, 1).dtype not in (None, ir.DataType.FLOAT):
            continue
        name, axis = str(node.name), attribute(node, "axis", 1)
        if quantized.dtype == fp4:
            stored = editor.constant(name, quantized.view(ml_dtypes.uint4))
            indices = editor.op("Cast", name, stored, to=ir.DataType.INT32)
            table = editor.constant(f"{name}_values", np.arange(16, dtype=np.uint8).view(fp4).astype(np.float32))
            values = editor.op("Gather", name, table, indices)
        else:
            values = editor.op("Cast", name, node.inputs[0], to=ir.DataType.FLOAT)
        groups = editor.constant(f"{name}_groups", np.arange(quantized.shape[axis], dtype=np.int32) // size)
        scales = editor.op("Gather", name, node.inputs[1], groups, axis=axis)
        editor.replace(node.outputs[0], editor.op("Mul", name, values, scales))


def first_columns(editor: Editor, value: ir.Value, count: int) -> ir.Value:
    name = f"{value.name}_trimmed"
    return editor.op("Slice", name, value, *(editor.integers(name, [bound]) for bound in (0, count, -1)))

"""Weight-only layers: float weights to codes in groups, with the input left in float."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor
from narrowcast.backends.onnx.weights import Weight
from narrowcast.backends.onnx.writers.simulated import Simulator
from narrowcast.formats.format import Format
from narrowcast.formats.gptq import ErrorFeedback
from narrowcast.formats.groups import LEAST_MX_EXPONENT, GroupQParams, clip_shares, mx_headroom
from narrowcast.formats.integer import cast_to_format
from narrowcast.quantization.encoding import awq_divisor, input_energy
from narrowcast.quantization.plan import AWQ, CLIP, CORRECT_BIAS, GPTQ, Choice, Plan
from narrowcast.quantization.statistics import TensorStatistics
from narrowcast.quantization.weights import WeightTensor


def opset_for(plan: Plan) -> int:
    """e8m0 scales need 24. Groups, 16-bit codes and fp8 without a zero point need 21."""
    formats = {choice.format for _, choice in plan.choices if choice.format.is_scaled}
    return max((24 if f.is_mx else 21 for f in formats if not f.is_byte_integer), default=0)


def quantize_blocks(
    matrix: np.ndarray, bias: np.ndarray | None, choice: Choice, seen: TensorStatistics | None
) -> tuple[Weight, np.ndarray]:
    """The codes of weights [inputs, outputs], and their bias. Without statistics, every input counts alike."""
    format, (inputs, outputs) = choice.format, matrix.shape
    new_bias = np.zeros(outputs, np.float32) if bias is None else bias.astype(np.float32)
    divisor, importance, feedback = np.ones(inputs, np.float32), None, None
    if seen is not None:
        if awq := choice.method(AWQ):
            divisor = awq_divisor(awq.values[0], seen)
        corrected = choice.method(CORRECT_BIAS) is not None
        importance = input_energy(seen, centred=corrected) / divisor**2
        if choice.method(GPTQ):
            shared = np.vstack([seen.components * seen.deviation, *([] if corrected else [seen.mean])])
            feedback = ErrorFeedback(importance, (shared / divisor).T)
        importance = (importance / max(importance.max(), np.finfo(np.float64).tiny)).astype(np.float32)
    clip = choice.method(CLIP)
    shares: Sequence[float] = (clip.values or clip_shares(format)) if clip else (1.0,)

    quantized, scales, zero_points = [], [], []
    for slab in WeightTensor.of(matrix, None).slabs():
        values = np.multiply(matrix[:, slab], divisor[:, None], order="C")
        qparams = GroupQParams.fit(format, values, shares, importance)
        rounded = qparams.quantized(values, feedback)
        if seen is not None and choice.method(CORRECT_BIAS):
            new_bias[slab] += np.einsum("k,kn->n", seen.mean / divisor, values - qparams.values(rounded))
        quantized.append(cast_to_format(format, rounded))
        scales.append(qparams.scale)
        zero_points.append(qparams.zero_point)
    scale = np.hstack(scales)
    scale = scale.astype(ir.DataType.FLOAT8E8M0.numpy()) if format.is_mx else scale
    zero_point = None if format.symmetric else cast_to_format(format, np.hstack(zero_points))
    return Weight(np.hstack(quantized), 1, scale, format.group_size(inputs), zero_point), new_bias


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
    rounded = editor.op(
        "Reshape", name, editor.op("Mul", name, quantized, scale), editor.op("Shape", name, padded), allowzero=1
    )
    bounds = editor.integers(f"{name}_start", [0]), editor.integers(f"{name}_end", [width])
    return editor.op("Slice", name, rounded, *bounds, last)

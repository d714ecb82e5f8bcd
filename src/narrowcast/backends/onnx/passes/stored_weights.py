"""Weights that a model stores in 8 bits but multiplies in float."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, attribute, constant, is_op, made_by, operand, trace_back

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
_MOVING = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


def dequantize_weights(model: ir.Model) -> None:
    """Make them floats, so that their layers can be given integer kernels. One whose input is quantized has its own."""
    editor = Editor(model)
    for node in editor.walk():
        if not is_op(node, *_PRODUCTS):
            continue
        sources = [made_by(trace_back(value, *_MOVING), "DequantizeLinear") for value in node.inputs]
        weights = {source: _dequantized(source) for source in sources if source}
        if all(array is not None for array in weights.values()):
            for source, array in weights.items():
                assert array is not None
                with editor.inside(source.graph):
                    editor.replace(source.outputs[0], editor.constant(f"{source.outputs[0].name}_float", array))


def _dequantized(node: ir.Node) -> np.ndarray | None:
    """None for an activation, and for weights in blocks or under 8 bits, which the runtimes read as they are."""
    rounding = made_by(node.inputs[0], "QuantizeLinear")  # as training for quantization leaves it
    values = constant((rounding or node).inputs[0])
    if values is None or (qparams := _qparams(node, values.ndim)) is None:
        return None
    if rounding:
        if (first := _qparams(rounding, values.ndim)) is None or first[1].dtype not in (np.int8, np.uint8):
            return None
        ends = np.iinfo(first[1].dtype)
        values = np.clip(np.rint(values / first[0]) + first[1], ends.min, ends.max).astype(first[1].dtype)
    if values.dtype not in (np.int8, np.uint8, np.int32):
        return None
    return np.asarray((values.astype(np.float32) - qparams[1]) * qparams[0], np.float32)


def _qparams(node: ir.Node, rank: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and the zero point, shaped to broadcast."""
    scale = constant(node.inputs[1])
    if scale is None or scale.dtype != np.float32 or attribute(node, "block_size") or attribute(node, "output_dtype"):
        return None
    zero_point = constant(node.inputs[2]) if operand(node, 2) else np.zeros(scale.shape, np.uint8)
    if zero_point is None:
        return None
    shape = (-1, *[1] * (rank - 1 - attribute(node, "axis", 1) % rank)) if scale.size > 1 else ()
    return scale.reshape(shape), zero_point.reshape(shape)

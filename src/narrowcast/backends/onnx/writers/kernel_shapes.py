"""Moving quantization ops to where runtimes expect them, so that their integer kernels match."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, constant, is_added, is_op, made_by, only_reader, operand, scalar
from narrowcast.backends.onnx.weights import Weight


def quantize_before_pools(model: ir.Model) -> None:
    """Rounding commutes with a maximum: repeating a MaxPool's rounding before it lets the pool run in integers."""
    editor = Editor(model)
    for pool in editor.walk():
        if is_op(pool, "MaxPool") and len(pool.outputs) == 1 and not made_by(pool.inputs[0], "DequantizeLinear"):
            quantize = only_reader(pool.outputs[0], "QuantizeLinear")
            zero_point = constant(operand(quantize, 2))
            in_bytes = zero_point is not None and zero_point.dtype in (np.uint8, np.int8)
            if quantize and in_bytes and scalar(quantize.inputs[1]) is not None:
                _repeat_rounding(editor, pool, quantize)


def round_before_clips(model: ir.Model) -> None:
    """Symmetric integers do not saturate where a Relu or a Clip does, so it would part a kernel from its rounding.

    Rounding commutes with both, and is repeated before them.
    """
    editor = Editor(model)
    for clip in editor.walk():
        quantize = only_reader(clip.outputs[0], "QuantizeLinear") if is_op(clip, "Relu", "Clip") else None
        zero_point = constant(operand(quantize, 2))
        if not quantize or not is_added(quantize) or zero_point is None or zero_point.dtype != np.int8:
            continue
        kernel = made_by(clip.inputs[0], "Conv", "Gemm", "Add")
        if kernel and all(made_by(value, "DequantizeLinear") for value in kernel.inputs):
            _repeat_rounding(editor, clip, quantize)


def widen_biases(model: ir.Model) -> None:
    """A convolution's int32 bias as the floats that it stands for, where DequantizeLinear takes no int32."""
    editor = Editor(model)
    for node in editor.walk():
        stored = made_by(operand(node, 2), "DequantizeLinear") if is_op(node, "Conv", "ConvTranspose") else None
        if stored and is_added(stored) and (bias := Weight.read(node.inputs[2], 0)):
            values = (bias.values * bias.channel_scales).astype(np.float32)
            node.replace_input_with(2, editor.constant(f"{node.name}_bias", values))


def _repeat_rounding(editor: Editor, before: ir.Node, quantize: ir.Node) -> None:
    qparams = quantize.inputs[1:]
    quantized = editor.op("QuantizeLinear", f"{before.name}_quantize", before.inputs[0], *qparams)
    before.replace_input_with(0, editor.op("DequantizeLinear", f"{before.name}_dequantize", quantized, *qparams))

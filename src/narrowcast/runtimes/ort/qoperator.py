"""The QOperator form: Q/DQ patterns written as the integer ops that ONNX Runtime has kernels for."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    MICROSOFT,
    Editor,
    attribute,
    attributes_of,
    constant,
    inherit,
    is_op,
    made_by,
    only_reader,
    operand,
    rank,
    scalar,
)
from narrowcast.backends.onnx.weights import Weight, integer_bias, matmul_bias
from narrowcast.backends.onnx.writers.qdq import Quantized, quantized_activation

_QLINEAR_OPS = ("Add", "Mul", "Sigmoid", "GlobalAveragePool")


def fuse_integer_ops(model: ir.Model, microsoft_ops: Collection[str] | None = None) -> None:
    """`microsoft_ops` are the only ones from outside the standard that may be written. None allows all."""

    def allowed(op: str) -> bool:
        return microsoft_ops is None or op in microsoft_ops

    editor = Editor(model)
    for node in editor.walk():
        if is_op(node, "MatMul"):
            (_matmul if allowed("MatMulIntegerToFloat") else _standard_matmul)(editor, node)
        elif is_op(node, "Conv") or (is_op(node, *_QLINEAR_OPS) and allowed(f"QLinear{node.op_type}")):
            _fuse_with_result_rounding(editor, node)
        elif is_op(node, "LSTM") and allowed("DynamicQuantizeLSTM"):
            fuse_dynamic_lstm(editor, node)


def bias_gemms(model: ir.Model) -> None:
    """In the Q/DQ form, write a two-axis MatMul and its bias as a Gemm with an int32 bias.

    ONNX Runtime would otherwise make that Gemm itself, with a float bias, and then run it in float.
    """
    editor = Editor(model)
    for node in editor.walk():
        is_matrix = is_op(node, "MatMul") and rank(node.outputs[0]) == 2
        if not is_matrix or not (quantized := quantized_activation(node.inputs[0])):
            continue
        weight, scale = Weight.read(node.inputs[1], 1), scalar(quantized[1])
        if not weight or weight.scale is None or weight.block or not scale:
            continue
        if add := matmul_bias(node, weight.channels):
            bias = integer_bias(add[1], scale * weight.scale).emit(editor, f"{node.name}_bias")
            editor.replace(add[0].outputs[0], editor.succeed(node, "Gemm", *node.inputs, bias))


def _quantized_weight(value: ir.Value | None, axis: int) -> Quantized | None:
    weight, node = Weight.read(value, axis), made_by(value, "DequantizeLinear")
    usable = weight and weight.values.dtype == np.int8 and not weight.block
    return tuple(node.inputs) if node and usable and len(node.inputs) == 3 else None


def weight_zero_point(editor: Editor, name: str) -> ir.Value:
    """One for all columns, which spares the kernel a correction on each.

    It is stated, and never shared, because the runtime's safe mode for CPUs without VNNI rewrites it.
    """
    return editor.constant(f"{name}_weight_zero", np.zeros((), np.int8))


def _matmul(editor: Editor, node: ir.Node) -> None:
    left, weight = quantized_activation(node.inputs[0]), _quantized_weight(node.inputs[1], 1)
    right = weight or quantized_activation(node.inputs[1])
    if left is None or right is None or (weight and rank(weight[0]) != 2):
        return
    if weight:
        right = (*weight[:2], weight_zero_point(editor, str(node.name)))
    matrix = constant(right[0])
    add = matmul_bias(node, matrix.shape[1]) if weight and matrix is not None else None
    bias = [editor.constant(f"{node.name}_bias", add[1])] if add else []
    if weight and (dynamic := made_by(left[0], "DynamicQuantizeLinear")):
        fused = editor.succeed(node, "DynamicQuantizeMatMul", dynamic.inputs[0], *right, *bias, domain=MICROSOFT)
    else:
        interleaved = [value for pair in zip(left, right, strict=True) for value in pair]
        fused = editor.succeed(node, "MatMulIntegerToFloat", *interleaved, *bias, domain=MICROSOFT)
    editor.replace((add[0] if add else node).outputs[0], fused)


def _standard_matmul(editor: Editor, node: ir.Node) -> None:
    """Not QLinearMatMul, which would round the result before its bias is added."""
    left, weight, name = quantized_activation(node.inputs[0]), _quantized_weight(node.inputs[1], 1), str(node.name)
    if left is None or weight is None or rank(weight[0]) != 2:
        return
    sums = editor.succeed(node, "MatMulInteger", left[0], weight[0], left[2], weight_zero_point(editor, name))
    scale, scales = constant(left[1]), constant(weight[1])
    if scale is None or scales is None:
        step = editor.op("Mul", f"{name}_step", left[1], weight[1])
    else:
        step = editor.constant(f"{name}_step", np.asarray(scale * scales))
    floats = editor.op("Cast", f"{name}_cast", sums, to=ir.DataType.FLOAT)
    editor.replace(node.outputs[0], editor.op("Mul", f"{name}_scale", floats, step))


def _fuse_with_result_rounding(editor: Editor, node: ir.Node) -> None:
    """Ops whose integer kernel rounds its own result."""
    quantize, first = _rounding_after(node), quantized_activation(node.inputs[0])
    if quantize is None or first is None:
        return
    qparams = quantize.inputs[1:]
    if is_op(node, "Conv"):
        weight, bias = _quantized_weight(node.inputs[1], 0), made_by(operand(node, 2), "DequantizeLinear")
        if weight is None or bias is None:
            return
        fused = editor.succeed(node, "QLinearConv", *first, *weight, *qparams, bias.inputs[0], **attributes_of(node))
    elif is_op(node, "GlobalAveragePool"):
        fused = editor.succeed(node, "QLinearGlobalAveragePool", *first, *qparams, domain=MICROSOFT, channels_last=0)
    elif is_op(node, "Sigmoid"):
        fused = editor.succeed(node, "QLinearSigmoid", *first, *qparams, domain=MICROSOFT)
    elif second := quantized_activation(node.inputs[1]):
        fused = editor.succeed(node, f"QLinear{node.op_type}", *first, *second, *qparams, domain=MICROSOFT)
    else:
        return
    editor.replace(quantize.outputs[0], fused)


def _rounding_after(node: ir.Node) -> ir.Node | None:
    """The 8-bit QuantizeLinear of `node`'s result, looking through an activation that its saturation makes idle."""
    activation = only_reader(node.outputs[0], "Relu", "Clip")
    quantize = only_reader((activation or node).outputs[0], "QuantizeLinear")
    scale, zero_point = constant(operand(quantize, 1)), constant(operand(quantize, 2))
    if scale is None or zero_point is None or scale.ndim or zero_point.dtype not in (np.uint8, np.int8):
        return None
    if activation is None:
        return quantize
    bounds = [0.0, np.inf] if is_op(activation, "Relu") else [scalar(operand(activation, index)) for index in (1, 2)]
    if bounds[0] is None or bounds[1] is None:
        return None
    low, high = np.rint(np.array(bounds) / scale) + zero_point
    limits = np.iinfo(zero_point.dtype)
    return quantize if low <= limits.min and high >= limits.max else None


def fuse_dynamic_lstm(editor: Editor, node: ir.Node) -> None:
    """Into ONNX Runtime's kernel, which finds the range of the input and of each state as it runs."""
    dequantize = made_by(node.inputs[0], "DequantizeLinear")
    quantize = made_by(operand(dequantize, 0), "DynamicQuantizeLinear")
    weights = [weight for index in (1, 2) if (weight := Weight.read(node.inputs[index], 1))]
    if quantize is None or [weight.values.dtype for weight in weights] != [np.int8, np.int8]:
        return
    name, quantized, qparams = f"{node.name}_weight", [], []
    for weight in weights:
        scales = np.tile(weight.channel_scales, (len(weight.values), 1))
        quantized.append(editor.constant(name, weight.values.transpose(0, 2, 1)))
        qparams.append(editor.constant(f"{name}_scale", scales))
        qparams.append(editor.constant(f"{name}_zero", np.zeros_like(scales, np.int8)))
    inputs = [quantize.inputs[0], *quantized, *(operand(node, index) for index in range(3, 8)), *qparams]
    settings = {key: attribute(node, key) for key in node.attributes if key != "layout"}
    fused = editor.node("DynamicQuantizeLSTM", f"{node.name}_replaced", inputs, 3, MICROSOFT, **settings)
    inherit(fused, node)
    for old, new in zip(node.outputs, fused.outputs, strict=False):
        editor.replace(old, new)

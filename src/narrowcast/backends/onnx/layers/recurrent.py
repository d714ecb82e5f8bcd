"""LSTM and GRU in int8."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import MICROSOFT, Editor, attribute, constant, inherit, made_by, operand, required
from narrowcast.backends.onnx.weights import Weight
from narrowcast.formats.format import Format
from narrowcast.formats.integer import QParams

_INITIAL_STATE = 5


def quantize_gates(editor: Editor, node: ir.Node, format: Format, shared_scales: bool) -> None:
    """Give the input's and the state's weights a scale for each row, or one for all.

    OpenVINO's kernel takes `one_grid` for both matrices. It also reorders the gates but not their scales, which is
    harmless only if the gates of one hidden unit share theirs.
    """
    matrices = [matrix for index in (1, 2) if (matrix := constant(node.inputs[index])) is not None]
    absmaxes = [np.abs(matrix).max(axis=(0, 2)) for matrix in matrices]
    if shared_scales:
        units = matrices[1].shape[2]
        absmaxes = [np.tile(np.reshape(absmaxes, (-1, units)).max(axis=0), len(absmaxes[0]) // units)] * 2
    for index, (matrix, absmax) in enumerate(zip(matrices, absmaxes, strict=True), 1):
        absmax = absmax.max() if format.granularity == "tensor" else absmax[:, None]
        qparams = QParams.covering(format, -absmax, absmax)
        weight = Weight(qparams.quantize(matrix), 1, qparams.scale.reshape(qparams.scale.shape[:1]))
        node.replace_input_with(index, weight.emit(editor, f"{node.name}_weight"))


def qparams_with_state(qparams: QParams) -> QParams:
    """A static kernel holds the input and the hidden state, which lies within ±1, on one grid."""
    low, high = qparams.dequantize(np.array(qparams.format.limits))
    return QParams.covering(qparams.format, min(low, -1), max(high, 1))


def initial_state(editor: Editor, node: ir.Node) -> tuple[int, ir.Value]:
    """The state's place among the operands, and the state: zeros, where the node leaves it out."""
    if (state := operand(node, _INITIAL_STATE)) is None:
        name, weight = f"{node.name}_state", required(node, 2).shape
        assert weight is not None
        directions, _, units = weight.numpy()
        batch = editor.op("Shape", name, node.inputs[0], start=1, end=2)
        sizes = editor.integers(f"{name}_directions", [directions]), batch, editor.integers(f"{name}_units", [units])
        zero = editor.constant(f"{name}_zero", np.zeros((), np.float32))
        state = editor.op("Expand", name, zero, editor.op("Concat", name, *sizes, axis=0))
        node.resize_inputs(max(len(node.inputs), _INITIAL_STATE + 1))
    return _INITIAL_STATE, state


def fuse_dynamic_lstm(editor: Editor, node: ir.Node) -> None:
    """Into ONNX Runtime's kernel, which finds the range of the input and of each state as it runs."""
    dequantize = made_by(node.inputs[0], "DequantizeLinear")
    quantize = made_by(dequantize.inputs[0], "DynamicQuantizeLinear") if dequantize else None
    weights = [weight for index in (1, 2) if (weight := Weight.read(node.inputs[index], 1))]
    if quantize is None or [weight.values.dtype for weight in weights] != [np.int8, np.int8]:
        return
    name, quantized, all_qparams = f"{node.name}_weight", [], []
    for weight in weights:
        scales = np.tile(weight.channel_scales, (len(weight.values), 1))
        quantized.append(editor.constant(name, weight.values.transpose(0, 2, 1)))
        all_qparams += [
            editor.constant(f"{name}_scale", scales),
            editor.constant(f"{name}_zero", np.zeros_like(scales, np.int8)),
        ]
    inputs = [quantize.inputs[0], *quantized, *(operand(node, index) for index in range(3, 8)), *all_qparams]
    settings = {key: attribute(node, key) for key in node.attributes if key != "layout"}
    fused = editor.node("DynamicQuantizeLSTM", f"{node.name}_replaced", inputs, 3, MICROSOFT, **settings)
    inherit(fused, node)
    for old, new in zip(node.outputs, fused.outputs, strict=False):
        editor.replace(old, new)

"""LSTM and GRU in int8."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    constant,
    is_op,
    operand,
    required,
)
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer, Surroundings, float_weight, traits_of
from narrowcast.backends.onnx.weights import Weight
from narrowcast.backends.onnx.writers.qdq import QdqWriter
from narrowcast.formats.format import Format
from narrowcast.formats.integer import QParams
from narrowcast.quantization.layer import FIXED_RECURRENCE, INPUT, LATE_RESET_GRU, UNUSUAL_RECURRENCE, WEIGHT
from narrowcast.quantization.layer_types.recurrent import Recurrent

_INITIAL_STATE = 5


class RecurrentLayer(GraphLayer):
    shares_inputs = False

    @classmethod
    def match(cls, node: ir.Node, around: Surroundings) -> GraphLayer | None:
        if not is_op(node, "LSTM", "GRU") or attribute(node, "layout", 0) or constant(node.inputs[0]) is not None:
            return None
        weights = [weight for index in (1, 2) if (weight := float_weight(node.inputs[index])) is not None]
        if len(weights) < 2:
            return None
        usual = ["sigmoid", "tanh", "tanh"][: 3 if is_op(node, "LSTM") else 2] * len(weights[0])
        own_activations = [name.lower() for name in attribute(node, "activations", usual)] != usual
        extras = attribute(node, "clip"), attribute(node, "input_forget"), operand(node, 4), operand(node, 7)
        shape, state = required(node, 0).shape, operand(node, _INITIAL_STATE)
        several_rows = shape is not None and isinstance(batch := shape[1], int) and batch > 1
        fixed_state = several_rows and (state is None or constant(state) is not None)
        traits = {
            LATE_RESET_GRU: attribute(node, "linear_before_reset"),
            FIXED_RECURRENCE: shape is None or shape.is_static() or fixed_state,
            UNUSUAL_RECURRENCE: own_activations or any(extras),
        }
        return cls.of(Recurrent(), [node], 1, weights=sum(w.size for w in weights), traits=traits_of(node, traits))

    def write_inputs(self, writer: QdqWriter) -> None:
        node, format = self.node, writer.plan.at(self.layer.name, INPUT).format
        if format.is_integer:
            qparams = qparams_with_state(writer.calibrated.encoding(self.layer).qparams)
            operands = dict([(0, required(node, 0)), *([] if format.dynamic else [initial_state(writer.editor, node)])])
            encoded = writer.round_trips(self.layer.activations[INPUT], qparams, *operands.values())
            for index, value in zip(operands, encoded, strict=True):
                node.replace_input_with(index, value)

    def write_weights(self, writer: QdqWriter) -> ir.Value:
        read_as, stored_as = (writer.plan.at(self.layer.name, role).format for role in (INPUT, WEIGHT))
        quantize_gates(writer.editor, self.node, stored_as, shared_scales=read_as.is_integer and not read_as.dynamic)
        return self.result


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
    """A static kernel holds the input and the hidden state, which lies within ±1, with one scale and zero point."""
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

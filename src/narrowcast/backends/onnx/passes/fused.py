"""Writing ONNX Runtime's fused ops in standard ones, so that their weights are layers like any other.

Each target fuses them again in its own way, once they are quantized.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import is_f32
from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.editing import (
    MICROSOFT,
    Editor,
    attribute,
    attributes_of,
    constant,
    operand,
    rank,
    required,
)
from narrowcast.backends.onnx.passes.fused_attention import AttentionExpander
from narrowcast.backends.onnx.pipeline import tidy

Results = Sequence[ir.Value | None] | None
"""One for each output of a fused op. None declines it."""

_NORM_EPSILON = 1e-12
_CONV_SETTINGS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Relu": (), "Tanh": (), "Sigmoid": ()}
_GEMM_ACTIVATIONS = (*_CONV_SETTINGS, "Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu")


def expand_fused_ops(model: ir.Model) -> None:
    if MICROSOFT not in model.opset_imports:
        return
    editor = Editor(model)
    attention = AttentionExpander(editor)
    expanders = {**_EXPANDERS, "Attention": attention.projected, "MultiHeadAttention": attention.plain}
    is_changed = True
    while is_changed:  # some need their operands' ranks, which are not known past a fused op
        is_changed = False
        infer_shapes(model)
        for node in editor.walk():
            expand = expanders.get(node.op_type) if node.domain == MICROSOFT else None
            if expand and any(value and is_f32(value) for value in node.inputs) and (results := expand(editor, node)):
                is_changed = True
                for old, new in zip(node.outputs, results, strict=False):
                    if new and old.name:
                        editor.take_over(old, new)
        tidy(model)


def _add(editor: Editor, node: ir.Node, value: ir.Value, addend: ir.Value | None) -> ir.Value:
    return editor.op("Add", f"{node.name}_add", value, addend) if addend else value


def _normalize(editor: Editor, node: ir.Node, value: ir.Value, gain: int) -> ir.Value:
    epsilon = attribute(node, "epsilon", _NORM_EPSILON)
    return editor.succeed(
        node, "LayerNormalization", value, node.inputs[gain], operand(node, gain + 1), epsilon=epsilon
    )


def _embed_and_normalize(editor: Editor, node: ir.Node) -> Results:
    name, ids, positions = str(node.name), required(node, 0), operand(node, 8)
    zero, one = editor.integers(f"{name}_zero", 0), editor.integers(f"{name}_one", 1)
    if positions is None:
        length = editor.op("Gather", f"{name}_length", editor.op("Shape", f"{name}_shape", ids), one)
        positions = editor.op("Range", f"{name}_count", zero, length, one)
    total = editor.op("Gather", f"{name}_words", node.inputs[2], ids)
    total = _add(editor, node, total, editor.op("Gather", f"{name}_positions", node.inputs[3], positions))
    if node.inputs[1] and node.inputs[4]:
        total = _add(editor, node, total, editor.op("Gather", f"{name}_segments", node.inputs[4], node.inputs[1]))
    nothing = editor.constant(f"{name}_nothing", np.zeros((), np.int32))
    mask = operand(node, 7) or editor.op("Mul", f"{name}_no_mask", ids, nothing)
    lengths = editor.op("ReduceSum", f"{name}_lengths", mask, editor.integers(f"{name}_axis", [1]), keepdims=0)
    return _normalize(editor, node, total, 5), lengths, total


def _skip_and_normalize(editor: Editor, node: ir.Node) -> Results:
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:3]):  # the mean and the deviation
        return None
    total = _add(editor, node, _add(editor, node, required(node, 0), operand(node, 4)), node.inputs[1])
    return _normalize(editor, node, total, 2), None, None, total


def _gelu(editor: Editor, node: ir.Node) -> Results:
    form = {"approximate": "tanh"} if node.op_type == "FastGelu" else {}
    return [editor.succeed(node, "Gelu", _add(editor, node, required(node, 0), operand(node, 1)), **form)]


def _matmul(editor: Editor, node: ir.Node) -> Results:
    sides = [(required(node, i), attribute(node, f"trans{s}"), attribute(node, f"transBatch{s}")) for i, s in _SIDES]
    ranks = [rank(value) for value, _, _ in sides]
    if None in ranks or all(constant(value) is None for value in node.inputs):  # without weights, it is best as it is
        return None
    operands, alpha = [], attribute(node, "alpha", 1.0)
    for (value, swaps, rolls), count in zip(sides, ranks, strict=True):
        order = list(range(count or 0))
        if rolls:
            order = [*order[1:-1], 0, order[-1]]
        if swaps:
            order[-2:] = order[-2:][::-1]
        if (weight := constant(value)) is not None:
            value, alpha = editor.constant(f"{node.name}_weight", np.float32(alpha) * weight.transpose(order)), 1
        elif order != sorted(order):
            value = editor.op("Transpose", f"{node.name}_transpose", value, perm=order)
        operands.append(value)
    return [editor.succeed(node, "MatMul", *operands)]


def _gemm(editor: Editor, node: ir.Node) -> Results:
    settings, name = attributes_of(node), str(node.name)
    if (activation := settings.pop("activation", None)) not in _GEMM_ACTIVATIONS:
        return None
    own = {key.removeprefix("activation_"): settings.pop(key) for key in tuple(settings) if "activation_" in key}
    product = editor.succeed(node, "Gemm", *node.inputs, **settings)
    return [editor.op(activation, f"{name}_activation", product, **own)]


def _conv(editor: Editor, node: ir.Node) -> Results:
    settings, name = attributes_of(node), f"{node.name}_activation"
    activation, numbers = settings.pop("activation", None), settings.pop("activation_params", ())
    if activation not in (None, "Clip", *_CONV_SETTINGS):
        return None
    result = _add(editor, node, editor.succeed(node, "Conv", *node.inputs[:3], **settings), operand(node, 3))
    if activation == "Clip":
        return [editor.op("Clip", name, result, *(editor.constant(name, np.array(end, "f")) for end in numbers))]
    own = dict(zip(_CONV_SETTINGS.get(activation, ()), numbers, strict=False))
    return [editor.op(activation, name, result, **own) if activation else result]


_SIDES = tuple(enumerate("AB"))
_EXPANDERS: dict[str, Callable[[Editor, ir.Node], Results]] = {
    "EmbedLayerNormalization": _embed_and_normalize,
    "SkipLayerNormalization": _skip_and_normalize,
    "Gelu": _gelu,
    "BiasGelu": _gelu,
    "FastGelu": _gelu,
    "FusedMatMul": _matmul,
    "TransposeMatMul": _matmul,
    "FusedGemm": _gemm,
    "FusedConv": _conv,
}

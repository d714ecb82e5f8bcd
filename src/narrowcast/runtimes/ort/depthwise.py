"""ONNX Runtime's fast integer depthwise kernel takes only a multiple of 16 channels, so others gain idle ones."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, attribute, constant, is_added, is_op, required_constant, scalar

_MULTIPLE = 16
_CHANNELWISE = ("QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearGlobalAveragePool")
_WEIGHT, _BY_OUTPUT_CHANNEL = 3, (3, 4, 5, 8)


def pad_depthwise(model: ir.Model) -> None:
    """The convolutions that make its input give those channels zero weights, and so do those that read its result."""
    editor = Editor(model)
    for conv in editor.walk():
        channels = attribute(conv, "group", 1)
        if not _is_depthwise(conv) or channels < _MULTIPLE or not (missing := -channels % _MULTIPLE):
            continue
        if not (values := _same_channels(conv.outputs[0], channels)):
            continue
        for value in values:
            value.shape = None
            if (maker := value.producer()) and is_op(maker, "QLinearConv"):
                for index in _BY_OUTPUT_CHANNEL:
                    _pad(editor, maker, index, 0, missing)
                if not _is_dense(maker):
                    maker.attributes.add(ir.AttrInt64("group", channels + missing))
            for reader in filter(_is_dense, value.consumers()):
                _pad(editor, reader, _WEIGHT, 1, missing)


def _same_channels(start: ir.Value, channels: int) -> list[ir.Value] | None:
    """All the tensors that hold these channels, if dense convolutions alone make them and mix them."""
    found = [start]
    for value in found:
        maker = value.producer()
        if maker is None or value.is_graph_output():
            return None
        if _is_dense(maker) and len(required_constant(maker, _WEIGHT)) != channels:
            return None  # it is broadcast
        for node in (maker, *value.consumers()):
            if node.graph is not start.graph or not (_is_dense(node) or _is_channelwise(node)):
                return None
            if not _is_dense(node):
                operands = node.inputs[:1] if _is_depthwise(node) else node.inputs
                linked = dict.fromkeys(filter(None, (*operands, *node.outputs)))
                found += [other for other in linked if other not in found and scalar(other) is None]
    return found


def _is_integer_conv(node: ir.Node) -> bool:
    return is_op(node, "QLinearConv") and is_added(node)


def _is_dense(node: ir.Node) -> bool:
    return _is_integer_conv(node) and attribute(node, "group", 1) == 1


def _is_depthwise(node: ir.Node) -> bool:
    groups = attribute(node, "group", 1)
    return _is_integer_conv(node) and groups > 1 and required_constant(node, _WEIGHT).shape[:2] == (groups, 1)


def _is_channelwise(node: ir.Node) -> bool:
    is_standard = is_op(node, "QuantizeLinear", "DequantizeLinear", "HardSigmoid")
    return is_standard or _is_depthwise(node) or (is_added(node) and node.op_type in _CHANNELWISE)


def _pad(editor: Editor, conv: ir.Node, index: int, axis: int, missing: int) -> None:
    if (array := constant(conv.inputs[index])) is not None and array.ndim:
        widths = [(0, missing if place == axis else 0) for place in range(array.ndim)]
        padded = np.pad(array, widths, "edge" if array.dtype == np.float32 else "constant")  # no scale may be 0
        conv.replace_input_with(index, editor.constant(f"{conv.name}_padded", padded))

"""Keeping the ops that only move or pick values in integers, with no rounding of their own."""

from __future__ import annotations

import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    is_added,
    is_op,
    made_by,
    only_reader,
    operand,
    private_producer,
    scalar,
)


def share_join_scales(model: ir.Model) -> None:
    """A Concat's inputs are rounded once, as its result is, so that its kernel only copies."""
    editor = Editor(model)
    for node in editor.walk():
        if _leads_to_join(node) and (source := _dequantizer(node.inputs[0])):
            result, qparams = node.outputs[0], source.inputs[1:]
            quantize = editor.node("QuantizeLinear", f"{node.name}_quantize", [result, *qparams])
            rounded = editor.op("DequantizeLinear", f"{node.name}_dequantize", quantize.outputs[0], *qparams)
            editor.replace(result, rounded, keep=[quantize])
        elif is_op(node, "Concat") and (after := only_reader(node.outputs[0], "QuantizeLinear")):
            _round_as_result(node, after)


def _round_as_result(concat: ir.Node, after: ir.Node) -> None:
    if not is_added(after) or len(after.inputs) != 3 or not all(map(_dequantizer, concat.inputs)):
        return
    for index, value in enumerate(concat.inputs):
        dequantize = private_producer(value, "DequantizeLinear")
        quantize = private_producer(operand(dequantize, 0), "QuantizeLinear")
        if not dequantize or not quantize:
            continue
        if _dequantizer(quantize.inputs[0]):  # it is rounded already, for other readers
            concat.replace_input_with(index, quantize.inputs[0])
            continue
        for node in (quantize, dequantize):
            for place in (1, 2):
                node.replace_input_with(place, after.inputs[place])


def _leads_to_join(node: ir.Node) -> bool:
    """It only picks values, and a Concat rounds them again, at once or after more such ops."""
    for reader in node.outputs[0].consumers() if picks_values(node) else ():
        dequantize = only_reader(reader.outputs[0], "DequantizeLinear") if is_op(reader, "QuantizeLinear") else None
        if _leads_to_join(reader) or (dequantize and only_reader(dequantize.outputs[0], "Concat")):
            return True
    return False


def picks_values(node: ir.Node) -> bool:
    plain = attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
    is_nearest = is_op(node, "Resize") and attribute(node, "mode", "nearest") == "nearest" and plain
    return (is_nearest or is_op(node, "MaxPool")) and len(node.outputs) == 1


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    """Of a plan's own integers, with one calibrated scale."""
    node = made_by(value, "DequantizeLinear")
    return node if node and is_added(node) and len(node.inputs) == 3 and scalar(node.inputs[1]) is not None else None

"""Keeping the runtimes' integer AveragePool from pools that it gets wrong. They use it after any rounding, unasked."""

from __future__ import annotations

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import MOVERS
from narrowcast.backends.onnx.editing import Editor, attribute, constant, is_op, made_by, operand

_AFFINE = ("Add", "Sub", "Mul", "Div", "BatchNormalization")


def shield_pools(model: ir.Model) -> None:
    """ONNX Runtime's refuses `dilations`, even of 1, and counts as padding what `ceil_mode` lets a window overhang."""
    editor = Editor(model)
    for pool in (node for node in editor.walk() if is_op(node, "AveragePool")):
        if set(attribute(pool, "dilations", ())) == {1}:
            del pool.attributes["dilations"]
        if attribute(pool, "ceil_mode") and not _is_padded(pool):
            pool.attributes.pop("count_include_pad", None)
        if attribute(pool, "dilations") or (attribute(pool, "ceil_mode") and attribute(pool, "count_include_pad")):
            _shield(editor, pool)


def shield_padded_pools(model: ir.Model) -> None:
    """OpenVINO's pads with the integer 0, and not with the zero point."""
    editor = Editor(model)
    for pool in editor.walk():
        pads_count = is_op(pool, "AveragePool") and attribute(pool, "count_include_pad") and _is_padded(pool)
        if pads_count and _has_offset(pool.inputs[0]):
            _shield(editor, pool)


def _has_offset(value: ir.Value | None) -> bool:
    """Whether the runtime may hold `value` in integers whose 0 is not zero. It folds arithmetic into their scale."""
    shifted = False
    while node := made_by(value, *MOVERS, "MaxPool", "Resize", *_AFFINE):
        shifted |= is_op(node, *_AFFINE)
        value = node.inputs[0 if constant(node.inputs[0]) is None else -1]
    zero_point = constant(operand(made_by(value, "DequantizeLinear"), 2))
    return zero_point is not None and (shifted or bool(zero_point.any()))


def _is_padded(pool: ir.Node) -> bool:
    return any(attribute(pool, "pads", ())) or "SAME" in attribute(pool, "auto_pad", "")


def _shield(editor: Editor, pool: ir.Node) -> None:
    """With an op that changes nothing, and that no runtime removes or moves a rounding through."""
    pool.replace_input_with(0, editor.op("Max", f"{pool.name}_shield", pool.inputs[0], pool.inputs[0]))

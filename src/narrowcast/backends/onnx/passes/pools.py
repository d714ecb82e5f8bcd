"""Pools in their fastest forms, and kept from the runtimes' integer AveragePool where that gets them wrong."""

from __future__ import annotations

from itertools import pairwise

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import MOVERS
from narrowcast.backends.onnx.editing import Editor, attribute, constant, is_op, is_padded, made_by, operand, rank

_AFFINE = ("Add", "Sub", "Mul", "Div", "BatchNormalization")


def pool_means(model: ir.Model) -> None:
    """A mean over all positions as a GlobalAveragePool, which runtimes have in integers and in their own layouts."""
    for node in Editor(model).walk():
        if not is_op(node, "ReduceMean") or not attribute(node, "keepdims", 1):
            continue
        axes, count = constant(operand(node, 1)), rank(node.inputs[0]) or 0
        is_image = count >= 4 and node.outputs[0].dtype == ir.DataType.FLOAT
        if is_image and axes is not None and sorted(axes % count) == list(range(2, count)):
            node.op_type = "GlobalAveragePool"  # in place, as plans know it and its result by name
            node.resize_inputs(1)
            node.attributes.clear()


def chain_pools(model: ir.Model) -> None:
    """Spatial pyramid pooling takes maxima over ever wider windows. Each is a small window over the one before."""
    for concat in (node for node in Editor(model).walk() if is_op(node, "Concat")):
        for source in filter(None, concat.inputs):
            pools = [(radius, node) for node in source.consumers() if (radius := _radius(node))]
            pools = sorted((pair for pair in pools if pair[1].outputs[0] in concat.inputs), key=lambda pair: pair[0])
            for (inner, narrow), (outer, wide) in pairwise(pools):
                if (step := outer - inner) and narrow.graph is wide.graph:
                    axes = len(attribute(wide, "kernel_shape"))
                    wide.replace_input_with(0, narrow.outputs[0])
                    wide.attributes.add(ir.AttrInt64s("kernel_shape", [2 * step + 1] * axes))
                    wide.attributes.add(ir.AttrInt64s("pads", [step] * 2 * axes))


def _radius(node: ir.Node) -> int | None:
    """Of a MaxPool whose square window is centred on each position in turn."""
    if not is_op(node, "MaxPool") or len(node.outputs) > 1 or len(pads := {*attribute(node, "pads", ())}) != 1:
        return None
    radius: int = pads.pop()
    is_dense = {*attribute(node, "strides", ()), *attribute(node, "dilations", ())} <= {1}
    return radius if is_dense and {*attribute(node, "kernel_shape")} == {2 * radius + 1} else None


def shield_pools(model: ir.Model) -> None:
    """ONNX Runtime's refuses `dilations`, even of 1, and counts as padding what `ceil_mode` lets a window overhang."""
    editor = Editor(model)
    for pool in (node for node in editor.walk() if is_op(node, "AveragePool")):
        if set(attribute(pool, "dilations", ())) == {1}:
            del pool.attributes["dilations"]
        if attribute(pool, "ceil_mode") and not is_padded(pool):
            pool.attributes.pop("count_include_pad", None)
        if attribute(pool, "dilations") or (attribute(pool, "ceil_mode") and attribute(pool, "count_include_pad")):
            _shield(editor, pool)


def shield_padded_pools(model: ir.Model) -> None:
    """OpenVINO's pads with the integer 0, and not with the zero point."""
    editor = Editor(model)
    for pool in editor.walk():
        pads_count = is_op(pool, "AveragePool") and attribute(pool, "count_include_pad") and is_padded(pool)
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


def _shield(editor: Editor, pool: ir.Node) -> None:
    """With an op that changes nothing, and that no runtime removes or moves a rounding through."""
    pool.replace_input_with(0, editor.op("Max", f"{pool.name}_shield", pool.inputs[0], pool.inputs[0]))

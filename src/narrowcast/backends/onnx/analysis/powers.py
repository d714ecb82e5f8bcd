"""Paths that overflow f16 on ordinary inputs, found without samples: squares and exponentials, up to their log."""

from __future__ import annotations

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import MOVERS, WEIGHTED, is_f32, is_fixed
from narrowcast.backends.onnx.editing import is_op, scalar

_RECTIFIERS = ("Relu", "Clip", "Max", "Min")
_EXPONENTIALS = ("Exp", "Cosh", "Sinh")
_GROWING = (*_EXPONENTIALS, "ReduceProd", "ReduceSumSquare", "ReduceL2", "STFT", "DFT")
_KEEP_SCALE = (
    *MOVERS, *WEIGHTED, *_RECTIFIERS, *_GROWING, "Cast", "Add", "Sub", "Sum", "Mean", "Mul", "Neg", "Abs", "Pow",
    "Sqrt", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceL1", "CumSum", "AveragePool", "GlobalAveragePool",
    "MaxPool",
)  # fmt: skip
_LOGS = ("Log", "ReduceLogSum")


def power_paths(model: ir.Model, normalizing: set[ir.Node]) -> set[ir.Node]:
    """An input has whatever scale its source gave it, as 16-bit audio has, and so has its spectrum.

    `normalizing` are the ops of spelled-out normalizations, whose inputs are taken to be in range.
    """
    nodes = list(model.graph.all_nodes())
    raw = _raw(model, nodes)
    powers: set[ir.Value] = set()
    for node in filter(_keeps_scale, nodes):
        passes_on = not powers.isdisjoint(node.inputs) and (node.outputs[0] in raw or not is_op(node, *WEIGHTED))
        if passes_on or _grows(node):
            powers.update(node.outputs)
    raw_powers = raw & powers
    found = {node for node in nodes if not raw_powers.isdisjoint((*node.inputs, *node.outputs))}
    whole = {node for node in nodes if is_op(node, *_LOGS) or (node in found and _grows(node))} - normalizing
    quotients = {node for node in nodes if is_op(node, "Div", "Reciprocal", "Sqrt")}
    return found | _upstream(nodes, whole, raw | powers) | _upstream(nodes, quotients, powers)


def _keeps_scale(node: ir.Node) -> bool:
    return is_op(node, *_KEEP_SCALE) or (is_op(node, "Div") and is_fixed(node.inputs[1]))


def _grows(node: ir.Node) -> bool:
    if is_op(node, "Pow"):
        return (scalar(node.inputs[1]) or 0) > 1
    return is_op(node, *_GROWING) or (is_op(node, "Mul") and node.inputs[0] is node.inputs[1])


def _raw(model: ir.Model, nodes: list[ir.Node]) -> set[ir.Value]:
    """The inputs, and what is made from them before a network's second layer. Filter banks count as its first."""
    raw, filtered, activated = set(model.graph.inputs), set[ir.Value](), set[ir.Value]()
    for node in filter(_keeps_scale, nodes):
        computed = [value for value in node.inputs if value and not is_fixed(value)]
        read = list(filter(is_f32, computed)) or [value for value in computed if value is node.inputs[0]]
        if not read or not raw.issuperset(read) or (is_op(node, *WEIGHTED) and not activated.isdisjoint(read)):
            continue
        raw.update(node.outputs)
        if is_op(node, *WEIGHTED) or not filtered.isdisjoint(read):
            filtered.update(node.outputs)
        if not activated.isdisjoint(read) or (is_op(node, *_RECTIFIERS) and not filtered.isdisjoint(read)):
            activated.update(node.outputs)
    return raw


def _upstream(nodes: list[ir.Node], ends: set[ir.Node], through: set[ir.Value]) -> set[ir.Node]:
    """Those of `ends` that read one of `through`, and all that leads there by such values."""
    found = {node for node in ends if not through.isdisjoint(node.inputs)}
    for node in reversed(nodes):
        if node in found and not is_op(node, *_EXPONENTIALS):  # whose operand is small
            found.update(filter(None, (value.producer() for value in node.inputs if value in through and value)))
    return found

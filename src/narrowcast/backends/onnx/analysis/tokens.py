"""Where a vision transformer's tokens can be merged: all that follows must do without their number and order."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import is_f32
from narrowcast.backends.onnx.analysis.rows import row_operands
from narrowcast.backends.onnx.analysis.shapes import ShapeFacts, infer_shapes
from narrowcast.backends.onnx.editing import (
    attribute,
    axis_size,
    constant,
    is_op,
    nodes_between,
    only_reader,
    operand,
    rank,
    required,
)
from narrowcast.backends.onnx.passes.attention import Attention, attention_nodes, find_attention
from narrowcast.quantization.merging import MergePoint

TOKENS = -2
"""The axis of the tokens, in [batch, tokens, channels]."""


class CannotMerge(ValueError):
    pass


@dataclass
class MergeFlow:
    """What becomes of the tokens in `stream`, which is the residual stream just after `attention`."""

    attention: Attention
    stream: ir.Value
    tokens: int
    protected: int
    """How many leading tokens are special or are read by their position."""
    carriers: dict[ir.Value, int] = field(default_factory=dict)
    """Each tensor that has a row for each token, with how many leading ones were sliced off it."""
    attentions: list[Attention] = field(default_factory=list)
    means: list[ir.Node] = field(default_factory=list)
    nodes: set[ir.Node] = field(default_factory=set)
    """Those whose work shrinks with the tokens."""


def find_merge_points(model: ir.Model) -> list[MergePoint]:
    """In the order of depth. The model's shapes are inferred again, and nothing else in it changes."""
    facts = infer_shapes(model)
    total, points = _multiplications(model.graph), []
    for attention in find_attention(model.graph):
        try:
            flow = follow_tokens(model.graph, attention, facts)
        except CannotMerge:
            continue
        point = MergePoint(
            attention.name, flow.tokens, flow.protected, _multiplications(flow.nodes) / total / flow.tokens
        )
        if point.work and point.tokens > point.protected + 1:
            points.append(point)
    return points


def follow_tokens(graph: ir.Graph, attention: Attention, facts: ShapeFacts) -> MergeFlow:
    """Raises CannotMerge with the reason."""
    stream = _residual_after(attention, facts)
    tokens, earlier = axis_size(stream, TOKENS), nodes_between([stream], ())
    if not tokens or axis_size(attention.key, TOKENS) != tokens:
        raise CannotMerge("its number of tokens is not fixed")
    inputs = [value for node in earlier for value in node.inputs if value and value.is_graph_input()]
    if any((rank(value) or 0) < 4 for value in inputs if not value.is_initializer()):
        raise CannotMerge("its tokens do not come from images alone")
    flow = MergeFlow(attention, stream, tokens, _special_tokens(earlier, tokens), {stream: 0})
    insides = {node: found for found in find_attention(graph) for node in attention_nodes(found)}
    for node in graph:
        if found := insides.get(node):
            if node is found.result.producer() and flow.carriers.keys() & {
                found.query,
                found.key,
                found.value,
                found.mask,
            }:
                _follow_attention(flow, found)
        elif flow.carriers.keys() & set(node.inputs) and not _follow_node(flow, node, facts):
            raise CannotMerge(f"the {node.op_type} {node.name!r} depends on the tokens' number or order")
    for value in flow.carriers:
        if value.is_graph_output() or any(reader.graph is not graph for reader in value.consumers()):
            raise CannotMerge(f"every token of {value.name!r} is needed")
    return flow


def _residual_after(attention: Attention, facts: ShapeFacts) -> ir.Value:
    """Past the output's projection, its bias and any layer scale."""
    value = attention.result
    while (node := only_reader(value, "MatMul", "Add", "Mul")) and (rows := row_operands(node, TOKENS, facts)):
        value = node.outputs[0]
        if len(rows) == 2 and is_op(node, "Add") and is_f32(value) and rank(value) == 3:
            return value
    raise CannotMerge("no residual connection follows it")


def _special_tokens(nodes: Iterable[ir.Node], tokens: int) -> int:
    """Class, distillation and register tokens, which a Concat puts before the patches."""
    joins = [node for node in nodes if is_op(node, "Concat") and rank(node.outputs[0]) == 3]
    patches = [axis_size(node.inputs[-1], TOKENS) for node in joins if axis_size(node.outputs[0], TOKENS) == tokens]
    return max((tokens - count for count in patches if count and 2 * count > tokens), default=0)


def _follow_attention(flow: MergeFlow, found: Attention) -> None:
    nodes = attention_nodes(found)
    inner = [value for node in nodes for value in node.outputs if value is not found.result]
    if found.mask is not None:
        raise CannotMerge(f"the attention {found.name!r} has a mask or a position bias")
    if any(value.is_graph_output() or not nodes.issuperset(value.consumers()) for value in inner):
        raise CannotMerge(f"something reads the inside of the attention {found.name!r}")
    if flow.carriers.get(found.key) != 0 or flow.carriers.get(found.value) != 0:
        raise CannotMerge(f"the attention {found.name!r} takes keys or values from elsewhere")
    if found.query in flow.carriers:  # and otherwise it pools the tokens for queries of its own
        flow.carriers[found.result] = flow.carriers[found.query]
    flow.attentions.append(found)
    flow.nodes |= nodes


def _follow_node(flow: MergeFlow, node: ir.Node, facts: ShapeFacts) -> bool:
    carried = [index for index, value in enumerate(node.inputs) if value in flow.carriers]
    skipped = {flow.carriers[required(node, index)] for index in carried}
    first, axes = min(skipped), _axes(node) if carried == [0] else None
    if axes == [-1] or (row_operands(node, TOKENS, facts) == carried and len(skipped) == 1):
        if any(rank(value) != 3 for value in node.outputs):
            return False
        flow.carriers |= dict.fromkeys(node.outputs, first)
        flow.nodes.add(node)
        return True
    if axes != [TOKENS]:
        return False
    if is_op(node, "ReduceMean"):
        flow.means.append(node)
        return is_f32(node.inputs[0])
    arguments = [constant(value) for value in node.inputs[1:] if value is not None]
    numbers = [argument.ravel().tolist() for argument in arguments if argument is not None]
    if len(numbers) < len(arguments) or not all(numbers) or is_op(node, "Split") or min(numbers[0]) < 0:
        return False
    if is_op(node, "Gather"):
        flow.protected = max(flow.protected, first + max(numbers[0]) + 1)
        return True
    start, end = first + numbers[0][0], first + numbers[1][0]
    if numbers[3:] not in ([], [[1]]) or numbers[1][0] < 0:
        return False
    if end >= flow.tokens:
        flow.carriers[node.outputs[0]] = start
    flow.protected = max(flow.protected, start if end >= flow.tokens else end)
    return True


def _axes(node: ir.Node) -> list[int] | None:
    """Along which an op picks, cuts or averages its first operand, counted from the end of its three."""
    if is_op(node, "Gather", "Split"):
        axes = [attribute(node, "axis", 0)]
    elif is_op(node, "Slice", "ReduceMean"):
        given = constant(operand(node, 3 if is_op(node, "Slice") else 1))
        axes = attribute(node, "axes", ()) if given is None else given.tolist()
    else:
        return None
    return [axis % 3 - 3 for axis in axes]


def _multiplications(nodes: Iterable[ir.Node]) -> int:
    """Of the MatMuls and convolutions, with a free batch size taken as one."""
    total = 0
    for node in nodes:
        if is_op(node, "MatMul", "Conv"):
            terms = _sizes(node.inputs[1])[1:] if is_op(node, "Conv") else _sizes(node.inputs[0])[-1:]
            total += math.prod([*_sizes(node.outputs[0]), *terms])
    return total


def _sizes(value: ir.Value | None) -> list[int]:
    return [axis_size(value, axis) or 1 for axis in range(rank(value) or 0)]

"""Durations: estimates that a model rounds and adds up to decide how long its output is, as a voice does.

The least error can make one a frame longer, and everything after it then comes late.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from narrowcast.backends.onnx.editing import attribute, is_op

# The operands that give the size of an op's result.
_SIZES = {"Range": slice(1, 2), "ConstantOfShape": slice(0, 1), "Expand": slice(1, 2), "Tile": slice(1, 2)}


def find_duration_nodes(graph: ir.Graph) -> set[ir.Node]:
    """All that the durations are computed by."""
    sizes = [value for node in graph.all_nodes() for value in node.inputs[_SIZES.get(node.op_type, slice(0))]]
    sums = _operands(_upstream(sizes), lambda node: is_op(node, "ReduceSum", "CumSum"))
    # What is counted by way of a comparison, such as the boxes over a threshold, is no duration.
    roundings = _operands(_upstream(sums, ir.DataType.BOOL), _rounds)
    return _upstream(roundings)


def _rounds(node: ir.Node) -> bool:
    source = node.inputs[0].dtype if is_op(node, "Cast") and node.inputs[0] else None
    truncates = source is not None and source.is_floating_point() and ir.DataType(attribute(node, "to")).is_integer()
    return truncates or is_op(node, "Ceil", "Round", "Floor")


def _operands(nodes: Iterable[ir.Node], is_wanted: Callable[[ir.Node], bool]) -> list[ir.Value | None]:
    return [node.inputs[0] for node in nodes if is_wanted(node)]


def _upstream(values: Iterable[ir.Value | None], stop: ir.DataType | None = None) -> set[ir.Node]:
    """The nodes whose values, and not only whose shapes, go into `values`."""
    found: set[ir.Node] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        node = value.producer() if value and (stop is None or value.dtype != stop) else None
        if node and node not in found and not is_op(node, "Shape", "Size"):
            found.add(node)
            waiting += node.inputs
    return found

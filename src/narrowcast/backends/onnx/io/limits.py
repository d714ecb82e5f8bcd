"""The largest model that is taken, checked before any work is spent on it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path

import onnx

from narrowcast.errors import InputError

MOST_NODES = 500_000
DEEPEST_NESTING = 24
"""Of bodies and calls together. Protobuf itself cannot read bodies more than about 32 deep."""
MOST_WEIGHTS = 2**35


def check_limits(proto: onnx.ModelProto, path: Path) -> None:
    functions = {(function.domain, function.name, function.overload): function for function in proto.functions}
    counted: dict[tuple[tuple[str, str, str], int], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        """With every call of a local function written out, which can multiply a small file many times over."""
        if depth > DEEPEST_NESTING:
            raise too_deep(path)
        total = 0
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) in functions and (key, depth) not in counted:
                counted[key, depth] = count(functions[key].node, depth + 1)
            total += counted.get((key, depth), 1)
            total += sum(count(a.g.node, depth + 1) for a in node.attribute if a.type == onnx.AttributeProto.GRAPH)
        return total

    if (nodes := count(proto.graph.node, 0)) > MOST_NODES:
        raise InputError(f"{path} has {nodes:,} nodes, and the limit is {MOST_NODES:,}. Export it in parts.")
    sizes = [tensor.dims for tensor in proto.graph.initializer] + [s.dims for s in proto.graph.sparse_initializer]
    if (weights := sum(map(math.prod, sizes))) > MOST_WEIGHTS:
        raise InputError(f"{path} has {weights:,} weights, and the limit is {MOST_WEIGHTS:,}. Export it in parts.")


def too_deep(path: Path) -> InputError:
    return InputError(
        f"{path} nests control flow and local functions more than {DEEPEST_NESTING} deep, which is the limit, "
        "or has a function that calls itself. Export it with less nesting."
    )

"""Finding arithmetic on large integers, such as the hashing of ids. Sizes, masks and tokens stay small."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import COMPARISONS, MOVERS, line_up
from narrowcast.backends.onnx.editing import attribute, bodies, is_op, made_by, operand

_COUNT_NAME = re.compile(r"mask|length|position|(^|_|seq)lens?($|_)", re.IGNORECASE)
# Exporters write these for "no limit".
_EXTREMES = (2**31 - 1, -(2**31), 1 - 2**31, 2**63 - 1, -(2**63), 1 - 2**63)
_RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Cast")
_FIRST_OPERAND_MOVERS = (*MOVERS, "Cast", "Compress", "Unique", "TopK", "Neg", "Abs", "ReduceMax", "ReduceMin")
# These make a small number from a large one, so that no later op would fail on a wrong result.
_REDUCING = ("Mod", "Div", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Clip", "Min", "Max")
_ARITHMETIC = (*_REDUCING, *COMPARISONS, "Add", "Sub", "Mul", "Sum", "ReduceMax", "ReduceMin")


def large_integer_use(model: ir.Model, limit: int) -> str | None:
    """Where the model relies on integers that may pass `limit`, in words. It needs no inferred types."""
    bounds = _Bounds(model)
    for node in bounds.walk(model.graph):
        if is_op(node, *_ARITHMETIC) and _relies_on_large(node, bounds, limit):
            return f"the {node.op_type} {node.name or node.outputs[0].name!r}"
    return next((f"the output {value.name!r}" for value in model.graph.outputs if bounds.of(value) > limit), None)


def _relies_on_large(node: ir.Node, bounds: _Bounds, limit: int) -> bool:
    sizes = [bounds.of(value) for value in (*node.inputs, *node.outputs) if value]
    if any(limit < size < math.inf for size in sizes):
        return True
    unbounded = sum(math.isinf(bounds.of(value)) for value in node.inputs if value)
    if is_op(node, *COMPARISONS):  # with 0 or 1 it tests a mask, and with positions a length
        return unbounded > 1 or (unbounded == 1 and any(_constant_bound(value) > 1 for value in node.inputs if value))
    return unbounded > 0 if is_op(node, *_REDUCING) else unbounded > 1 and is_op(node, "Sub")


class _Bounds:
    """How large each integer can get: inf for what a caller chooses freely, and 1 for sizes and all else."""

    def __init__(self, model: ir.Model) -> None:
        self._free = {value for value in model.graph.inputs if not _COUNT_NAME.search(str(value.name))}
        self._known = {value: math.inf for value in self._free if _is_wide(value.dtype) and not _is_setting(value)}
        self._rows: dict[ir.Value, float] = {}
        """An index is below its table's number of rows, or else the call fails."""
        for node in model.graph.all_nodes():
            if is_op(node, "Gather"):
                table = node.inputs[0]
                size = table.shape[attribute(node, "axis", 0)] if table and table.shape else 1
                for value in _origins(node.inputs[1], _RESHAPES):
                    self._rows[value] = size if isinstance(size, int) else 1

    def of(self, value: ir.Value) -> float:
        if value not in self._known:
            self._known[value] = _constant_bound(value)
        return min(self._known[value], self._rows.get(value, math.inf))

    def walk(self, graph: ir.Graph) -> Iterator[ir.Node]:
        """Each node, once its results' bounds are known."""
        for node in graph:
            for body in bodies(node):
                for outer, inner in line_up(node.inputs, body.inputs):
                    self._known[inner] = self.of(outer)
                yield from self.walk(body)
                for result, inner in line_up(node.outputs, body.outputs):
                    self._known[result] = max(self.of(result), self.of(inner))
            if not bodies(node) and not is_op(node, "Constant"):
                results = node.outputs[:1] if is_op(node, "TopK", "Unique") else node.outputs
                self._known |= dict.fromkeys(results, self._result(node))
            yield node

    def _result(self, node: ir.Node) -> float:
        sizes = [self.of(value) for value in node.inputs if value]
        if is_op(node, "Cast"):
            if not _is_wide(ir.DataType(attribute(node, "to"))):
                return 1
            *_, source = _origins(node.inputs[0], (*MOVERS, "Cast"))
            is_float_id = source in self._free and source.dtype is not None and source.dtype.is_floating_point()
            return math.inf if is_float_id else sizes[0]
        if is_op(node, "Add", "Sub", "Sum"):
            return sum(sizes) - len(sizes) + 1  # so that sums of sizes stay at 1
        if is_op(node, "Mul"):
            return math.prod(sizes)
        if is_op(node, "Mod"):
            return sizes[1]
        if is_op(node, "Div", "BitShift"):
            return sizes[0]
        if is_op(node, "Concat", "Where", *_REDUCING):
            return max(sizes)
        return sizes[0] if is_op(node, *_FIRST_OPERAND_MOVERS) else 1


def _is_wide(dtype: ir.DataType | None) -> bool:
    return dtype is not None and dtype.is_integer() and dtype.bitwidth >= 32


def _is_setting(value: ir.Value) -> bool:
    """A lone number, such as a sample rate or a step, or one with a default."""
    return value.is_initializer() or (value.shape is not None and len(value.shape) == 0)


def _origins(value: ir.Value | None, ops: tuple[str, ...]) -> Iterator[ir.Value]:
    while value is not None:
        yield value
        value = operand(made_by(value, *ops), 0)


def _constant_bound(value: ir.Value) -> float:
    tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
    if tensor is None or not _is_wide(tensor.dtype):
        return 1
    array = tensor.numpy()
    return float(np.abs(array[~np.isin(array, _EXTREMES)].astype(np.float64)).max(initial=1))

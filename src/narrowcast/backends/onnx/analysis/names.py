"""The user's names for nodes and tensors, and the nodes that do their work once passes have fused or folded them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import is_random
from narrowcast.backends.onnx.editing import bodies, is_op
from narrowcast.backends.onnx.passes.cleanup import name_uniquely
from narrowcast.quantization.pins import SourceOp

_FOLD_INTO_WEIGHTS = ("BatchNormalization", "Mul", "Div", "Add", "Sub")


def fixed_values(model: ir.Model) -> set[ir.Value]:
    """The constants, and whatever is computed from them alone."""
    fixed = {value for graph in model.graphs() for value in graph.initializers.values()}
    for node in model.graph.all_nodes():
        read = [value for value in node.inputs if value is not None]
        if is_op(node, "Constant") or (read and fixed.issuperset(read) and not bodies(node) and not is_random(node)):
            fixed.update(node.outputs)
    return fixed


def source_ops(model: ir.Model) -> list[SourceOp]:
    """Gives all in a model that was just read unique names, which passes keep while the node or tensor lasts."""
    given = {node: (node.name or "", _names((*node.inputs, *node.outputs))) for node in model.graph.all_nodes()}
    name_uniquely(model)
    fixed, ops = fixed_values(model), []
    for node, (name, tensors) in given.items():
        inputs, outputs = _names(node.inputs), _names(node.outputs)
        constants = frozenset(_names([value for value in (*node.inputs, *node.outputs) if value in fixed]))
        renamed = tuple((old, new) for old, new in zip(tensors, (*inputs, *outputs), strict=True) if old != new)
        ops.append(SourceOp(str(node.name), name, node.op_type, inputs, outputs, constants, renamed))
    return ops


def _names(values: Sequence[ir.Value | None]) -> tuple[str, ...]:
    return tuple(value.name or "" if value else "" for value in values)


class Heirs:
    def __init__(self, ops: Sequence[SourceOp], prepared: ir.Model) -> None:
        self._old_nodes = {op.name for op in ops}
        self._old_values = {name for op in ops for name in op.outputs}
        self._readers: dict[str, list[SourceOp]] = defaultdict(list)
        for op in ops:
            for name in filter(None, op.inputs):
                self._readers[name].append(op)
        self._nodes = {node.name: node for node in prepared.graph.all_nodes()}
        self._values = {value.name: value for node in self._nodes.values() for value in node.outputs}

    def of(self, op: SourceOp) -> list[ir.Node]:
        """The node itself if it lasted, and the new nodes that make its results."""
        if op.constants.issuperset(op.outputs):
            return [self._nodes[op.name]] if op.name in self._nodes else []
        last = [node for value in self._results(op) if (node := value.producer())]
        heirs = dict.fromkeys([self._nodes[op.name]] if op.name in self._nodes else [])
        waiting = list(last)
        while waiting:
            node = waiting.pop()
            if node.name not in self._old_nodes and node not in heirs:
                heirs[node] = None
                made = (value for value in node.inputs if value and value.name not in self._old_values)
                waiting += [before for value in made if (before := value.producer())]
        return list(heirs or (last if op.op in _FOLD_INTO_WEIGHTS else ()))

    def _results(self, op: SourceOp) -> Iterator[ir.Value]:
        """The first values downstream that can be found again: by name, or as an operand of a node that lasted."""
        waiting, seen = list(op.outputs), set(op.outputs)
        while waiting:
            if (name := waiting.pop()) in self._values:
                yield self._values[name]
                continue
            for reader in self._readers.get(name, ()):
                node, index = self._nodes.get(reader.name), reader.inputs.index(name)
                if node is None:
                    waiting += set(reader.outputs) - seen
                    seen.update(reader.outputs)
                else:
                    yield from filter(None, node.inputs[index : index + 1])

"""Symbolic shapes for a call in which every input has as many rows, and no text outruns the model's tables."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.shapes import Dim, ShapeFacts
from narrowcast.backends.onnx.editing import is_op, made_by


def infer_batch_shapes(model: ir.Model) -> ShapeFacts:
    """As `infer_shapes`, but first axes that have one name are trusted to be equal. Other axes still need proof."""
    facts = _BatchFacts(model, {})
    twins: dict[str, str] = {}
    while facts.twins:
        twins |= facts.twins
        facts = _BatchFacts(model, twins)
    return facts


class _BatchFacts(ShapeFacts):
    def __init__(self, model: ir.Model, twins: Mapping[str, str]) -> None:
        super().__init__(model, twins)
        self._find_twins(frozenset(str(dims[0]) for value in model.graph.inputs if (dims := self.dims(value))))

    def _follow_dims(self, node: ir.Node) -> list[Dim] | None:
        if is_op(node, "Min", "Max"):
            return self._broadcast([self.dims(value) for value in node.inputs])
        return super()._follow_dims(node)

    def _prefix(self, source: list[Dim], arguments: list[list[Dim] | None]) -> list[Dim] | None:
        match arguments:
            case [[0], [str(length)], [int(axis)]] | [[0], [str(length)], [int(axis)], [1]]:
                if source[axis] == length or (isinstance(size := source[axis], int) and size > 1):
                    result = list(source)
                    result[axis] = length
                    return result
        return super()._prefix(source, arguments)

    def _reshape(self, source: list[Dim] | None, target: list[Dim], allow_zero: bool) -> list[Dim]:
        """A Reshape that changes one size's name, and nothing else, proves the two equal."""
        result = super()._reshape(source, target, allow_zero)
        before, after = ([size for size in dims if size != 1] for dims in (source or [], result))
        changed = [pair for pair in zip(before, after, strict=False) if pair[0] != pair[1]]
        if len(before) == len(after) and len(changed) == 1 and not self._in_body:
            self._find_twins(frozenset(map(str, changed[0])))
        return result

    def _follow_contents(self, node: ir.Node) -> list[Dim] | None:
        last = self.contents(node.inputs[1]) if is_op(node, "Sub", "Div") else None
        if last and is_op(node, "Sub") and self.contents(node.inputs[0]) == last:
            return [0] * len(last)
        if last and is_op(node, "Div") and (product := made_by(node.inputs[0], "Mul")):
            first, second = map(self.contents, product.inputs)
            if last in (first, second):
                return second if first == last else first
        return super()._follow_contents(node)

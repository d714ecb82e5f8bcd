"""Merging a vision transformer's tokens, after ToMe (arXiv 2210.09461).

As there, a token has a size, which is the number of patches that it stands for, and which weights it in later
attention and in means. Unlike there, any token may join any other, and those that get little attention go first.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.analysis.tokens import TOKENS, CannotMerge, MergeFlow, follow_tokens
from narrowcast.backends.onnx.editing import Editor, axis_size, constant, is_op, required
from narrowcast.backends.onnx.passes.attention import Attention, attention_nodes, find_attention
from narrowcast.backends.onnx.pipeline import tidy

_LEAST_NORM = 1e-4  # which f16 can hold
_TIE_BREAK = 1e-6  # so that even equal tokens rank one above another
_ABOVE_ANY_COST = 3.0  # an attention weight is at most 1, and 1 - cosine at most 2


@dataclass(frozen=True)
class _Sizes:
    count: int
    """Of the tokens."""
    column: ir.Value
    """[batch, tokens, 1]"""
    logs: ir.Value
    """[batch, 1, 1, tokens], to add to attention's scores."""


def merge_tokens(model: ir.Model, merges: Mapping[str, int]) -> None:
    """`merges` has the number of tokens to merge at each of some merge points. Raises ValueError if it does not fit."""
    flows, editor = _follow_all(model, merges), Editor(model)
    sizes: dict[ir.Value, _Sizes] = {}
    for flow in flows:
        name, before = flow.attention.name, sizes.get(flow.stream)
        most = (before.count if before else flow.tokens) - flow.protected - 1
        if merges[name] > most:
            raise ValueError(f"{merges[name]} tokens cannot be merged at {name!r}: the most is {max(most, 0)}.")
        sizes |= dict.fromkeys(flow.carriers, _Merge(editor, flow, before).write(merges[name]))
    for found in dict.fromkeys(found for flow in flows for found in flow.attentions):
        _weigh_attention(editor, found, sizes[found.key])
    for mean, skipped in {mean: flow.carriers[required(mean, 0)] for flow in flows for mean in flow.means}.items():
        _weigh_mean(editor, mean, skipped, sizes[required(mean, 0)])
    tidy(model)
    infer_shapes(model)


def _follow_all(model: ir.Model, merges: Mapping[str, int]) -> list[MergeFlow]:
    """In the order of depth."""
    facts = infer_shapes(model)
    attentions = {found.name: found for found in find_attention(model.graph)}
    for name, count in merges.items():
        if name not in attentions:
            raise ValueError(f"Tokens cannot be merged at {name!r}: it is not the Softmax of an attention.")
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"The tokens to merge at {name!r} must be a whole number from 0, not {count!r}.")
    flows = []
    for name in filter(merges.get, attentions):
        try:
            flows.append(follow_tokens(model.graph, attentions[name], facts))
        except CannotMerge as reason:
            raise ValueError(f"Tokens cannot be merged at {name!r}: {reason}.") from None
    return flows


class _Merge:
    """Writes one merge. No MatMul here has a weight or leads to a Softmax, so none is taken for a layer."""

    def __init__(self, editor: Editor, flow: MergeFlow, before: _Sizes | None) -> None:
        self._editor, self._flow, self._before = editor, flow, before
        self._name = f"{flow.attention.name}_merge"
        self._count = before.count if before else flow.tokens

    def write(self, merged: int) -> _Sizes:
        op, stream, left = self._op, self._flow.stream, self._count - merged
        readers = tuple(stream.uses())
        norms = self._norms(stream)
        units = op("Div", stream, norms)
        sizes = self._before.column if self._before else op("Expand", 1.0, op("Shape", norms))
        order = self._order(units, sizes)
        kept, going = self._editor.node("Split", self._name, [order, self._constant([left, merged])], 2, axis=1).outputs

        def pick(rows: ir.Value) -> list[ir.Value]:
            return [op("GatherND", rows, part, batch_dims=1) for part in (kept, going)]

        (kept_units, going_units), (kept_sizes, going_sizes) = pick(units), pick(sizes)
        kept_masses, going_masses = pick(op("Mul", norms, sizes))
        shut = np.where(np.arange(left) < self._flow.protected, -_ABOVE_ANY_COST, 0)[:, None]
        joins = op("Hardmax", op("Add", self._cosines(kept_units, going_units), shut), axis=1)  # [batch, left, merged]
        new_sizes = op("Add", kept_sizes, op("MatMul", joins, going_sizes))
        masses = op("Add", kept_masses, op("MatMul", joins, going_masses))
        shares = op("Div", op("Mul", joins, self._transposed(going_masses)), masses)
        means = op("Add", op("Mul", kept_units, op("Div", kept_masses, masses)), op("MatMul", shares, going_units))
        # A mean of vectors is shorter than they are, so it is stretched to their mean length.
        result = op("Mul", means, op("Div", op("Div", masses, new_sizes), self._norms(means)))
        for reader, index in readers:
            reader.replace_input_with(index, result)
        return _Sizes(left, new_sizes, op("Reshape", op("Log", new_sizes), [0, 1, 1, left]))

    def _order(self, units: ir.Value, sizes: ir.Value) -> ir.Value:
        """[batch, tokens, 1]: the protected tokens' indices in turn, then the others', from the dearest to merge.

        A token's cost is its attention times its distance from the nearest that gets more. So of a group of like
        tokens, all but one are cheap.
        """
        op, places = self._op, np.arange(self._count)[:, None]
        protected = places < self._flow.protected
        # Not one Mul: OpenVINO would fuse it into the mean before it, wrongly for a batch of several.
        weights = op("Mul", op("Where", protected, 0.0, self._attention_weights(sizes)), 1 + _TIE_BREAK * places)
        cosines = op("Where", op("Less", weights, self._transposed(weights)), self._cosines(units, units), -1.0)
        costs = op("Mul", weights, op("Sub", 1.0, op("ReduceMax", cosines, [2])))
        costs = op("Where", protected, _ABOVE_ANY_COST + self._flow.protected - places, costs)
        return self._editor.node("TopK", self._name, [costs, self._constant([self._count])], 2, axis=1).outputs[1]

    def _attention_weights(self, sizes: ir.Value) -> ir.Value:
        """[batch, tokens, 1]: what the mean query gives each token, averaged over the heads."""
        op, found = self._op, self._flow.attention
        query = op("Mul", op("ReduceMean", found.query, [1]), found.scale)
        by_head = op(
            "Reshape", op("Mul", found.key, query), [0, 0, found.heads, (axis_size(found.key, -1) or 0) // found.heads]
        )
        scores = op("Add", op("ReduceSum", by_head, [3], keepdims=0), op("Log", sizes))
        return op("ReduceMean", op("Softmax", scores, axis=1), [2])

    def _norms(self, rows: ir.Value) -> ir.Value:
        return self._op("Max", self._op("ReduceL2", rows, [2]), _LEAST_NORM)

    def _cosines(self, units: ir.Value, others: ir.Value) -> ir.Value:
        return self._op("MatMul", units, self._transposed(others))

    def _transposed(self, rows: ir.Value) -> ir.Value:
        return self._op("Transpose", rows, perm=[0, 2, 1])

    def _op(self, op: str, *inputs: ir.Value | np.ndarray | Sequence[int] | float, **attributes: Any) -> ir.Value:
        values = [given if isinstance(given, ir.Value) else self._constant(given) for given in inputs]
        return self._editor.op(op, f"{self._name}_{op}", *values, **attributes)

    def _constant(self, given: np.ndarray | Sequence[int] | float) -> ir.Value:
        array = np.asarray(given)
        return self._editor.constant(
            f"{self._name}_constant", array.astype(np.float32) if array.dtype == float else array
        )


def _weigh_attention(editor: Editor, found: Attention, sizes: _Sizes) -> None:
    """With the log of its size added to its scores, a key counts as that many copies of itself."""
    for node in sorted(attention_nodes(found), key=lambda node: str(node.name)):
        if is_op(node, "Softmax"):
            node.replace_input_with(0, editor.op("Add", f"{node.name}_sizes", node.inputs[0], sizes.logs))
        elif is_op(node, "Reshape") and (shape := constant(node.inputs[1])) is not None:
            node.replace_input_with(1, editor.integers(f"{node.name}_shape", [shape[0], 0, *shape[2:]]))


def _weigh_mean(editor: Editor, mean: ir.Node, skipped: int, sizes: _Sizes) -> None:
    name, rows, column = f"{mean.name}_sizes", required(mean, 0), sizes.column
    if skipped:
        bounds = (editor.integers(f"{name}_bound", [bound]) for bound in (skipped, sizes.count, TOKENS))
        column = editor.op("Slice", name, column, *bounds)
    weights = editor.op(
        "Div", name, column, editor.op("ReduceMean", name, column, editor.integers(f"{name}_axis", [TOKENS]))
    )
    mean.replace_input_with(0, editor.op("Mul", name, rows, weights))

"""Proving what a tensor holds at a padded or a real token, by following one element back to the attention mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.shapes import Dim, ShapeFacts
from narrowcast.backends.onnx.editing import (
    attribute,
    constant,
    is_op,
    made_by,
    operand,
    permutation,
    required,
    scalar,
    trace_back,
)

SHUTS_OUT = -1e4
"""What the oldest BERT exports add to a masked score. Softmax turns it into an exact 0."""
_LARGEST_BIAS = 1e3  # of one that a model has learned

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Neg": np.negative, "Not": np.logical_not,
    "And": np.logical_and, "Or": np.logical_or, "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal,
    "Greater": np.greater, "GreaterOrEqual": np.greater_equal,
}  # fmt: skip


class Index(Enum):
    """An index that is known only by what it points at. Where one occurs twice, it is the same number."""

    ROW = auto()
    REAL = auto()  # a real token of that row
    PADDED = auto()
    LENGTH = auto()
    ROW_START = auto()  # ROW * LENGTH, as exporters index the flattened mask
    FLAT_REAL = auto()
    FLAT_PADDED = auto()


_FLAT = {Index.REAL: Index.FLAT_REAL, Index.PADDED: Index.FLAT_PADDED}
Place = Sequence[Index | None]
"""An index for each axis. None stands for every index."""
Element = float | Index | None
"""None if it is unknown, or not the same throughout the place."""


class MaskFacts:
    def __init__(self, mask: ir.Value, shapes: ShapeFacts) -> None:
        self._mask, self._shapes = mask, shapes
        self.batch, self.length = self._dims(mask)

    def ignores_padding(self, scores: ir.Value, batch_axis: int, query_axis: int) -> bool:
        """Whether a softmax over the last axis gives a real query's padded keys no weight.

        The query must see itself, since one that sees no key at all averages over every key.
        """
        place: list[Index | None] = [None] * len(self._dims(scores))
        place[batch_axis], place[query_axis] = Index.ROW, Index.REAL
        padded = self._offset(scores, [*place[:-1], Index.PADDED], max)
        own = self._offset(scores, [*place[:-1], Index.REAL], min)
        return padded is not None and own is not None and padded <= SHUTS_OUT and own > -_LARGEST_BIAS

    def _offset(self, scores: ir.Value, place: Place, bound: Callable[[list[float]], float]) -> float | None:
        """The most or the least that masks add to a score."""
        if isinstance(element := self.element(scores, place), float):
            return element
        table = constant(trace_back(scores, *_RESHAPES, "Gather", "Transpose", "Expand", "Slice"))
        if table is not None and table.size:
            extreme = bound([float(table.min()), float(table.max())])
            return 0.0 if abs(extreme) < _LARGEST_BIAS else extreme
        if made_by(scores, "MatMul"):
            return 0.0
        if not (node := made_by(scores, "Add", "Mul", "Div", "Where")):
            return None
        positions = [0, 1] if is_op(node, "Add") else [0]
        if is_op(node, "Where"):
            condition = self.operand(node, 0, place)
            positions = [1 if condition else 2] if isinstance(condition, float) else [1, 2]
        parts = [self._offset(value := required(node, at), self._broadcast(value, place), bound) for at in positions]
        known = [part for part in parts if part is not None]
        if len(known) < len(parts):
            return None
        if is_op(node, "Add", "Where"):
            return sum(known) if is_op(node, "Add") else bound(known)
        factor = scalar(node.inputs[1])
        return None if not factor or factor < 0 else known[0] * (factor if is_op(node, "Mul") else 1 / factor)

    def operand(self, node: ir.Node, position: int, place: Place) -> Element:
        """The element that a broadcasting op reads for `place` of its result."""
        value = required(node, position)
        return self.element(value, self._broadcast(value, place))

    def element(self, value: ir.Value, place: Place) -> Element:
        if self._shapes.dims(value) is None:
            return None
        if value is self._mask:
            in_row = place[0] is Index.ROW or self.batch == 1
            return {Index.REAL: 1.0, Index.PADDED: 0.0}.get(place[1]) if in_row and place[1] else None
        if (array := constant(value)) is not None:
            return self._constant(array, place)
        if self._shapes.contents(value) == [self.length]:
            return Index.LENGTH
        if (node := value.producer()) is None or node.domain:
            return None
        if is_op(node, "ConstantOfShape"):
            fill = attribute(node, "value")
            return 0.0 if fill is None else float(fill.numpy().item())
        if is_op(node, "Range"):
            return place[0] if (scalar(node.inputs[0]), scalar(node.inputs[2])) == (0, 1) else None
        if is_op(node, "Cast"):
            return _cast(self.operand(node, 0, place), ir.DataType(attribute(node, "to")))
        if is_op(node, "Where"):
            condition = self.operand(node, 0, place)
            return self.operand(node, 1 if condition else 2, place) if isinstance(condition, float) else None
        if node.op_type in _ARITHMETIC:
            return self._compute(node.op_type, [self.operand(node, at, place) for at in range(len(node.inputs))])
        return self._moved(node, place)

    def _moved(self, node: ir.Node, place: Place) -> Element:
        if is_op(node, "Expand"):
            return self.operand(node, 0, place)
        if is_op(node, "Transpose") and (order := permutation(node)):
            return self.element(required(node, 0), [place[order.index(axis)] for axis in range(len(order))])
        if is_op(node, "Slice"):
            starts, steps = self._shapes.contents(node.inputs[1]), operand(node, 4)
            is_prefix = starts is not None and set(starts) == {0} and (steps is None or scalar(steps) == 1)
            return self.element(required(node, 0), place) if is_prefix else None
        if is_op(node, *_RESHAPES):
            return self._reshaped(node.outputs[0], place)
        if is_op(node, "Gather") and attribute(node, "axis", 0) == 0:
            index = self.element(indices := required(node, 1), place[: len(self._dims(indices))])
            tokens = (token for token, flat in _FLAT.items() if index is flat or (index is token and self.batch == 1))
            token = next(tokens, None)
            source = trace_back(node.inputs[0], *_RESHAPES)
            is_flat = self._dims(node.inputs[0])[1:] in ([], [1]) and self._dims(source) == [self.batch, self.length]
            return self.element(source, [Index.ROW, token]) if source and token and is_flat else None
        if is_op(node, "GatherND") and not attribute(node, "batch_dims", 0):
            parts = self._index_tuple(required(node, 1), place)
            if len(parts) == len(self._dims(node.inputs[0])) > 0:
                return self.element(required(node, 0), [i if isinstance(i, Index) else None for i in parts])
        return None

    def _index_tuple(self, indices: ir.Value, place: Place) -> list[Element]:
        """GatherND's last axis."""
        if self._dims(indices)[:-1] and len(self._dims(indices)) != len(place) + 1:
            return []
        if (array := constant(indices)) is not None:
            return [self._constant(part, place) for part in np.moveaxis(array, -1, 0)]
        joined = made_by(indices, "Concat")
        if not joined or any(self._dims(part)[-1:] != [1] for part in joined.inputs):
            return []
        if attribute(joined, "axis") not in (-1, len(place)):
            return []
        return [self.element(part, [*place, None]) for part in joined.inputs if part]

    def _reshaped(self, value: ir.Value, place: Place) -> Element:
        """Through reshapes that, taken together, only add or drop axes of length one."""
        long = [(size, index) for size, index in zip(self._dims(value), place, strict=True) if size != 1]
        source: ir.Value | None = value
        while source := operand(made_by(source, *_RESHAPES), 0):
            if [size for size in self._dims(source) if size != 1] == [size for size, _ in long]:
                indices = (index for _, index in long)
                return self.element(source, [None if size == 1 else next(indices) for size in self._dims(source)])
        return None

    def _constant(self, array: np.ndarray, place: Place) -> Element:
        """A fixed-length export holds its positions and its causal mask as constants."""
        if array.dtype.kind not in "biuf" or not array.size:
            return None
        real = [axis for axis, index in enumerate(place) if index is Index.REAL]
        seen = np.diagonal(array, 0, *real) if len(real) == 2 else array
        if seen.min() == seen.max():
            return float(seen.flat[0])
        along: Sequence[np.ndarray] = np.indices(array.shape, np.int64, sparse=True)
        grids = {index: grid for index, grid in zip(place, along, strict=True) if index}
        if Index.ROW in grids and isinstance(self.length, int):
            grids[Index.ROW_START] = start = grids[Index.ROW] * self.length
            grids |= {flat: start + grids[token] for token, flat in _FLAT.items() if token in grids}
        return next((index for index, grid in grids.items() if (array == grid).all()), None)

    def _compute(self, op: str, operands: list[Element]) -> Element:
        first, last = operands[0], operands[-1]
        if all(isinstance(element, float) for element in operands):
            with np.errstate(all="ignore"):
                return float(_ARITHMETIC[op](*operands))
        if op in ("And", "Or"):
            return settled if (settled := float(op == "Or")) in operands else None
        if op == "Mul" and Index.ROW in operands:
            return Index.ROW_START if Index.LENGTH in operands or self.length in operands else None
        if op == "Add" and Index.ROW_START in operands:
            return next((flat for token, flat in _FLAT.items() if token in operands), None)
        if op in ("Add", "Sub") and last == 0:
            return first
        if op == "Add" and first == 0:
            return last
        if isinstance(first, Index) and first is last and op not in ("Add", "Mul", "Neg", "Not"):
            return float(_ARITHMETIC[op](0, 0))
        return 1.0 if op == "GreaterOrEqual" and isinstance(first, Index) and last == 0 else None

    def _broadcast(self, value: ir.Value, place: Place) -> Place:
        """An index carries over only to an axis that is known not to be broadcast."""
        sizes = {Index.ROW: self.batch, Index.REAL: self.length, Index.PADDED: self.length}
        dims = self._dims(value)
        own = place[len(place) - len(dims) :]
        return [index if index and sizes[index] == size else None for size, index in zip(dims, own, strict=False)]

    def _dims(self, value: ir.Value | None) -> list[Dim]:
        return self._shapes.dims(value) or []


def _cast(element: Element, dtype: ir.DataType) -> Element:
    if not isinstance(element, float):
        return element if dtype in (ir.DataType.INT32, ir.DataType.INT64) else None
    with np.errstate(all="ignore"):
        return float(np.array(element).astype(dtype.numpy())) if dtype != ir.DataType.STRING else None

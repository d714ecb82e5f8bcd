"""Finding the ops that need not run on padding.

From the first layers on, each tensor's batch and token axes are followed. Its padded positions are taken to be
spoilt, and every op that reads it must be shown to keep them away from the real ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.masks import Index, MaskFacts
from narrowcast.backends.onnx.analysis.operands import COMPARISONS, is_f32
from narrowcast.backends.onnx.analysis.rows import POINTWISE
from narrowcast.backends.onnx.analysis.shapes import Dim, ShapeFacts
from narrowcast.backends.onnx.editing import (
    attribute,
    bodies,
    constant,
    is_op,
    made_by,
    operand,
    permutation,
    rank,
    required,
    scalar,
)
from narrowcast.backends.onnx.passes.unflattening import keep_tokens_apart
from narrowcast.quantization.unpadding import Padding

BATCH, TOKEN = "batch", "token"
Axes = tuple[str | None, ...]
"""BATCH, TOKEN or None, for each axis of a tensor."""

ELEMENTWISE = (
    *POINTWISE, *COMPARISONS, "Where", "And", "Or", "Not", "Neg", "Abs", "Exp", "Log", "Reciprocal", "Min", "Max",
    "Clip", "IsNaN", "Identity", "LeakyRelu", "Elu", "Softplus", "HardSigmoid", "HardSwish", "Mish", "Swish",
)  # fmt: skip
_NORMS = ("LayerNormalization", "RMSNormalization")
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSumSquare")


def find_padding(model: ir.Model) -> Padding | None:
    """For a prepared graph, which is left as it is. None unless an input provably masks every attention."""
    model = model.clone()
    shapes = keep_tokens_apart(model)
    for mask in model.graph.inputs:
        try:
            return TokenFlow(model.graph, mask, shapes).padding
        except ValueError:
            continue
    return None


@dataclass(frozen=True)
class Step:
    """The axes of a node's results, and of its operands by position."""

    result: Axes
    operands: dict[int, Axes]


class TokenFlow:
    """Raises a ValueError that names the op, if padding may reach a real token."""

    def __init__(self, graph: ir.Graph, mask: ir.Value, shapes: ShapeFacts) -> None:
        if rank(mask) != 2 or mask.is_initializer() or (shapes.dims(mask) or [1])[-1] == 1:
            raise ValueError(f"the input {mask.name!r} is not a mask of shape [batch, tokens]")
        self.shapes, self._masks = shapes, MaskFacts(mask, shapes)
        self._sizes = {BATCH: self._masks.batch, TOKEN: self._masks.length}
        self.axes: dict[ir.Value, Axes] = {}
        """Of the tensors whose padded positions are spoilt."""
        self.steps: dict[ir.Node, Step] = {}
        """The nodes that make them."""
        self.exits: list[ir.Node] = []
        """Nodes that read such a tensor at its full size, and give an unspoilt one."""
        self.picks: list[ir.Node] = []
        """Those among them that take single tokens, which only a call's mask can show to be real."""
        self._probabilities: set[ir.Value] = set()
        self._later: set[ir.Value | None] = set()
        for node in graph:
            self._visit(node)
        if not self._probabilities:
            raise ValueError(f"the input {mask.name!r} masks no attention")
        outputs = {str(value.name): self._output_axes(value) for value in graph.outputs if value in self.axes}
        self.padding = Padding(str(mask.name), outputs)
        if any(value in self._later for pick in self.picks for reader in pickers(pick) for value in reader.inputs[1:]):
            raise ValueError("a token is picked by an index that the layers compute")

    def dims(self, value: ir.Value | None) -> list[Dim]:
        return self.shapes.dims(value) or []

    def operand_axes(self, value: ir.Value | None, result: Axes) -> Axes | None:
        """Of an operand that is broadcast to `result`. None where it might be broadcast along them, and might not."""
        if (dims := self.shapes.dims(value)) is None or len(dims) > len(result):
            return None
        pairs = list(zip(dims, result[len(result) - len(dims) :], strict=True))
        if any(axis and size not in (1, self._sizes[axis]) for size, axis in pairs):
            return None
        return tuple(axis if axis and size == self._sizes[axis] else None for size, axis in pairs)

    def has_known_shape(self, value: ir.Value, axes: Axes) -> bool:
        dims = self.dims(value)
        return len(dims) == len(axes) and all(
            size == self._sizes[axis] if axis else isinstance(size, int) for size, axis in zip(dims, axes, strict=True)
        )

    def _output_axes(self, value: ir.Value) -> tuple[int, int]:
        axes = self.axes[value]
        if axes.count(TOKEN) != 1 or not (value.dtype and value.dtype.is_floating_point()):
            raise ValueError(f"the output {value.name!r} does not hold floats for each token")
        return axes.index(BATCH), axes.index(TOKEN)

    def _visit(self, node: ir.Node) -> None:
        inner = [value for body in bodies(node) for part in body.all_nodes() for value in part.inputs]
        is_spoilt = any(value in self.axes for value in (*node.inputs, *inner))
        if is_spoilt and is_op(node, "Shape"):
            return
        if is_spoilt or self._later.intersection((*node.inputs, *inner)):
            self._later.update(node.outputs)
        if not is_spoilt and not self._is_layer(node):
            return
        if is_spoilt and (self._is_pick(node) or self._overwrites_padding(node)):
            self.exits.append(node)
            self.picks += [node] if self._is_pick(node) else []
            return
        step = self._follow(node)
        if step is None or not self._is_sound(node, step):
            raise ValueError(f"the {node.op_type} {node.name!r} may carry padding into real tokens")
        self.steps[node] = step
        self.axes.update(dict.fromkeys(node.outputs, step.result))
        self._later.update(node.outputs)

    def _is_layer(self, node: ir.Node) -> bool:
        """What comes before the first layers runs at full size, so positions are right whatever is dropped."""
        is_dense = is_op(node, "MatMul") and len(self.dims(node.inputs[1])) == 2
        return (
            (is_dense or is_op(node, *_NORMS))
            and is_f32(node.inputs[0])
            and self.has_known_shape(required(node, 0), (BATCH, TOKEN, None))
        )

    def _is_sound(self, node: ir.Node, step: Step) -> bool:
        spoilt = {position: self.axes[value] for position, value in enumerate(node.inputs) if value in self.axes}
        return (
            all(step.operands.get(position) == axes for position, axes in spoilt.items())
            and step.result.count(BATCH) == 1
            and TOKEN in step.result
            and all(self.has_known_shape(value, step.result) for value in node.outputs)
        )

    def _is_pick(self, node: ir.Node) -> bool:
        """Pooling by the first token, the last, or one at a computed place."""
        if self.axes.get(node.inputs[0]) != (BATCH, TOKEN, None):  # type: ignore[arg-type]
            return False
        if is_op(node, "Flatten"):
            readers = pickers(node)
            by_row = all(is_op(reader, "Gather") and attribute(reader, "axis", 0) == 0 for reader in readers)
            return attribute(node, "axis", 1) == 2 and by_row and not node.outputs[0].is_graph_output()
        if is_op(node, "GatherND"):
            return not attribute(node, "batch_dims", 0) and self.dims(node.inputs[1])[-1:] == [2]
        return is_op(node, "Gather", "Slice") and _working_axes(node, 3) == [1]

    def _overwrites_padding(self, node: ir.Node) -> bool:
        """As pooling by the mask does."""
        spoilt = [position for position, value in enumerate(node.inputs) if value in self.axes]
        if len(spoilt) != 1 or self.axes[required(node, spoilt[0])] != (BATCH, TOKEN, None):
            return False
        if len(self.dims(node.outputs[0])) != 3:
            return False
        place = (Index.ROW, Index.PADDED, None)
        if is_op(node, "Mul"):
            return self._masks.operand(node, 1 - spoilt[0], place) == 0
        if is_op(node, "Where"):
            return spoilt != [0] and self._masks.operand(node, 0, place) == spoilt[0] - 1
        is_sum = is_op(node, "MatMul") and spoilt == [1]
        return is_sum and self._masks.operand(node, 0, (Index.ROW, None, Index.PADDED)) == 0

    def _follow(self, node: ir.Node) -> Step | None:
        if is_op(node, *ELEMENTWISE):
            return self._elementwise(node)
        if is_op(node, "Concat"):
            step = self._elementwise(node)
            return step if step and step.result[attribute(node, "axis")] is None else None
        if (data := operand(node, 0)) is None or (data not in self.axes and not self._is_layer(node)):
            return None
        axes = self.axes.get(data, (BATCH, TOKEN, None))
        if is_op(node, "MatMul"):
            return self._product(node, axes)
        result = self._rearranged(node, axes) or self._along_other_axes(node, axes) or self._softmax(node, axes)
        return Step(result, {0: axes}) if result else None

    def _elementwise(self, node: ir.Node) -> Step | None:
        result: list[str | None] = [None] * len(self.dims(node.outputs[0]))
        for value in node.inputs:
            for back, axis in enumerate(reversed(self.axes.get(value, ())[: len(result)]) if value else (), 1):
                result[-back] = result[-back] or axis
        given = {at: self.operand_axes(value, tuple(result)) for at, value in enumerate(node.inputs) if value}
        operands = {position: axes for position, axes in given.items() if axes is not None}
        guards_nan = is_op(node, "Where") and scalar(node.inputs[1]) == 0 and made_by(node.inputs[0], "IsNaN")
        if (guards_nan or is_op(node, "Cast", "Identity")) and node.inputs[-1] in self._probabilities:
            self._probabilities.add(node.outputs[0])
        return Step(tuple(result), operands) if len(operands) == len(given) else None

    def _product(self, node: ir.Node, left: Axes) -> Step | None:
        if (right := self.axes.get(required(node, 1))) is None:
            return Step(left, {0: left}) if left[-1] is None and len(self.dims(node.inputs[1])) == 2 else None
        summed = TOKEN if node.inputs[0] in self._probabilities else None
        if left[:-2] != right[:-2] or left[-1] != summed or right[-2] != summed:
            return None
        return Step((*left[:-1], right[-1]), {0: left, 1: right})

    def _softmax(self, node: ir.Node, axes: Axes) -> Axes | None:
        if not is_op(node, "Softmax") or _working_axes(node, len(axes)) != [len(axes) - 1]:
            return None
        if axes[-1] != TOKEN or axes.count(TOKEN) != 2:
            return None
        if not self._masks.ignores_padding(required(node, 0), axes.index(BATCH), axes.index(TOKEN)):
            return None
        self._probabilities.add(node.outputs[0])
        return axes

    def _along_other_axes(self, node: ir.Node, axes: Axes) -> Axes | None:
        working = _working_axes(node, len(axes))
        if not working or any(axes[axis] for axis in working):
            return None
        if is_op(node, *_NORMS) and any(len(self.dims(value)) > len(working) for value in node.inputs[1:]):
            return None
        if is_op(node, "Gather"):
            return (*axes[: working[0]], *[None] * len(self.dims(node.inputs[1])), *axes[working[0] + 1 :])
        drops = is_op(node, "Squeeze") or (is_op(node, *_REDUCTIONS) and not attribute(node, "keepdims", 1))
        return tuple(axis for position, axis in enumerate(axes) if not (drops and position in working))

    def _rearranged(self, node: ir.Node, axes: Axes) -> Axes | None:
        before, after = self.dims(node.inputs[0]), self.dims(node.outputs[0])
        if is_op(node, "Transpose"):
            return tuple(axes[axis] for axis in permutation(node))
        if is_op(node, "Expand"):
            return axes
        if is_op(node, "Unsqueeze") and (added := constant(node.inputs[1])) is not None and after:
            old = iter(axes)
            return tuple(None if axis in added % len(after) else next(old) for axis in range(len(after)))
        if is_op(node, "Reshape") and axes[0] == BATCH and axes.count(TOKEN) == 1:
            ahead = _product_of(before[1 : axes.index(TOKEN)])
            for token in range(1, len(after)):
                if after[token] == self._sizes[TOKEN] and _product_of(after[1:token]) == ahead:
                    return (BATCH, *(TOKEN if axis == token else None for axis in range(1, len(after))))
        return None


def pickers(pick: ir.Node) -> Sequence[ir.Node]:
    """The nodes that hold a pick's indices."""
    return pick.outputs[0].consumers() if is_op(pick, "Flatten") else [pick]


def _working_axes(node: ir.Node, count: int) -> list[int] | None:
    """Those along which an op mixes, cuts or drops elements. None for any other op."""
    if is_op(node, "Softmax", "LogSoftmax", "Split", "Gather"):
        return [attribute(node, "axis", 0 if is_op(node, "Split", "Gather") else -1) % count]
    if is_op(node, *_NORMS):
        return list(range(attribute(node, "axis", -1) % count, count))
    if not is_op(node, "Slice", "Squeeze", *_REDUCTIONS):
        return None
    given = constant(operand(node, 3 if is_op(node, "Slice") else 1))
    return None if given is None else [int(axis) % count for axis in given.ravel()]


def _product_of(dims: list[Dim]) -> int:
    return math.prod(size if isinstance(size, int) else 0 for size in dims)

"""Running a transformer's layers without their padding. Inputs and outputs keep their shapes.

A tensor is full, as in the original; trimmed, without the columns that no row uses; or packed, as
[1, real tokens, width]. No op that is added here holds a width, so layers can still be pruned afterwards.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.padding import BATCH, ELEMENTWISE, TOKEN, Axes, Step, TokenFlow, pickers
from narrowcast.backends.onnx.editing import Editor, attribute, attributes_of, is_op, made_by, required
from narrowcast.backends.onnx.passes.unflattening import keep_tokens_apart
from narrowcast.quantization.unpadding import Unpadding

_ROWS: Axes = (BATCH, TOKEN, None)
_INT64 = ir.DataType.INT64


def unpad(model: ir.Model, unpadding: Unpadding) -> None:
    """For a prepared graph. Shapes must be inferred again afterwards."""
    mask = next((value for value in model.graph.inputs if value.name == unpadding.mask), None)
    if mask is None:
        raise ValueError(f"the model has no input {unpadding.mask!r}")
    flow, fills = TokenFlow(model.graph, mask, keep_tokens_apart(model)), dict(unpadding.fills)
    if set(fills) != set(flow.padding.outputs):
        raise ValueError(
            f"padding reaches the outputs {list(flow.padding.outputs)}, but the fills are for {list(fills)}"
        )
    _Unpadder(Editor(model), flow, mask, unpadding.pack).rewrite(fills)


class _Unpadder:
    def __init__(self, editor: Editor, flow: TokenFlow, mask: ir.Value, pack: bool) -> None:
        self._editor, self._flow, self._mask, self._packs = editor, flow, mask, pack
        self._packed: set[ir.Value] = set()
        self._copies: dict[tuple[object, ...], ir.Value] = {}

    def rewrite(self, fills: dict[str, float]) -> None:
        flow, editor = self._flow, self._editor
        self._keep_shapes_full()
        for node, step in flow.steps.items():
            self._rewrite_step(node, step)
        for node in flow.exits:
            for position, value in enumerate(node.inputs):
                if value in flow.axes:
                    node.replace_input_with(position, self._restore(value, self._kept, 0.0))
        for value in dict.fromkeys(value for value in editor.graph.outputs if value in flow.axes):
            filled = self._restore(value, self._real, fills[str(value.name)])
            editor.replace_output(value, filled, f"{value.name}_unpadded").type = value.type

    def _keep_shapes_full(self) -> None:
        """Masks and positions are computed from the layers' shapes, and are needed at their full size."""
        for node in tuple(self._editor.graph):
            if is_op(node, "Shape") and (value := required(node, 0)) in self._flow.axes:
                part = slice(attribute(node, "start", 0), attribute(node, "end"))
                self._editor.replace(node.outputs[0], self._shape(value, self._flow.axes[value], self._mask, part))

    def _rewrite_step(self, node: ir.Node, step: Step) -> None:
        moved = {position: axes for position, axes in step.operands.items() if any(axes)}
        is_rowwise = step.result == _ROWS and all(axes == _ROWS for axes in moved.values())
        packs = self._packs and is_rowwise and not is_op(node, "Reshape", "Expand")
        for position, axes in moved.items():
            value = required(node, position)
            node.replace_input_with(position, self._pack(value) if packs else self._trim(value, axes))
        if packs:
            self._packed.update(node.outputs)
        elif is_op(node, "Expand"):
            node.replace_input_with(1, self._shape(node.outputs[0], step.result, self._kept_trimmed))
        elif is_op(node, "Reshape"):
            stays = step.result.index(TOKEN) == step.operands[0].index(TOKEN)
            sizes = {BATCH: 0, TOKEN: 0 if stays else -1}
            pairs = zip(self._flow.dims(node.outputs[0]), step.result, strict=True)
            node.replace_input_with(1, self._integers([sizes[axis] if axis else int(size) for size, axis in pairs]))
            node.attributes.pop("allowzero", None)

    def _pack(self, value: ir.Value) -> ir.Value:
        if value in self._packed:
            return value
        if (key := ("packed", value)) not in self._copies:
            self._copies[key] = self._op("GatherND", self._trim(value, _ROWS), self._token_places)
        return self._copies[key]

    def _trim(self, value: ir.Value, axes: Axes) -> ir.Value:
        if TOKEN not in axes or (value in self._flow.axes and value not in self._packed):
            return value
        if (key := (value, axes)) not in self._copies:
            if value in self._packed:
                self._copies[key] = self._op("GatherND", value, self._unpacking_places)
            else:
                self._copies[key] = self._recompute_trimmed(value, axes) or self._drop_columns(value, axes)
        return self._copies[key]

    def _recompute_trimmed(self, value: ir.Value, axes: Axes) -> ir.Value | None:
        """An attention mask is cheaper to make small than to cut, and so keeps the form that runtimes fuse."""
        node, flow = made_by(value, *ELEMENTWISE, "Expand"), self._flow
        if node is None or axes[-1] != TOKEN or node in flow.exits or not flow.has_known_shape(value, axes):
            return None
        inputs = list(node.inputs)
        if is_op(node, "Expand"):
            inputs[1] = self._shape(value, axes, self._kept_trimmed)
        for position, source in enumerate(node.inputs[: 1 if is_op(node, "Expand") else None]):
            if source is not None:
                if (own := flow.operand_axes(source, axes)) is None:
                    return None
                inputs[position] = self._trim(source, own)
        return self._op(node.op_type, *inputs, **attributes_of(node))

    def _drop_columns(self, value: ir.Value, axes: Axes) -> ir.Value:
        for position, axis in enumerate(axes):
            if axis == TOKEN:
                value = self._op("Gather", value, self._columns, axis=position)
        return value

    def _restore(self, value: ir.Value, wanted: ir.Value, fill: float) -> ir.Value:
        """At full size, with `fill` where `wanted` is 0. Those places read a token of fills that is put in front."""
        axes, is_packed = self._flow.axes[value], value in self._packed
        assert value.dtype is not None
        filler = self._editor.constant("unpad_fill", np.array(fill, value.dtype.numpy()))
        order = [axes.index(BATCH), axes.index(TOKEN), *(position for position, axis in enumerate(axes) if not axis)]
        if is_moved := order != sorted(order):
            value = self._op("Transpose", value, perm=order)
        value = self._op("Pad", value, self._integers([1, 0]), filler, self._integers([1]))
        numbers = self._op("Mul", self._token_numbers if is_packed else self._column_numbers, wanted)
        if is_packed:
            return self._op("GatherND", value, self._in_first_row(numbers))
        value = self._op("GatherND", value, self._op("Unsqueeze", numbers, self._integers([2])), batch_dims=1)
        return self._op("Transpose", value, perm=np.argsort(order).tolist()) if is_moved else value

    @cached_property
    def _real(self) -> ir.Value:
        """[batch, tokens], of 0 and 1."""
        return self._op("Cast", self._op("Cast", self._mask, to=ir.DataType.BOOL), to=_INT64)

    @cached_property
    def _kept(self) -> ir.Value:
        """The real tokens. All are kept in a call that has none, or whose pooling picks a padded one."""
        is_safe = self._op("ReduceMax", self._real, keepdims=0)
        for pick in self._flow.picks:
            flags = self._op("Unsqueeze", self._real, self._integers([2]))
            flags = self._op("Flatten", flags, axis=2) if is_op(pick, "Flatten") else flags
            for node in pickers(pick):
                picked = self._op(node.op_type, flags, *node.inputs[1:], **attributes_of(node))
                is_safe = self._op("Min", is_safe, self._op("ReduceMin", picked, keepdims=0))
        return self._op("Max", self._real, self._op("Sub", self._integers(1), is_safe))

    @cached_property
    def _used(self) -> ir.Value:
        """[tokens], with 1 for a column that some row uses."""
        return self._op("ReduceMax", self._kept, self._integers([0]), keepdims=0)

    @cached_property
    def _columns(self) -> ir.Value:
        return self._op("Squeeze", self._op("NonZero", self._used), self._integers([0]))

    @cached_property
    def _column_numbers(self) -> ir.Value:
        """[tokens]: each column's place when trimmed, counted from 1."""
        return self._op("CumSum", self._used, self._integers(0))

    @cached_property
    def _kept_trimmed(self) -> ir.Value:
        return self._drop_columns(self._kept, (BATCH, TOKEN))

    @cached_property
    def _token_places(self) -> ir.Value:
        """[1, real tokens, (row, trimmed column)]"""
        places = self._op("Transpose", self._op("NonZero", self._kept_trimmed), perm=[1, 0])
        return self._op("Unsqueeze", places, self._integers([0]))

    @cached_property
    def _token_numbers(self) -> ir.Value:
        """[batch, tokens]: each token's place when packed, counted from 1."""
        counts = self._op("CumSum", self._op("Reshape", self._kept, self._integers([-1])), self._integers(0))
        return self._op("Reshape", counts, self._op("Shape", self._mask))

    @cached_property
    def _unpacking_places(self) -> ir.Value:
        """Padding gets a copy of a real token, which the mask hides and which widens no range."""
        places = self._op("Sub", self._drop_columns(self._token_numbers, (BATCH, TOKEN)), self._integers(1))
        return self._in_first_row(self._op("Max", places, self._integers(0)))

    def _in_first_row(self, places: ir.Value) -> ir.Value:
        """GatherND's indices into a packed tensor."""
        pairs = self._op("Unsqueeze", places, self._integers([2]))
        return self._op("Mul", pairs, self._integers([0, 1]))

    def _shape(self, value: ir.Value, axes: Axes, mask: ir.Value, part: slice = slice(None)) -> ir.Value:
        """The shape of `value`, with the batch and the length of `mask`."""
        sizes = []
        for size, axis in list(zip(self._flow.dims(value), axes, strict=True))[part]:
            start = int(axis == TOKEN)
            sizes.append(self._op("Shape", mask, start=start, end=start + 1) if axis else self._integers([int(size)]))
        return self._op("Concat", *sizes, axis=0) if sizes else self._integers([])

    def _op(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self._editor.op(op, f"unpad_{op}", *inputs, **attributes)

    def _integers(self, values: int | list[int]) -> ir.Value:
        return self._editor.integers("unpad_constant", values)

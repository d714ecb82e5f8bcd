"""Calibration inside the graph: each tensor is reduced where it is made, so no whole activation leaves the runtime."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableSequence, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, attribute, bodies, is_op
from narrowcast.quantization.observers import ELEMENTS_PER_ROW, MOST_ROWS, PICKS, ObservedChannels


class _Summary(NamedTuple):
    """Its shapes do not depend on the tensor's, so a loop can carry it."""

    low: ir.Value
    high: ir.Value
    total: ir.Value
    rows: ir.Value
    sample: ir.Value


class _ObserverWriter:
    def __init__(self, model: ir.Model, tensors: Mapping[str, ObservedChannels | None]) -> None:
        self._editor, self._tensors = Editor(model), tensors
        editor, picks = self._editor, ir.val(PICKS, ir.DataType.FLOAT, ["narrowcast_rows", ELEMENTS_PER_ROW])
        model.graph.inputs.append(picks)
        self._flat, self._first = editor.integers("observer_flat", [-1]), editor.integers("observer_axes", [0])
        self._by_element = self._op("Reshape", picks, editor.integers("observer_column", [-1, 1]))
        self._by_row = self._op("Gather", picks, self._first, axis=1)
        self._most_picks = editor.integers("observer_most", MOST_ROWS * ELEMENTS_PER_ROW)

    def summaries(self, graph: ir.Graph) -> dict[str, _Summary]:
        """Of the tensors in `graph` and in the bodies below it, as values of `graph`."""
        found: dict[str, _Summary] = {}
        with self._editor.inside(graph):
            for node in tuple(graph):
                inner = [self.summaries(body) for body in bodies(node)]
                if any(inner):
                    found |= self._out_of_if(node, inner) if is_op(node, "If") else self._out_of_loop(node, inner[0])
            values = (*graph.inputs, *graph.initializers.values(), *(value for n in graph for value in n.outputs))
            observed = {str(value.name): value for value in values if value.name in self._tensors}
            # ONNX Runtime works towards the last node first. In the other order, every tensor would wait in memory.
            return found | {name: self._summary(value) for name, value in reversed(observed.items())}

    def _op(self, op: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        return self._editor.op(op, "observer", *inputs, **attributes)

    def _layout(self, tensor: str) -> tuple[int, ir.Value]:
        """The width of a row, and where to pick rows, as a column of shares."""
        channels = self._tensors[tensor]
        return (channels.width, self._by_row) if channels else (1, self._by_element)

    def _summary(self, value: ir.Value) -> _Summary:
        editor, channels, first = self._editor, self._tensors[str(value.name)], self._first
        width, picks = self._layout(str(value.name))
        if channels and channels.spatial_axes:
            value = self._op("Transpose", value, perm=[0, *range(2, 2 + channels.spatial_axes), 1])
        shape = editor.integers("observer_shape", [-1, width]) if channels else self._flat
        rows = self._op("Reshape", value, shape)
        low, high, total = (self._op(op, rows, first) for op in ("ReduceMin", "ReduceMax", "ReduceSum"))
        size = self._op("Shape", rows, end=1)
        count = self._op("Cast", size, to=ir.DataType.FLOAT)
        positions = self._op("Reshape", picks, self._flat) if channels else picks
        positions = self._op("Mul", positions, count)
        # All of the picks, or none from an empty tensor.
        end = self._op("Mul", size, self._most_picks)
        positions = self._op("Slice", positions, first, end)
        sample = self._op("Gather", rows, self._op("Cast", positions, to=ir.DataType.INT64))
        if editor.graph is not editor.model.graph:
            filled = self._op("Concat", sample, self._zeros(width, picks), axis=0)
            sample = self._op("Slice", filled, first, self._op("Shape", picks, end=1))
        return _Summary(low, high, total, count, sample)

    def _zeros(self, width: int, picks: ir.Value) -> ir.Value:
        return self._op("Mul", picks, self._editor.constant("observer_row", np.zeros(width, np.float32)))

    def _empty_summary(self, tensor: str) -> _Summary:
        """The summary of a tensor that was never made."""
        editor, (width, picks) = self._editor, self._layout(tensor)
        shape = (1, width) if self._tensors[tensor] else (1,)
        arrays = [*(np.full(shape, fill, np.float32) for fill in (np.inf, -np.inf, 0)), np.zeros(1, np.float32)]
        low, high, total, count = (self._op("Identity", editor.constant("observer_start", a)) for a in arrays)
        return _Summary(low, high, total, count, self._zeros(width, picks))

    def _merge(self, tensor: str, old: _Summary, new: _Summary) -> _Summary:
        count = self._op("Add", old.rows, new.rows)
        # A reservoir: each row of the sample gives way as often as the new rows are a share of all so far.
        draws = self._op("RandomUniformLike", self._layout(tensor)[1], seed=1.0)
        gives_way = self._op("Less", self._op("Mul", draws, count), new.rows)
        low, high, total = (self._op(op, old[i], new[i]) for i, op in enumerate(("Min", "Max", "Add")))
        return _Summary(low, high, total, count, self._op("Where", gives_way, new.sample, old.sample))

    def _out_of_if(self, node: ir.Node, inner: Sequence[Mapping[str, _Summary]]) -> dict[str, _Summary]:
        tensors = [tensor for found in inner for tensor in found]
        for branch, found in zip(bodies(node), inner, strict=True):
            with self._editor.inside(branch):
                summaries = (found.get(tensor) or self._empty_summary(tensor) for tensor in tensors)
                branch.outputs.extend(_set_types(summaries))
        return self._with_results(node, len(node.outputs), tensors)

    def _out_of_loop(self, node: ir.Node, found: Mapping[str, _Summary]) -> dict[str, _Summary]:
        """Loop and Scan alike carry the summaries from turn to turn, after the states that they already have."""
        editor, body = self._editor, bodies(node)[0]
        skipped = 2 if is_op(node, "Loop") else 0  # the count of turns, and the condition
        end = len(body.inputs) - attribute(node, "num_scan_inputs", 0)
        carried = {tensor: _Summary(*(ir.val(editor.fresh("observer_so_far")) for _ in range(5))) for tensor in found}
        with editor.inside(body):
            _insert(body.outputs, end - skipped // 2, _set_types(self._merge(t, carried[t], found[t]) for t in found))
        _insert(body.inputs, end, _set_types(carried.values()))
        operands = [*node.inputs, *[None] * (skipped - len(node.inputs))]
        operands[end:end] = _set_types(map(self._empty_summary, found))
        node.resize_inputs(len(operands))
        for index, value in enumerate(operands):
            node.replace_input_with(index, value)
        return self._with_results(node, end - skipped, list(found))

    def _with_results(self, node: ir.Node, place: int, tensors: Sequence[str]) -> dict[str, _Summary]:
        """Gives `node` a summary for each tensor among its results, at `place`."""
        before, added = len(node.outputs), 5 * len(tensors)
        node.resize_outputs(before + added)
        for value in node.outputs[before:]:
            value.name = self._editor.fresh("observer_result")
        for index in reversed(range(place, before)):  # a loop's stacked results come last
            old, new = node.outputs[index], node.outputs[index + added]
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            old.name, new.name = new.name, old.name
            new.type, old.type = old.type, None
            old.shape = new.shape = None
        return {name: _Summary(*node.outputs[place + 5 * i : place + 5 * i + 5]) for i, name in enumerate(tensors)}


def _set_types(summaries: Iterable[_Summary]) -> list[ir.Value]:
    values = [value for summary in summaries for value in summary]
    for value in values:
        value.type = ir.TensorType(ir.DataType.FLOAT)
    return values


def _insert(among: MutableSequence[ir.Value], place: int, values: Sequence[ir.Value]) -> None:
    for offset, value in enumerate(values):
        among.insert(place + offset, value)


def add_observers(model: ir.Model, tensors: Mapping[str, ObservedChannels | None]) -> None:
    """Replace the model's outputs by each tensor's minimum, maximum, sum, row count and some of its rows."""
    model.graph.outputs.clear()
    found = _ObserverWriter(model, tensors).summaries(model.graph)
    model.graph.outputs.extend(_set_types(found[name] for name in tensors))

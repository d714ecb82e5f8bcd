"""How large each f32 tensor gets, measured inside the graph and inside its bodies."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.hazards import MEANS, sum_of
from narrowcast.backends.onnx.analysis.operands import is_f32
from narrowcast.backends.onnx.editing import Editor, attribute, bodies, is_op
from narrowcast.data.feeds import Feeds, Run
from narrowcast.quantization.network import AbsMax


class AbsMaxObserver:
    def __init__(self) -> None:
        self._names: list[str] = []

    def add(self, model: ir.Model) -> None:
        """Replace the model's outputs by one vector, with an element for each tensor."""
        self._editor = editor = Editor(model)
        self._zero = editor.constant("absmax_zero", np.zeros((), np.float32))
        self._infinity = editor.constant("absmax_infinity", np.full((), np.inf, np.float32))
        self._flat = editor.integers("absmax_flat", [-1])
        absmax = self._join(self._observe(model.graph), len(self._names))
        model.graph.outputs.clear()
        model.graph.outputs.append(absmax)

    def read(self, run: Run, feeds: Iterable[Feeds]) -> AbsMax:
        largest = np.zeros(len(self._names), np.float32)
        for feed in feeds:
            largest = np.fmax(largest, run(feed)[0])
        # Two bodies may use one name. The larger comes last, and so serves for both.
        return {self._names[index]: float(largest[index]) for index in np.argsort(largest)}

    def _observe(self, graph: ir.Graph) -> list[ir.Value]:
        absmax = []
        for node in reversed(tuple(graph)):  # so that each tensor is read, and freed, as soon as it is made
            absmax += [self._observe_value(value) for value in node.outputs if value.name and is_f32(value)]
            if is_op(node, *MEANS) and is_f32(node.outputs[0]):
                mean = self._observe_value(node.outputs[0], sum_of(node))
                absmax.append(self._editor.op("Mul", "absmax_sum", mean, self._terms(node)))
            elif is_op(node, "If", "Loop", "Scan"):
                absmax.append(self._observe_bodies(node))
        return [*absmax, *(self._observe_value(value) for value in graph.inputs if is_f32(value))]

    def _observe_value(self, value: ir.Value, name: str | None = None) -> ir.Value:
        op = self._editor.op
        self._names.append(name or str(value.name))
        sizes = op("Abs", "absmax_sizes", op("Reshape", "absmax_vector", value, self._flat))
        finite = op("Where", "absmax_finite", op("Less", "absmax_is_finite", sizes, self._infinity), sizes, self._zero)
        return op("ReduceMax", "absmax", finite)

    def _terms(self, mean: ir.Node) -> ir.Value:
        editor = self._editor
        if is_op(mean, "AveragePool"):
            return editor.constant("absmax_terms", np.array(math.prod(attribute(mean, "kernel_shape")), np.float32))
        sizes = (editor.op("Size", "absmax_size", value) for value in (mean.inputs[0], mean.outputs[0]))
        counts = (editor.op("Cast", "absmax_count", size, to=ir.DataType.FLOAT) for size in sizes)
        return editor.op("Div", "absmax_terms", *counts)

    def _observe_bodies(self, node: ir.Node) -> ir.Value:
        """Each body gets one more output. A branch gives zeros for the other's tensors, and a loop a row a turn."""
        editor, first, observed = self._editor, len(self._names), []
        for body in bodies(node):
            with editor.inside(body):
                observed.append((body, len(self._names), self._observe(body), len(self._names)))
        count = len(self._names) - first
        for body, start, absmax, end in observed:
            with editor.inside(body):
                before, after = (self._zeros(size) for size in (start - first, first + count - end))
                body.outputs.append(self._join([before, *absmax, after], count))
        for name in {"scan_output_axes", "scan_output_directions"} & node.attributes.keys():
            node.attributes[name] = ir.AttrInt64s(name, [*attribute(node, name), 0])
        node.resize_outputs(len(node.outputs) + 1)
        result = node.outputs[-1]
        result.name = editor.fresh("absmax_body")
        if is_op(node, "If"):
            return result
        return editor.op("ReduceMax", "absmax_turns", result, editor.integers("absmax_axes", [0]), keepdims=0)

    def _zeros(self, size: int) -> ir.Value:
        return self._editor.constant("absmax_zeros", np.zeros(size, np.float32))

    def _join(self, parts: list[ir.Value], size: int) -> ir.Value:
        joined = self._editor.op("Concat", "absmax", self._zeros(0), *parts, axis=0)
        joined.dtype, joined.shape = ir.DataType.FLOAT, ir.Shape([size])
        return joined

"""The one pass for every narrow float: it retypes the ops that a Plan names, and casts where two types meet."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import MOVERS, TYPE_BLIND, Operands, find_narrowable, is_f32, is_weight
from narrowcast.backends.onnx.editing import Editor, attribute, constant, is_op, made_by, required
from narrowcast.backends.onnx.writers.simulated import Simulator
from narrowcast.formats.format import BF16, F16, F32, Format
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.layer import BOUNDARY, COMPUTE, STORAGE
from narrowcast.quantization.plan import Plan

_DTYPES = {F16: ir.DataType.FLOAT16, BF16: ir.DataType.BFLOAT16}
_FORMATS: dict[ir.DataType | None, Format] = {dtype: format for format, dtype in _DTYPES.items()}


def dtype_of(format: Format) -> ir.DataType:
    """A simulated format is held in f32."""
    return _DTYPES.get(format, ir.DataType.FLOAT)


def write_floats(model: ir.Model, calibrated: CalibratedPlan) -> None:
    _FloatWriter(model, calibrated.plan).run()


class _FloatWriter:
    def __init__(self, model: ir.Model, plan: Plan) -> None:
        self._model, self._plan, self._editor = model, plan, Editor(model)
        self._simulator = Simulator(self._editor)
        self._formats: dict[ir.Value, Format] = {}
        self._successors: dict[ir.Value, ir.Value] = {}
        """What stands for a result that was rounded after its op, or whose Cast has nothing left to do."""
        self._copies: dict[tuple[ir.Value, Format], ir.Value] = {}

    def run(self) -> None:
        model, opset = self._model, self._model.opset_imports[""]
        # The schemas are read while everything is still f32.
        formats = {node: self._plan.at(str(node.name), COMPUTE).format for node in model.graph.all_nodes()}
        operands = {
            node: find_narrowable(node, opset, dtype_of(format)) for node, format in formats.items() if format != F32
        }
        for value in model.graph.inputs:
            if (format := self._boundary(value)) != F32:
                self._retype(value, format)
        for node, format in formats.items():
            self._convert(node, format, operands.get(node, Operands()))
        for graph in model.graphs():
            for value in dict.fromkeys(graph.outputs):
                self._deliver(value, self._boundary(value) if graph is model.graph else F32)
        for (old, _), new in self._copies.items():
            if old.is_initializer() and new.is_initializer() and not old.uses() and not old.is_graph_output():
                assert old.graph is not None
                new.name = old.graph.initializers.pop(str(old.name)).name

    def _boundary(self, value: ir.Value) -> Format:
        return self._plan.at(str(value.name), BOUNDARY).format

    def _retype(self, value: ir.Value, format: Format) -> ir.Value:
        value.type, self._formats[value] = ir.TensorType(dtype_of(format)), format
        return value

    def _was_f32(self, value: ir.Value) -> bool:
        """Any other tensor keeps its type, the model's own 16-bit floats too, whatever comes to stand for it."""
        return is_f32(value) or value in self._formats

    def _convert(self, node: ir.Node, format: Format, narrow: Operands) -> None:
        stored = self._plan.at(str(node.name), STORAGE).format
        for index, given in enumerate(node.inputs):
            if given is None:
                continue
            value = self._successors.get(given, given)
            if stored != F32 and is_weight(value):
                value = self._cast(value, stored)
            if self._was_f32(given) and not is_op(node, *TYPE_BLIND):
                value = self._cast(value, format if index in narrow.inputs else F32)
            node.replace_input_with(index, value)
        for value in (node.outputs[index] for index in sorted(narrow.outputs)):
            if format.is_simulated and not is_op(node, *MOVERS):
                self._successors[value] = self._cast(value, format)
            else:
                self._retype(value, format)
        if narrow and is_op(node, "ConstantOfShape"):
            fill = attribute(node, "value")
            fill = np.zeros(1, np.float32) if fill is None else fill.numpy()
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(fill.astype(dtype_of(format).numpy())))
        if is_op(node, "Cast"):
            if narrow:
                node.attributes["to"] = ir.AttrInt64("to", dtype_of(format))
            if required(node, 0).dtype == attribute(node, "to") and not format.is_simulated:
                self._successors[node.outputs[0]] = required(node, 0)

    def _cast(self, value: ir.Value, format: Format) -> ir.Value:
        held = self._formats.get(value) or _FORMATS.get(value.dtype, F32)
        if held == format or (format == F32 and held.is_simulated):
            return value
        if (value, format) not in self._copies:
            with self._editor.inside(value.graph):  # beside the value, so that a loop does not repeat it
                self._copies[value, format] = self._retype(self._make_converted(value, format), format)
        return self._copies[value, format]

    def _make_converted(self, value: ir.Value, format: Format) -> ir.Value:
        name, dtype = f"{value.name}_{format.element}", dtype_of(format)
        if format != F32 and (array := constant(value)) is not None:
            rounded = format.float_type.rounded(array) if format.is_simulated else array.astype(dtype.numpy())
            return self._editor.constant(name, rounded)
        if format.is_simulated:
            return self._simulator.rounded(self._cast(value, F32), format.float_type)
        if (widening := made_by(value, "Cast")) and is_f32(value) and required(widening, 0).dtype == dtype:
            return required(widening, 0)
        cast = self._editor.op("Cast", name, value, to=dtype)
        cast.shape = value.shape
        return cast

    def _deliver(self, old: ir.Value, format: Format) -> None:
        """An output keeps its name, and its type unless the plan changes that."""
        new = self._successors.get(old, old)
        if self._was_f32(old):
            new = self._cast(new, format)
        if new is not old:
            self._editor.replace_output(old, new, f"{old.name}_narrow")

"""The lowering: a Plan's scaled sites become QuantizeLinear and DequantizeLinear. Other forms start from this one."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    constant,
    is_added,
    is_op,
    made_by,
    only_reader,
    operand,
    required,
    scalar,
    split_constant,
)
from narrowcast.backends.onnx.io.external import WeightStore
from narrowcast.backends.onnx.layers.recurrent import initial_state, qparams_with_state, quantize_gates
from narrowcast.backends.onnx.layers.registry import GraphLayer, find_layers
from narrowcast.backends.onnx.passes.opset import require_opset
from narrowcast.backends.onnx.pipeline import Pass
from narrowcast.backends.onnx.weights import Weight
from narrowcast.backends.onnx.writers.groups import opset_for, quantize_blocks, simulate_mx
from narrowcast.formats.format import F32, INT8
from narrowcast.formats.integer import QParams
from narrowcast.progress import NO_LIMIT, Clock
from narrowcast.quantization.encoding import LEAST_ROW_SCALE, Encoding, awq_divisor
from narrowcast.quantization.layer import INPUT, OUTPUT, WEIGHT
from narrowcast.quantization.plan import AWQ, CENTRE, EQUALIZE, ROW_SCALE, SMOOTH, Choice, Plan
from narrowcast.quantization.statistics import Statistics
from narrowcast.quantization.weights import integer_bias, quantize_layer, quantize_table


@dataclass(frozen=True)
class RoundedWeights:
    """A cache. Candidates mostly differ in a few layers, and rounding is the slow step."""

    weight_store: WeightStore = field(default_factory=WeightStore)
    _kept: dict[Hashable, tuple[ir.TensorProtocol, Weight, np.ndarray]] = field(default_factory=dict)

    def get(self, key: Hashable, round: Callable[[], tuple[Weight, np.ndarray]]) -> tuple[Weight, np.ndarray]:
        if key not in self._kept:
            weight, bias = round()
            self._kept[key] = self.weight_store.keep(weight.values), replace(weight, values=np.empty(0)), bias
        quantized, weight, bias = self._kept[key]
        return replace(weight, values=quantized.numpy()), bias


@dataclass(frozen=True)
class CalibratedPlan:
    """What the passes after preparation need besides the graph."""

    plan: Plan
    statistics: Statistics
    rounded: RoundedWeights = field(default_factory=RoundedWeights)
    clock: Clock = NO_LIMIT

    def chosen(self, *rewrites: Callable[[ir.Model], None]) -> list[Pass]:
        """Those of a target's optional rewrites that the plan names."""
        return [step for step in map(Pass.of, rewrites) if step.name in self.plan.rewrites]

    def for_signed(self, *steps: Callable[[ir.Model], None]) -> list[Pass]:
        """Passes that are needed only where activations are rounded to symmetric codes."""
        signed = any(site.role != WEIGHT and choice.format == INT8 for site, choice in self.plan.choices)
        return list(map(Pass.of, steps)) if signed else []

    def for_groups(self, *steps: Callable[[ir.Model], None]) -> list[Pass]:
        """Passes that are needed only where weights are in groups."""
        return list(map(Pass.of, steps)) if any(choice.format.in_groups for _, choice in self.plan.choices) else []


def write_qdq(model: ir.Model, calibrated: CalibratedPlan) -> None:
    require_opset(model, opset_for(calibrated.plan))
    editor, layers = Editor(model), find_layers(model.graph)
    writer = QdqWriter(editor, calibrated, layers)
    for layer in layers:
        calibrated.clock.check()
        with editor.inside(layer.graph):
            writer.lower(layer)


def quantize_before_pools(model: ir.Model) -> None:
    """Rounding commutes with a maximum: repeating a MaxPool's rounding before it lets the pool run in integers."""
    editor = Editor(model)
    for pool in editor.walk():
        if is_op(pool, "MaxPool") and len(pool.outputs) == 1 and not made_by(pool.inputs[0], "DequantizeLinear"):
            quantize = only_reader(pool.outputs[0], "QuantizeLinear")
            zero_point = constant(operand(quantize, 2)) if quantize else None
            in_bytes = zero_point is not None and zero_point.dtype in (np.uint8, np.int8)
            if quantize and in_bytes and scalar(quantize.inputs[1]) is not None:
                _repeat_rounding(editor, pool, quantize)


def round_before_clips(model: ir.Model) -> None:
    """Symmetric codes do not saturate where a Relu or a Clip does, so it would part a kernel from its rounding.

    Rounding commutes with both, and is repeated before them.
    """
    editor = Editor(model)
    for clip in editor.walk():
        quantize = only_reader(clip.outputs[0], "QuantizeLinear") if is_op(clip, "Relu", "Clip") else None
        zero_point = constant(operand(quantize, 2)) if quantize and is_added(quantize) else None
        kernel = (
            made_by(clip.inputs[0], "Conv", "Gemm", "Add")
            if zero_point is not None and zero_point.dtype == np.int8
            else None
        )
        if quantize and kernel and all(made_by(value, "DequantizeLinear") for value in kernel.inputs):
            _repeat_rounding(editor, clip, quantize)


def widen_biases(model: ir.Model) -> None:
    """A convolution's int32 bias as the floats that it stands for, where DequantizeLinear takes no int32."""
    editor = Editor(model)
    for node in editor.walk():
        stored = made_by(operand(node, 2), "DequantizeLinear") if is_op(node, "Conv", "ConvTranspose") else None
        if stored and is_added(stored) and (bias := Weight.read(node.inputs[2], 0)):
            values = (bias.values * bias.channel_scales).astype(np.float32)
            node.replace_input_with(2, editor.constant(f"{node.name}_bias", values))


def _repeat_rounding(editor: Editor, before: ir.Node, quantize: ir.Node) -> None:
    qparams = quantize.inputs[1:]
    quantized = editor.op("QuantizeLinear", f"{before.name}_quantize", before.inputs[0], *qparams)
    before.replace_input_with(0, editor.op("DequantizeLinear", f"{before.name}_dequantize", quantized, *qparams))


class QdqWriter:
    def __init__(self, editor: Editor, calibrated: CalibratedPlan, layers: list[GraphLayer]) -> None:
        self._editor, self._calibrated, self._plan = editor, calibrated, calibrated.plan
        self._encoded: dict[tuple[ir.Value, Choice, ir.Graph], ir.Value] = {}
        self._row_scales: dict[ir.Value | None, ir.Value] = {}
        """By encoded input: what its layers' results are to be multiplied by."""
        self._tables: dict[tuple[ir.Value, Choice, ir.Graph], tuple[ir.Value, ...]] = {}
        self._read_as = {
            (found.node, index): self._plan.at(found.layer.name, role)
            for found in layers
            if found.layer.kind != "recurrent"
            for index, role in enumerate(found.layer.input_roles)
        }
        self._served = {found.layer.name for found in layers if self._readers_quantize(found.result)}

    def _readers_quantize(self, value: ir.Value) -> bool:
        """Whether every reader encodes `value` alike, so that their QuantizeLinear serves as the producer's too."""
        choices = {
            self._read_as.get((node, index)) if node.graph is value.graph else None for node, index in value.uses()
        }
        choice = choices.pop() if len(choices) == 1 and not value.is_graph_output() else None
        if choice is None or choice.method(ROW_SCALE):
            return False
        return choice.format.is_integer and not choice.format.dynamic

    def lower(self, found: GraphLayer) -> ir.Value:
        """Returns the layer's result, which is a new value if ops were added after it."""
        layer, node, result = found.layer, found.node, found.result
        if layer.kind == "recurrent":
            self._recurrent(found)
            return result
        stored_as = self._plan.at(layer.name, WEIGHT)
        for index, role in enumerate(layer.input_roles):
            choice = self._plan.at(layer.name, role)
            if stored_as.format.in_groups:
                node.replace_input_with(index, self._scaled(found, choice, stored_as))
            elif choice.format.is_scaled:
                spatial_axes = found.weight.ndim - 2 if layer.kind == "conv" else 0
                encoded = self._encode(required(node, index), layer.activations[role], choice, spatial_axes)
                node.replace_input_with(index, encoded)
        if stored_as.format.is_scaled:
            lower_weights = {"embedding": self._embedding, "matmul": self._matmul, "conv": self._conv}[layer.kind]
            result = lower_weights(found)
        choice = self._plan.at(layer.name, OUTPUT)
        if choice.format.is_integer and layer.name not in self._served:
            readers = set(result.consumers())
            encoded = self._encode(result, layer.activations[OUTPUT], choice, 0)
            self._editor.replace(result, encoded, keep=[node for node in result.consumers() if node not in readers])
            self._encoded[encoded, choice, self._editor.graph] = result = encoded
        return result

    def _encode(self, value: ir.Value, tensor: str, choice: Choice, spatial_axes: int) -> ir.Value:
        key = (value, choice, self._editor.graph)
        if key not in self._encoded:
            editor, encoding = self._editor, Encoding.of(choice, self._calibrated.statistics[tensor])
            shape = (-1, *[1] * spatial_axes)
            if choice.method(SMOOTH, EQUALIZE):
                factors = editor.constant(f"{tensor}_smoothing", (1 / encoding.divisor).reshape(shape))
                value = editor.op("Mul", f"{tensor}_smooth", value, factors)
            if choice.method(CENTRE):
                offsets = editor.constant(f"{tensor}_centring", (-encoding.shift / encoding.divisor).reshape(shape))
                value = editor.op("Add", f"{tensor}_centre", value, offsets)
            scales = self._row_absmax(tensor, value, signed=encoding.qparams.ends[0] < 0) if encoding.by_row else None
            if scales:
                value = editor.op("Div", f"{tensor}_by_row", value, scales)
            self._encoded[key] = self._round_trips(tensor, encoding.qparams, value)[0]
            if scales:
                self._row_scales[self._encoded[key]] = scales
        return self._encoded[key]

    def _row_absmax(self, tensor: str, value: ir.Value, signed: object) -> ir.Value:
        editor, name = self._editor, f"{tensor}_row_scale"
        sizes = editor.op("Abs", name, value) if signed else value
        absmax = editor.op("ReduceMax", name, sizes, editor.integers(f"{name}_axis", [-1]))
        return editor.op("Max", name, absmax, editor.constant(f"{name}_least", np.array(LEAST_ROW_SCALE, np.float32)))

    def _scaled(self, found: GraphLayer, read_as: Choice, stored_as: Choice) -> ir.Value:
        """The input of a layer whose weights are in groups."""
        editor, value, tensor = self._editor, required(found.node, 0), found.layer.activations[INPUT]
        awq, simulated = stored_as.method(AWQ), read_as.format.is_mx
        key = (value, Choice(read_as.format if simulated else F32, (awq,) if awq else ()), editor.graph)
        if key not in self._encoded:
            if awq:
                factors = 1 / awq_divisor(awq.values[0], self._calibrated.statistics[tensor])
                value = editor.op("Mul", f"{tensor}_awq", value, editor.constant(f"{tensor}_awq_scales", factors))
            self._encoded[key] = simulate_mx(editor, value, len(found.weight), read_as.format) if simulated else value
        return self._encoded[key]

    def _round_trips(self, tensor: str, qparams: QParams, *values: ir.Value) -> list[ir.Value]:
        """They share their scale's constant, without which OpenVINO does not see that they are on one grid."""
        editor = self._editor
        if qparams.format.dynamic:
            quantized = [editor.node("DynamicQuantizeLinear", f"{tensor}_quantize", [v], 3).outputs for v in values]
        elif not qparams.format.is_integer:
            # Given an fp8 zero point, ONNX Runtime takes a Relu before the rounding for idle, and drops it.
            scale, kind = (
                editor.constant(f"{tensor}_scale", qparams.scale),
                ir.DataType.from_numpy(qparams.zero_point.dtype),
            )
            quantized = [
                (editor.op("QuantizeLinear", f"{tensor}_quantize", v, scale, output_dtype=kind), scale) for v in values
            ]
        else:
            scale = editor.constant(f"{tensor}_scale", qparams.scale)
            zero = editor.constant(f"{tensor}_zero_point", qparams.zero_point)
            quantized = [
                (editor.op("QuantizeLinear", f"{tensor}_quantize", v, scale, zero), scale, zero) for v in values
            ]
        return [editor.op("DequantizeLinear", f"{tensor}_dequantize", *parts) for parts in quantized]

    def _rounded(self, found: GraphLayer, bias: np.ndarray | None) -> tuple[Weight, np.ndarray]:
        name = found.layer.name
        read_as, stored_as = self._plan.at(name, INPUT), self._plan.at(name, WEIGHT)

        def round() -> tuple[Weight, np.ndarray]:
            if found.layer.kind == "embedding" and stored_as.format.in_groups:
                return quantize_blocks(found.weight.T, None, stored_as, None)[0].transposed(), np.zeros(0)
            if found.layer.kind == "embedding":
                return quantize_table(found.weight, stored_as), np.zeros(0)
            if stored_as.format.in_groups:
                known = self._calibrated.statistics.get(found.layer.activations[INPUT])
                return quantize_blocks(found.weight, bias, stored_as, known)
            seen = self._calibrated.statistics[found.layer.activations[INPUT]]
            return quantize_layer(found.kernel, bias, stored_as, Encoding.of(read_as, seen), seen)

        return self._calibrated.rounded.get((name, read_as, stored_as), round)

    def _recurrent(self, found: GraphLayer) -> None:
        node, name, tensor = found.node, found.layer.name, found.layer.activations[INPUT]
        read_as, stored_as = self._plan.at(name, INPUT), self._plan.at(name, WEIGHT)
        static = read_as.format.is_integer and not read_as.format.dynamic
        if read_as.format.is_integer:
            qparams = qparams_with_state(Encoding.of(read_as, self._calibrated.statistics[tensor]).qparams)
            operands = dict([(0, required(node, 0)), *([initial_state(self._editor, node)] if static else [])])
            for index, encoded in zip(operands, self._round_trips(tensor, qparams, *operands.values()), strict=True):
                node.replace_input_with(index, encoded)
        if stored_as.format.is_integer:
            quantize_gates(self._editor, node, stored_as.format, shared_scales=static)

    def _embedding(self, found: GraphLayer) -> ir.Value:
        """Rows are looked up first and scaled afterwards, so that no runtime expands the whole table."""
        editor, name, indices = self._editor, found.layer.name, found.node.inputs[1]
        key = (required(found.node, 0), self._plan.at(name, WEIGHT), editor.graph)
        if key not in self._tables:
            table, _ = self._rounded(found, None)
            assert table.scale is not None
            if table.block:  # ONNX cannot gather four-bit codes, so each target has its own way to spare the expansion
                self._tables[key] = (table.emit(editor, f"{name}_table"),)
            else:
                scales = editor.constant(f"{name}_scales", table.channel_scales[:, None])
                self._tables[key] = editor.constant(f"{name}_table", table.values), scales
        quantized, *by_row = self._tables[key]
        result = editor.succeed(found.node, "Gather", quantized, indices)
        if by_row:
            rows = editor.op("Cast", f"{name}_cast", result, to=ir.DataType.FLOAT)
            scales = editor.op("Gather", f"{name}_row_scales", *by_row, indices)
            result = editor.op("Mul", f"{name}_scale", rows, scales)
        editor.replace(found.result, result)
        return result

    def _matmul(self, found: GraphLayer) -> ir.Value:
        editor, name = self._editor, found.layer.name
        old_bias = split_constant(found.nodes[1]) if len(found.nodes) > 1 else None
        columns = found.weight.shape[1]
        weight, bias = self._rounded(found, np.broadcast_to(old_bias[1].ravel(), columns) if old_bias else None)
        weight = weight if weight.block else Weight(weight.values[:, 0], 1, weight.scale)
        if self._plan.at(name, INPUT).format.bits == 16 and self._plan.at(name, INPUT).format.is_integer:
            # Behind a Transpose, or ONNX Runtime would pick a kernel that rounds the input again, to eight bits.
            matrix = editor.op("Transpose", f"{name}_weight", weight.transposed().emit(editor, f"{name}_weight"))
        else:
            matrix = weight.emit(editor, f"{name}_weight")
        result = editor.succeed(found.node, "MatMul", found.node.inputs[0], matrix)
        result.type, result.shape = found.node.outputs[0].type, found.node.outputs[0].shape
        if scales := self._row_scales.get(found.node.inputs[0]):
            result = editor.op("Mul", f"{name}_row_scale", result, scales)
            result.type, result.shape = found.node.outputs[0].type, found.node.outputs[0].shape
        if bias.any():
            result = editor.op("Add", f"{name}_add", result, editor.constant(f"{name}_bias", bias))
        editor.replace(found.result, result)
        return result

    def _conv(self, found: GraphLayer) -> ir.Value:
        editor, node, name, shape = self._editor, found.node, found.layer.name, found.weight.shape
        weight, bias = self._rounded(found, constant(operand(node, 2)))
        assert weight.scale is not None
        filters = Weight(weight.values.transpose(2, 0, 1).reshape(len(bias), -1, *shape[2:]), 0, weight.scale)
        if is_op(node, "Conv"):
            node.replace_input_with(1, filters.emit(editor, f"{name}_weight"))
        else:
            node.replace_input_with(
                1, _transposed(editor, f"{name}_weight", filters, attribute(node, "group", 1), shape)
            )
        read_as, stored_bias = self._plan.at(name, INPUT), Weight(bias, 0)
        if read_as.format.is_byte_integer and not read_as.format.dynamic:
            seen = self._calibrated.statistics[found.layer.activations[INPUT]]
            stored_bias = integer_bias(bias, Encoding.of(read_as, seen).qparams.scale * weight.scale)
        node.resize_inputs(3)
        node.replace_input_with(2, stored_bias.emit(editor, f"{name}_bias"))
        return found.result


def _transposed(editor: Editor, name: str, filters: Weight, groups: int, shape: tuple[int, ...]) -> ir.Value:
    """A Conv's filters in a ConvTranspose's layout. With groups, no axis of that counts the output channels."""
    if groups == 1:
        return Weight(filters.values.swapaxes(0, 1), 1, filters.scale).emit(editor, name)
    by_group = editor.integers(f"{name}_groups", [groups, shape[1], shape[0] // groups, -1])
    swapped = editor.op(
        "Transpose", name, editor.op("Reshape", name, filters.emit(editor, name), by_group), perm=[0, 2, 1, 3]
    )
    return editor.op("Reshape", name, swapped, editor.integers(f"{name}_shape", shape))

"""A Plan's scaled sites become QuantizeLinear and DequantizeLinear. Every other form starts from this one."""

from __future__ import annotations

from collections.abc import Collection, Hashable

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, constant, is_added, made_by
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer
from narrowcast.backends.onnx.writers.groups import simulate_mx
from narrowcast.formats.format import F32
from narrowcast.formats.integer import QParams
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.encoding import LEAST_ROW_SCALE, Encoding
from narrowcast.quantization.layer import INPUT, OUTPUT, Layer

Quantized = tuple[ir.Value | None, ...]
"""An integer tensor, its scale and its zero point."""


def quantized_activation(value: ir.Value | None) -> Quantized | None:
    """What a per-tensor DequantizeLinear of 8-bit integers makes `value` from.

    One that came with the model is left to the runtime: its types and its bias's scale may be any.
    """
    node = made_by(value, "DequantizeLinear")
    if node is None or len(node.inputs) != 3 or not is_added(node):
        return None
    zero_point = constant(node.inputs[2])
    static = zero_point is not None and zero_point.ndim == 0 and zero_point.dtype in (np.uint8, np.int8)
    return tuple(node.inputs) if static or made_by(node.inputs[0], "DynamicQuantizeLinear") else None


class QdqWriter:
    def __init__(
        self, editor: Editor, calibrated: CalibratedPlan, layers: list[GraphLayer], always_round: Collection[str] = ()
    ) -> None:
        self.editor, self.calibrated, self.plan = editor, calibrated, calibrated.plan
        self.row_scales: dict[ir.Value | None, ir.Value] = {}
        """By encoded input: what its layers' results are to be multiplied by."""
        self.shared_weights: dict[Hashable, tuple[ir.Value, ...]] = {}
        """So that weights which several layers read are stored once."""
        self._encoded: dict[tuple[ir.Value, Hashable, ir.Graph], ir.Value] = {}
        self._divided: dict[tuple[ir.Value, bytes], ir.Value] = {}
        self._read_as = {
            (node, index): self.plan.at(found.layer.name, role)
            for found in layers
            if found.shares_inputs
            for node, index, role in found.input_uses
        }
        self._served = {found.layer.name for found in layers if self._readers_quantize(found.result)}
        self._served -= {*always_round}

    def _readers_quantize(self, value: ir.Value) -> bool:
        """Whether every reader encodes `value` alike, so that their QuantizeLinear serves as the producer's too."""
        choices = {
            self._read_as.get((node, index)) if node.graph is value.graph else None for node, index in value.uses()
        }
        choice = choices.pop() if len(choices) == 1 and not value.is_graph_output() else None
        if choice is None or choice.scales_rows:
            return False
        return choice.format.is_integer and not choice.format.dynamic

    def write(self, found: GraphLayer) -> ir.Value:
        """Returns the layer's result, which is a new value if ops were added after it."""
        layer, axes = found.layer, found.spatial_axes
        result = found.write(self)
        choice = self.plan.at(layer.name, OUTPUT)
        if choice.format.is_integer and layer.name not in self._served:
            readers = set(result.consumers())
            encoded = self.encode(result, layer, OUTPUT, axes)
            rounded = self.undivide(encoded, self.calibrated.encoding(layer, OUTPUT), axes)
            self.editor.replace(result, rounded, keep=[node for node in result.consumers() if node not in readers])
            self._encoded[rounded, choice, self.editor.graph], result = encoded, rounded
        return result

    def undivide(self, value: ir.Value, encoding: Encoding, spatial_axes: int) -> ir.Value:
        """`value` at its true size. A reader that would divide it alike takes it as it was."""
        if not encoding.is_divided:
            return value
        divisor = self.editor.constant(f"{value.name}_divisor", encoding.divisor.reshape(-1, *[1] * spatial_axes))
        product = self.editor.op("Mul", f"{value.name}_undivide", value, divisor)
        self._divided[product, encoding.divisor.tobytes()] = value
        return product

    def encode(self, value: ir.Value, layer: Layer, role: str, spatial_axes: int = 0) -> ir.Value:
        """`value` after its site's methods, quantized and dequantized. Readers with one choice share the ops."""
        key, tensor = (value, self.plan.at(layer.name, role), self.editor.graph), layer.activations[role]
        if key not in self._encoded:
            editor, encoding = self.editor, self.calibrated.encoding(layer, role)
            shape = (-1, *[1] * spatial_axes)
            if divided := self._divided.get((value, encoding.divisor.tobytes())):
                value = divided
            elif encoding.is_divided:
                factors = editor.constant(f"{tensor}_smoothing", (1 / encoding.divisor).reshape(shape))
                value = editor.op("Mul", f"{tensor}_smooth", value, factors)
            if encoding.is_shifted:
                offsets = editor.constant(f"{tensor}_centring", (-encoding.shift / encoding.divisor).reshape(shape))
                value = editor.op("Add", f"{tensor}_centre", value, offsets)
            scales = self._row_absmax(tensor, value, signed=encoding.qparams.ends[0] < 0) if encoding.by_row else None
            if scales:
                value = editor.op("Div", f"{tensor}_by_row", value, scales)
            self._encoded[key] = self.round_trips(tensor, encoding.qparams, value)[0]
            if scales:
                self.row_scales[self._encoded[key]] = scales
        return self._encoded[key]

    def _row_absmax(self, tensor: str, value: ir.Value, signed: object) -> ir.Value:
        editor, name = self.editor, f"{tensor}_row_scale"
        sizes = editor.op("Abs", name, value) if signed else value
        absmax = editor.op("ReduceMax", name, sizes, editor.integers(f"{name}_axis", [-1]))
        return editor.op("Max", name, absmax, editor.constant(f"{name}_least", np.array(LEAST_ROW_SCALE, np.float32)))

    def scale_for_groups(self, value: ir.Value, layer: Layer, width: int) -> ir.Value:
        """The input of a layer whose weights are in groups."""
        editor, tensor, format = self.editor, layer.activations[INPUT], self.plan.at(layer.name, INPUT).format
        divisor = self.calibrated.divisor_for_groups(layer)
        key = (value, (format if format.is_mx else F32, None if divisor is None else divisor.tobytes()), editor.graph)
        if key not in self._encoded:
            if divisor is not None:
                value = editor.op("Mul", f"{tensor}_awq", value, editor.constant(f"{tensor}_awq_scales", 1 / divisor))
            self._encoded[key] = simulate_mx(editor, value, width, format) if format.is_mx else value
        return self._encoded[key]

    def round_trips(self, tensor: str, qparams: QParams, *values: ir.Value) -> list[ir.Value]:
        """They share their scale's constant, without which OpenVINO does not see that they are quantized alike."""
        editor = self.editor
        name = f"{tensor}_quantize"
        if qparams.format.dynamic:
            quantized = [editor.node("DynamicQuantizeLinear", name, [v], 3).outputs for v in values]
        else:
            shared = [editor.constant(f"{tensor}_scale", qparams.scale)]
            attributes = {}
            if qparams.format.is_integer:
                shared.append(editor.constant(f"{tensor}_zero_point", qparams.zero_point))
            else:  # given an fp8 zero point, ONNX Runtime takes a Relu before the rounding for idle, and drops it
                attributes["output_dtype"] = ir.DataType.from_numpy(qparams.zero_point.dtype)
            quantized = [(editor.op("QuantizeLinear", name, v, *shared, **attributes), *shared) for v in values]
        return [editor.op("DequantizeLinear", f"{tensor}_dequantize", *parts) for parts in quantized]

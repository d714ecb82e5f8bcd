"""A Plan written into a PyTorch graph: int8 as PT2E's quantize and dequantize ops, and bf16 as casts.

The quantized weights, scales and biases are the same numbers that an ONNX file would get.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from narrowcast.backends.torch.layers import Graph, TorchLayer, arguments, aten
from narrowcast.formats.format import BF16
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.encoding import Encoding
from narrowcast.quantization.layer import INPUT, WEIGHT
from narrowcast.quantization.plan import Choice

pt2e = torch.ops.quantized_decomposed


def write_layers(graph: Graph, layers: Sequence[TorchLayer], calibrated: CalibratedPlan) -> None:
    writer = _Writer(graph, calibrated)
    for found in layers:
        calibrated.clock.check()
        node = graph.nodes[found.node]
        with graph.fx.inserting_before(node):
            if result := writer.write(found):
                node.replace_all_uses_with(result, propagate_meta=True)


def add_switches(
    graph: Graph, layers: Sequence[TorchLayer], calibrated: CalibratedPlan, groups: Sequence[Collection[str]]
) -> None:
    """One more input, the last, gives the index of the one group of layers that runs quantized."""
    with graph.fx.inserting_after(graph.fx.find_nodes(op="placeholder")[-1]):
        switch = graph.fx.placeholder("narrowcast_switch")
    writer, places = _Writer(graph, calibrated), {name: place for place, group in enumerate(groups) for name in group}
    for found in (found for found in layers if found.layer.name in places):
        node = graph.nodes[found.node]
        readers = list(node.users)
        with graph.fx.inserting_before(node.next):
            if result := writer.write(found):
                is_on = graph.op(aten.eq.Scalar, switch, places[found.layer.name])
                chosen = graph.op(aten.where.self, is_on, result, node)
                chosen.meta = node.meta
                for reader in readers:
                    reader.replace_input_with(node, chosen)


class _Writer:
    def __init__(self, graph: Graph, calibrated: CalibratedPlan) -> None:
        self._graph, self._calibrated = graph, calibrated
        self._encoded: dict[tuple[Any, Choice], Any] = {}

    def write(self, found: TorchLayer) -> Any:
        """New ops that give the layer's result in f32. None if the plan leaves the layer alone."""
        plan, name, node = self._calibrated.plan, found.layer.name, self._graph.nodes[found.node]
        read_as, stored_as = plan.at(name, INPUT), plan.at(name, WEIGHT)
        if (stored_as if found.layer.weights else read_as).format == BF16:
            return self._in_bf16(found, node)
        if not stored_as.format.is_scaled:
            return None
        return self._linear(found, node) if found.layer.type.linear else self._table(found, node)

    def _in_bf16(self, found: TorchLayer, node: Any) -> Any:
        graph, own = self._graph, arguments(node)
        for key, operand in own.items():
            if key in ("weight", "bias") and operand is not None:
                own[key] = graph.constant(f"{node.name}_{key}", getattr(found, key).to(torch.bfloat16))
            elif key in ("input", "query", "key", "value"):
                own[key] = self._cast(operand, torch.bfloat16)
            elif key == "attn_mask" and operand is not None and operand.meta["val"].is_floating_point():
                # f32's least value would round to -inf, and a row that is all masked would then differ.
                least = graph.op(aten.clamp_min.default, operand, torch.finfo(torch.bfloat16).min)
                barred = graph.op(aten.isneginf.default, operand)
                own[key] = self._cast(graph.op(aten.where.self, barred, operand, least), torch.bfloat16)
        return self._cast(self._call(node, own), torch.float32)

    def _cast(self, value: Any, dtype: Any) -> Any:
        return self._graph.op(aten._to_copy.default, value, dtype=dtype)

    def _call(self, node: Any, own: dict[str, Any]) -> Any:
        named = {argument.name for argument in node.target._schema.arguments if argument.kwarg_only}
        positional = (value for key, value in own.items() if key not in named)
        return self._graph.op(node.target, *positional, **{key: own[key] for key in sorted(named)})

    def _table(self, found: TorchLayer, node: Any) -> Any:
        """Rows are looked up first and scaled afterwards, so that the table is never expanded."""
        graph, indices = self._graph, arguments(node)["indices"]
        table = self._calibrated.table(found.layer, found.weight.numpy())
        scales = np.broadcast_to(table.scale, len(table.values))[:, None]
        rows = graph.op(aten.embedding.default, graph.constant(f"{node.name}_codes", table.values), indices)
        row_scales = graph.op(aten.embedding.default, graph.constant(f"{node.name}_scales", scales), indices)
        return graph.op(aten.mul.Tensor, self._cast(rows, torch.float32), row_scales)

    def _linear(self, found: TorchLayer, node: Any) -> Any:
        graph, own, read_as = self._graph, arguments(node), self._calibrated.plan.at(found.layer.name, INPUT)
        old_bias = None if found.bias is None else found.bias.numpy()
        weight = self._calibrated.linear_weights(found.layer, found.weight_tensor, old_bias)
        encoding, bias = self._calibrated.encoding(found.layer), weight.bias
        if read_as.format.is_scaled:
            own["input"] = self._encode(own["input"], read_as, encoding, found.spatial_axes)
        quantized = graph.constant(f"{node.name}_codes", weight.values.transpose(2, 0, 1).reshape(found.weight.shape))
        scales = graph.constant(f"{node.name}_scales", np.broadcast_to(weight.scale, len(bias)))
        zeros = graph.constant(f"{node.name}_zero_points", np.zeros(len(bias), np.int64))
        dequantize = pt2e.dequantize_per_channel.default
        own["weight"] = graph.op(dequantize, quantized, scales, zeros, 0, -128, 127, torch.int8)
        own["bias"] = graph.constant(f"{node.name}_bias", bias)
        return self._call(node, own)

    def _encode(self, value: Any, choice: Choice, encoding: Encoding, spatial_axes: int) -> Any:
        """Readers share the quantized values. Each gets its own dequantize op, which its kernel takes in."""
        graph, key, shape = self._graph, (value, choice), (-1, *[1] * spatial_axes)
        limits, dtype = choice.format.limits, getattr(torch, choice.format.element)
        overload = "tensor" if choice.format.dynamic else "default"
        if key not in self._encoded:
            name, qparams = value.name, [float(encoding.qparams.scale), int(encoding.qparams.zero_point)]
            if not spatial_axes and value.meta["val"].ndim > 2:
                # torchao finds no kernel for rows that are not contiguous, where a size is dynamic.
                value = graph.op(aten.clone.default, value, memory_format=torch.contiguous_format)
            if encoding.is_divided:
                factors = graph.constant(f"{name}_smoothing", (1 / encoding.divisor).reshape(shape))
                value = graph.op(aten.mul.Tensor, value, factors)
            if encoding.is_shifted:
                offsets = graph.constant(f"{name}_centring", (-encoding.shift / encoding.divisor).reshape(shape))
                value = graph.op(aten.add.Tensor, value, offsets)
            if choice.format.dynamic:
                both = graph.op(pt2e.choose_qparams.tensor, value, *limits, torch.finfo(torch.float32).tiny, dtype)
                qparams = [graph.op(operator.getitem, both, index) for index in (0, 1)]
            self._encoded[key] = graph.op(getattr(pt2e.quantize_per_tensor, overload), value, *qparams, *limits, dtype)
        quantized = self._encoded[key]
        return graph.op(getattr(pt2e.dequantize_per_tensor, overload), quantized, *quantized.args[1:])

"""A KV cache in eight or four bits, which ONNX Runtime's GroupQueryAttention rounds as it writes it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, attribute, axis_size, operand
from narrowcast.quantization.statistics import Statistics

_PAST, _COSINES, _SCALES = (3, 4), 7, (12, 13)
_VALUE_HEADROOM = {8: 1.25, 4: 1.0}
_LEAST_ABSMAX = 1e-6


def attends_in_place(graph: ir.Graph) -> list[ir.Node]:
    """Its fused attentions, if they alone read and write all of its cache, in f32."""
    nodes = [node for node in graph if node.op_type == "GroupQueryAttention"]
    pasts = [operand(node, position) for node in nodes for position in _PAST]
    presents = [value for node in nodes for value in node.outputs[1:3]]
    is_whole = set(pasts) == {value for value in graph.inputs if str(value.name).startswith("past")}
    is_private = all(past and len(past.uses()) == 1 for past in pasts) and not any(v.uses() for v in presents)
    return nodes if is_whole and is_private and all(value.is_graph_output() for value in presents) else []


def quantize_cache(model: ir.Model, bits: int, statistics: Statistics) -> None:
    """With a scale for each channel of each head."""
    editor = Editor(model)
    for node in attends_in_place(model.graph):
        heads = attribute(node, "kv_num_heads")
        keys, values = (
            np.maximum(seen.high, -seen.low).reshape(1, heads, 1, -1)
            for seen in (statistics[str(present.name)] for present in node.outputs[1:3])
        )
        keys = _at_any_position(node, keys) if attribute(node, "do_rotary") else _VALUE_HEADROOM[bits] * keys
        node.resize_inputs(max(len(node.inputs), _SCALES[-1] + 1))
        for position, absmax in zip(_SCALES, (keys, _VALUE_HEADROOM[bits] * values), strict=True):
            scale = np.maximum(absmax, _LEAST_ABSMAX) / (2 ** (bits - 1) - 1)
            node.replace_input_with(position, editor.constant(f"{node.name}_cache_scale", scale.astype(np.float32)))
        for name in ("k_quant_type", "v_quant_type"):
            node.attributes.add(ir.AttrString(name, "PER_CHANNEL"))
        node.attributes.add(ir.AttrInt64("kv_cache_bit_width", bits))
        for value in (*(node.inputs[position] for position in _PAST), *node.outputs[1:3]):
            assert value is not None and value.shape is not None
            value.type = ir.TensorType(ir.DataType.INT8 if bits == 8 else ir.DataType.UINT8)
            value.shape = ir.Shape([*value.shape[:3], keys.shape[3] * bits // 8])


def _at_any_position(node: ir.Node, absmax: np.ndarray) -> np.ndarray:
    """The rotary embedding turns pairs of channels, and a slow pair shows only a part of its turn in the samples."""
    channels = np.arange(absmax.shape[3])
    half = axis_size(operand(node, _COSINES), -1) or len(channels) // 2
    partners = channels ^ 1 if attribute(node, "rotary_interleaved") else (channels + half) % (2 * half)
    return np.asarray(np.hypot(absmax, absmax[..., np.where(channels < 2 * half, partners, channels)]))

"""ONNX Runtime's QAttention: the three int8 projections and the attention over them, as one kernel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.masks import SHUTS_OUT
from narrowcast.backends.onnx.editing import (
    MICROSOFT,
    Editor,
    attribute,
    constant,
    made_by,
    private_producer,
    required,
    scalar,
    split_constant,
)
from narrowcast.backends.onnx.passes.attention import Attention, find_attention
from narrowcast.backends.onnx.weights import Weight, matmul_bias, private_projection
from narrowcast.backends.onnx.writers.qdq import quantized_activation
from narrowcast.runtimes.ort.qoperator import weight_zero_point


@dataclass(frozen=True)
class _Projection:
    node: ir.Node
    weight: Weight
    bias: np.ndarray


def fuse_integer_attention(model: ir.Model) -> None:
    editor = Editor(model)
    flags: dict[object, ir.Value] = {}
    for found in find_attention(editor.walk()):
        parts = [part for value in (found.query, found.key, found.value) if (part := _projection(value))]
        same_input = len(parts) == 3 and len({part.node.inputs[0] for part in parts}) == 1
        quantized = quantized_activation(parts[0].node.inputs[0]) if same_input else None
        masked_score = SHUTS_OUT if found.mask is None else _masked_score(found.mask)
        zero_point = constant(quantized[2]) if quantized else None
        signed = zero_point is not None and zero_point.dtype == np.int8  # which the kernel does not take
        if quantized is None or masked_score is None or signed:
            continue
        key = (editor.graph, found.mask, *(found.query.shape[:2] if found.query.shape else [found.query]))
        if found.mask is not None and key not in flags:
            flags[key] = _write_key_flags(editor, found.name, found.mask, quantized[0])
        editor.replace(found.result, _fuse(editor, found, parts, quantized, flags.get(key), masked_score))


def _fuse(
    editor: Editor,
    found: Attention,
    parts: list[_Projection],
    quantized: tuple[ir.Value | None, ...],
    attended: ir.Value | None,
    masked_score: float,
) -> ir.Value:
    name = "+".join(dict.fromkeys(str(part.node.name) for part in parts))
    weight = Weight.joined([part.weight for part in parts])
    assert weight.scale is not None
    matrix = editor.constant(f"{found.name}_weight", weight.values)
    scales = editor.constant(f"{found.name}_scale", weight.scale)
    bias = editor.constant(f"{found.name}_bias", np.concatenate([part.bias for part in parts]))
    rows, scale, zero_point = quantized
    inputs = [rows, matrix, bias, scale, scales, attended, zero_point, weight_zero_point(editor, found.name)]
    settings = {"num_heads": found.heads, "scale": found.scale, "mask_filter_value": masked_score}
    return editor.op("QAttention", f"{name}_attention", *inputs, domain=MICROSOFT, **settings)


def _projection(value: ir.Value) -> _Projection | None:
    """The int8 MatMul and bias behind a query, key or value, which may be one part of a wider MatMul."""
    span = slice(None)
    if split := private_producer(value, "Split"):
        widths = [part.shape[-1] if part.shape else None for part in split.outputs]
        sizes = [width for width in widths if isinstance(width, int)]
        if len(sizes) < len(widths) or attribute(split, "axis", 0) not in (-1, 2):
            return None
        start = sum(sizes[: value.index()])
        span, value = slice(start, start + sizes[value.index() or 0]), required(split, 0)
    node, weight = private_projection(value) or (None, None)
    if not node or not weight or weight.values.dtype != np.int8 or weight.values.ndim != 2:
        return None
    has_bias = value is not node.outputs[0]
    bias = matmul_bias(node, weight.channels) if has_bias else (node, np.zeros(weight.channels, np.float32))
    return _Projection(node, weight.columns(span), bias[1][span]) if bias else None


def _masked_score(mask: ir.Value) -> float | None:
    """The kernel takes only a flag for each key. This is what a mask adds, if it is either that or zero everywhere."""
    score = None
    if mask.shape is None or mask.shape[1] != 1:
        return None
    if where := made_by(mask, "Where"):
        either = [scalar(value) for value in where.inputs[1:]]
        score = either[1] if either[0] == 0 else either[0] if either[1] == 0 else None
    elif (parts := split_constant(made_by(mask, "Mul"))) and parts[1].size == 1:
        # (1 - attention_mask) * score, where the integer attention_mask holds 0 and 1.
        invert = made_by(parts[0], "Sub")
        cast = made_by(invert.inputs[1], "Cast") if invert and scalar(invert.inputs[0]) == 1 else None
        source = required(cast, 0).dtype if cast else None
        score = parts[1].item() if source is not None and not source.is_floating_point() else None
    return score if score is not None and -np.inf < score <= SHUTS_OUT else None


def _write_key_flags(editor: Editor, name: str, mask: ir.Value, rows: ir.Value | None) -> ir.Value:
    """1 where a key is attended to, as [batch, keys] or [batch, queries, keys]."""
    name, same_for_all_queries = f"{name}_mask", mask.shape is not None and mask.shape[2] == 1
    unmasked = editor.op("Equal", name, mask, editor.constant(f"{name}_zero", np.zeros((), np.float32)))
    flags = editor.op("Cast", name, unmasked, to=ir.DataType.INT32)
    flags = editor.op("Squeeze", name, flags, editor.integers(f"{name}_axes", [1, 2] if same_for_all_queries else [1]))
    axes = editor.integers(f"{name}_sizes", [0, 1] if same_for_all_queries else [0, 1, 1])
    return editor.op("Expand", name, flags, editor.op("Gather", name, editor.op("Shape", name, rows), axes))

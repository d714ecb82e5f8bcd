"""ONNX Runtime's Attention and MultiHeadAttention, in the standard ops that `find_attention` knows."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, attribute, axis_size, constant, operand, rank, required
from narrowcast.backends.onnx.passes.attention import HEADS_FIRST, KEYS_TRANSPOSED

_MASKED = -10_000.0


class AttentionExpander:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._name = ""
        self._biases: dict[Hashable, ir.Value] = {}
        """Layers share the bias that is made from one mask."""

    def projected(self, editor: Editor, node: ir.Node) -> Sequence[ir.Value | None] | None:
        """Attention, which holds the weights of its queries, keys and values side by side."""
        weight, past = constant(node.inputs[1]), operand(node, 4)
        is_unusual = attribute(node, "do_rotary") or attribute(node, "past_present_share_buffer")
        if weight is None or is_unusual or not _is_known_mask(operand(node, 3)):
            return None
        self._name, parts, start = str(node.name), [], 0
        sizes = attribute(node, "qkv_hidden_sizes") or [weight.shape[1] // 3] * 3
        for role, size in zip(("query", "key", "value"), sizes, strict=True):
            columns = editor.constant(f"{node.name}_{role}_weight", weight[:, start : start + size])
            parts.append(editor.op("MatMul", f"{node.name}_{role}", node.inputs[0], columns))
            start += size
        parts = self._add_biases(parts, operand(node, 2), sizes)
        earlier = [self._op("Gather", past, index) for index in (0, 1)] if past else []
        result, *cache = self._attend(node, parts, sizes, earlier, operand(node, 3), required(node, 0))
        return result, self._op("Concat", *(self._op("Unsqueeze", half, [0]) for half in cache), axis=0)

    def plain(self, editor: Editor, node: ir.Node) -> Sequence[ir.Value | None] | None:
        """MultiHeadAttention. One with a cache is part of a decoder, where the fused op is the fast form."""
        parts = [value for value in node.inputs[:3] if value and rank(value) == 3]
        sizes = [size for value in parts if (size := axis_size(value, -1))]
        has_cache = any(node.inputs[6:]) or any(value.name for value in node.outputs[1:])
        if len(sizes) < 3 or has_cache or not _is_known_mask(mask := operand(node, 4)):
            return None
        self._name = str(node.name)
        return self._attend(node, self._add_biases(parts, operand(node, 3), sizes), sizes, [], mask, parts[1])[:1]

    def _op(self, op: str, *inputs: ir.Value | float | Sequence[int], **attributes: object) -> ir.Value:
        editor, name = self._editor, f"{self._name}_{op.lower()}"
        values = [
            x if isinstance(x, ir.Value) else editor.constant(name, np.array(x, "f" if isinstance(x, float) else "i8"))
            for x in inputs
        ]
        return editor.op(op, name, *values, **attributes)

    def _size(self, value: ir.Value, axis: int) -> ir.Value:
        return self._op("Gather", self._op("Shape", value), axis)

    def _add_biases(self, parts: list[ir.Value], bias: ir.Value | None, sizes: Sequence[int]) -> list[ir.Value]:
        if bias is None:
            return parts
        ends = np.cumsum([0, *sizes]).tolist()
        return [self._op("Add", x, self._op("Slice", bias, [ends[i]], [ends[i + 1]])) for i, x in enumerate(parts)]

    def _attend(
        self,
        node: ir.Node,
        parts: list[ir.Value],
        sizes: Sequence[int],
        earlier: list[ir.Value],
        mask: ir.Value | None,
        source: ir.Value,
    ) -> list[ir.Value]:
        """The result, and the keys and values so far. `source` is [batch, new keys, width]."""
        heads = attribute(node, "num_heads")
        cut = [self._op("Reshape", x, [0, 0, heads, size // heads]) for x, size in zip(parts, sizes, strict=True)]
        query, key, value = (self._op("Transpose", x, perm=HEADS_FIRST) for x in cut)
        if earlier:
            key, value = (self._op("Concat", old, new, axis=2) for old, new in zip(earlier, (key, value), strict=True))
            keys = self._op("Transpose", key, perm=[0, 1, 3, 2])
        else:
            keys = self._op("Transpose", cut[1], perm=KEYS_TRANSPOSED)
        scale = float(attribute(node, "scale") or (sizes[0] // heads) ** -0.5)
        scores = self._op("Mul", self._op("MatMul", query, keys), scale)
        filter_value = float(attribute(node, "mask_filter_value", _MASKED))
        positions = self._op("Range", 0, self._size(key, 2) if earlier else self._size(source, 1), 1)
        bias = self._mask_bias(mask, filter_value, positions, source) if mask else None
        if attribute(node, "unidirectional"):
            bias = self._hide_future(bias, positions, query, earlier)
        if extra := operand(node, 5):
            bias = self._op("Add", bias, extra) if bias else extra
        weights = self._op("Softmax", self._op("Add", scores, bias) if bias else scores, axis=-1)
        mixed = self._op("Transpose", self._op("MatMul", weights, value), perm=HEADS_FIRST)
        return [self._op("Reshape", mixed, [0, 0, sizes[2]]), key, value]

    def _mask_bias(self, mask: ir.Value, filter_value: float, positions: ir.Value, source: ir.Value) -> ir.Value:
        key = mask, filter_value, self._editor.graph
        if key not in self._biases:
            if rank(mask) == 1:  # where each row's tokens end and then, perhaps, where they start
                rows, bounds = self._op("Shape", source, end=1), self._op("Cast", mask, to=ir.DataType.INT64)
                bounds = self._op("Unsqueeze", self._op("Concat", bounds, self._op("Mul", bounds, 0), axis=0), [1])
                ends = self._op("Slice", bounds, [0], rows)
                starts = self._op("Slice", bounds, rows, self._op("Add", rows, rows))
                kept = self._op("And", self._op("Less", positions, ends), self._op("GreaterOrEqual", positions, starts))
            else:
                kept = self._op("Cast", mask, to=ir.DataType.BOOL)
            kept = self._op("Unsqueeze", kept, [1] if rank(mask) == 3 else [1, 2])
            self._biases[key] = self._op("Where", kept, 0.0, filter_value)
        return self._biases[key]

    def _hide_future(
        self, bias: ir.Value | None, positions: ir.Value, query: ir.Value, earlier: list[ir.Value]
    ) -> ir.Value:
        count = self._size(query, 2)
        own = self._op("Unsqueeze", self._op("Range", 0, count, 1), [0, 1, 3])
        if earlier:
            own = self._op("Add", own, self._size(earlier[0], 2))
        is_seen = self._op("Or", self._op("LessOrEqual", positions, own), self._op("Equal", count, 1))
        return self._op("Where", is_seen, bias or 0.0, float(np.finfo(np.float32).min))


def _is_known_mask(mask: ir.Value | None) -> bool:
    return mask is None or rank(mask) in (1, 2, 3)

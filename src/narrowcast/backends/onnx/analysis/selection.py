"""The values whose shape, or whose order of rows, depends on what the layers compute, and so on their precision."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from narrowcast.backends.onnx.editing import bodies

_LAYERS = ("Conv", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention")
_SIZING_OPERANDS = {
    **dict.fromkeys(("NonZero", "Unique", "ConstantOfShape"), slice(0, 1)),
    **dict.fromkeys(("NonMaxSuppression", "Range"), slice(0, None)),
    **dict.fromkeys(("Compress", "Reshape", "Expand", "Tile", "Pad", "TopK", "Split", "Loop"), slice(1, 2)),
    **dict.fromkeys(("Slice", "Resize"), slice(1, None)),
}


@dataclass
class Selection:
    computed: set[ir.Value] = field(default_factory=set)
    sized: set[ir.Value] = field(default_factory=set)
    """Their shapes are computed."""
    ranked: set[ir.Value] = field(default_factory=set)

    def follow(self, graph: ir.Graph) -> Selection:
        for node in graph:
            inner = [value for body in bodies(node) for value in self._follow_body(node, body)]
            sources = {value for value in (*node.inputs, *inner) if value is not None}
            is_sized = not self.sized.isdisjoint(sources)
            is_layer = any(name in node.op_type for name in _LAYERS)  # the fused and quantized ones too
            if is_sized if node.op_type in ("Shape", "Size") else is_layer or not self.computed.isdisjoint(sources):
                self.computed.update(node.outputs)
            if is_sized or not self.computed.isdisjoint(node.inputs[_SIZING_OPERANDS.get(node.op_type, slice(0))]):
                self.sized.update(node.outputs)
            ranks = node.op_type in ("NonMaxSuppression", "TopK") and not self.computed.isdisjoint(sources)
            if ranks or not self.ranked.isdisjoint(sources):
                self.ranked.update(node.outputs)
        return self

    def _follow_body(self, node: ir.Node, body: ir.Graph) -> list[ir.Value]:
        for values in (self.computed, self.sized):
            if not values.isdisjoint(node.inputs):
                values.update(body.inputs)
        self.follow(body)
        return list(body.outputs)

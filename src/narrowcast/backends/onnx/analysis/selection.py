"""The values whose shape, or whose order of rows, depends on what the layers compute, and so on their precision."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from narrowcast.backends.onnx.editing import bodies, operand, scalar

_LAYERS = ("Conv", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention")
_PICKS = ("NonMaxSuppression", "NonZero", "Compress", "Unique")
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
    picked: set[ir.Value] = field(default_factory=set)
    ranked: set[ir.Value] = field(default_factory=set)
    thresholds: list[float] = field(default_factory=list)

    def follow(self, graph: ir.Graph) -> Selection:
        for node in graph:
            inner = [value for body in bodies(node) for value in self._follow_body(node, body)]
            sources = {value for value in (*node.inputs, *inner) if value is not None}
            is_computed, op = not self.computed.isdisjoint(sources), node.op_type
            is_layer = any(name in op for name in _LAYERS)  # the fused and quantized ones too
            if not self.sized.isdisjoint(sources) if op in ("Shape", "Size") else is_layer or is_computed:
                self.computed.update(node.outputs)
            sizes = not self.computed.isdisjoint(node.inputs[_SIZING_OPERANDS.get(op, slice(0))])
            starts = sizes, sizes and op in _PICKS, is_computed and op in ("NonMaxSuppression", "TopK")
            carried = node.inputs[:1] if op.startswith("Scatter") else sources  # it puts rows back in their places
            for values, starts_here in zip((self.sized, self.picked, self.ranked), starts, strict=True):
                if starts_here or not values.isdisjoint(carried):
                    values.update(node.outputs)
            if op == "NonMaxSuppression":
                self.thresholds.append(scalar(operand(node, 4)) or 0.0)
        return self

    def _follow_body(self, node: ir.Node, body: ir.Graph) -> list[ir.Value]:
        for values in (self.computed, self.sized):
            if not values.isdisjoint(node.inputs):
                values.update(body.inputs)
        self.follow(body)
        return list(body.outputs)

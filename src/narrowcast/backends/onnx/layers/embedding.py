"""A Gather from an embedding table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import attribute, is_op, required_constant
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer, Surroundings, float_weight
from narrowcast.backends.onnx.layers.matmul import MatMulLayer
from narrowcast.backends.onnx.weights import Weight, same_bits
from narrowcast.backends.onnx.writers.qdq import QdqWriter
from narrowcast.quantization.layer import WEIGHT
from narrowcast.quantization.layer_types.embedding import Embedding, is_large_table


@dataclass(frozen=True)
class EmbeddingLayer(GraphLayer):
    heads: tuple[MatMulLayer, ...] = ()
    """The MatMuls by the table's transpose."""

    @classmethod
    def match(cls, node: ir.Node, around: Surroundings) -> GraphLayer | None:
        table = float_weight(node.inputs[0]) if is_op(node, "Gather") and attribute(node, "axis", 0) == 0 else None
        if table is None or not is_large_table(table.shape):
            return None
        return cls.of(Embedding(), [node], 0, weights=table.size)

    @property
    def table(self) -> np.ndarray:
        return required_constant(self.node, 0)

    def tie(self, layers: Sequence[GraphLayer]) -> EmbeddingLayer:
        """By content, since preparation has given each head a transposed copy."""
        matmuls = (found for found in layers if isinstance(found, MatMulLayer))
        heads = tuple(found for found in matmuls if same_bits(self.table, found.weight.T))
        return replace(self, layer=replace(self.layer, is_tied=bool(heads)), heads=heads)

    def write_weights(self, writer: QdqWriter) -> ir.Value:
        """Rows are looked up first and scaled afterwards, so that no runtime expands the whole table."""
        editor, name, indices = writer.editor, self.layer.name, self.node.inputs[1]
        head = next((head for head in self.heads if writer.calibrated.reads_head(self.layer, head.layer)), None)
        key = (self.node.inputs[0], writer.plan.at(name, WEIGHT), editor.graph)
        if key not in writer.shared_weights:
            writer.shared_weights[key] = self._emit(writer, head)
        table, *by_row = writer.shared_weights[key]
        result = editor.succeed(self.node, "Gather", table, indices)
        if by_row:
            rows = editor.op("Cast", f"{name}_cast", result, to=ir.DataType.FLOAT)
            scales = editor.op("Gather", f"{name}_row_scales", *by_row, indices)
            result = editor.op("Mul", f"{name}_scale", rows, scales)
        if head and (divisor := writer.calibrated.divisor_for_groups(head.layer)) is not None:
            result = editor.op("Mul", f"{name}_undo_awq", result, editor.constant(f"{name}_awq_scales", 1 / divisor))
        editor.replace(self.result, result)
        return result

    def _emit(self, writer: QdqWriter, head: MatMulLayer | None) -> tuple[ir.Value, ...]:
        editor, name = writer.editor, self.layer.name
        if head:  # a copy for now, which `share_weights` takes away once the head has its kernel's layout
            table = head.quantize(writer.calibrated)[0].transposed()
        else:
            table = Weight.of(writer.calibrated.table(self.layer, self.table), 0)
        if table.block:  # ONNX cannot gather four-bit values, so each target has its own way to spare the expansion
            return (table.emit(editor, f"{name}_table"),)
        scales = editor.constant(f"{name}_scales", table.channel_scales[:, None])
        return editor.constant(f"{name}_table", table.values), scales

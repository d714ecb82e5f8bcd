"""A Gather from an embedding table."""

from __future__ import annotations

import onnx_ir as ir

from narrowcast.backends.onnx.editing import attribute, constant, is_op
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer, Surroundings, float_weight
from narrowcast.backends.onnx.weights import Weight
from narrowcast.backends.onnx.writers.qdq import QdqWriter
from narrowcast.quantization.layer import WEIGHT
from narrowcast.quantization.layer_types.embedding import Embedding, is_large_table


class EmbeddingLayer(GraphLayer):
    @classmethod
    def match(cls, node: ir.Node, around: Surroundings) -> GraphLayer | None:
        table = float_weight(node.inputs[0]) if is_op(node, "Gather") and attribute(node, "axis", 0) == 0 else None
        if table is None or not is_large_table(table.shape):
            return None
        return cls.of(Embedding(), [node], 0, weights=table.size)

    def write_weights(self, writer: QdqWriter) -> ir.Value:
        """Rows are looked up first and scaled afterwards, so that no runtime expands the whole table."""
        editor, name, indices = writer.editor, self.layer.name, self.node.inputs[1]
        key = (self.node.inputs[0], writer.plan.at(name, WEIGHT), editor.graph)
        if key not in writer.shared_weights:
            writer.shared_weights[key] = self._emit(writer)
        table, *by_row = writer.shared_weights[key]
        result = editor.succeed(self.node, "Gather", table, indices)
        if by_row:
            rows = editor.op("Cast", f"{name}_cast", result, to=ir.DataType.FLOAT)
            scales = editor.op("Gather", f"{name}_row_scales", *by_row, indices)
            result = editor.op("Mul", f"{name}_scale", rows, scales)
        editor.replace(self.result, result)
        return result

    def _emit(self, writer: QdqWriter) -> tuple[ir.Value, ...]:
        editor, name, rows = writer.editor, self.layer.name, constant(self.node.inputs[0])
        assert rows is not None
        table = Weight.of(writer.calibrated.table(self.layer, rows), 0)
        if table.block:  # ONNX cannot gather four-bit values, so each target has its own way to spare the expansion
            return (table.emit(editor, f"{name}_table"),)
        scales = editor.constant(f"{name}_scales", table.channel_scales[:, None])
        return editor.constant(f"{name}_table", table.values), scales

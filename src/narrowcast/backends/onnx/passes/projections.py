"""Merging the MatMuls that read one tensor, such as attention's Q, K and V, into one wider MatMul."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, is_op, required
from narrowcast.backends.onnx.weights import Weight, matmul_bias


def merge_projections(model: ir.Model) -> None:
    editor = Editor(model)
    for graph in editor.graphs():
        siblings: dict[tuple[ir.Value, np.dtype], list[tuple[ir.Node, Weight]]] = defaultdict(list)
        for node in graph:
            if is_op(node, "MatMul") and (weight := Weight.read(node.inputs[1], 1)) and weight.values.ndim == 2:
                siblings[required(node, 0), weight.values.dtype].append((node, weight))
        for group in siblings.values():
            if len(group) > 1:
                _merge(editor, group)


def _merge(editor: Editor, group: list[tuple[ir.Node, Weight]]) -> None:
    name = "+".join(str(node.name) for node, _ in group)
    results, biases = [], []
    for node, weight in group:
        add = matmul_bias(node, weight.channels)
        results.append((add[0] if add else node).outputs[0])
        biases.append(add[1] if add else np.zeros(weight.channels, np.float32))
    matrix = Weight.joined([weight for _, weight in group]).emit(editor, f"{group[0][0].name}_merged_weight")
    merged = editor.op("MatMul", name, group[0][0].inputs[0], matrix)
    if (bias := np.concatenate(biases)).any():
        merged = editor.op("Add", f"{name}_add", merged, editor.constant(f"{name}_bias", bias))
    sizes = editor.integers(f"{name}_sizes", [weight.channels for _, weight in group])
    split = editor.node("Split", f"{name}_split", [merged, sizes], outputs=len(group), axis=-1)
    for result, part in zip(results, split.outputs, strict=True):
        editor.replace(result, part)

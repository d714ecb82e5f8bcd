"""Giving a flattened tensor its batch and token axes back, so that its padding can be followed."""

from __future__ import annotations

import math

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.batch_shapes import infer_batch_shapes
from narrowcast.backends.onnx.analysis.shapes import ShapeFacts
from narrowcast.backends.onnx.editing import Editor, is_op, only_reader, rank, required
from narrowcast.backends.onnx.pipeline import tidy


def keep_tokens_apart(model: ir.Model) -> ShapeFacts:
    """Undo the flattening of batch and tokens for a MatMul, where preparation knew too little of the shapes."""
    shapes, editor, is_changed = infer_batch_shapes(model), Editor(model), False
    for flatten in (node for node in tuple(model.graph) if is_op(node, "Reshape")):
        matmul = only_reader(flatten.outputs[0], "MatMul")
        if not matmul or rank(flatten.outputs[0]) != 2 or len(weight := shapes.dims(matmul.inputs[1]) or []) != 2:
            continue
        add = only_reader(result := matmul.outputs[0], "Add")
        has_bias = add and any(shapes.dims(value) == weight[1:] for value in add.inputs)
        restore = only_reader(add.outputs[0] if add and has_bias else result, "Reshape")
        source = shapes.dims(flatten.inputs[0]) or []
        width = math.prod(size if isinstance(size, int) else 0 for size in source[2:])
        is_by_token = len(source) > 2 and width == weight[0]
        if is_by_token and restore and shapes.dims(restore.outputs[0]) == [*source[:2], weight[1]]:
            flatten.replace_input_with(1, editor.integers(f"{flatten.name}_shape", [0, 0, width]))
            flatten.attributes.pop("allowzero", None)
            editor.replace(restore.outputs[0], required(restore, 0))
            is_changed = True
    if is_changed:
        tidy(model)
    return infer_batch_shapes(model) if is_changed else shapes

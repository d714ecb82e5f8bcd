"""Rewrites that take shape arithmetic off the path of every call."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.shapes import Dim, infer_shapes
from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    constant,
    is_op,
    made_by,
    only_reader,
    operand,
    rank,
    required,
    split_constant,
)
from narrowcast.backends.onnx.pipeline import tidy


def fold_shapes(model: ir.Model) -> None:
    """Make constants of the sizes read from a tensor's fixed axes, so that a runtime can fold what they feed."""
    facts, editor = infer_shapes(model), Editor(model)
    for node in editor.walk():
        value = node.outputs[0]
        sizes = None if value.is_graph_output() else facts.contents(value)
        if sizes and value.dtype is not None and all(isinstance(size, int) for size in sizes):
            array = np.array(sizes, value.dtype.numpy()).reshape(-1 if rank(value) else ())
            editor.replace(value, editor.constant(f"{value.name}_folded", array))


def fix_reshapes(model: ir.Model) -> None:
    """Give a Reshape a constant shape where its dynamic dimensions are those of its input. They stay dynamic."""
    facts, editor = infer_shapes(model), Editor(model)
    for node in editor.walk():
        if not is_op(node, "Reshape"):
            continue
        source, result = facts.dims(node.inputs[0]), facts.dims(node.outputs[0])
        asked = facts.contents(node.inputs[1])
        if source is None or result is None or asked is None or 0 in result:
            continue
        if source == result:
            editor.replace(node.outputs[0], required(node, 0))
        elif constant(node.inputs[1]) is None and (shape := _constant_shape(source, result, asked)) is not None:
            node.replace_input_with(1, editor.integers(f"{node.name}_shape", shape))
            node.attributes.pop("allowzero", None)


def _constant_shape(source: list[Dim], result: list[Dim], asked: list[Dim]) -> list[int] | None:
    shape = [d if isinstance(d, int) else 0 if source[axis : axis + 1] == [d] else -1 for axis, d in enumerate(result)]
    # A new -1 beside a copied dimension would fail on an empty tensor, where the original did not.
    if shape.count(-1) > 1 or (-1 in shape and 0 in shape and asked[shape.index(-1)] != -1):
        return None
    return shape


def unflatten_matmuls(model: ir.Model) -> None:
    """Drop the reshapes that flatten a tensor to two axes for a MatMul and restore it afterwards."""
    facts, editor = infer_shapes(model), Editor(model)
    for matmul in editor.walk():
        if not is_op(matmul, "MatMul") or not (flatten := made_by(matmul.inputs[0], "Reshape")):
            continue
        weight, chain = constant(matmul.inputs[1]), [matmul.outputs[0]]
        if (add := only_reader(chain[0], "Add")) and (bias := split_constant(add)) and bias[1].ndim <= 1:
            chain.append(add.outputs[0])
        restore = only_reader(chain[-1], "Reshape")
        if weight is None or weight.ndim != 2 or restore is None:
            continue
        source, result = facts.dims(flatten.inputs[0]), facts.dims(restore.outputs[0])
        if source and source[-1] == weight.shape[0] and result == [*source[:-1], weight.shape[1]]:
            matmul.replace_input_with(0, flatten.inputs[0])
            editor.replace(restore.outputs[0], chain[-1])
    tidy(model)
    infer_shapes(model)


def split_gemms(model: ir.Model) -> None:
    """Write a Gemm with constant weights as MatMul and Add, so that every later pass meets one kind of dense layer."""
    editor = Editor(model)
    for gemm in editor.walk():
        weight = constant(gemm.inputs[1]) if is_op(gemm, "Gemm") else None
        if weight is None or weight.dtype != "float32":
            continue
        name, data = gemm.name, gemm.inputs[0]
        alpha, beta = attribute(gemm, "alpha", 1.0), attribute(gemm, "beta", 1.0)
        has_bias = operand(gemm, 2) is not None and beta != 0
        bias = constant(gemm.inputs[2]) if has_bias else None
        if has_bias and bias is None and beta != 1:
            continue
        if attribute(gemm, "transA", 0):
            data = editor.op("Transpose", f"{name}_input", data, perm=[1, 0])
        matrix = gemm.inputs[1]
        if attribute(gemm, "transB", 0) or alpha != 1:
            weight = weight.T if attribute(gemm, "transB", 0) else weight
            matrix = editor.constant(f"{name}_weight", weight if alpha == 1 else alpha * weight)
        result = editor.succeed(gemm, "MatMul", data, matrix)
        if has_bias:
            addend = gemm.inputs[2] if bias is None else editor.constant(f"{name}_bias", beta * bias)
            result = editor.op("Add", f"{name}_add", result, addend)
        editor.replace(gemm.outputs[0], result)

"""Undoing how PyTorch's exporters spell scaled_dot_product_attention, which no runtime fuses."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.editing import (
    Editor,
    is_op,
    made_by,
    operand,
    permutation,
    private_producer,
    required,
    scalar,
)
from narrowcast.backends.onnx.passes.attention import match_attention


def join_transposes(model: ir.Model) -> None:
    """Drop the reshapes round a swap of the last two axes, and make one Transpose of two in a row."""
    facts, editor = infer_shapes(model), Editor(model)
    for restore in editor.walk():
        swap = private_producer(restore.inputs[0], "Transpose") if is_op(restore, "Reshape") else None
        flatten = private_producer(operand(swap, 0), "Reshape")
        if not swap or not flatten or permutation(swap) != (0, 2, 1):
            continue
        source, flat, result = map(facts.dims, (flatten.inputs[0], flatten.outputs[0], restore.outputs[0]))
        if not source or not flat or flat[1:] != source[-2:] or result != [*source[:-2], source[-1], source[-2]]:
            continue
        data, order = flatten.inputs[0], list(range(len(source)))
        if (earlier := made_by(data, "Transpose")) and permutation(earlier):
            data, order = earlier.inputs[0], list(permutation(earlier))
        order[-2:] = order[-1], order[-2]
        editor.replace(restore.outputs[0], editor.succeed(swap, "Transpose", data, perm=order))


def scale_scores_once(model: ir.Model) -> None:
    """Scale the product of queries and keys, not each of them, so that both can come from their layers in int8."""
    editor = Editor(model)
    for product in editor.walk():
        scales = [private_producer(value, "Mul") for value in product.inputs] if is_op(product, "MatMul") else []
        factors = {
            required(scale, 0): factor
            for scale in scales
            if scale and made_by(scale.inputs[0], "Transpose") and (factor := scalar(scale.inputs[1]))
        }
        if len(factors) == 2 and product.outputs[0].dtype == ir.DataType.FLOAT:
            both = editor.constant(f"{product.name}_factor", np.array(math.prod(factors.values()), np.float32))
            scaled = editor.op("Mul", f"{product.name}_scale", editor.succeed(product, "MatMul", *factors), both)
            editor.replace(product.outputs[0], scaled)


def drop_nan_guards(model: ir.Model) -> None:
    """Where(IsNaN(p), 0, p) after a Softmax zeroes the rows in which -inf masks every key.

    A finite mask leaves it nothing to do. An infinite one is made finite, and those rows are zeroed in the result.
    """
    editor = Editor(model)
    finite_masks: dict[object, tuple[ir.Value, ir.Value]] = {}
    for guard in editor.walk():
        if not (softmax := _guarded_softmax(guard)):
            continue
        found = match_attention(softmax, probabilities=guard.outputs[0])
        where = made_by(found.mask, "Where") if found else None
        kept, masked = scalar(operand(where, 1)), scalar(operand(where, 2))
        if found is None or (found.mask is not None and (kept != 0 or masked is None or masked > 0)):
            continue
        if where and masked == -np.inf:
            if (where.outputs[0].shape or (0, 0))[1] != 1:
                continue  # a row could be empty in one head alone
            if (flags := (editor.graph, required(where, 0))) not in finite_masks:
                finite_masks[flags] = _finite_mask(editor, where)
            mask, has_keys = finite_masks[flags]
            add = made_by(softmax.inputs[0], "Add")
            assert add is not None
            add.replace_input_with(add.inputs.index(found.mask), mask)
            zeroed = editor.node("Mul", f"{guard.name}_rows", [found.result, has_keys])
            editor.replace(found.result, zeroed.outputs[0], keep=[zeroed])
        editor.replace(guard.outputs[0], softmax.outputs[0])


def _guarded_softmax(guard: ir.Node) -> ir.Node | None:
    if not is_op(guard, "Where") or scalar(guard.inputs[1]) != 0:
        return None
    test, softmax = private_producer(guard.inputs[0], "IsNaN"), made_by(guard.inputs[2], "Softmax")
    return softmax if test and test.inputs[0] is guard.inputs[2] else None


def _finite_mask(editor: Editor, where: ir.Node) -> tuple[ir.Value, ir.Value]:
    """The mask with the least float for -inf, and [batch, queries, 1] with 1 for each query that has a key."""
    name, flags = f"{where.name}_finite", where.inputs[0]
    least = editor.constant(f"{name}_least", np.array(np.finfo(np.float32).min))
    mask = editor.op("Where", name, flags, where.inputs[1], least)
    mask.type, mask.shape = where.outputs[0].type, where.outputs[0].shape
    ones = editor.op("Cast", name, flags, to=ir.DataType.FLOAT)
    rows = editor.op("ReduceMax", name, ones, editor.integers(f"{name}_keys", [-1]))
    return mask, editor.op("Squeeze", name, rows, editor.integers(f"{name}_heads", [1]))

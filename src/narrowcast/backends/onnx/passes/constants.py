"""Folding constants at full precision. A layer is only quantized if its weight is a constant."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer

from narrowcast.backends.onnx.analysis.operands import is_random
from narrowcast.backends.onnx.editing import Editor, attribute, constant, is_op, operand, trace_back
from narrowcast.backends.onnx.passes.cleanup import name_uniquely
from narrowcast.backends.onnx.passes.reshapes import fold_shapes
from narrowcast.backends.onnx.pipeline import tidy

_WEIGHTED = ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU")
_MOVING = ("Transpose", "Reshape", "Cast", "Concat", "Squeeze", "Unsqueeze", "Slice", "Split")
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow")
# With the above, these spell weight normalization and a merged low-rank adapter.
_ARITHMETIC = ("Sqrt", "ReduceL2", "ReduceSum", "MatMul")
_MOST_ROUNDS = 3
_LARGEST_PRODUCT = 2**28


def fold_constants(model: ir.Model) -> None:
    _fold(model)
    for _ in range(_MOST_ROUNDS):
        weights = (node.inputs[1] for node in model.graph.all_nodes() if is_op(node, *_WEIGHTED))
        if not any(map(_is_cut_from_a_weight, weights)):
            return
        fold_shapes(model)  # PyTorch's attention cuts its weight at places that it computes from an input's width
        _fold(model)


def _is_cut_from_a_weight(value: ir.Value | None) -> bool:
    source = trace_back(value, *_MOVING)
    return source is not value and constant(source) is not None


def fold_where(model: ir.Model, should_fold: Callable[[ir.Node], bool | None]) -> None:
    # The library would draw a Bernoulli or a Dropout of constants once and for all.
    optimizer.fold_constants(
        model, onnx_shape_inference=False, should_fold=lambda node: not is_random(node) and should_fold(node)
    )
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.IdentityEliminationPass()(model)


def _fold(model: ir.Model) -> None:
    _copy_weights(model)
    fold_where(model, _is_weight_arithmetic)
    _copy_weights(model)
    name_uniquely(model)


def _copy_weights(model: ir.Model) -> None:
    """Fold the transposes, splits and widening casts of weights.

    The library holds all of its copies in memory, folds no op with several results, and makes no copy of a large
    weight that something else reads, as a language model's head and table do.
    """
    editor = Editor(model)
    for node in editor.walk():
        weight = constant(node.inputs[0]) if is_op(node, "Transpose", "Split", "Cast") else None
        for result, part in zip(node.outputs, [] if weight is None else _results(node, weight), strict=False):
            editor.replace(result, editor.constant(f"{result.name}_folded", part))
    tidy(model)


def _results(node: ir.Node, weight: np.ndarray) -> list[np.ndarray]:
    if is_op(node, "Cast"):
        return [weight.astype(np.float32)] if attribute(node, "to") == ir.DataType.FLOAT else []
    if is_op(node, "Transpose"):
        return [weight.transpose(attribute(node, "perm"))]
    axis, count = attribute(node, "axis", 0), len(node.outputs)
    sizes = constant(node.inputs[1]) if operand(node, 1) else np.full(count, -(weight.shape[axis] // -count))
    return [] if sizes is None else np.split(weight, np.cumsum(sizes)[:-1], axis)


def _is_weight_arithmetic(node: ir.Node) -> bool | None:
    """True folds even a large weight. None leaves it to the library's limit on size."""
    if not is_op(node, *_MOVING, *_BROADCASTING, *_ARITHMETIC):
        return None
    arrays = [array for value in node.inputs if (array := constant(value)) is not None]
    if len(arrays) < len(node.inputs):
        return None
    # A column times a row can be far larger than the model.
    if is_op(node, "MatMul"):
        return arrays[0].size * arrays[1].size // max(arrays[0].shape[-1], 1) ** 2 <= _LARGEST_PRODUCT
    grows = is_op(node, *_BROADCASTING) and np.broadcast(*arrays).size > max(array.size for array in arrays)
    return None if grows else True

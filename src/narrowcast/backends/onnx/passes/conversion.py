"""The passes that come before a conversion. For floats they fold constants and fuse nothing."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.names import fixed_values
from narrowcast.backends.onnx.analysis.operands import complete_types
from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.editing import constant, is_op
from narrowcast.backends.onnx.passes.cleanup import clean_up, name_uniquely, upgrade_opset
from narrowcast.backends.onnx.passes.constants import fold_where
from narrowcast.backends.onnx.passes.half_precision import widen_halves
from narrowcast.backends.onnx.passes.opset import require_opset
from narrowcast.backends.onnx.passes.preparation import PREPARATION
from narrowcast.formats.format import BF16, Format
from narrowcast.quantization.passes import Pass

# The first opset in which convolutions, pools and recurrent ops take bf16.
_UPGRADE_FOR_BF16 = Pass("upgrade_for_bf16", partial(require_opset, opset=22))
_LARGE = 8192


def preparation_for(formats: Collection[Format]) -> list[Pass]:
    """Few passes, since each costs a walk of the graph, and a conversion should take seconds."""
    upgrade = _UPGRADE_FOR_BF16 if BF16 in formats else Pass("upgrade_opset", upgrade_opset)
    if any(format.is_scaled for format in formats):
        return [*PREPARATION, upgrade, Pass("infer_types", infer_types)]
    return [
        Pass("clean_up", clean_up),
        upgrade,
        Pass("fold_without_copies", fold_without_copies),
        Pass("widen_halves", widen_halves),
        Pass("infer_types", infer_types),
    ]


def infer_types(model: ir.Model) -> None:
    name_uniquely(model)
    infer_shapes(model)
    complete_types(model)


def fold_without_copies(model: ir.Model) -> None:
    """A large weight that two ops read stays one tensor, so that the narrow file is half the size."""
    fold_where(model, partial(_replaces_weights, fixed_values(model)))


def _replaces_weights(fixed: set[ir.Value], node: ir.Node) -> bool | None:
    """None leaves a node without large operands to the library."""
    arrays = {value: array for value in node.inputs if value and (array := constant(value)) is not None}
    large = [value for value, array in arrays.items() if array.size > _LARGE]
    if not large or not all(value is None or value in arrays for value in node.inputs):
        return None
    largest = max(array.size for array in arrays.values())
    if is_op(node, "Add", "Sub", "Mul", "Div") and np.broadcast(*arrays.values()).size > largest:
        return False
    replaced = all(fixed.issuperset(reader.outputs) for value in large for reader in value.consumers())
    wide = all(value.dtype == ir.DataType.FLOAT for value in large)
    return replaced and wide and not is_op(node, "QuantizeLinear", "Expand", "Tile")

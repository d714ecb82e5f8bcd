"""What an ONNX graph takes and gives."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.positions import TOKEN_INPUTS, length_limit
from narrowcast.backends.onnx.analysis.selection import Selection
from narrowcast.backends.onnx.editing import attribute, axis_size, is_op
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError

_KEEPS_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Expand")


def signature_of(graph: ir.Graph, source: Path) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """An output that is a sequence, such as scikit-learn's dicts of probabilities, has the type `object`."""
    fed = [value for value in graph.inputs if not value.is_initializer()]
    for value in fed:
        if not _is_tensor(value):
            raise InputError(
                f"The input {value.name!r} of {source} is {value.type or 'untyped'}, and only tensors can be fed. "
                "Export the model with tensors as its inputs."
            )
    lengths = dict.fromkeys(TOKEN_INPUTS, length_limit(fed))
    inputs = [
        replace(_spec(value), index_limit=_index_limit(value), length_limit=lengths.get(str(value.name)))
        for value in fed
    ]
    selection = Selection().follow(graph)
    outputs = [
        replace(
            _spec(value),
            computed_shape=value in selection.sized,
            picks_rows=value in selection.picked,
            is_ranked=value in selection.ranked,
            least_score=min(selection.thresholds, default=0.0),
        )
        for value in graph.outputs
    ]
    return inputs, outputs


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype not in (None, ir.DataType.UNDEFINED)


def _spec(value: ir.Value) -> TensorSpec:
    if not _is_tensor(value) or value.dtype is None:
        return TensorSpec(str(value.name), np.dtype(object), None)
    sizes = tuple(n if isinstance(n, int) else str(n.value or "?") for n in value.shape or ())
    if len(sizes) == 4 and isinstance(sizes[3], str):
        sizes = (*sizes[:3], _head_size(value) or sizes[3])
    return TensorSpec(str(value.name), value.dtype.numpy(), None if value.shape is None else sizes)


def _head_size(cache: ir.Value) -> int | None:
    """onnxruntime-genai's exports leave that of their cache open, but the attention that reads it shows it."""
    for node, position in cache.uses():
        if node.op_type == "GroupQueryAttention" and position in (3, 4) and (width := axis_size(node.outputs[0], -1)):
            return int(width // attribute(node, "num_heads"))
    return None


def _index_limit(fed: ir.Value) -> int | None:
    """The length of the shortest table that the input's values are looked up in."""
    lengths, waiting = [], [fed]
    while waiting:
        for node, position in waiting.pop().uses():
            if position == 0 and is_op(node, *_KEEPS_VALUES):
                waiting.append(node.outputs[0])
            elif position == 1 and is_op(node, "Gather", "GatherElements"):
                lengths.append(axis_size(node.inputs[0], attribute(node, "axis", 0)))
    return min((length for length in lengths if length is not None), default=None)

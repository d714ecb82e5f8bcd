"""Finding the position table of a graph, which limits how many tokens it takes."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

import onnx_ir as ir

from narrowcast.backends.onnx.editing import attribute, axis_size, is_op, made_by, operand, trace_back

_KEEPS_VALUES = ("Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile")


class _Holds(Enum):
    IDS = auto()
    IS_PAD = auto()
    MASK = auto()
    EMBEDDINGS = auto()
    SHAPE = auto()
    LENGTH = auto()
    """The number of tokens, plus an offset."""
    POSITIONS = auto()
    """0, 1, 2, ..., plus an offset."""
    RUNNING_COUNT = auto()
    """Positions that were summed from a mask, which may zero those of the padding."""


_STARTS = {"input_ids": _Holds.IDS, "attention_mask": _Holds.MASK, "position_ids": _Holds.POSITIONS}
TOKEN_INPUTS = (*_STARTS, "token_type_ids")


def length_limit(inputs: Sequence[ir.Value]) -> int | None:
    """Follows the token inputs to every table that is indexed by position, or sliced to the text's length."""
    waiting = [(value, _STARTS[value.name], 0) for value in inputs if value.name in _STARTS]
    limits, seen = [], set()
    while waiting:
        value, holds, offset = state = waiting.pop()
        if state[:2] in seen:
            continue
        seen.add(state[:2])
        for node, place in value.uses():
            if rows := _table_rows(node, place, holds):
                limits.append(rows - offset)
            elif result := _result(node, place, holds):
                waiting.append((node.outputs[0], result[0], offset + result[1]))
    return min((limit for limit in limits if limit > 1), default=None)


def _table_rows(node: ir.Node, place: int, holds: _Holds) -> int | None:
    if holds in (_Holds.POSITIONS, _Holds.RUNNING_COUNT) and place == 1 and is_op(node, "Gather"):
        return axis_size(node.inputs[0], attribute(node, "axis", 0))
    if holds is _Holds.LENGTH and place == 2 and is_op(node, "Slice"):
        return axis_size(node.inputs[0], _integer(node, 3) if len(node.inputs) > 3 else 0)
    if holds is _Holds.IDS and place == 0 and node.op_type == "EmbedLayerNormalization":
        return axis_size(operand(node, 3), 0)
    return None


def _result(node: ir.Node, place: int, holds: _Holds) -> tuple[_Holds, int] | None:
    """What the node's output holds, and what it adds to the offset."""
    if place == 0 and is_op(node, *_KEEPS_VALUES):
        reshapes_tokens = holds in (_Holds.IDS, _Holds.MASK, _Holds.EMBEDDINGS) and "Cast" not in node.op_type
        return None if reshapes_tokens and not is_op(node, "Identity") and not _is_flat_view(node) else (holds, 0)
    if holds in (_Holds.IDS, _Holds.MASK, _Holds.EMBEDDINGS) and is_op(node, "Shape"):
        span = attribute(node, "start", 0), attribute(node, "end", None)
        return {(0, None): (_Holds.SHAPE, 0), (1, 2): (_Holds.LENGTH, 0)}.get(span)
    match holds, node.op_type, place:
        case _Holds.IDS, "Gather", 1:
            return _Holds.EMBEDDINGS, 0
        case _Holds.IDS, "Equal", _:
            return _Holds.IS_PAD, 0
        case _Holds.IS_PAD, "Not", _:
            return _Holds.MASK, 0
        case _Holds.MASK, "CumSum", 0 if not attribute(node, "exclusive", 0):
            return _Holds.RUNNING_COUNT, 1
        case _Holds.SHAPE, "Gather", 0 if _integer(node, 1) == 1:
            return _Holds.LENGTH, 0
        case _Holds.SHAPE, "Slice", 0 if (_integer(node, 1), _integer(node, 2)) == (1, 2):
            return _Holds.LENGTH, 0
        case _Holds.LENGTH, "Range", 1 if _integer(node, 2) == 1:
            return _Holds.POSITIONS, 0
        case _Holds.RUNNING_COUNT, "Mul", _ if _integer(node, 1 - place) is None:
            return holds, 0
        case _Holds.LENGTH | _Holds.POSITIONS | _Holds.RUNNING_COUNT, "Add", _:
            return holds, _integer(node, 1 - place) or 0  # or the length of a cache, whose tokens count too
        case _Holds.LENGTH | _Holds.POSITIONS | _Holds.RUNNING_COUNT, "Sub", 0 if taken := _integer(node, 1):
            return holds, -taken
    return None


def _is_flat_view(node: ir.Node) -> bool:
    """`view(-1, length)`, with which GPT-2 and its kin begin."""
    shape = made_by(node.inputs[1], "Concat") if is_op(node, "Reshape") else None
    return shape is not None and len(shape.inputs) == 2 and _integer(shape, 0) == -1


def _integer(node: ir.Node, place: int) -> int | None:
    """That input's value, if it is one constant whole number."""
    value = trace_back(operand(node, place), *_KEEPS_VALUES) if place >= 0 else None
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return int(tensor.numpy().item()) if tensor is not None and tensor.size == 1 and tensor.dtype.is_integer() else None

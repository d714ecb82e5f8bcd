"""Storing each weight once. Preparation and the writers give every reader a copy of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, constant, is_op
from narrowcast.backends.onnx.weights import fingerprint, same_bits

_SMALLEST_BYTES = 4096
# ONNX Runtime folds no op with a larger result, and would run it on each call.
_LARGEST_FOLDED_BYTES = 2**30
_TYPES = ir.DataType
_FOUR_BITS = (_TYPES.INT4, _TYPES.UINT4)
# Those that runtimes can transpose.
_MOVABLE = (_TYPES.FLOAT, _TYPES.FLOAT16, _TYPES.BFLOAT16, _TYPES.INT8, _TYPES.UINT8, *_FOUR_BITS)


def share_weights(model: ir.Model) -> None:
    """A copy in another layout becomes a Reshape or a Transpose, which a runtime folds as it loads.

    No pass may follow that reads weights, as it would not see through those.
    """
    editor = Editor(model)
    alike: dict[Hashable, list[ir.Value]] = defaultdict(list)
    for graph in model.graphs():
        for value in graph.initializers.values():
            is_large = _size(value) >= _SMALLEST_BYTES and not value.is_graph_output()
            if is_large and (array := constant(value)) is not None:
                alike[fingerprint(array)].append(value)
    for values in (values for values in alike.values() if len(values) > 1):
        stored: list[ir.Value] = []
        for value in sorted(_merge_equal(model.graph, values), key=_freedom):
            layouts = (_rearrange(editor, source, value) for source in stored)
            if _freedom(value) and (computed := next(filter(None, layouts), None)):
                editor.replace(value, computed)
            else:
                stored.append(value)
        for value in stored:
            _give_bodies_their_own(editor, value)


def _size(value: ir.Value) -> int:
    tensor = value.const_value
    return 0 if tensor is None or tensor.dtype == _TYPES.STRING else tensor.nbytes


def _merge_equal(main: ir.Graph, values: list[ir.Value]) -> list[ir.Value]:
    """Returns those that are left."""
    distinct: list[ir.Value] = []
    for value in values:
        equal = (other for other in distinct if _may_merge(other, value) and same_bits(*map(constant, (other, value))))
        if first := next(equal, None):
            if first.graph is not value.graph:
                _hoist(main, first)
            value.replace_all_uses_with(first)
        else:
            distinct.append(value)
    return distinct


def _rewritten_uses(value: ir.Value) -> list[tuple[ir.Node, int]]:
    """Where ONNX Runtime may rewrite the weight: into a MatMulNBits, or in its safe mode for CPUs without VNNI.

    Each such reader needs a weight of its own, in its own graph. Otherwise the file fails to load or, in the safe mode,
    sums saturate without a word.
    """
    uses = [use for use in value.uses() if value.dtype in _MOVABLE and not _looks_up(*use)]
    return [use for use in uses if value.dtype == _TYPES.INT8 or is_op(use.node, "DequantizeLinear")]


def _may_merge(one: ir.Value, other: ir.Value) -> bool:
    first, second = ({reader.graph for reader, _ in _rewritten_uses(value)} for value in (one, other))
    return first.isdisjoint(second) and (_size(one) <= _LARGEST_FOLDED_BYTES or not first | second)


def _give_bodies_their_own(editor: Editor, value: ir.Value) -> None:
    """An idle Transpose, which is folded into a weight of the body. A Reshape would take no four-bit values."""
    assert value.const_value is not None
    axes = list(range(len(value.const_value.shape)))
    for reader, index in _rewritten_uses(value):
        if reader.graph is not value.graph and not is_op(reader, "Transpose", "Reshape"):
            with editor.inside(reader.graph):
                reader.replace_input_with(index, editor.op("Transpose", f"{value.name}_own", value, perm=axes))


def _hoist(main: ir.Graph, value: ir.Value) -> None:
    if value.graph is not main:
        assert value.graph is not None
        main.register_initializer(value.graph.initializers.pop(str(value.name)))


def _freedom(value: ir.Value) -> int:
    """How readily it can be an op's result. Quantized kernels need their weights stored, and get 0.

    A MatMul takes a Transpose in, even where that is not folded. A lookup does not, so a float table is what is stored.
    """
    if value.dtype not in _MOVABLE:
        return 0
    if all(is_op(reader, "MatMul", "Gemm") for reader in value.consumers()):
        return 2
    return int(_size(value) <= _LARGEST_FOLDED_BYTES and all(_looks_up(*use) for use in value.uses()))


def _looks_up(reader: ir.Node, index: int) -> bool:
    if is_op(reader, "DequantizeLinear"):
        return all(_looks_up(*use) for use in reader.outputs[0].uses())
    return index == 0 and reader.op_type in ("Gather", "GatherBlockQuantized")


def _rearrange(editor: Editor, source: ir.Value, copy: ir.Value) -> ir.Value | None:
    """`copy` as an op on `source`, if it holds the same numbers."""
    held, wanted, name = constant(source), constant(copy), f"{copy.name}_shared"
    assert held is not None and wanted is not None
    if held.ndim == 2 and same_bits(held.T, wanted):
        result = editor.op("Transpose", name, source, perm=[1, 0])
    elif copy.dtype not in _FOUR_BITS and same_bits(held.reshape(wanted.shape), wanted):
        result = editor.op("Reshape", name, source, editor.integers(f"{name}_shape", wanted.shape))
    else:
        return None
    _hoist(editor.graph, source)
    return result

"""Weights in groups, rewritten from standard ONNX into the ops that ONNX Runtime has kernels for."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import MICROSOFT, Editor, attribute, is_added, is_op
from narrowcast.backends.onnx.weights import Weight, matmul_bias
from narrowcast.backends.onnx.writers.groups import first_columns
from narrowcast.formats.dtypes import to_bytes

# ONNX Runtime's kernels take groups that are a power of two in this range.
_SMALLEST_GROUP, _LARGEST_GROUP = 16, 256
# The `accuracy_level` that rounds the input to int8 in groups, on each call. At any other, MatMulNBits is half as fast
# with four bits, and expands eight-bit weights on each call.
_INT8_INPUTS = 4
_BITS: dict[type, int] = {ml_dtypes.int4: 4, ml_dtypes.uint4: 4, np.int8: 8, np.uint8: 8}


def pack_weights(model: ir.Model) -> None:
    """Into ONNX Runtime's MatMulNBits and GatherBlockQuantized."""
    editor = Editor(model)
    for node in editor.walk():
        if is_op(node, "MatMul") and (weight := _read_packable(node.inputs[1], 1)):
            _matmul(editor, node, weight)
        elif is_op(node, "DequantizeLinear") and (table := _read_packable(node.outputs[0], 0)):
            _lookups(editor, node, table)


def quantize_nbits_inputs(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if node.op_type == "MatMulNBits" and is_added(node):
            node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", _INT8_INPUTS)


def _kernel_group(weight: Weight) -> int:
    """Several of the kernel's groups can share one scale."""
    if weight.block < (inputs := weight.values.shape[1 - weight.axis]):
        return math.gcd(weight.block, _LARGEST_GROUP)
    return max(math.gcd(inputs, _LARGEST_GROUP // 2), 2 * _SMALLEST_GROUP)


def _read_packable(value: ir.Value | None, axis: int) -> Weight | None:
    weight = Weight.read(value, axis)
    fits = weight and weight.block and weight.values.dtype.type in _BITS and _kernel_group(weight) >= _SMALLEST_GROUP
    return weight if fits else None


def _pack(rows: np.ndarray, multiple: int) -> np.ndarray:
    """The kernels take unsigned integers, and without a zero point they take the middle one for zero."""
    bits = _BITS[rows.dtype.type]
    unsigned = rows.view(np.uint8) if rows.dtype.name[0] == "u" else rows.view(np.uint8) ^ np.uint8(1 << bits - 1)
    unsigned = np.pad(unsigned, ((0, 0), (0, -rows.shape[1] % multiple)))
    return to_bytes(unsigned.view(ml_dtypes.uint4 if bits == 4 else np.uint8)).reshape(len(rows), -1)


def _qparams(editor: Editor, name: str, rows: Weight) -> tuple[ir.Value, ir.Value | None]:
    """The scales and zero points for each of the kernel's groups.

    A shared scale is repeated in the file, as MatMulNBits is wrong, without a word, if an op computes its scales.
    """
    assert rows.scale is not None
    shared = np.arange(0, rows.values.shape[1], _kernel_group(rows)) // rows.block
    scale = editor.constant(f"{name}_scale", rows.scale[:, shared])
    if rows.zero_point is None:
        return scale, None
    per_byte = 8 // _BITS[rows.values.dtype.type]
    return scale, editor.constant(f"{name}_zero_point", _pack(rows.zero_point[:, shared], per_byte))


def _matmul(editor: Editor, node: ir.Node, weight: Weight) -> None:
    name, (inputs, outputs), rows = f"{node.name}_weight", weight.values.shape, weight.transposed()
    size, bits = _kernel_group(rows), _BITS[rows.values.dtype.type]
    quantized = editor.constant(name, _pack(rows.values, size).reshape(outputs, -1, size * bits // 8))
    add = matmul_bias(node, outputs)
    bias = editor.constant(f"{node.name}_bias", add[1]) if add else None
    settings = {"K": inputs, "N": outputs, "bits": bits, "block_size": size}
    operands = node.inputs[0], quantized, *_qparams(editor, name, rows), None, bias
    result = editor.succeed(node, "MatMulNBits", *operands, domain=MICROSOFT, **settings)
    editor.replace((add[0] if add else node).outputs[0], result)


def _lookups(editor: Editor, dequantize: ir.Node, table: Weight) -> None:
    lookups = dequantize.outputs[0].consumers()
    if not all(is_op(node, "Gather") and attribute(node, "axis", 0) == 0 for node in lookups):
        return
    name, width, bits = str(dequantize.name), table.values.shape[1], _BITS[table.values.dtype.type]
    size = _kernel_group(table)
    # In whole groups, as MatMulNBits has them, so that a table which is also a head can be stored once.
    quantized, qparams = editor.constant(name, _pack(table.values, size)), _qparams(editor, name, table)
    settings = {"bits": bits, "block_size": size, "gather_axis": 0, "quantize_axis": 1}
    bounds = (editor.integers(f"{name}_rows", bound) for bound in (0, len(table.values), 1))
    row_numbers = editor.op("Range", f"{name}_rows", *bounds)
    for node in lookups:
        with editor.inside(node.graph):
            # GatherBlockQuantized would give zeros for an index out of range, and a Gather fails.
            indices = editor.op("Gather", f"{name}_checked", row_numbers, node.inputs[1])
            operands = quantized, indices, *qparams
            rows = editor.succeed(node, "GatherBlockQuantized", *operands, domain=MICROSOFT, **settings)
            editor.replace(node.outputs[0], first_columns(editor, rows, width) if width % size else rows)

"""Elementwise ops, matmuls, reductions, and ops that only move values."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from narrowcast.tools.onednn.dtypes import NUMPY
from narrowcast.tools.onednn.kinds import REDUCTIONS
from narrowcast.tools.onednn.translation.builder import Builder
from narrowcast.tools.onednn.windows import channel_axis

Rule = Callable[[Builder], list[ir.Value]]

_UNARY = {
    **{name: name for name in ("Abs", "Exp", "Log", "Sqrt", "Reciprocal", "Round", "Sigmoid", "Tanh", "Mish")},
    **{name: name for name in ("HardSwish", "HardSigmoid", "Elu")},
    "ReLU": "Relu",
    "LeakyReLU": "LeakyRelu",
}
_BROADCASTING = {
    "Add": "Add",
    "Subtract": "Sub",
    "Multiply": "Mul",
    "Divide": "Div",
    "Maximum": "Max",
    "Minimum": "Min",
    "GreaterEqual": "GreaterOrEqual",
    "Select": "Where",
}
# Cubing permutes its residues, and their products are exact even where a runtime multiplies integers in f32.
_PRIME = 2039
_PARAMETERS = {"Elu": ("alpha",), "LeakyReLU": ("alpha",), "HardSigmoid": ("alpha", "beta")}

SINGLE_OPS = {**_UNARY, **_BROADCASTING, "MatMul": "MatMul", "BiasAdd": "Add", "Square": "Mul", "GELU": "Gelu"}
"""Kinds whose arithmetic is one ONNX op."""


def _unary(b: Builder) -> list[ir.Value]:
    attributes = {name: b.op.attrs[name] for name in _PARAMETERS.get(b.op.kind, ())}
    return [b(_UNARY[b.op.kind], b.operand(0), **attributes)]


def _broadcasting(b: Builder) -> list[ir.Value]:
    case, op = b.case, b.op
    b.thin[op.outputs[0]] = np.broadcast_shapes(*(b.thin.get(tensor, case.shape(tensor)) for tensor in op.inputs))
    operands = [
        b.tensors[tensor]
        if case.dtype(tensor) == "boolean"
        else b.cast(b.tensors[tensor], case.dtype(tensor), b.working)
        for tensor in op.inputs
    ]
    return [b(_BROADCASTING[op.kind], *operands)]


def _index(b: Builder) -> list[ir.Value]:
    shape = b.shape()
    thin = tuple(size if axis == b.op.attrs["axis"] % len(shape) else 1 for axis, size in enumerate(shape))
    b.thin[b.op.outputs[0]] = thin
    return [b.constant(np.arange(math.prod(thin), dtype=np.int32).reshape(thin))]


def _softplus(b: Builder) -> list[ir.Value]:
    x, beta = b.operand(0), b.op.attrs["beta"]
    return [b("Softplus", x) if beta == 1 else b("Div", b("Softplus", b("Mul", x, beta)), beta)]


def _prelu(b: Builder) -> list[ir.Value]:
    (x, slope), rank = b.operands(), len(b.shape())
    if len(b.shape(1)) == 1:
        # Written out in full, as OpenVINO takes any vector that fits axis 1 to lie along it.
        axis = channel_axis(b.op, rank) if b.op.attrs["per_channel_broadcast"] and rank > 1 else rank - 1
        slope = b.reshape(slope, [b.shape(1)[0] if each == axis else 1 for each in range(rank)])
    return [b("PRelu", x, slope)]


def _dropout(b: Builder) -> list[ir.Value]:
    """ONNX's Dropout takes no seed as an input, and draws differently on each runtime. This hash is the same on all."""
    count, prime = math.prod(b.shape()), np.array(_PRIME, np.int32)

    def reduce_input(place: int) -> ir.Value:
        dtype = b.case.dtype(tensor := b.op.inputs[place])
        return b.cast(b("Mod", b.reshape(b.whole(tensor), ()), prime.astype(NUMPY[dtype])), dtype, "s32")

    def cube(value: ir.Value) -> ir.Value:
        return b("Mod", b("Mul", b("Mod", b("Mul", value, value), prime), value), prime)

    rows, key = np.arange(math.ceil(count / _PRIME), dtype=np.int32).reshape(-1, 1), reduce_input(1)
    for part in (reduce_input(2), rows // _PRIME, rows % _PRIME):
        key = b("Mod", b("Add", cube(key), part), prime)
    once = cube(b("Mod", b("Add", key, np.arange(_PRIME, dtype=np.int32)), prime))
    draws = b.reshape(cube(b("Mod", b("Add", key, once), prime)), [len(rows) * _PRIME])
    draws, chance = b.reshape(b("Slice", draws, [0], [count]), b.shape()), b.reshape(b.operand(3), ())
    kept = b("GreaterOrEqual", b.cast(draws, "s32", "f32"), b("Mul", chance, float(_PRIME)))
    return [b("Where", kept, b("Div", b.operand(0), b("Sub", 1.0, chance)), 0.0)]


def _matmul(b: Builder) -> list[ir.Value]:
    operands = b.operands()
    for place, name in enumerate(("transpose_a", "transpose_b")):
        if b.op.attrs[name] and (rank := len(b.shape(place))) > 1:
            operands[place] = b.transpose(operands[place], [*range(rank - 2), rank - 1, rank - 2])
    product = b("MatMul", *operands[:2])
    return [b("Add", product, operands[2]) if len(operands) > 2 else product]


def _softmax(b: Builder) -> list[ir.Value]:
    x, axis = b.operand(0), b.op.attrs["axis"]
    results = [b("Softmax", x, axis=axis)]
    if b.op.attrs["mode"] == "none" and len(b.op.outputs) == 1:
        return results
    peak = b("ReduceMax", x, [axis % len(b.shape())])
    # Not Equal or IsInf: a runtime's maximum may start from the least finite value.
    masked = b("LessOrEqual", peak, float(np.finfo(np.float32).min))
    if b.op.attrs["mode"] == "inf_as_zero":
        results[0] = b("Where", masked, 0.0, results[0])
    if len(b.op.outputs) > 1:
        total = b("ReduceSum", b("Exp", b("Sub", x, peak)), [axis % len(b.shape())])
        results.append(b("Where", masked, -math.inf, b("Add", peak, b("Log", total))))
    return results


def _reduce(b: Builder) -> list[ir.Value]:
    x, axes = b.operand(0), sorted({axis % len(b.shape()) for axis in b.op.attrs["axes"]})
    if not axes:
        return [b("Abs", x) if b.op.kind in ("ReduceL1", "ReduceL2") else x]
    return [b(b.op.kind, x, axes, keepdims=int(b.op.attrs["keep_dims"]))]


def _transpose(b: Builder) -> list[ir.Value]:
    rank = len(b.shape())
    return [b.transpose(b.operand(0), [axis % rank for axis in b.op.attrs["order"]] or range(rank)[::-1])]


RULES: dict[str, Rule] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(_BROADCASTING, _broadcasting),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("Reorder", "TypeCast"), Builder.operands),
    "Square": lambda b: [b("Mul", b.operand(0), b.operand(0))],
    "Clamp": lambda b: [b("Clip", b.operand(0), b.op.attrs["min"], b.op.attrs["max"])],
    "GELU": lambda b: [b("Gelu", b.operand(0), approximate="tanh" if b.op.attrs["mode"] == "gelu_tanh" else "none")],
    "SoftPlus": _softplus,
    "PReLU": _prelu,
    "BiasAdd": lambda b: [b("Add", b.operand(0), b.on_axis(b.operand(1), channel_axis(b.op, len(b.shape()))))],
    "Dropout": _dropout,
    "MatMul": _matmul,
    "SoftMax": _softmax,
    "LogSoftmax": lambda b: [b("LogSoftmax", b.operand(0), axis=b.op.attrs["axis"])],
    "GenIndex": _index,
    "StaticReshape": lambda b: [b.reshape(b.operand(0), b.case.shape(b.op.outputs[0]))],
    "StaticTranspose": _transpose,
    "Concat": lambda b: [b("Concat", *b.operands(), axis=b.op.attrs["axis"])],
}

"""The whole model, and the type that each op computes in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from narrowcast.formats.format import Format
from narrowcast.runtimes.target import Target
from narrowcast.tools.onednn.case import Case, Op
from narrowcast.tools.onednn.dtypes import F8, FLOATS, INDICES
from narrowcast.tools.onednn.kinds import MOVES
from narrowcast.tools.onednn.translation import arithmetic, layers, quantizers
from narrowcast.tools.onednn.translation.builder import Builder, onnx_type

_RULES = arithmetic.RULES | layers.RULES | quantizers.RULES
_SINGLE_OPS = {**arithmetic.SINGLE_OPS, "Convolution": "Conv", "ConvTranspose": "ConvTranspose"}
_IR_VERSION = 10
# The later one only where int4 or bf16 arithmetic needs it: there ONNX Runtime can fail to load a Transpose of int8.
_OPSET, _LATER_OPSET = 20, 22


@dataclass(frozen=True)
class Translation:
    model: ir.Model
    feeds: dict[str, np.ndarray]
    """The inputs that are not in the model as constants."""
    widened: dict[str, list[str]]
    """For each narrow type, the kinds of op that compute it in f32."""


def translate(case: Case, inputs: Mapping[int, np.ndarray], target: Target) -> Translation:
    b, feeds, widened = Builder(case), {}, dict[str, list[str]]()
    later = any(case.dtype(tensor) in ("s4", "u4") for tensor in case.tensors)
    constants = [tensor for tensor in inputs if case.tensors[tensor].property == "constant"]
    for tensor, values in inputs.items():
        if tensor in constants[len(constants) == len(inputs) :]:  # a model needs an input
            b.tensors[tensor] = b.constant(values, str(tensor))
        else:
            b.tensors[tensor] = _port(case, tensor, ir.Value())
            b.graph.inputs.append(b.tensors[tensor])
            feeds[str(tensor)] = values
    for b.op in (op for op in case.ops if op.outputs):
        b.working = _working_type(case, b.op, target)
        later |= b.working == "bf16" and b.op.kind not in MOVES
        for tensor, value in zip(b.op.outputs, _RULES[b.op.kind](b), strict=True):
            dtype = case.dtype(tensor)
            computed = dtype in FLOATS or b.op.kind in MOVES
            b.tensors[tensor] = b.cast(value, b.working, dtype) if computed else value
            if value.producer() and b.tensors[tensor].name.startswith(f"{b.op.kind}_{b.op.id}/"):  # type: ignore[union-attr]
                b.tensors[tensor].name = str(tensor)
        for dtype in _narrow_types(case, b.op) if b.working == "f32" else ():
            widened[dtype] = list(dict.fromkeys([*widened.get(dtype, ()), b.op.kind]))
    for tensor in case.outputs():
        if (value := b.whole(tensor)).name != str(tensor):
            _release_name(b.graph, str(tensor))
            value = b("Identity", value)
        b.graph.outputs.append(_port(case, tensor, value))
    b.graph.opset_imports[""] = _LATER_OPSET if later else _OPSET
    return Translation(ir.Model(b.graph, ir_version=_IR_VERSION, producer_name="narrowcast"), feeds, widened)


def _port(case: Case, tensor: int, value: ir.Value) -> ir.Value:
    value.name, value.dtype, value.shape = str(tensor), onnx_type(case.dtype(tensor)), ir.Shape(case.shape(tensor))
    return value


def _release_name(graph: ir.Graph, name: str) -> None:
    for value in (value for node in graph for value in node.outputs if value.name == name):
        value.name = f"{name}_thin"


def _working_type(case: Case, op: Op, target: Target) -> str:
    dtypes = {case.dtype(tensor) for tensor in (*op.inputs, *op.outputs)}
    dtype, *others = sorted(dtypes - {"boolean"} or dtypes)
    if others or dtype in (*F8, "s4", "u4"):
        return "f32"
    if dtype not in ("f16", "bf16") or op.kind in MOVES:
        return dtype if op.kind in MOVES or dtype in INDICES else "f32"
    # A target has a note on a type that it takes in a file but does not compute in.
    format = Format.parse(dtype)
    if op.kind not in _SINGLE_OPS or (op.kind == "MatMul" and len(op.inputs) > 2) or target.runtime.float_note(format):
        return "f32"
    return "f32" if target.capabilities.float_refusal(_SINGLE_OPS[op.kind], _LATER_OPSET, format) else dtype


def _narrow_types(case: Case, op: Op) -> list[str]:
    if op.kind in (*MOVES, "TypeCast", "GenIndex"):
        return []
    return [dtype for tensor in (*op.inputs, *op.outputs) if (dtype := case.dtype(tensor)) in ("f16", "bf16", *F8)]

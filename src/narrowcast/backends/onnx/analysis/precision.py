"""The number formats that a model uses, read from its graph."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

import onnx_ir as ir

from narrowcast.backends.onnx.editing import attribute, operand
from narrowcast.errors import InputError
from narrowcast.formats.format import Format

_T = ir.DataType
_FLOATS = {
    _T.FLOAT16: "f16", _T.BFLOAT16: "bf16", _T.FLOAT4E2M1: "e2m1", _T.FLOAT8E4M3FN: "fp8_e4m3",
    _T.FLOAT8E4M3FNUZ: "e4m3fnuz", _T.FLOAT8E5M2: "fp8_e5m2", _T.FLOAT8E5M2FNUZ: "e5m2fnuz",
}  # fmt: skip
_INTEGERS = {
    _T.INT4: "int4",
    _T.UINT4: "int4",
    _T.INT8: "int8",
    _T.UINT8: "int8",
    _T.INT16: "int16",
    _T.UINT16: "int16",
}
_INT8_OPS = re.compile("^QLinear|^DynamicQuantize|Integer|^QGemm|^QAttention|^QEmbed")
_PACKED_OPS = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized")


def formats_in(model: ir.Model) -> set[Format]:
    # Simulated formats leave no type in the graph, so `convert` lists what it used.
    names = set(model.metadata_props.get("narrowcast.formats", "").split(","))
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            names.update(filter(None, _formats_of(node)))
    found = set()
    for name in names:
        with suppress(InputError):  # one that only a later release knows leaves the tolerance stricter
            found.add(Format.parse(name))
    return found


def _formats_of(node: ir.Node) -> Iterator[str | None]:
    for value in (*node.inputs, *node.outputs):
        if value is not None and value.dtype is not None:
            yield _FLOATS.get(value.dtype)
            # A table that is scaled by plain ops. Unsigned ones are left out: old exports keep masks in uint8.
            if value.is_initializer() and value.dtype in (_T.INT8, _T.INT4) and len(value.shape or ()) > 1:
                yield _INTEGERS[value.dtype]
    if node.op_type == "Cast":
        yield _FLOATS.get(attribute(node, "to"))
    elif node.op_type == "Constant" and (tensor := attribute(node, "value")) is not None:
        yield _FLOATS.get(tensor.dtype)
    elif node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        typed = (operand(node, 2), node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0])
        stated = attribute(node, "output_dtype") if node.op_type == "QuantizeLinear" else None
        default = _T.UINT8 if node.op_type == "QuantizeLinear" and typed[0] is None else None
        yield (_INTEGERS | _FLOATS).get(next(filter(None, (*map(_dtype, typed), stated, default)), _T.UNDEFINED))
    elif node.op_type in _PACKED_OPS:
        yield "int8" if attribute(node, "bits", 4) == 8 else "int4"
    elif _INT8_OPS.search(node.op_type):
        yield "int8"


def _dtype(value: ir.Value | None) -> ir.DataType | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return tensor.dtype if tensor is not None else value.dtype if value is not None else None

"""Small graph cases, written in a few lines each."""

import json
import re
from pathlib import Path

UNKNOWN = -(2**63)
_TYPES = {bool: "bool", int: "s64", float: "f32", str: "string"}


def op(kind, inputs, outputs, **attrs):
    """A tensor is `ID:TYPE[2x3]`, with `!` after a constant. Later uses are `ID`, and a result needs no shape."""
    return kind, inputs.split(), outputs.split(), attrs


def case(*ops, **top):
    """Ops are numbered from 0."""
    tensors = {}

    def tensor(text):
        id, dtype, shape, constant = re.fullmatch(r"(\d+)(?::(\w+))?(?:\[(.*)\])?(!?)", text).groups()
        return tensors.setdefault(
            id,
            {
                "id": int(id),
                "dtype": dtype or "f32",
                "shape": [UNKNOWN] if shape is None else [int(size) for size in shape.split("x") if size],
                "stride": [UNKNOWN],
                "layout_type": "strided",
                "property_type": "constant" if constant else "undef",
            },
        )

    def attribute(value):
        kind = _TYPES[type(value[0] if value else 0)] + "[]" if isinstance(value, list) else _TYPES[type(value)]
        return {"type": kind, "value": int(value) if isinstance(value, bool) else value}

    graph = [
        {
            "id": id,
            "name": kind.lower(),
            "kind": kind,
            "attrs": {name: attribute(value) for name, value in attrs.items()},
            "inputs": list(map(tensor, inputs)),
            "outputs": list(map(tensor, outputs)),
        }
        for id, (kind, inputs, outputs, attrs) in enumerate(ops)
    ]
    return {"version": "3.9.0", "engine_kind": "cpu", "fpmath_mode": "strict", **top, "graph": graph}


def write(name, *ops, **top):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(case(*ops, **top), indent=1))
    return f"--case={name}"


def states(out):
    return re.findall(r"^\d+:([A-Z_]+)", out, re.MULTILINE)


def attention(dtype="f32"):
    return (
        op("MatMul", f"0:{dtype}[2x2x16x16] 1:{dtype}[2x2x16x16]", f"2:{dtype}", transpose_b=True),
        op("Divide", f"2 3:{dtype}[]", f"4:{dtype}"),
        op("Add", f"4 5:{dtype}[2x1x1x16]", f"6:{dtype}"),
        op("SoftMax", "6", f"7:{dtype}", axis=-1, mode="inf_as_zero"),
        op("MatMul", f"7 8:{dtype}[2x2x16x8]", f"9:{dtype}"),
    )


COMPRESSED = (
    op("DynamicDequantize", "0:s4[32x32] 1:f16[4x32] 2:s4[4x32]", "3:f16", qtype="per_group", group_shape=[8, 1]),
    op("MatMul", "4:f16[8x32] 3", "5:f16"),
)
QUANTIZED = (
    op("Dequantize", "0:u8[16x32]", "1", scales=[0.1], zps=[120]),
    op("Dequantize", "2:s8[32x32]!", "3", scales=[0.02, 0.05], zps=[0], qtype="per_channel", axis=1),
    op("TypeCast", "1", "4:bf16"),
    op("TypeCast", "3", "5:bf16"),
    op("MatMul", "4 5", "6:bf16"),
    op("TypeCast", "6", "7"),
    op("Quantize", "7", "8:u8", scales=[0.05], zps=[130]),
)

"""What each kind of op takes: how many tensors, of which types, and which attributes."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from narrowcast.tools.onednn.case import Case, CaseError, Op, UnknownKindError
from narrowcast.tools.onednn.dtypes import F8, FLOATS, INDICES, NUMPY, QUANTIZED, QUANTIZED_INTEGERS

FPMATH_MODES = ("strict", "bf16", "f16", "tf32", "any")
PROPERTIES = ("undef", "variable", "constant", "host_scalar")

_Positive = Annotated[int, Field(gt=0, lt=2**31)]
_Pad = Annotated[int, Field(gt=-(2**16), lt=2**16)]
_LISTS: dict[str, Any] = {
    **dict.fromkeys(("strides", "dilations", "kernel", "group_shape", "sizes"), _Positive),
    **dict.fromkeys(("pads_begin", "pads_end", "output_padding"), _Pad),
    **dict.fromkeys(("axes", "order", "shape"), int),
    "scales": Annotated[float, Field(gt=2.0**-126, le=2.0**127)],
    "zps": Annotated[int, Field(gt=-(2**24), lt=2**24)],
}
_SINGLES: dict[str, Any] = {
    **dict.fromkeys(("axis", "begin_norm_axis"), int),
    **dict.fromkeys(("alpha", "beta", "momentum"), FiniteFloat),
    **dict.fromkeys(("min", "max"), float),
    **dict.fromkeys(("transpose_a", "transpose_b", "special_zero", "exclude_pad", "keep_dims"), bool),
    **dict.fromkeys(("keep_stats", "use_affine", "per_channel_broadcast"), bool),
    "groups": _Positive,
    "epsilon": Annotated[FiniteFloat, Field(ge=0)],
}
_TYPES = {name: TypeAdapter(kind) for name, kind in _SINGLES.items()} | {
    name: TypeAdapter(list[kind])  # type: ignore[valid-type]
    for name, kind in _LISTS.items()
}
_REQUIRED = object()
_ANY = tuple(NUMPY)


@dataclass(frozen=True)
class Kind:
    inputs: tuple[int, ...] | range = (1,)
    """How many it may have."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """The default of each. A tuple lists the choices, the default first."""
    outputs: tuple[int, ...] = (1,)
    takes: tuple[tuple[str, ...], ...] = (FLOATS,)
    """The types of each input. The last entry goes for any further ones."""
    gives: tuple[str, ...] = FLOATS
    alike: Literal["inputs", "all", "values"] | None = None
    """Which of its tensors must be all floats, or all of one type. `values` leaves out the first input."""


_LAYOUT = {"data_format": ("NXC", "NCX")}
_WINDOW = {
    **_LAYOUT,
    **dict.fromkeys(("strides", "pads_begin", "pads_end"), None),
    "auto_pad": ("None", "VALID", "SAME_UPPER", "SAME_LOWER"),
}
_POOL = {**_WINDOW, "kernel": _REQUIRED, "rounding_type": ("floor", "ceil")}
_CONVOLUTION = {**_WINDOW, "dilations": None, "groups": 1}
_BROADCAST = {"auto_broadcast": ("numpy", "none")}
_STATIC = {"qtype": ("per_tensor", "per_channel"), "axis": 1, "scales": _REQUIRED, "zps": None}
_NORM = {"epsilon": 1e-5, "use_affine": True, "keep_stats": True}
_NUMBERS = (*FLOATS, *INDICES)
_ZERO_POINTS = (*QUANTIZED_INTEGERS, *INDICES)

UNARY = {
    **dict.fromkeys(("Abs", "Exp", "Log", "Sqrt", "Square", "Reciprocal", "Round", "ReLU"), Kind()),
    **dict.fromkeys(("Sigmoid", "Tanh", "Mish", "HardSwish"), Kind()),
    **dict.fromkeys(("Elu", "LeakyReLU"), Kind(attrs={"alpha": _REQUIRED})),
    "Clamp": Kind(attrs={"min": _REQUIRED, "max": _REQUIRED}),
    "HardSigmoid": Kind(attrs={"alpha": _REQUIRED, "beta": _REQUIRED}),
    "SoftPlus": Kind(attrs={"beta": 1.0}),
    "GELU": Kind(attrs={"mode": ("gelu_erf", "gelu_tanh")}),
}
BINARY = {
    **dict.fromkeys(
        ("Add", "Subtract", "Multiply", "Maximum", "Minimum"),
        Kind((2,), _BROADCAST, takes=(_NUMBERS,), gives=_NUMBERS, alike="all"),
    ),
    "Divide": Kind((2,), _BROADCAST),
    "GreaterEqual": Kind((2,), _BROADCAST, takes=(_NUMBERS,), gives=("boolean",), alike="inputs"),
}
REDUCTIONS = dict.fromkeys(
    ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2"),
    Kind(attrs={"axes": _REQUIRED, "keep_dims": False}),
)
MOVES = {
    "Reorder": Kind(takes=(_ANY,), gives=_ANY, alike="all"),
    "StaticReshape": Kind(attrs={"shape": _REQUIRED, "special_zero": False}, takes=(_ANY,), gives=_ANY, alike="all"),
    "StaticTranspose": Kind(attrs={"order": None}, takes=(_ANY,), gives=_ANY, alike="all"),
    "Concat": Kind(range(1, sys.maxsize), {"axis": _REQUIRED}, takes=(_ANY,), gives=_ANY, alike="all"),
}
QUANTIZERS = {
    "Quantize": Kind(attrs=_STATIC, gives=QUANTIZED),
    "Dequantize": Kind(attrs=_STATIC, takes=(QUANTIZED,)),
    "DynamicQuantize": Kind(
        (2, 3),
        {"qtype": ("per_tensor", "per_channel"), "axis": 1},
        takes=(FLOATS, FLOATS, _ZERO_POINTS),
        gives=QUANTIZED,
    ),
    "DynamicDequantize": Kind(
        (2, 3),
        {"qtype": ("per_tensor", "per_channel", "per_group"), "axis": 1, "group_shape": None},
        takes=(QUANTIZED, FLOATS, _ZERO_POINTS),
    ),
}
KINDS: dict[str, Kind] = {
    **UNARY,
    **BINARY,
    **REDUCTIONS,
    **MOVES,
    **QUANTIZERS,
    "End": Kind(outputs=(0,), takes=(_ANY,)),
    "TypeCast": Kind(),
    "MatMul": Kind(
        (2, 3),
        {
            "transpose_a": False,
            "transpose_b": False,
            "accumulation_mode": ("strict", "relaxed", "any", "f32", "s32", "f16"),
        },
    ),
    "Select": Kind((3,), _BROADCAST, takes=(("boolean",), _NUMBERS), gives=_NUMBERS, alike="values"),
    "Dropout": Kind((4,), takes=(FLOATS, INDICES, INDICES, FLOATS)),
    "GenIndex": Kind(attrs={"axis": _REQUIRED}, takes=(_ANY,), gives=("s32",)),
    "SoftMax": Kind(attrs={"axis": 1, "mode": ("none", "inf_as_zero")}, outputs=(1, 2)),
    "LogSoftmax": Kind(attrs={"axis": -1}),
    "Convolution": Kind((2, 3), {**_CONVOLUTION, "weights_format": ("XIO", "OIX")}),
    "ConvTranspose": Kind((2, 3), {**_CONVOLUTION, "weights_format": ("XOI", "IOX"), "output_padding": None}),
    "MaxPool": Kind(attrs={**_POOL, "dilations": None}),
    "AvgPool": Kind(attrs={**_POOL, "exclude_pad": _REQUIRED}),
    "LayerNorm": Kind((1, 2, 3), {**_NORM, "begin_norm_axis": -1}, (1, 3)),
    "RMSNorm": Kind((1, 2), {"epsilon": 1e-5, "begin_norm_axis": -1}),
    "GroupNorm": Kind((1, 2, 3), {**_NORM, **_LAYOUT, "groups": _REQUIRED}, (1, 3)),
    "BatchNormInference": Kind((5,), {**_LAYOUT, "epsilon": 1e-5}),
    "BatchNormForwardTraining": Kind((3, 4, 5), {**_LAYOUT, "epsilon": 1e-5, "momentum": 0.5}, (5,)),
    "BiasAdd": Kind((2,), _LAYOUT),
    "PReLU": Kind((2,), {**_LAYOUT, "per_channel_broadcast": True}),
    "Interpolate": Kind(
        attrs={
            **_LAYOUT,
            "mode": ("nearest", "linear", "bilinear", "trilinear"),
            "coordinate_transformation_mode": ("half_pixel",),
            "sizes": None,
            "scales": None,
        }
    ),
}


def is_gradient(kind: str) -> bool:
    return "Backward" in kind or "Backprop" in kind


def attribute_from_text(name: str, text: str) -> Any:
    """As a flag spells it. `complete` gives it its type."""
    return text.split("x") if name in _LISTS else text


def complete(op: Op) -> None:
    """Counts the op's tensors, and gives each of its attributes its type or its default."""
    if op.kind not in KINDS:
        raise UnknownKindError(f"op {op.id} is of the unknown kind {op.kind!r}")
    kind = KINDS[op.kind]
    for role, tensors, counts in (("inputs", op.inputs, kind.inputs), ("outputs", op.outputs, kind.outputs)):
        if len(tensors) not in counts:
            allowed = "at least 1" if isinstance(counts, range) else " or ".join(map(str, counts))
            raise CaseError(f"{op} has the {role} {tensors}, and takes {allowed}")
    for name, default in kind.attrs.items():
        given = op.attrs.get(name)
        if given is None or given == []:
            if default is _REQUIRED and given is None:
                raise CaseError(f"{op} lacks the attribute {name}")
            op.attrs[name] = [] if name in _LISTS else default[0] if isinstance(default, tuple) else default
        elif isinstance(default, tuple):
            if given not in default:
                raise CaseError(f"{op} has the {name} {given!r}, and takes {' or '.join(default)}")
        else:
            try:
                op.attrs[name] = _TYPES[name].validate_python(given)
            except ValidationError as error:
                first = error.errors()[0]
                raise CaseError(f"{op} cannot take {first['input']!r:.60} as {name}: {first['msg']}") from error


def check_types(case: Case, op: Op) -> None:
    kind = KINDS[op.kind]
    allowed = [kind.takes[min(place, len(kind.takes) - 1)] for place in range(len(op.inputs))]
    for tensor, types in zip((*op.inputs, *op.outputs), allowed + [kind.gives] * len(op.outputs), strict=True):
        if case.dtype(tensor) not in types:
            raise CaseError(f"{op} cannot take tensor {tensor} as {case.dtype(tensor)}, only as {', '.join(types)}")
    alike = {"inputs": op.inputs, "all": op.inputs + op.outputs, "values": op.inputs[1:] + op.outputs, None: []}
    for tensor in (tensors := alike[kind.alike]):
        types = (case.dtype(tensors[0]), case.dtype(tensor))
        if types[0] != types[1] and not set(types) <= set(FLOATS):
            raise CaseError(f"{op} cannot take tensor {tensor} as {types[1]} with tensor {tensors[0]} as {types[0]}")
    if op.kind in QUANTIZERS:
        quantized = op.outputs[0] if op.kind.endswith("Quantize") else op.inputs[0]
        if case.dtype(quantized) in F8 and (len(op.inputs) > 2 or any(op.attrs.get("zps", ()))):
            raise CaseError(f"{op} has a zero point, which tensor {quantized} cannot take as {case.dtype(quantized)}")

"""The shape of every tensor, from those of the inputs."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from narrowcast.tools.onednn.case import Case, CaseError, Op, Shape, shape_text
from narrowcast.tools.onednn.kinds import BINARY, QUANTIZERS, REDUCTIONS
from narrowcast.tools.onednn.windows import channel_axis, spatial, weight_order, windows

MOST_ELEMENTS = 2**29
MOST_AXES = 12


def infer_shapes(case: Case) -> None:
    for op in case.ops:
        for tensor in op.inputs:
            _check_size(case, tensor)
        shapes = _RULES.get(op.kind, _unchanged)(case, op, *map(case.shape, op.inputs))
        for tensor, shape in zip(op.outputs, shapes, strict=False):
            case.tensors[tensor].shape = shape
            _check_size(case, tensor)


def _check_size(case: Case, tensor: int) -> None:
    shape = case.shape(tensor)
    if math.prod(size or 1 for size in shape) > MOST_ELEMENTS or len(shape) > MOST_AXES:
        limit = f"{MOST_ELEMENTS:,} elements and {MOST_AXES} axes"
        raise CaseError(f"tensor {tensor} is {shape_text(shape)}, and the limit is {limit}")


def require(fits: object, case: Case, op: Op, place: int, need: str) -> None:
    if not fits:
        tensor = op.inputs[place]
        raise CaseError(f"{op} cannot take tensor {tensor} as {shape_text(case.shape(tensor))}: {need}")


def axis_of(case: Case, op: Op, axis: int) -> int:
    rank = len(case.shape(op.inputs[0]))
    require(-rank <= axis < rank, case, op, 0, f"it has no axis {axis}")
    return axis % rank


def _broadcast(a: Shape, b: Shape) -> Shape | None:
    pairs = list(zip((1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b, strict=True))
    return tuple(n if m == 1 else m for m, n in pairs) if all(m == n or 1 in (m, n) for m, n in pairs) else None


def _require_fit(case: Case, op: Op, place: int, shape: Shape) -> None:
    fits = _broadcast(case.shape(op.inputs[place]), shape) == shape
    require(fits, case, op, place, f"it does not broadcast to {shape_text(shape)}")


def _unchanged(case: Case, op: Op, x: Shape) -> list[Shape]:
    return [x]


def _binary(case: Case, op: Op, *shapes: Shape) -> list[Shape]:
    """Also Select, whose condition comes first."""
    a, b = shapes[-2:]
    result = _broadcast(a, b) if op.attrs["auto_broadcast"] == "numpy" or a == b else None
    require(result is not None, case, op, -1, f"tensor {op.inputs[-2]} is {shape_text(a)}")
    assert result is not None
    _require_fit(case, op, 0, result)
    return [result]


def _matmul(case: Case, op: Op, a: Shape, b: Shape, bias: Shape | None = None) -> list[Shape]:
    for place, shape in enumerate((a, b)):
        require(shape, case, op, place, "it needs an axis")
    a = (*a[:-2], *a[-2:][::-1]) if op.attrs["transpose_a"] else a
    b = (*b[:-2], *b[-2:][::-1]) if op.attrs["transpose_b"] else b
    batch = _broadcast(a[:-2], b[:-2])
    other = f"tensor {op.inputs[0]} is {shape_text(case.shape(op.inputs[0]))}"
    require(batch is not None and a[-1] == b[-2:][0], case, op, 1, other)
    result = (*(batch or ()), *a[-2:-1], *b[1:][-1:])
    if bias is not None:
        _require_fit(case, op, 2, result)
    return [result]


def _channels(case: Case, op: Op, least_rank: int = 2) -> int:
    x = case.shape(op.inputs[0])
    require(len(x) >= least_rank, case, op, 0, f"it needs {least_rank} axes or more")
    return x[channel_axis(op, len(x))]


def _lay_out(op: Op, batch: int, channels: int, sizes: Shape) -> list[Shape]:
    return [(batch, channels, *sizes) if op.attrs["data_format"] == "NCX" else (batch, *sizes, channels)]


def _require_vectors(case: Case, op: Op, first: int, shape: Shape) -> None:
    for place in range(first, len(op.inputs)):
        fits = case.shape(op.inputs[place]) in (shape, (math.prod(shape),))
        require(fits, case, op, place, f"it must be {shape_text(shape)}")


def _convolution(case: Case, op: Op, x: Shape, w: Shape, _: Shape = ()) -> list[Shape]:
    channels, groups = _channels(case, op, 3), op.attrs["groups"]
    require(len(w) == len(x), case, op, 1, f"tensor {op.inputs[0]} has {len(x)} axes")
    first, second = (w[axis] for axis in weight_order(op, len(w))[:2])
    read, made = (second * groups, first) if op.kind == "Convolution" else (first, second * groups)
    need = f"tensor {op.inputs[0]} has {channels} channels, and groups is {groups}"
    require(read == channels and first % groups == 0, case, op, 1, need)
    _require_vectors(case, op, 2, (made,))
    return _lay_out(op, x[0], made, windows(case, op).sizes)


def _pool(case: Case, op: Op, x: Shape) -> list[Shape]:
    channels, found = _channels(case, op, 3), windows(case, op)
    if op.attrs.get("exclude_pad", True):
        for axis, size in enumerate(spatial(op, x)):
            step = found.dilations[axis]
            starts = np.arange(found.sizes[axis]) * found.strides[axis] - found.before[axis]
            skipped = np.maximum(-(starts // step), 0)
            filled = (skipped < found.kernel[axis]) & (starts + skipped * step < size)
            require(filled.all(), case, op, 0, "a window holds only padding")
    return _lay_out(op, x[0], channels, found.sizes)


def _interpolate(case: Case, op: Op, x: Shape) -> list[Shape]:
    channels, before = _channels(case, op, 3), spatial(op, x)
    given = op.attrs["sizes"] or op.attrs["scales"]
    require(len(given) == len(before), case, op, 0, f"sizes or scales must have {len(before)} entries")
    with np.errstate(over="ignore"):
        sizes = op.attrs["sizes"] or np.minimum(np.array(before, np.float32) * np.array(given, np.float32), 2.0**62)
    require(min(*before, *sizes) >= 1, case, op, 0, "a spatial size would be 0")
    return _lay_out(op, x[0], channels, tuple(map(int, sizes)))


def _reshape(case: Case, op: Op, x: Shape) -> list[Shape]:
    wanted, copies = op.attrs["shape"], op.attrs["special_zero"]
    sizes = [x[axis] if copies and size == 0 and axis < len(x) else size for axis, size in enumerate(wanted)]
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = math.prod(x) // known
    fits = min(sizes, default=0) >= 0 and math.prod(sizes) == math.prod(x)
    require(fits, case, op, 0, f"it does not fill the shape {shape_text(wanted)}")
    return [tuple(sizes)]


def _transpose(case: Case, op: Op, x: Shape) -> list[Shape]:
    order = [axis_of(case, op, axis) for axis in op.attrs["order"]] or list(range(len(x)))[::-1]
    require(sorted(order) == list(range(len(x))), case, op, 0, "order must name each axis once")
    return [tuple(x[axis] for axis in order)]


def _concat(case: Case, op: Op, *shapes: Shape) -> list[Shape]:
    axis, first = axis_of(case, op, op.attrs["axis"]), shapes[0]
    for place, shape in enumerate(shapes):
        fits = len(shape) == len(first) and (shape[:axis], shape[axis + 1 :]) == (first[:axis], first[axis + 1 :])
        require(fits, case, op, place, f"tensor {op.inputs[0]} is {shape_text(first)}")
    return [(*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :])]


def _reduce(case: Case, op: Op, x: Shape) -> list[Shape]:
    axes = {axis_of(case, op, axis) for axis in op.attrs["axes"]}
    require(all(x[axis] for axis in axes), case, op, 0, "an axis to reduce is empty")
    return [tuple(1 if axis in axes else n for axis, n in enumerate(x) if op.attrs["keep_dims"] or axis not in axes)]


def _along_axis(case: Case, op: Op, x: Shape) -> list[Shape]:
    axis = axis_of(case, op, op.attrs["axis"])
    require(x[axis] or len(op.outputs) == 1, case, op, 0, "the axis to reduce is empty")
    return [x, (*x[:axis], 1, *x[axis + 1 :])]


def _norm(case: Case, op: Op, x: Shape, *_: Shape) -> list[Shape]:
    if op.kind == "GroupNorm":
        channels, groups = _channels(case, op), op.attrs["groups"]
        require(channels % groups == 0, case, op, 0, f"its {channels} channels do not make {groups} groups")
        _require_vectors(case, op, 1, (channels,))
        statistics: Shape = (x[0], groups)
    else:
        axis = axis_of(case, op, op.attrs["begin_norm_axis"])
        _require_vectors(case, op, 1, x[axis:])
        statistics = x[:axis]
    require(math.prod(x) or not math.prod(statistics) or len(op.outputs) == 1, case, op, 0, "it has no statistics")
    if len(op.outputs) > 1 and not op.attrs["keep_stats"]:
        raise CaseError(f"{op} cannot give tensor {op.outputs[1]} without keep_stats")
    return [x, statistics, statistics]


def _by_channel(case: Case, op: Op, x: Shape, *_: Shape) -> list[Shape]:
    channels = (_channels(case, op),)
    _require_vectors(case, op, 1, channels)
    require(math.prod(x) or len(op.outputs) == 1, case, op, 0, "it has no statistics")
    return [x, *[channels] * 4]


def _prelu(case: Case, op: Op, x: Shape, slope: Shape) -> list[Shape]:
    if len(slope) == 1 and len(x) > 1 and op.attrs["per_channel_broadcast"]:
        require(slope[0] in (1, _channels(case, op)), case, op, 1, "it needs one slope for each channel")
    else:
        _require_fit(case, op, 1, x)
    return [x]


def _dropout(case: Case, op: Op, x: Shape, *scalars: Shape) -> list[Shape]:
    for place, shape in enumerate(scalars, 1):
        require(math.prod(shape) == 1, case, op, place, "it must hold one value")
    return [x]


def _quantizer(case: Case, op: Op, x: Shape, *_: Shape) -> list[Shape]:
    if op.attrs["qtype"] == "per_channel":
        axis_of(case, op, op.attrs["axis"])
    return [x]


_RULES: dict[str, Callable[..., list[Shape]]] = {
    **dict.fromkeys((*BINARY, "Select"), _binary),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(QUANTIZERS, _quantizer),
    **dict.fromkeys(("Convolution", "ConvTranspose"), _convolution),
    **dict.fromkeys(("MaxPool", "AvgPool"), _pool),
    **dict.fromkeys(("SoftMax", "LogSoftmax", "GenIndex"), _along_axis),
    **dict.fromkeys(("LayerNorm", "RMSNorm", "GroupNorm"), _norm),
    **dict.fromkeys(("BatchNormInference", "BatchNormForwardTraining", "BiasAdd"), _by_channel),
    "MatMul": _matmul,
    "Interpolate": _interpolate,
    "StaticReshape": _reshape,
    "StaticTranspose": _transpose,
    "Concat": _concat,
    "PReLU": _prelu,
    "Dropout": _dropout,
}

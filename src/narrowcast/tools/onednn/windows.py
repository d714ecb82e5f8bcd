"""Where the windows of a convolution or a pool lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.tools.onednn.case import Case, CaseError, Op, Shape


@dataclass(frozen=True)
class Windows:
    """One entry for each spatial axis. A negative pad crops."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    """With what `rounding_type` adds, or `output_padding` takes away."""
    sizes: Shape
    """Of the result."""


def channel_axis(op: Op, rank: int) -> int:
    return 1 if op.attrs["data_format"] == "NCX" else rank - 1


def spatial(op: Op, shape: Shape) -> Shape:
    return shape[2:] if op.attrs["data_format"] == "NCX" else shape[1:-1]


def weight_order(op: Op, rank: int) -> list[int]:
    """The weights' axes in the order OIX or, for ConvTranspose, IOX."""
    return [rank - 1, rank - 2, *range(rank - 2)] if op.attrs["weights_format"][0] == "X" else list(range(rank))


def windows(case: Case, op: Op) -> Windows:
    sizes = np.array(spatial(op, case.shape(op.inputs[0])), object)

    def per_axis(name: str, default: int) -> np.ndarray:
        given: Sequence[int] = op.attrs.get(name, ())
        if name != "kernel" and all(value == default for value in given):
            given = [default] * len(sizes)
        if len(given) != len(sizes):
            raise CaseError(f"{op} has {len(given)} {name} for the {len(sizes)} spatial axes of tensor {op.inputs[0]}")
        return np.array(given, object)

    if len(op.inputs) > 1:
        weights = case.shape(op.inputs[1])
        kernel = np.array([weights[axis] for axis in weight_order(op, len(weights))[2:]], object)
    else:
        kernel = per_axis("kernel", 1)
    strides, dilations = per_axis("strides", 1), per_axis("dilations", 1)
    extent, transposed, mode = dilations * (kernel - 1) + 1, op.kind == "ConvTranspose", op.attrs["auto_pad"]
    if mode == "None":
        before, after = per_axis("pads_begin", 0), per_axis("pads_end", 0)
    else:
        same = extent - strides if transposed else (-(-sizes // strides) - 1) * strides + extent - sizes
        total = np.maximum(same, 0) * (mode != "VALID")
        before = (total + (mode == "SAME_LOWER")) // 2
        after = total - before
    if transposed:
        after = after - per_axis("output_padding", 0)
        results = strides * (sizes - 1) + extent - before - after
    else:
        room = sizes + before + after - extent
        if op.attrs.get("rounding_type") == "ceil":
            after, room = after + -room % strides, room + -room % strides
        results = room // strides + 1
    if min(results) < 1 or min(kernel) < 1 or (not transposed and min(room) < 0):
        raise CaseError(f"{op} has no room for its kernel in tensor {op.inputs[0]}")
    return Windows(*map(tuple, (kernel, strides, dilations, before, after, results)))

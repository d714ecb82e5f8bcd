"""Ops over images: convolutions, pools and interpolation. They are computed with the channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from narrowcast.tools.onednn.case import Op, Shape
from narrowcast.tools.onednn.reference.noisy import UNIT, Block, Noisy, blocks, map_blocks, plus, summing_error
from narrowcast.tools.onednn.reference.products import BLOCK, add_bias, product

Pads = list[tuple[int, int]]


def _channels_last(op: Op, x: Noisy) -> Noisy:
    return x.move(lambda array: np.moveaxis(array, 1, -1)) if op.attrs["data_format"] == "NCX" else x


def _restore_layout(op: Op, y: Noisy) -> list[Noisy]:
    return [y.move(lambda array: np.moveaxis(array, -1, 1)) if op.attrs["data_format"] == "NCX" else y]


def _list_attribute(op: Op, name: str, default: int, count: int) -> list[int]:
    return [*op.attrs.get(name, ()), *[default] * count][:count]


def _geometry(op: Op, sizes: Shape, kernel: Shape) -> tuple[list[int], list[int], Pads]:
    """Strides, dilations and pads."""
    strides, dilations = (_list_attribute(op, name, 1, len(sizes)) for name in ("strides", "dilations"))
    begins, ends = (_list_attribute(op, name, 0, len(sizes)) for name in ("pads_begin", "pads_end"))
    pads = []
    for size, taps, stride, dilation, begin, end in zip(sizes, kernel, strides, dilations, begins, ends, strict=True):
        span = (taps - 1) * dilation + 1
        if op.attrs["auto_pad"] == "VALID":
            begin = end = 0
        elif op.attrs["auto_pad"] != "None":
            total = max(span - (stride if op.kind == "ConvTranspose" else size % stride or stride), 0)
            begin, end = math.floor(total / 2), math.ceil(total / 2)
            begin, end = (end, begin) if op.attrs["auto_pad"] == "SAME_LOWER" else (begin, end)
        if op.attrs.get("rounding_type") == "ceil":
            end = math.ceil((size + begin + end - span) / stride) * stride + span - size - begin
        pads.append((begin, end))
    return strides, dilations, pads


def _windows(
    array: np.ndarray, kernel: Shape, strides: Sequence[int], dilations: Sequence[int], pads: Pads, fill: float = 0
) -> np.ndarray:
    """A view with the axes: batch, positions, channel, taps."""
    padded = np.pad(array, [(0, 0), *((max(a, 0), max(b, 0)) for a, b in pads), (0, 0)], constant_values=fill)
    cropped = padded[:, *(slice(max(-a, 0), min(b, 0) or None) for a, b in pads)]
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
    view = sliding_window_view(cropped, spans, tuple(range(1, len(kernel) + 1)))
    return np.asarray(view[tuple(slice(None, None, step) for step in (1, *strides, 1, *dilations))])


def convolve(op: Op, operands: Sequence[Noisy], dtypes: Sequence[str]) -> list[Noisy]:
    x, w, *bias = operands
    x, groups, rank = _channels_last(op, x), op.attrs["groups"], len(x.shape) - 2
    if op.attrs["weights_format"] in ("XIO", "XOI"):
        w = w.move(lambda array: np.moveaxis(array, (-1, -2), (0, 1)))
    kernel = w.shape[2:]
    strides, dilations, pads = _geometry(op, x.shape[1:-1], kernel)
    w = w.reshape((groups, w.shape[0] // groups, *w.shape[1:]))
    if op.kind == "ConvTranspose":
        # It equals a plain convolution, with the kernel reversed, of the input with zeros between its elements.
        w = w.move(lambda array: np.flip(array.swapaxes(1, 2), tuple(range(3, 3 + rank))))
        x, extra = x.move(lambda array: _spread(array, strides)), _list_attribute(op, "output_padding", 0, rank)
        reaches = [(taps - 1) * dilation for taps, dilation in zip(kernel, dilations, strict=True)]
        pads = [(reach - a, reach - b + more) for reach, (a, b), more in zip(reaches, pads, extra, strict=True)]
        strides = [1] * rank
    terms, channels = math.prod(w.shape[2:]), groups * w.shape[1]
    weights = w.reshape((groups, w.shape[1], terms)).transpose((0, 2, 1)).read()
    patches = x.move(lambda array: _windows(array, kernel, strides, dilations, pads))
    positions = patches.shape[: rank + 1]
    result = Noisy.blank((*positions, channels), dtypes[0])
    for index in blocks(positions, elements=max(BLOCK // 4 // max(groups * terms, channels), 256)):
        shape = result.values[index].shape
        rows = patches.move(lambda array: array[index].reshape(math.prod(shape[:-1]), groups, terms))  # noqa: B023
        values, squares = product(rows.transpose((1, 0, 2)).read(), weights)
        assert squares is not None
        result.write(index, (values.swapaxes(0, 1).reshape(shape), squares.swapaxes(0, 1).reshape(shape)))
    return _restore_layout(op, add_bias(result, bias, dtypes[0]))


def _spread(array: np.ndarray, strides: Sequence[int]) -> np.ndarray:
    sizes = [(size - 1) * stride + 1 for size, stride in zip(array.shape[1:-1], strides, strict=True)]
    spread = np.zeros((array.shape[0], *sizes, array.shape[-1]), array.dtype)
    spread[:, *(slice(None, None, stride) for stride in strides)] = array
    return spread


def pool(op: Op, operands: Sequence[Noisy], dtypes: Sequence[str]) -> list[Noisy]:
    x, kernel = _channels_last(op, operands[0]), tuple(op.attrs["kernel"])
    geometry, taps = _geometry(op, x.shape[1:-1], kernel), list(np.ndindex(kernel))

    def gather(combine: np.ufunc, array: np.ndarray, fill: float = 0) -> np.ndarray:
        view = _windows(array, kernel, *geometry, fill)
        return reduce(combine, (view[..., *tap] for tap in taps))

    present = gather(np.add, np.ones((1, *x.shape[1:-1], 1)))
    divisor = present if op.attrs.get("exclude_pad") else len(taps)
    result = Noisy.blank((x.shape[0], *present.shape[1:-1], x.shape[-1]), dtypes[0])
    for index in blocks(x.shape, range(1, len(kernel) + 1), BLOCK):
        values, squares = x.read(index)
        if op.kind == "MaxPool":
            block = gather(np.maximum, values, -np.inf), None if squares is None else gather(np.maximum, squares)
        else:
            squares = plus(squares, summing_error(len(taps)) * np.square(values))
            block = gather(np.add, values) / divisor, gather(np.add, squares) / divisor
        result.write(index, block)
    return _restore_layout(op, result)


def interpolate(op: Op, operands: Sequence[Noisy], dtypes: Sequence[str]) -> list[Noisy]:
    x = _channels_last(op, operands[0])
    scaled = (int(np.float32(size) * np.float32(s)) for size, s in zip(x.shape[1:-1], op.attrs["scales"], strict=True))
    sizes = op.attrs["sizes"] or list(scaled)

    def rule(block: Block) -> list[Block]:
        values, squares = block[0], plus(block[1], np.zeros_like(block[0]))
        for axis, new in enumerate(sizes, 1):
            old = values.shape[axis]
            if op.attrs["mode"] == "nearest":
                nearest = (2 * np.arange(new) + 1) * old // (2 * new)
                values, squares = values.take(nearest, axis), squares.take(nearest, axis)
                continue
            position = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
            ends = np.floor(position).astype(int), np.ceil(position).astype(int)
            share = (position - ends[0]).reshape(-1, *[1] * (values.ndim - axis - 1))
            # A position is rounded to f32 too, which can take it towards either neighbour.
            near = np.square(values).max(axis, keepdims=True)
            values, squares = (
                (1 - share) * array.take(ends[0], axis) + share * array.take(ends[1], axis)
                for array in (values, squares)
            )
            squares = squares + np.square(UNIT * (2 + old)) * near
        return [(values, squares)]

    return _restore_layout(op, map_blocks(rule, [x], dtypes, range(1, len(sizes) + 1))[0])

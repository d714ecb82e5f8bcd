"""Feeds made from a model's signature alone, for when there is no data."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from narrowcast.data.limits import check_shape
from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.errors import InputError, require_one_of

_LENGTH, _IMAGE_SIDE, _SAMPLING_RATE = 128, 224, 16_000
# Hugging Face's speech exports leave these sizes free, though the models need them.
_USUAL_SIZES = {"input_features": (80, 3000), "input_values": (_SAMPLING_RATE,)}


def generate_feeds(
    inputs: Sequence[TensorSpec],
    count: int,
    *,
    seed: int = 0,
    shapes: Mapping[str, Sequence[int]] = {},
    fills: Mapping[str, float] = {},
) -> Iterator[dict[str, np.ndarray]]:
    """`shapes` sets inputs' shapes, and with them every dimension of the same name. `fills` makes inputs constant."""
    for name in (*shapes, *fills):
        require_one_of("input", name, [spec.name for spec in inputs])
    sizes, random = _shapes(inputs, shapes), np.random.default_rng(seed)
    length = next((shape[1] for shape in sizes.values() if len(shape) > 1), 1)
    constants = {spec.name: _fill(spec, sizes[spec.name], fills[spec.name]) for spec in inputs if spec.name in fills}

    def values(spec: TensorSpec) -> np.ndarray:
        if spec.name in constants:
            return constants[spec.name].copy()
        return np.asarray(_values(spec, sizes[spec.name], length, random)).astype(spec.dtype, order="C")

    return ({spec.name: values(spec) for spec in inputs} for _ in range(count))


def _shapes(inputs: Sequence[TensorSpec], given: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    named: dict[str, int] = {}
    batch, length = 1, _LENGTH
    for spec in (spec for spec in inputs if spec.name in given):
        shape = given[spec.name]
        if not all(isinstance(size, int) and size > 0 for size in shape) or not spec.takes(shape):
            raise InputError(
                f"The shape {list(shape)} does not fit: the model takes {spec}. Give a size for each axis."
            )
        named |= {label: n for label, n in zip(spec.shape or (), shape, strict=False) if isinstance(label, str)}
        # Exports often leave the dimensions of a mask unnamed, though they must match those of the tokens.
        batch = shape[0] if len(shape) > 1 and spec.fixed(0) is None else batch
        length = shape[1] if len(shape) == 2 and spec.fixed(1) is None else length
    shapes = {}
    for spec in inputs:
        if spec.shape is None and spec.name not in given:
            raise InputError(f"The model does not state the shape of {spec.name!r}. Give it with --input-dim.")
        sizes = []
        for axis, label in enumerate(given.get(spec.name, spec.shape or ())):
            if isinstance(label, str):
                usual = _usual_size(spec, axis, batch, length)
                label = usual if label == "?" else named.setdefault(label, usual)
            sizes.append(label)
        check_shape(f"The input {spec.name!r}", sizes)
        shapes[spec.name] = tuple(sizes)
    return shapes


def _usual_size(spec: TensorSpec, axis: int, batch: int, length: int) -> int:
    shape = spec.shape or ()
    label = str(shape[axis]).lower()
    if "past" in label and "+" not in label:
        return 0  # a decoder's first call, so its mask is as long as its tokens
    if "seq" in label and axis == 0:
        return length
    is_state = axis == 1 and len(shape) == 3 and (spec.fixed(0) or 1) > 1  # [layers, batch, width]
    if "batch" in label or axis == 0 or is_state:
        return batch
    if len(usual := _USUAL_SIZES.get(spec.name, ())) == len(shape) - 1:
        return usual[axis - 1]
    if len(shape) != 4 or "mask" in spec.name.lower() or "seq" in label:
        return 3 if "channel" in label else length
    channels_last = spec.fixed(3) in (1, 3, 4) or "channel" in str(shape[3]).lower()
    return 3 if axis == (3 if channels_last else 1) else _IMAGE_SIDE


def _fill(spec: TensorSpec, shape: tuple[int, ...], fill: float) -> np.ndarray:
    kind = kind_of(spec.dtype)
    value = f"{fill:g}" if kind in "UO" else int(fill) if kind != "f" and float(fill).is_integer() else float(fill)
    return spec.conform(np.full(shape, value), "The fill")


def _values(spec: TensorSpec, shape: tuple[int, ...], length: int, random: np.random.Generator) -> np.ndarray:
    name, kind = spec.name.lower(), kind_of(spec.dtype)
    if kind in "UO":
        return np.strings.add("word", np.asarray(random.integers(100, size=shape)).astype(str))
    if "mask" in name and (kind != "f" or len(shape) <= 2):
        return np.full(shape, "padding" not in name)  # a padding mask marks what is left out
    if kind not in "iub":
        return random.standard_normal(shape, np.float32)
    if re.search("token_?type|segment_?id|use_cache", name):
        return np.zeros(shape)
    if kind == "b":
        return random.integers(2, size=shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (spec.index_limit or max(shape[-1], 1)), shape)
    if spec.index_limit:
        return random.integers(min(spec.index_limit, np.iinfo(spec.dtype).max), size=shape)
    if re.fullmatch("sr|sampl(e|ing)_?rate", name):
        return np.full(shape, _SAMPLING_RATE)
    if re.search("(length|len)s?$", name) and len(shape) <= 1:
        return np.full(shape, length)
    return random.integers(256 if spec.dtype == np.uint8 and len(shape) > 2 else 2, size=shape)

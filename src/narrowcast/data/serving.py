"""A sample at the shape that will be served."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from narrowcast.data.drivers.decoder import Decoder
from narrowcast.data.feeds import Feeds
from narrowcast.data.limits import MOST_ELEMENTS
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, require_one_of


def parse_shape(text: str) -> list[int]:
    if not re.fullmatch(r"\d{1,18}(\s*[x,]\s*\d{1,18})*", text.strip().lower()) or has_thousands_mark(text):
        raise ValueError("Write a shape such as 1x128")
    return [int(size) for size in re.findall(r"\d+", text)]


def has_thousands_mark(sizes: str) -> bool:
    """Whether a comma may lie inside a size, as in 1,024 or 1x1,500, and not between two."""
    return bool(re.search(r",0\d", sizes)) or ("," in sizes and "x" in sizes.lower())


def serving_feed(
    sample: Mapping[str, np.ndarray],
    inputs: Sequence[TensorSpec],
    batch: int | None,
    shapes: Mapping[str, Sequence[int]],
    outputs: Sequence[TensorSpec] = (),
) -> dict[str, np.ndarray]:
    """`sample`, cut or repeated to the serving shape. A named dimension that is set for one input is set for all."""
    if (batch or shapes) and (decoder := Decoder.of(inputs, outputs)):
        return decoder.resized(sample, batch, shapes)
    specs = {spec.name: spec for spec in inputs}
    named: dict[int | str, int] = {}
    for name, shape in shapes.items():
        require_one_of("input", name, specs)
        if len(shape) != sample[name].ndim or not all(isinstance(size, int) and size > 0 for size in shape):
            raise InputError(f"The serving shape {list(shape)} does not fit {specs[name]}. Give a size for each axis.")
        if batch and shape and specs[name].fixed(0) is None and shape[0] != batch:
            raise InputError(f"The serving shape {list(shape)} of {name} contradicts the batch {batch}. Give only one.")
        named |= {label: size for label, size in zip(specs[name].shape or (), shape, strict=False) if label != "?"}
    if batch and not any(spec.fixed(0) in (None, batch) and sample[spec.name].ndim for spec in inputs):
        raise InputError(f"The model's batch size is fixed, so it cannot be timed at {batch}. Leave out the batch.")
    feed = {}
    for name, array in sample.items():
        labels = specs[name].shape or ("?",) * array.ndim
        sizes = [
            named.get(label, n) if isinstance(label, str) else n for label, n in zip(labels, array.shape, strict=True)
        ]
        if batch and sizes and specs[name].fixed(0) is None:
            sizes[0] = batch
        sizes = list(shapes.get(name, sizes))
        if math.prod(sizes) > max(MOST_ELEMENTS, array.size):
            raise InputError(f"The serving shape {sizes} of {name} has over 2³⁰ elements. Give a smaller one.")
        for axis, size in enumerate(sizes):
            if size != array.shape[axis]:
                array = array.take(np.arange(size), axis, mode="wrap")
        feed[name] = specs[name].conform(array, "The serving shape")
    return feed


def rows_in(feeds: Feeds) -> int:
    return next((len(array) for array in feeds.values() if array.ndim), 1)

"""Data that is given as Python objects: iterables, loaders, arrays and tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from narrowcast.data import limits
from narrowcast.data.readers.arrays import rows_as_feeds
from narrowcast.data.readers.reading import Item, Reading
from narrowcast.data.signature import TensorSpec, require_names
from narrowcast.errors import InputError

SOURCE = "the data"
ANSWERS = ("labels", "label", "start_positions", "end_positions")
"""Keys from which a Hugging Face model computes its loss."""


class _Column:
    """An array, a tensor or a list, whose rows are taken in order. A list's rows may differ in length."""

    def __init__(self, rows: Any, name: str) -> None:
        if not _is_array(rows) and not isinstance(rows, list | tuple | int | float):
            raise InputError(f"{name!r} in the data is a {type(rows).__name__}. Give an array, or a list of feeds.")
        self.shape = _shape(rows)
        self._rows, self._next = rows, 0

    def take(self, rows: int) -> Any:
        self._next += rows
        return self._rows[self._next - rows : self._next]

    def whole(self) -> Any:
        return self._rows


def read_objects(data: Any, reading: Reading) -> Iterable[object]:
    if hasattr(data, "get_next"):  # ONNX Runtime's CalibrationDataReader
        return until_none(data)
    if _is_array(data) and hasattr(data, "dtype"):
        data = {reading.only_input(SOURCE, "one array")[0].name: data}
    if isinstance(data, Mapping):
        require_names(data, reading.inputs_for(data), "The data")
        return rows_as_feeds({name: _Column(data[name], name) for name in reading.wanted(data)}, reading, SOURCE)
    with suppress(TypeError, NotImplementedError):  # a loader over a stream has __len__, but no length
        limits.check_amount(SOURCE, len(data))
    if isinstance(data, Iterable) and not isinstance(data, bytes):
        return data
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, bytes):  # a torch Dataset
        return (data[index] for index in range(len(data)))
    raise InputError(
        f"The data is a {type(data).__name__}. Give a path, or an iterable of feeds such as "
        f"[{{{reading.inputs[0].name if reading.inputs else 'x'!r}: array}}, ...]."
    )


def until_none(reader: Any) -> Iterable[object]:
    # ONNX Runtime also stops at an empty dict.
    while (feeds := reader.get_next()) is not None and not (isinstance(feeds, dict) and not feeds):
        yield feeds


def as_item(given: object, reading: Reading, where: str) -> Mapping[str, Any]:
    """A feed or an (inputs, label) pair, in any of their spellings, as arrays by name."""
    count, label = len(reading.inputs), {}
    if isinstance(given, tuple | list) and _is_bundle(given):
        if len(given) == 2 and (isinstance(given[0], Mapping) or (_is_bundle(given[0]) and len(given[0]) == count)):
            given, label = given[0], {reading.label_names[0]: given[1]}
        elif len(given) == count + 1:
            given, label = given[:-1], {reading.label_names[0]: given[-1]}
    if isinstance(given, Mapping):
        return {**given, **label}
    if isinstance(given, tuple | list) and _is_bundle(given):
        if len(given) == count:
            return {**label, **_by_position(given, reading.inputs, where)}
    elif count == 1 and (_is_array(given) or isinstance(given, list)):
        return {**label, reading.inputs[0].name: given}
    what = type(given).__name__ + (f" of {len(given)}" if isinstance(given, tuple | list) else "")
    raise InputError(
        f"{where} is a {what}. Give a dict with an array for each input: {', '.join(map(str, reading.inputs))}."
    )


def check_collated(data: object, item: Mapping[str, Any], inputs: Sequence[TensorSpec], where: str) -> None:
    """A DataLoader turns a batch of Python lists into a list with a tensor for each position: the transpose."""
    if getattr(getattr(data, "collate_fn", None), "__name__", "") != "default_collate":
        return
    for spec in inputs:
        if isinstance(item[spec.name], list) and _is_bundle(item[spec.name]):
            raise InputError(
                f"{where}: {spec.name!r} is a list, in which the DataLoader has put the batch axis last. "
                'Make the dataset give tensors, as with dataset.with_format("torch").'
            )


def names_in(given: object, inputs: Sequence[TensorSpec]) -> Collection[object]:
    """Those that an item gives its arrays. One with an array for each of the model's `inputs` has their names."""
    for feed in (given, *given[:1]) if isinstance(given, tuple | list) else (given,):
        if isinstance(feed, Mapping):
            return feed
        if isinstance(feed, tuple | list) and _is_bundle(feed) and len(feed) >= len(inputs):
            return [spec.name for spec in inputs]
    return ()


def _by_position(parts: Sequence[Any], inputs: Sequence[TensorSpec], where: str) -> Item:
    # (tokens, label) has the length of (tokens, mask), and would pass for it if the label were given a batch axis.
    lacking = [len(_shape(part)) < len(spec.shape or ()) for part, spec in zip(parts, inputs, strict=True)]
    if len(parts) > 1 and lacking[-1] and not any(lacking[:-1]):
        raise InputError(
            f"{where} seems to end with a label, but the model takes {', '.join(map(str, inputs))}. "
            "Give them all, as ((first, second, ...), label) or in a dict."
        )
    return {spec.name: part for spec, part in zip(inputs, parts, strict=True)}


def _is_array(given: object) -> bool:
    return hasattr(given, "shape")


def _is_bundle(given: object) -> bool:
    """Whether it holds separate things. A list of plain numbers, however nested, is one array."""
    if isinstance(given, list):
        return any(_is_array(part) or isinstance(part, Mapping) or _is_bundle(part) for part in given[:2])
    return isinstance(given, tuple)


def _shape(given: Any) -> tuple[int, ...]:
    if isinstance(given, list | tuple):
        return (len(given), *(_shape(given[0]) if given else ()))
    return tuple(given.shape if _is_array(given) else np.shape(given))

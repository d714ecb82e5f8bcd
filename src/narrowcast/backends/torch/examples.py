"""Calls of a module to export it with, taken from its user's data."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from narrowcast.data.readers.objects import ANSWERS, until_none
from narrowcast.errors import InputError, brief

Call = dict[str, Any]
"""Arguments by the name of their parameter."""

_PEEKED = 32
_EXAMPLES = "Give example_inputs: a tensor, a tuple of positional arguments, or a dict of keyword arguments."


class Parameters:
    """Those of a module's `forward`. What it takes as *args is named by place."""

    def __init__(self, module: Any) -> None:
        self._all = inspect.signature(module.forward).parameters
        kinds = {parameter.kind: name for name, parameter in self._all.items()}
        self._rest = kinds.get(inspect.Parameter.VAR_POSITIONAL)
        self._takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        self._named = [name for name, p in self._all.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.defaults = {name: p.default for name, p in self._all.items() if p.default is not p.empty}

    def __contains__(self, name: object) -> bool:
        return name in self._all

    def unnamed(self, call: Call) -> list[str]:
        """The tensors that go to **kwargs, beside others that do not."""
        named = {*self._all, *self.positional(call)}
        rest = [name for name, value in call.items() if name not in named and hasattr(value, "shape")]
        return rest if len(rest) < len(call) else []

    def positional(self, call: Call) -> list[str]:
        return [*self._named, *(name for name in call if self._rest and name.startswith(f"{self._rest}_"))]

    def invoke(self, module: Any, call: Call) -> Any:
        """By place as far as possible, since some parameters have no other way."""
        names = self.positional(call)
        count = next((place for place, name in enumerate(names) if name not in call), len(names))
        keywords = {name: value for name, value in call.items() if name not in names[:count]}
        return module(*(call[name] for name in names[:count]), **keywords)

    def from_example(self, example: Any) -> Call:
        if isinstance(example, Mapping) and (self._takes_any or any(key in self for key in example)):
            return self._ordered(example)
        args = list(example) if isinstance(example, tuple | list) else [example]
        if len(args) > len(self._named) and not self._rest:
            raise InputError(f"{len(args)} inputs were given, and the module takes {len(self._named)}. {_EXAMPLES}")
        extra = (f"{self._rest}_{place}" for place in range(len(args)))
        return dict(zip(chain(self._named, extra), args, strict=False))

    def from_item(self, item: Any, labels: str | None) -> Call:
        """An item of the data may also hold a label, and columns that the module has no use for."""
        if isinstance(item, tuple | list) and self._ends_in_label(item):
            item = item[0] if len(item) == 2 else item[:-1]
        if isinstance(item, Mapping):
            item = {key: value for key, value in item.items() if key not in (*ANSWERS, labels) and _is_numeric(value)}
            taken = {key: value for key, value in item.items() if key in self or (self._takes_any and _has_rows(value))}
            item = {key: np.asarray(x) if isinstance(x, list) else x for key, x in (taken or item).items()}
        return self.from_example(item)

    def _ends_in_label(self, item: Any) -> bool:
        if len(item) == 2 and isinstance(item[0], Mapping | tuple | list):
            return True
        if len(item) < 2:
            return False
        is_flat = getattr(item[-1], "ndim", 0) < min(getattr(item[0], "ndim", 0), 2)
        if len(item) > len(self._named):
            return not self._rest or is_flat
        name = self._named[len(item) - 1]
        return name in ANSWERS or (name in self.defaults and is_flat)

    def _ordered(self, given: Mapping[str, Any]) -> Call:
        return {name: given[name] for name in (*self._all, *given) if name in given}


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and _is_numeric(value[0])
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, torch.Tensor | np.number | int | float)


def peek(data: Any) -> tuple[list[Any], Any]:
    """The first few items, if they can be had without knowing the model's inputs, and the data, still whole."""
    if isinstance(data, str | os.PathLike):
        return _first_rows(Path(data)), data
    if hasattr(data, "get_next"):
        data = until_none(data)
    if isinstance(data, Mapping):
        return [{name: rows[:1] if _has_rows(rows) else rows for name, rows in data.items()}], data
    if hasattr(data, "shape") and hasattr(data, "dtype"):
        return [data[:1]], data
    if isinstance(data, Iterator):
        first = list(islice(data, _PEEKED))
        return first, chain(first, data)
    if isinstance(data, Iterable) and not isinstance(data, torch.utils.data.Dataset):
        return list(islice(data, _PEEKED)), data
    if isinstance(data, torch.utils.data.Dataset) or (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        return list(islice(torch.utils.data.DataLoader(data), _PEEKED)), data
    return [], data


def _has_rows(column: Any) -> bool:
    return isinstance(column, list | tuple) or bool(getattr(column, "ndim", 0))


def _first_rows(file: Path) -> list[Any]:
    if file.suffix.lower() not in (".npz", ".npy"):
        return []
    try:
        stored = np.load(file, mmap_mode="r")
        return peek(stored if isinstance(stored, np.ndarray) else dict(stored))[0]
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {file}: {brief(error)}. Give an .npz or .npy file of numbers.") from error


def no_example() -> InputError:
    return InputError(
        "A module is exported by calling it, and nothing here shows how. "
        "Give data as an .npz file or as Python objects, or give example_inputs."
    )

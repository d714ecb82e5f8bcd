"""How a module is called, kept as JSON beside its exported program, which takes and gives only flat tensors."""

from __future__ import annotations

import dataclasses
import importlib
import json
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, brief
from narrowcast.versioned import Stored

FILE = "narrowcast.json"

Template = dict[str, Any]
"""A value with names for its tensors: one of `tensor`, `value`, `tuple`, `list` and `dict`, and perhaps a `class`."""


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    shape: list[int | str]
    index_limit: int | None = None

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, np.dtype(self.dtype), tuple(self.shape), self.index_limit)

    def __str__(self) -> str:
        return str(self.spec)


class Calls(Stored):
    FIX = "Run `narrowcast optimize` again."

    format: int = 1
    positional: list[str]
    """The names of the original's parameters, in order."""
    arguments: dict[str, Template]
    defaults: dict[str, Any]
    returned: Template
    inputs: list[Port]
    outputs: list[Port]
    ranges: dict[str, list[int | None]] = Field(default_factory=dict)
    """The least and the greatest size of each dynamic dimension."""
    integer_layers: Sequence[str] = ()
    ignored: Sequence[str] = ()
    """Arguments that the original takes and does not read."""

    @classmethod
    def read(cls, file: Path) -> Calls:
        try:
            with zipfile.ZipFile(file) as archive:
                stored = json.loads(archive.read(f"{archive.namelist()[0].partition('/')[0]}/extra/{FILE}"))
        except (OSError, zipfile.BadZipFile, LookupError, ValueError) as error:
            raise InputError(f"{file} is not a model that this release can open: {brief(error)}.") from error
        return cls.parse(stored, file)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The tensors of a call, by name. Whatever else the call says must be what was exported."""
        if len(args) > len(self.positional) or kwargs.keys() & self.positional[: len(args)]:
            raise TypeError(f"The model takes {', '.join(self.arguments)}, and was given too many arguments.")
        given = dict(zip(self.positional, args, strict=False)) | dict(kwargs)
        for name in given.keys() - self.arguments.keys() - set(self.ignored):
            value, default = given[name], self.defaults.get(name)
            if not (is_plain(value) and (value == default or (default is None and value is False))):
                raise TypeError(
                    f"The model was exported without {name!r}. Leave that out, or have it in example_inputs."
                )
        tensors: dict[str, Any] = {}
        for name, template in self.arguments.items():
            tensors |= leaves(template, given.get(name, template.get("value")), name)
        return tensors

    def check_shapes(self, shapes: Sequence[Sequence[int]]) -> None:
        """Compiled code checks nothing, and would read past the end of a tensor."""
        sizes: dict[str, int] = {}
        for port, shape in zip(self.inputs, shapes, strict=True):
            wanted = [
                sizes.setdefault(dim, size) if isinstance(dim, str) else dim
                for dim, size in zip(port.shape, shape, strict=False)
            ]
            if len(shape) != len(port.shape) or list(shape) != wanted:
                takes = ", ".join(map(str, self.inputs))
                raise ValueError(f"{port.name!r} has the shape {list(shape)}, but the model takes {takes}.")
        for dim, (least, most) in self.ranges.items():
            if dim in sizes and not (least or 0) <= sizes[dim] <= (most or sizes[dim]):
                raise ValueError(f"The {dim} is {sizes[dim]}, and the model was exported for {self.span(dim)}.")

    def span(self, dim: str) -> str:
        least, most = self.ranges[dim]
        return f"{least} to {most}" if most else f"at least {least}"


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def describe(value: Any, name: str, taken: set[str]) -> Template:
    """A tensor is named by its key or its place, and not by any name in `taken`, which it joins."""
    if is_plain(value):
        return {"value": value}
    if hasattr(value, "shape"):
        while name in taken:
            name += "_"
        taken.add(name)
        return {"tensor": name}
    kind = type(value)
    own_class = {} if kind in (dict, list, tuple) else {"class": [kind.__module__, kind.__qualname__]}
    if (fields := _fields(value)) is not None and all(isinstance(key, str) for key in fields):
        return {"dict": {key: describe(part, key, taken) for key, part in fields.items()}, **own_class}
    if isinstance(value, tuple | list):
        parts = [describe(part, f"{name}_{index}", taken) for index, part in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": parts}
    raise InputError(
        f"{name!r} is a {kind.__name__}, which cannot be exported. Wrap the module so that it takes and gives tensors, "
        "alone or in tuples, lists, dataclasses and dicts with names for keys."
    )


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else None


def leaves(template: Template, value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The tensors of `value`, by their names in `template`."""
    parts, fields = template.get("tuple", template.get("list")), _fields(value)
    if "tensor" in template and hasattr(value, "shape"):
        yield template["tensor"], value
    elif "dict" in template and fields is not None:
        for key, part in template["dict"].items():
            yield from leaves(part, fields.get(key), key)
    elif parts is not None and isinstance(value, tuple | list) and len(parts) == len(value):
        for part, item in zip(parts, value, strict=True):
            yield from leaves(part, item, name)
    elif "value" not in template or not is_plain(value) or value != template["value"]:
        wanted = repr(template["value"]) if "value" in template else f"a {next(iter(template))}"
        wanted += f" of {len(parts)}" if parts is not None else ""
        found = repr(value) if is_plain(value) else f"a {type(value).__name__}"
        raise TypeError(f"{name!r} is {found}, and the model was exported with {wanted} there.")


def rebuild(template: Template, tensors: Mapping[str, Any]) -> Any:
    if "tensor" in template or "value" in template:
        return tensors[template["tensor"]] if "tensor" in template else template["value"]
    if "dict" not in template:
        kind = list if "list" in template else tuple
        return kind(rebuild(part, tensors) for part in template[kind.__name__])
    fields = {key: rebuild(part, tensors) for key, part in template["dict"].items()}
    return _container(*template["class"])(**fields) if "class" in template else fields


class Fields(dict[str, Any]):
    """Stands in for an output's class where that is not at hand. It is read by name, attribute or place."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _container(module: str, name: str) -> Any:
    """A file never gets a module imported by naming it, except one of transformers."""
    if module.partition(".")[0] == "transformers":
        with suppress(ImportError):
            importlib.import_module(module)
    found = getattr(sys.modules.get(module), name, None)
    holds_fields = isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, tuple | dict))
    return found if holds_fields else Fields

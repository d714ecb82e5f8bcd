"""The cases of a bench run: those of a TOML suite, and lone models."""

from __future__ import annotations

import os
import re
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Annotated, Any, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from narrowcast.data import hub
from narrowcast.data.options import DataOptions
from narrowcast.data.readers.reading import read_utf8
from narrowcast.data.serving import parse_shape
from narrowcast.errors import InputError, brief
from narrowcast.versioned import Stored

_MOST_CASES = 1000
_PATHS = ("model", "reference", "data", "tokenizer", "preprocessor")
_EXAMPLE = 'Write [[case]] above each, and then name = "..." and model = "...".'

Size = Annotated[int, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
Shape = Annotated[list[Size], BeforeValidator(lambda given: parse_shape(given) if isinstance(given, str) else given)]


class _Suite(Stored):
    FIX = "Write format = 1, or leave it out."

    format: int = 1


class Case(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    name: Text
    model: Text
    batch: Size | None = None
    dt: Text | None = None
    target: (
        Annotated[Text, BeforeValidator(lambda given: given.lower() if isinstance(given, str) else given)] | None
    ) = None
    data: Text | None = None
    input_dims: dict[str, Shape] = {}
    reference: Text | None = None
    tolerance: Annotated[float, Field(ge=0)] | None = None
    instances: Size | None = None
    cores_per_instance: Size | None = None
    data_options: dict[str, str | int | float | list[int | float]] = {}
    overruled: list[str] = []
    """The flags that were given, and for which the suite has another value."""

    @property
    def reading(self) -> DataOptions:
        return cast(DataOptions, self.data_options)


_DATA_OPTIONS = tuple(DataOptions.__annotations__)
_KEYS = (*(key for key in Case.model_fields if key not in ("data_options", "overruled")), *_DATA_OPTIONS)


def is_suite(source: str) -> bool:
    return source.lower().endswith(".toml")


def gather_cases(sources: Sequence[str], flags: Mapping[str, Any]) -> list[Case]:
    """`flags` serve the cases that do not set them. Each batch of a list makes a case."""
    names = _name_models([source for source in sources if not is_suite(source)])
    if "name" in flags and (len(sources) > 1 or not names):
        raise InputError("--name names one model. For several, write a suite.")
    cases: list[Case] = []
    for source in sources:
        if is_suite(source):
            for where, own in _read_suite(Path(source)):
                overruled = [key for key in flags if own.get(key, flags[key]) != flags[key]]
                cases += _make_cases({**flags, **own}, where, overruled)
        else:
            cases += _make_cases({"name": names[source], **flags, "model": source}, source, [])
        if len(cases) > _MOST_CASES:
            raise InputError(f"There are over {_MOST_CASES} cases. Split them among several runs.")
    # A case without a batch may turn out to have any.
    batches: dict[str, list[int | None]] = {}
    for case in cases:
        batches.setdefault(case.name, []).append(case.batch)
    for name, sizes in batches.items():
        if len(sizes) > 1 and (None in sizes or len(set(sizes)) < len(sizes)):
            raise InputError(f"The case {name!r} is there twice. Give each its own name, or its own batch.")
    return cases


def _name_models(models: Sequence[str]) -> dict[str, str]:
    """After the file or the folder, with as many of the folders above it as tell it from the others."""
    parts = {model: _parts(model) for model in models}
    names: dict[str, str] = {}
    for depth in range(1, max(map(len, parts.values()), default=0) + 1):
        tails = {model: "/".join(path[-depth:]) for model, path in parts.items()}
        counts = Counter(tails.values())
        names = {model: tail for model, tail in tails.items() if counts[tail] == 1} | names
    return {model: names.get(model, model) for model in models}


def _parts(model: str) -> tuple[str, ...]:
    path = PurePath(model.removeprefix(hub.SCHEME)) if model.startswith(hub.SCHEME) else Path(model).absolute()
    return (*path.parts[:-1], re.sub(r"(?i)(?<=.)\.onnx$", "", path.name) or model)


def _read_suite(file: Path) -> list[tuple[str, dict[str, Any]]]:
    """Where each case is, and its keys. Those above the first case serve all."""
    try:
        shared = _normalize_keys(tomllib.loads(read_utf8(file)), str(file))
    except (OSError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"Cannot read the suite {file}: {brief(error)}.") from error
    version = shared.pop("format", 1)
    _Suite.parse({"format": int(version) if str(version).isdecimal() else version}, file)
    tables = shared.pop("case" if "case" in shared else "cases", None)
    if isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values()):  # [case.NAME]
        tables = [{"name": name, **table} for name, table in tables.items()]
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{file} has no cases. {_EXAMPLE}")
    _check_keys(shared, str(file))
    found = []
    for number, table in enumerate(tables, 1):
        own = {**shared, **_normalize_keys(table, where := f"{file}, case {number}")}
        _check_keys(own, where)
        if isinstance(model := own.get("model"), str):
            own.setdefault("name", _parts(model)[-1])
        found.append(
            (where, {key: _resolve_path(file, value) if key in _PATHS else value for key, value in own.items()})
        )
    return found


def _normalize_keys(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    normalized = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(normalized) < len(table):
        raise InputError(f"{where} has one key in two spellings. Keep one.")
    return normalized


def _check_keys(table: Mapping[str, Any], where: str) -> None:
    if unknown := [key for key in table if key not in _KEYS]:
        raise InputError(f"{where} has the unknown key {unknown[0]!r}. Choose from: {', '.join(_KEYS)}.")


def _resolve_path(suite: Path, value: object) -> object:
    if not isinstance(value, str) or value in ("", "random") or value.startswith(hub.SCHEME):
        return value
    return str(suite.parent / os.path.expanduser(value))  # noqa: PTH111 (that raises for ~word)


def _make_cases(keys: Mapping[str, Any], where: str, overruled: list[str]) -> list[Case]:
    if "model" not in keys:
        raise InputError(f'{where} has no model. Add model = "model.onnx".')
    own = {key: value for key, value in keys.items() if key not in _DATA_OPTIONS}
    own |= {"data_options": {key: keys[key] for key in _DATA_OPTIONS if key in keys}, "overruled": overruled}
    batches = batch if isinstance(batch := own.get("batch"), list) and batch else [batch]
    try:
        return [Case.model_validate({**own, "batch": batch}) for batch in batches]
    except ValidationError as error:
        first = error.errors()[0]
        key = first["loc"][first["loc"][0] == "data_options"]
        problem = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(
            f"{where}: {key} cannot be {brief(ValueError(repr(first['input'])), 80)}. {problem}."
        ) from None

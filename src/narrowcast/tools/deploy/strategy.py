"""The strategy file."""

from __future__ import annotations

import difflib
import hashlib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, ValidationError

from narrowcast.data.readers.reading import read_utf8
from narrowcast.errors import InputError, brief, require_one_of
from narrowcast.tools.deploy import ipu_config
from narrowcast.tools.deploy.patterns import PATTERNS

MOST_DEVICES = 1024
_MOST_ROWS = 2**20
_LARGEST_BYTES = 2**20

_Count = Annotated[int, Field(ge=1, le=MOST_DEVICES)]
_Rows = Annotated[int, Field(ge=1, le=_MOST_ROWS)]
_Numbers = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
_Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
_COUNT, _ROWS, _SWITCH = f"a whole number from 1 to {MOST_DEVICES}", "a whole number from 1 to 2²⁰", "true or false"


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class CustomOp(_Strict):
    op: _Text
    """Its type in the model."""
    name: _Text
    domain: str
    version: Annotated[int, Field(ge=1, lt=2**31)]


def _as_table(given: object) -> object:
    """An op may also be written as Paddle writes it."""
    fields = CustomOp.model_fields
    return dict(zip(fields, given, strict=True)) if isinstance(given, list) and len(given) == len(fields) else given


def _whole_size(given: object) -> object:
    """pydantic would read a size from the start of the text, and drop the rest: "1,024 MiB" as 1 byte."""
    if isinstance(given, str) and not re.fullmatch(r"[0-9]+|[0-9]*\.?[0-9]+ *[A-Za-z]+", given := given.strip()):
        raise ValueError("not one number and its unit")
    return given


class Strategy(_Strict):
    """Each description finishes the sentence "Give ..."."""

    format: Literal[1] = Field(1, description="1, or upgrade narrowcast")
    devices: _Count | _Numbers | Annotated[list[_Numbers], Field(min_length=1)] | None = Field(
        None, description="their number, a list of cores or GPUs such as [0, 1], or each one's cores: [[0, 1], [2, 3]]"
    )
    cores_per_device: _Count | None = Field(None, description=_COUNT)
    num_devices: _Count = Field(1, description=_COUNT)
    replicas: _Count = Field(1, description=_COUNT)
    micro_batch_size: _Rows | None = Field(None, description=_ROWS)
    pipelining: bool = Field(False, description=_SWITCH)
    batches_per_step: _Rows | None = Field(None, description=_ROWS)
    precision: _Text | None = Field(None, description='a type as for --dt, such as "f16" or "int8"')
    half_partials: bool = Field(False, description=_SWITCH)
    device_memory: Annotated[ByteSize, Field(gt=0), BeforeValidator(_whole_size)] | None = Field(
        None, description='a number of bytes, or a size such as "512 MiB" or "1.5 GB", with no comma'
    )
    available_memory_proportion: Annotated[float, Field(gt=0, le=1)] = Field(1.0, description="a share in (0, 1]")
    queued: bool = Field(False, description=_SWITCH)
    custom_ops: list[Annotated[CustomOp, BeforeValidator(_as_table)]] = Field(
        [], description="a list that has an op, a name, a domain and a version for each"
    )
    op_library: _Text | list[_Text] = Field([], description="a path, or a list of them")
    patterns: dict[str, bool] = Field({}, description="names, each with true or false")
    cache_dir: _Text | None = Field(None, description="a folder's path")

    @property
    def devices_needed(self) -> int:
        return self.num_devices * self.replicas

    @property
    def in_flight(self) -> int:
        """In one replica. By default a micro-batch waits at each stage, so that none is idle between two."""
        return (self.batches_per_step or 2 * self.num_devices) if self.pipelining else 1

    @property
    def libraries(self) -> list[str]:
        return [self.op_library] if isinstance(self.op_library, str) else self.op_library

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json(exclude={"cache_dir"}).encode()).hexdigest()


def read_strategy(file: Path) -> tuple[Strategy, list[str]]:
    """TOML or Paddle's IPU config, and warnings about settings that can have no effect. Paths come back absolute."""
    if not file.exists() or file.is_dir() or file.stat().st_size > _LARGEST_BYTES:
        raise InputError(f"The strategy {file} is not a file of at most 1 MiB. Give a TOML file, or an IPU config.")
    text = read_utf8(file)
    is_ipu = bool(re.search(r"""^[ \t,"']*ipu_\w+(?![\w"']*[ \t]*=)""", text, re.IGNORECASE | re.MULTILINE))
    try:
        given = ipu_config.parse(text, file) if is_ipu else tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{file} is not TOML: {brief(error)}. Write one `key = value` a line.") from error
    spelled = {ours: theirs for theirs, ours in ipu_config.KEYS.items()} if is_ipu else {}
    strategy = _validate(given, file, spelled)
    _check(strategy, file, spelled)
    unknown = [name for name in strategy.patterns if name not in PATTERNS]
    for name in () if is_ipu else unknown:
        require_one_of("pattern", name, PATTERNS)
    warnings = [f"narrowcast has no pattern {name!r}, so that switch has no effect." for name in unknown]

    def beside(path: str) -> str:
        return str(file.absolute().parent / os.path.expanduser(path))  # noqa: PTH111 (that raises for ~word)

    resolved = {
        "patterns": {name: on for name, on in strategy.patterns.items() if name in PATTERNS},
        "op_library": list(map(beside, strategy.libraries)),
        "cache_dir": strategy.cache_dir and beside(strategy.cache_dir),
    }
    return strategy.model_copy(update=resolved), [*warnings, *_idle_settings(strategy)]


def _validate(given: Mapping[str, Any], file: Path, spelled: Mapping[str, str]) -> Strategy:
    try:
        return Strategy.model_validate(given)
    except ValidationError as error:
        key, known = str(error.errors()[0]["loc"][0]), Strategy.model_fields
        if key not in known:
            close = difflib.get_close_matches(ipu_config.KEYS.get(key, key.lower()), known, 1)
            fix = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."
            raise InputError(f"{file} has the unknown key {key[:60]!r}. {fix}") from error
        raise InputError(
            f"{file} sets {spelled.get(key, key)} to {given[key]!r:.80}. Give {known[key].description}."
        ) from error


def _check(strategy: Strategy, file: Path, spelled: Mapping[str, str]) -> None:
    steps, stages, replicas = (spelled.get(key, key) for key in ("batches_per_step", "num_devices", "replicas"))
    if strategy.pipelining and strategy.in_flight < strategy.num_devices:
        raise InputError(
            f"In {file}, {steps} ({strategy.batches_per_step}) is below {stages} ({strategy.num_devices}), so the "
            f"pipeline could never be full. Make it at least {strategy.num_devices}."
        )
    if strategy.devices_needed > MOST_DEVICES:
        raise InputError(f"In {file}, {stages} x {replicas} is over {MOST_DEVICES}, which is the limit. Ask for fewer.")
    ops = [custom.op for custom in strategy.custom_ops]
    if len(set(ops)) < len(ops):
        raise InputError(f"{file} maps the op {max(ops, key=ops.count)!r} twice. Keep one.")


def _idle_settings(strategy: Strategy) -> list[str]:
    warnings = []
    if not strategy.pipelining and (strategy.batches_per_step or 1) > 1:
        warnings.append("batches_per_step has no effect without pipelining.")
    if strategy.pipelining and strategy.num_devices == 1:
        warnings.append("pipelining has no effect on one stage. Set num_devices.")
    overlaps = strategy.replicas > 1 or (strategy.pipelining and strategy.num_devices > 1)
    if overlaps and not strategy.micro_batch_size:
        warnings.append("Without micro_batch_size a call is not split, so only separate calls run at the same time.")
    return warnings

"""What every stored file has: a schema, a format version of its own, and the steps that upgrade older versions."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from narrowcast.errors import InputError, brief

Json = dict[str, Any]


class Stored(BaseModel):
    FIX: ClassVar[str]
    """What to do about a file that cannot be read."""
    UPGRADES: ClassVar[Mapping[int, Callable[[Json], Json]]] = {}
    """From each earlier version to the next. Nothing else knows of old files."""

    format: int
    """A subclass gives its current version as the default."""

    @classmethod
    def upgrade(cls, stored: object, file: Path) -> Json:
        if not isinstance(stored, dict) or not isinstance(version := stored.get("format"), int):
            raise InputError(f"{file} has no format version. {cls.FIX}")
        current = cls.model_fields["format"].default
        if version != current and version not in cls.UPGRADES:
            raise InputError(f"{file} is in format {version}, and this release reads {current}. Upgrade narrowcast.")
        try:
            return reduce(lambda old, step: cls.UPGRADES[step](old), range(version, current), stored) | {
                "format": current
            }
        except (TypeError, AttributeError, LookupError) as error:
            raise InputError(f"{file} is damaged ({brief(error)}). {cls.FIX}") from error

    @classmethod
    def parse(cls, stored: object, file: Path) -> Self:
        try:
            return cls.model_validate(cls.upgrade(stored, file))
        except ValidationError as error:
            raise InputError(cls.explain(error.errors()[0], file)) from None

    @classmethod
    def explain(cls, error: Mapping[str, Any], file: Path) -> str:
        place = f" at {'.'.join(map(str, error['loc']))}" if error["loc"] else ""
        return f"{file} is damaged{place}: {error['msg'].removeprefix('Value error, ')}. {cls.FIX}"

    def to_text(self) -> str:
        return json_text(self.model_dump())


def json_text(content: Json) -> str:
    return json.dumps(content, indent=1, allow_nan=False) + "\n"

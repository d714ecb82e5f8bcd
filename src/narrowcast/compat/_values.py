"""Checks on the loosely typed values that old configs hold."""

from __future__ import annotations

from numbers import Integral
from typing import Any, TypeVar, cast

from narrowcast.errors import InputError

Config = TypeVar("Config")


def as_list(given: Any) -> list[Any]:
    """The old interface takes one value or a list of them nearly everywhere."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def require_kind(what: str, given: object, kind: type) -> None:
    if not isinstance(given, kind):
        raise InputError(f"{what} is of the type {type(given).__name__}. Give one of the type {kind.__name__}.")


def require_whole(what: str, given: object, least: int) -> None:
    if not (isinstance(given, Integral) and int(given) >= least):
        raise InputError(f"{what} cannot be {given!r}. Give a whole number of {least} or more.")


def check_config(kind: type[Config], conf: Config | None, alias: Config | None = None) -> Config:
    """`alias` is the argument `config`."""
    if conf is not None and alias is not None:
        raise InputError("Both conf and config were given, and they are one argument. Leave one out.")
    given: Any = alias if conf is None else conf
    require_kind("conf", given, kind)
    given.__post_init__()
    return cast(Config, given)

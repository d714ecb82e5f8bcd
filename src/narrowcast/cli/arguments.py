"""Flags whose values have a grammar."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated

from typer import Option

from narrowcast.errors import InputError

KeepF32 = Annotated[
    list[str] | None, Option("--keep-f32", metavar="PATTERN", help="Leave these nodes or tensors in f32; repeatable.")
]
Pin = Annotated[
    list[str] | None,
    Option("--pin", metavar="PATTERN:FORMAT", help="Give these nodes or tensors a format; repeatable."),
]
State = Annotated[
    list[str] | None,
    Option(
        "--state",
        metavar="IN=OUT",
        help="An output that is fed back as an input in the next call, where their names do not show it. "
        "IN=none if it is not.",
    ),
]


def pins(given: Iterable[str] | None) -> dict[str, str]:
    """A pattern may hold colons, so the last one ends it."""
    found: dict[str, str] = {}
    for text in given or ():
        pattern, _, format = text.rpartition(":")
        if not pattern or not format:
            raise InputError(f"--pin {text} has no pattern or no format. Write --pin PATTERN:FORMAT.")
        if found.setdefault(pattern, format) != format:
            raise InputError(f"--pin gives {pattern!r} two formats. Keep one.")
    return found


def pairs(flag: str, given: Iterable[str] | None) -> dict[str, str]:
    """For values that are keywords, in any case."""
    return {name: value.lower() for name, value in named(flag, given).items()}


def named(flag: str, given: Iterable[str] | None) -> dict[str, str]:
    found = {}
    for text in given or ():
        name, _, value = text.rpartition("=")
        if not name or not value:
            raise InputError(f"{flag} {text} has no name or no value. Write {flag} NAME=VALUE.")
        found[name.strip()] = value.strip()
    return found


def shapes(flag: str, given: Iterable[str] | None) -> dict[str, list[int]]:
    from narrowcast.data.serving import parse_shape

    found = {}
    for name, text in pairs(flag, given).items():
        try:
            found[name] = parse_shape(text)
        except ValueError:
            raise InputError(f"{flag} {name}={text} is not a shape. Write one such as {name}=1x128.") from None
    return found

"""Flags whose values have a grammar."""

from __future__ import annotations

from collections.abc import Iterable

from narrowcast.errors import InputError


def parse_pins(given: Iterable[str] | None) -> dict[str, str]:
    """A pattern may hold colons, so the last one ends it."""
    found: dict[str, str] = {}
    for text in given or ():
        pattern, _, format = text.rpartition(":")
        if not pattern or not format:
            raise InputError(f"--pin {text} has no pattern or no format. Write --pin PATTERN:FORMAT.")
        if found.setdefault(pattern, format) != format:
            raise InputError(f"--pin gives {pattern!r} two formats. Keep one.")
    return found


def parse_keywords(flag: str, given: Iterable[str] | None) -> dict[str, str]:
    """For values that are keywords, in any case."""
    return {name: value.lower() for name, value in parse_named(flag, given).items()}


def parse_named(flag: str, given: Iterable[str] | None) -> dict[str, str]:
    found = {}
    for text in given or ():
        name, _, value = text.rpartition("=")
        if not name or not value:
            raise InputError(f"{flag} {text} has no name or no value. Write {flag} NAME=VALUE.")
        found[name.strip()] = value.strip()
    return found


def parse_input_dims(given: Iterable[str] | None) -> dict[str, list[int]]:
    from narrowcast.data.serving import parse_shape

    found = {}
    for name, text in parse_keywords("--input-dim", given).items():
        try:
            found[name] = parse_shape(text)
        except ValueError:
            raise InputError(f"--input-dim {name}={text} is not a shape. Write one such as {name}=1x128.") from None
    return found

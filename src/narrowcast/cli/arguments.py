"""Flags whose values have a grammar."""

from __future__ import annotations

import re
from collections.abc import Iterable

from narrowcast.errors import InputError


def pairs(flag: str, given: Iterable[str] | None) -> dict[str, str]:
    found = {}
    for text in given or ():
        name, _, value = text.rpartition("=")
        if not name or not value:
            raise InputError(f"{flag} {text} has no name or no value. Write {flag} NAME=VALUE.")
        found[name.strip()] = value.strip().lower()
    return found


def shapes(flag: str, given: Iterable[str] | None) -> dict[str, list[int]]:
    found = {}
    for name, text in pairs(flag, given).items():
        if not re.fullmatch(r"\d+(\s*[x,]\s*\d+)*", text):
            raise InputError(f"{flag} {name}={text} is not a shape. Write one such as {name}=1x128.")
        found[name] = [int(size) for size in re.findall(r"\d+", text)]
    return found

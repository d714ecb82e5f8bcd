"""The grammar of `--dt`, for every command that takes it."""

from __future__ import annotations

from collections.abc import Iterable

from narrowcast.errors import InputError

Types = str | tuple[tuple[str, str], ...]
"""One type for the whole graph, or a name and a type for each tensor. The command says what they may be."""


def split_types(text: str) -> Types:
    """`TYPE`, or `NAME:TYPE+NAME:TYPE`. A name may hold colons."""
    parts = text.split("+")
    require_one_style(filter(None, parts))
    if len(parts) == 1 and ":" not in text:
        return text
    pairs = tuple((name, kind) for name, _, kind in (part.rpartition(":") for part in parts))
    for part, (name, _) in zip(parts, pairs, strict=True):
        if not name:
            raise InputError(
                f"--dt {text} has {part!r}, which names no tensor. "
                "Give either one type for the whole graph, or NAME:TYPE+NAME:TYPE."
            )
    return pairs


def require_one_style(values: Iterable[str]) -> None:
    styles = {":" in value: value for value in values}
    if len(styles) > 1:
        raise InputError(
            f"--dt is specified twice with different styles: {styles[False]!r} is for the whole graph, and "
            f"{styles[True]!r} for single tensors. Keep to one style."
        )

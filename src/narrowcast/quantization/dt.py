"""The grammar of `--dt`, for every command that takes it."""

from __future__ import annotations

from collections.abc import Iterable

from narrowcast.errors import InputError
from narrowcast.formats.format import Format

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


def parse_types(text: str) -> Format | dict[str, Format]:
    """The value of `--dt`: one format for the whole graph, or `NAME:FORMAT+NAME:FORMAT`. A name may hold colons."""
    if not isinstance(text, str):
        raise InputError(f"The type is a {type(text).__name__}. Give text, such as 'bf16' or 'NAME:int8+NAME:f32'.")
    if isinstance(types := split_types(text), str):
        return Format.parse(types)
    named: dict[str, Format] = {}
    for name, format in types:
        if named.setdefault(name, Format.parse(format)) != Format.parse(format):
            raise InputError(f"--dt {text} gives {name!r} two types. Keep one.")
    return named

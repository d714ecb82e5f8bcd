"""The flags that rewrite a case, and the grammar of their values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from narrowcast.errors import InputError, require_one_of
from narrowcast.formats.format import Format
from narrowcast.quantization.dt import split_types
from narrowcast.tools.onednn.case import Shape
from narrowcast.tools.onednn.dtypes import NUMPY
from narrowcast.tools.onednn.kinds import FPMATH_MODES, KINDS, PROPERTIES, is_gradient

Value = TypeVar("Value")
UNCHANGED = "undef"
_NUMBERS = re.compile(r"[0-9]{1,18}(x[0-9]{1,18})*")


@dataclass(frozen=True)
class Layout:
    shape: Shape | None
    tag: str = ""


@dataclass(frozen=True)
class Rewrites:
    """One alternative of each flag. The fields are the flags' names."""

    in_shapes: Mapping[int, Layout] = field(default_factory=dict)
    op_attrs: Mapping[int, Mapping[str, str]] = field(default_factory=dict)
    expected_n_partitions: int = 1
    attr_fpmath: str | None = None
    op_kind: Mapping[int, str] = field(default_factory=dict)
    dt: str | Mapping[int, str] = UNCHANGED
    tensor_property: Mapping[int, str] = field(default_factory=dict)
    mb: int = 0


def _by_id(pairs: Iterable[tuple[str, str]], parse: Callable[[str], Value]) -> dict[int, Value]:
    found = {}
    for name, value in pairs:
        if not (digits := re.match(r"[0-9]{1,20}", name)) or not value:
            raise InputError(f"{name + ':' + value if value else name!r} is not ID:VALUE, with a number for ID.")
        if int(digits[0]) in found:
            raise InputError(f"The id {int(digits[0])} is given twice. Keep one.")
        found[int(digits[0])] = parse(value)
    return found


def _each(parse: Callable[[str], Value]) -> Callable[[str], dict[int, Value]]:
    return lambda text: _by_id((part.partition(":")[::2] for part in text.split("+") if text), parse)


def _layout(text: str) -> Layout:
    shape, star, order = ("", "*", text) if text.isalpha() and "x" not in text else text.partition("*")
    is_tag = bool(order) and sorted(order) == [chr(ord("a") + axis) for axis in range(len(order))]
    if not (shape in ("", "-") or _NUMBERS.fullmatch(shape)):
        raise InputError(f"{shape!r} is not a shape. Write one such as 2x3x4, or - for a scalar.")
    if star and not (is_tag or _NUMBERS.fullmatch(order)):
        raise InputError(f"{order!r} is not a layout. Write a tag such as abdc, or strides such as 12x4x1.")
    sizes = () if shape == "-" else tuple(map(int, shape.split("x"))) if shape else None
    return Layout(sizes, order if is_tag else "")


def _attributes(text: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, _, value in (part.partition(":") for part in text.split("*")):
        if not name or not value:
            raise InputError(f"The attribute {name!r} has no name or no value. Write ID:NAME:VALUE*NAME:VALUE.")
        if found.setdefault(name, value) != value:
            raise InputError(f"The attribute {name} is given two values. Keep one.")
    return found


def _kind(text: str) -> str:
    if not is_gradient(text):
        require_one_of("op kind", text, (UNCHANGED, *KINDS))
    return text


def _dtype(text: str) -> str:
    """`convert`'s spellings, such as int8, are taken too."""
    for name in NUMPY:
        with suppress(InputError):
            if Format.parse(text) == Format.parse(name):
                return name
    require_one_of("type", text.lower(), (UNCHANGED, *NUMPY))
    return text.lower()


def _types(text: str) -> str | dict[int, str]:
    types = split_types(text)
    return _dtype(types) if isinstance(types, str) else _by_id(types, _dtype)


def _property(text: str) -> str:
    require_one_of("property", text, PROPERTIES)
    return text


def _fpmath(text: str) -> str:
    mode, colon, to_integers = text.lower().partition(":")
    require_one_of("fpmath mode", mode, FPMATH_MODES)
    if colon:
        require_one_of("setting for integers", to_integers, ("true", "false", "1", "0"))
    return mode


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InputError(f"{text!r} is not a count. Write a whole number, 0 or more.")
    return int(text)


PARSERS: dict[str, Callable[[str], Any]] = {
    "--in-shapes": _each(_layout),
    "--op-attrs": _each(_attributes),
    "--expected-n-partitions": _count,
    "--attr-fpmath": _fpmath,
    "--op-kind": _each(_kind),
    "--dt": _types,
    "--tensor-property": _each(_property),
    "--mb": _count,
}
"""For one alternative of each flag. Where flags multiply, the last here changes fastest."""

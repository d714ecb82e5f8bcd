"""A number format as a frozen value, and its spelling as text."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

from narrowcast.errors import InputError

_FLOAT_BITS = {"f32": 32, "f16": 16, "bf16": 16, "fp8_e4m3": 8, "fp8_e5m2": 8}
_ALIASES = {
    "fp32": "f32", "float32": "f32", "fp16": "f16", "float16": "f16", "bfloat16": "bf16",
    "f8_e4m3": "fp8_e4m3", "f8_e5m2": "fp8_e5m2",
    "s4": "int4", "u4": "uint4", "s8": "int8", "u8": "uint8", "s16": "int16", "u16": "uint16", "s32": "int32",
}  # fmt: skip
_INTEGER = re.compile(r"u?int(4|8|16|32)")
_GENERIC_FLOAT = re.compile(r"e([1-8])m(\d|1\d|2[0-3])")


@dataclass(frozen=True)
class Format:
    element: str
    granularity: Literal["tensor", "channel"] | int = "tensor"
    """What shares one scale. A number is a group size."""
    symmetric: bool = True
    used_bits: int | None = None
    """Set when values keep to fewer bits than the element has."""
    dynamic: bool = False
    """The scale is computed on every call, not calibrated."""

    @classmethod
    def parse(cls, text: str) -> Format:
        """`ELEMENT[/MODIFIER]...`, as in `bf16`, `int8/channel/7bit` or `int4/g32`."""
        element, *modifiers = text.strip().lower().split("/")
        element = _ALIASES.get(element, element)
        if not (element in _FLOAT_BITS or _INTEGER.fullmatch(element) or _GENERIC_FLOAT.fullmatch(element)):
            raise InputError(f"Unknown number format {text!r}. Write one such as f32, bf16, int8, int4/g32 or e5m6.")
        result = cls(element, symmetric=not element.startswith("u"))
        for modifier in modifiers:
            result = result._modified(modifier, text)
        return result

    def _modified(self, modifier: str, text: str) -> Format:
        if modifier in ("tensor", "channel"):
            return replace(self, granularity="tensor" if modifier == "tensor" else "channel")
        if modifier in ("sym", "asym"):
            return replace(self, symmetric=modifier == "sym")
        if modifier == "dynamic":
            return replace(self, dynamic=True)
        if group := re.fullmatch(r"g([1-9]\d*)", modifier):
            return replace(self, granularity=int(group[1]))
        if (used := re.fullmatch(r"(\d+)bit", modifier)) and self.is_integer and 2 <= int(used[1]) < self.bits:
            return replace(self, used_bits=int(used[1]))
        raise InputError(
            f"Number format {text!r} cannot take {modifier!r}. "
            "Use tensor, channel, gN, sym, asym, dynamic, or Nbit below an integer's own width."
        )

    def __str__(self) -> str:
        parts = [self.element]
        if self.granularity != "tensor":
            parts.append("channel" if self.granularity == "channel" else f"g{self.granularity}")
        if self.symmetric == self.element.startswith("u"):
            parts.append("sym" if self.symmetric else "asym")
        if self.used_bits:
            parts.append(f"{self.used_bits}bit")
        if self.dynamic:
            parts.append("dynamic")
        return "/".join(parts)

    @property
    def is_integer(self) -> bool:
        return "int" in self.element

    @property
    def bits(self) -> int:
        if generic := _GENERIC_FLOAT.fullmatch(self.element):
            return 1 + int(generic[1]) + int(generic[2])
        return int(self.element.rpartition("t")[2]) if self.is_integer else _FLOAT_BITS[self.element]

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest code of an integer format."""
        bits = self.used_bits or self.bits
        if self.element.startswith("u"):
            return 0, 2**bits - 1
        top = 2 ** (bits - 1) - 1
        return (-top if self.symmetric else -top - 1), top


F32 = Format.parse("f32")
BF16 = Format.parse("bf16")
UINT8 = Format.parse("uint8")
DYNAMIC_UINT8 = Format.parse("uint8/dynamic")
INT8_WEIGHTS = Format.parse("int8/channel")
# Without VNNI, x86 kernels add each pair of u8 x s8 products in int16. 2 * 255 * 63 fits; 2 * 255 * 127 does not.
INT7_WEIGHTS = Format.parse("int8/channel/7bit")

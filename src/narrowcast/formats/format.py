"""A number format as a frozen value, and its spelling as text."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

from narrowcast.errors import InputError
from narrowcast.formats.floats import FloatType, Rounding

# Any other eXmY follows IEEE 754.
_FLOATS = {
    "f32": FloatType(8, 23), "tf32": FloatType(8, 10), "bf16": FloatType(8, 7), "f16": FloatType(5, 10),
    "fp8_e4m3": FloatType(4, 3, "fn"), "fp8_e5m2": FloatType(5, 2),
    "e4m3": FloatType(4, 3, "fn"), "e4m3fnuz": FloatType(4, 3, "fnuz"), "e5m2fnuz": FloatType(5, 2, "fnuz"),
    "e2m3": FloatType(2, 3, "none"), "e3m2": FloatType(3, 2, "none"), "e2m1": FloatType(2, 1, "none"),
    "mxfp8": FloatType(4, 3, "fn"), "mxfp8_e5m2": FloatType(5, 2), "mxfp4": FloatType(2, 1, "none"),
}  # fmt: skip
_ALIASES = {
    "fp32": "f32", "float32": "f32", "fp16": "f16", "float16": "f16", "bfloat16": "bf16",
    "e8m23": "f32", "e8m10": "tf32", "e8m7": "bf16", "e5m10": "f16",
    "f8_e4m3": "fp8_e4m3", "f8_e5m2": "fp8_e5m2", "e4m3fn": "e4m3",
    "fp8_e4m3fnuz": "e4m3fnuz", "fp8_e5m2fnuz": "e5m2fnuz",
    "fp6_e2m3": "e2m3", "fp6_e3m2": "e3m2", "fp4_e2m1": "e2m1", "f4_e2m1": "e2m1",
    "mxfp8_e4m3": "mxfp8", "mxfp4_e2m1": "mxfp4",
    "s4": "int4", "u4": "uint4", "s8": "int8", "u8": "uint8", "s16": "int16", "u16": "uint16", "s32": "int32",
}  # fmt: skip
_INTEGER = re.compile(r"u?int(4|8|16|32)")
_GENERIC_FLOAT = re.compile(r"e([2-8])m([1-9]|1\d|2[0-3])")
_MX_BLOCK = 32


@dataclass(frozen=True)
class Format:
    element: str
    granularity: Literal["tensor", "channel"] | int = "tensor"
    """What shares one scale. A number is a group size, and 0, written `gall`, makes one group of a channel."""
    symmetric: bool = True
    used_bits: int | None = None
    """Set when values keep to fewer bits than the element has."""
    dynamic: bool = False
    """The scale is computed on every call, not calibrated."""
    rounding: Rounding = "nearest"
    seed: int = 0
    saturate: bool = False
    paired: bool = False
    """Neighbouring weights keep to the bound of `pairs.py`."""

    @classmethod
    def parse(cls, text: str) -> Format:
        """`ELEMENT[/MODIFIER]...`, as in `bf16`, `int8/channel/7bit`, `int4/g32` or `e5m6/rtz/sat`."""
        element, *modifiers = text.strip().lower().split("/")
        element = _ALIASES.get(element, element)
        if not (element in _FLOATS or _INTEGER.fullmatch(element) or _GENERIC_FLOAT.fullmatch(element)):
            raise InputError(
                f"Unknown number format {text!r}. Write one such as f32, bf16, int8, int4/g32, "
                "or eXmY with 2 to 8 exponent bits and 1 to 23 mantissa bits."
            )
        result = cls(element, symmetric=not element.startswith("u"))
        if result.is_mx:
            if modifiers not in ([], ["dynamic"]):
                raise InputError(f"Number format {text!r} has blocks of 32. Write {element} or {element}/dynamic.")
            result = replace(result, granularity=_MX_BLOCK)
        for modifier in modifiers:
            result = result._modify(modifier, text)
        return result

    def _modify(self, modifier: str, text: str) -> Format:
        if modifier in ("tensor", "channel"):
            return replace(self, granularity="tensor" if modifier == "tensor" else "channel")
        if modifier in ("sym", "asym"):
            return replace(self, symmetric=modifier == "sym")
        if modifier == "dynamic":
            return replace(self, dynamic=True)
        if group := re.fullmatch(r"g(?:([1-9]\d{0,8})|all)", modifier):
            return replace(self, granularity=int(group[1] or 0))
        if (used := re.fullmatch(r"(\d+)bit", modifier)) and self.is_integer and 2 <= int(used[1]) < self.bits:
            return replace(self, used_bits=int(used[1]))
        if modifier == "pairs" and self.element == "int8":
            return replace(self, paired=True)
        if modifier == "sat" and not self.is_integer:
            return replace(self, saturate=True)
        if modifier in ("rne", "rtz") and not self.is_integer:
            return replace(self, rounding="nearest" if modifier == "rne" else "zero", seed=0)
        if (stochastic := re.fullmatch(r"sr(\d{0,9})", modifier)) and not self.is_integer:
            return replace(self, rounding="stochastic", seed=int(stochastic[1] or 0))
        raise InputError(
            f"Number format {text!r} cannot take {modifier!r}. Use tensor, channel, gN, gall, sym, asym or dynamic; "
            "for an integer, Nbit below its own width; for int8, pairs; for a float, rne, rtz, srSEED or sat."
        )

    def __str__(self) -> str:
        parts = [self.element]
        if self.granularity != "tensor" and not self.is_mx:
            parts.append("channel" if self.granularity == "channel" else f"g{self.granularity or 'all'}")
        if self.symmetric == self.element.startswith("u"):
            parts.append("sym" if self.symmetric else "asym")
        if self.used_bits:
            parts.append(f"{self.used_bits}bit")
        if self.paired:
            parts.append("pairs")
        if self.dynamic:
            parts.append("dynamic")
        if self.rounding != "nearest":
            parts.append("rtz" if self.rounding == "zero" else f"sr{self.seed}")
        if self.saturate:
            parts.append("sat")
        return "/".join(parts)

    @property
    def is_integer(self) -> bool:
        return "int" in self.element

    @property
    def is_mx(self) -> bool:
        """OCP's microscaling: floats in blocks of 32, each with a power of two for its scale."""
        return self.element.startswith("mx")

    @property
    def in_groups(self) -> bool:
        """Weights in such a format serve a layer whose input is in float."""
        return isinstance(self.granularity, int)

    def group_size(self, inputs: int) -> int:
        """Never odd: OpenVINO reads such a group's four-bit values wrongly, without a word."""
        assert isinstance(self.granularity, int)
        whole = inputs + inputs % 2
        return min(self.granularity or whole, whole)

    @property
    def is_byte_integer(self) -> bool:
        """What the runtimes' integer kernels take."""
        return self.is_integer and self.bits == 8 and not self.in_groups

    @property
    def is_scaled(self) -> bool:
        """It stores quantized values and a scale, as in Q/DQ. `fp8_e4m3` is scaled, and `e4m3` is the bare type."""
        has_scale = self.granularity != "tensor" or self.dynamic or not self.symmetric
        return has_scale or self.is_integer or self.element.startswith("fp8")

    @property
    def is_simulated(self) -> bool:
        """No runtime computes in it, so f32 values are rounded to it by ops in the graph."""
        return self.is_mx and self.dynamic if self.is_scaled else self not in (F32, F16, BF16)

    @property
    def float_type(self) -> FloatType:
        if (found := _FLOATS.get(self.element)) is None:
            generic = _GENERIC_FLOAT.fullmatch(self.element)
            assert generic, f"{self} is not a float"
            found = FloatType(int(generic[1]), int(generic[2]))
        return replace(found, rounding=self.rounding, seed=self.seed, saturate=self.saturate)

    @property
    def code_type(self) -> FloatType:
        """That of a scaled float's quantized values, which always saturate."""
        return replace(self.float_type, saturate=True)

    @property
    def bits(self) -> int:
        if self.is_integer:
            return int(self.element.rpartition("t")[2])
        return 1 + self.float_type.exponent_bits + self.float_type.mantissa_bits

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest quantized value."""
        if not self.is_integer:
            return -int(self.float_type.largest), int(self.float_type.largest)
        bits = self.used_bits or self.bits
        if self.element.startswith("u"):
            return 0, 2**bits - 1
        top = 2 ** (bits - 1) - 1
        return (-top if self.symmetric else -top - 1), top


F32 = Format.parse("f32")
F16 = Format.parse("f16")
BF16 = Format.parse("bf16")
INT8 = Format.parse("int8")
UINT8 = Format.parse("uint8")
DYNAMIC_UINT8 = Format.parse("uint8/dynamic")
INT8_WEIGHTS = Format.parse("int8/channel")
# Without VNNI, x86 kernels add each pair of u8 x s8 products in int16. 2 * 255 * 63 fits; 2 * 255 * 127 does not.
INT7_WEIGHTS = Format.parse("int8/channel/7bit")
PAIRED_WEIGHTS = Format.parse("int8/channel/pairs")

WIDE_INPUTS = (Format.parse("int16"), Format.parse("uint16"))

FP8_INPUTS = (Format.parse("fp8_e4m3"), Format.parse("fp8_e5m2"))

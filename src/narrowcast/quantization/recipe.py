"""Whole-model recipes: what a target offers the search to start from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from narrowcast.formats.format import F32, FP8_INPUTS, INT8_WEIGHTS, WIDE_INPUTS, Format
from narrowcast.quantization.plan import Form

Occasion = Literal["always", "few rows", "size", "request"]
"""When a search tries a recipe that was not asked for. One for few rows also serves the size objective."""

SCALES_APART = "scale_columns_apart"
"""A rewrite for int8 MatMuls with few rows, such as a decoder's."""
WIDE_GROUPS = Format.parse("int8/gall")
_FORMATS: dict[str, tuple[Format, Occasion]] = {
    "w4": (Format.parse("int4/g32"), "few rows"),
    "w8": (WIDE_GROUPS, "few rows"),
    # No CPU kernel multiplies in these, and only the first is smaller than w8.
    "mxfp4": (Format.parse("mxfp4"), "size"),
    "mxfp8": (Format.parse("mxfp8"), "request"),
    "fp8": (Format.parse("fp8_e4m3"), "request"),
    "int16": (Format.parse("int16"), "request"),
}
FAMILIES = ("qdq", "qoperator", "dynamic", *_FORMATS, "bf16", "f16", "f32")


def operands(format: Format) -> tuple[Format, Format] | None:
    """The formats of a layer's input and weights, if `format` names a pair that is not the host's own int8."""
    if format.is_mx:
        return format if format.dynamic else F32, replace(format, dynamic=False)
    if format.in_groups:
        plain = replace(Format.parse(format.element), granularity=format.granularity)
        usable = format == plain and format.is_integer and format.bits <= 8 and int(format.granularity) % 2 == 0
        return (F32, format) if usable else None
    if format in FP8_INPUTS:
        return format, replace(format, granularity="channel")
    return (format, INT8_WEIGHTS) if format in WIDE_INPUTS else None


def family_of(activations: Format, weights: Format) -> str | None:
    """That of the recipes which give a layer formats like these."""
    if weights.is_mx:
        return f"mxfp{weights.bits}"
    if weights.in_groups:
        return f"w{weights.bits}"
    return "int16" if activations in WIDE_INPUTS else "fp8" if weights.element.startswith("fp8") else None


@dataclass(frozen=True)
class Recipe:
    family: str
    """The name by which a user asks for it."""
    form: Form
    activations: Format | None = None
    """For the inputs of layers with weights. None quantizes nothing, and f32 quantizes the weights alone."""
    floats: Format = F32
    """What the runtime computes everything else in."""
    attention: bool = False
    """Attention's own two products are in int8 too."""
    rounds_last_conv: bool = True
    """A convolution's result is rounded even where no quantized layer reads it, as some integer kernels require."""
    gates: Literal["float", "integer", "fused"] = "float"
    """How SiLU and hard-swish are computed: by float ops, by integer ops, or inside the convolution's kernel."""
    lean: bool = False
    """An input is smoothed and centred only where that adds no op."""
    rewrites: tuple[str, ...] = ()
    options: tuple[tuple[str, str], ...] = ()
    note: str = ""
    attention_note: str = ""
    """What sets it apart only in a model that has attention."""
    recurrent: Format | None = None
    """For the input of a recurrent layer, if it is not `activations`."""
    no_kernel: tuple[str, ...] = ()
    """Layers with any of these traits would gain no speed, and stay in float."""
    expands_weights: bool = True
    """The runtime can run such a layer from int8 weights, so the size objective may still store them so."""
    weights: Format | None = None
    """None is int8, with as many bits as the host's kernels can sum."""
    occasion: Occasion = "always"
    floats_by_layer: bool = False
    """The file gives each layer its float type, so one can stay in f32. Otherwise a runtime's option sets them all."""
    one_weight_scale: bool = False
    """A layer's int8 weights share one scale, where otherwise each output channel has its own."""
    pairs: bool = False
    """MatMuls take eight-bit weights in the format `pairs`, where otherwise they would have seven bits."""
    ops: tuple[str, ...] | None = None
    """The only types of layer that it quantizes, on a device that does not take all."""
    row_scales: Literal["never", "heavy tails", "always"] = "never"
    """When a MatMul's input takes a scale for each row, in the place of a calibrated range."""

    convs_as_matmuls: bool = False
    """The convolutions that can give floats do so, on the kernel for MatMuls."""
    balanced: bool = False
    """Weights in groups take over half of their inputs' spread, for a kernel that rounds those inputs too."""

    def takes(self, op: str) -> bool:
        return self.ops is None or op in self.ops

    @property
    def is_dynamic(self) -> bool:
        return self.activations is not None and self.activations.dynamic

    @property
    def fallback(self) -> Format:
        """For a layer that is not to be quantized."""
        return F32 if self.floats_by_layer else self.floats

    def in_format(self, format: Format) -> Recipe:
        activations, weights = operands(format) or (self.activations, self.weights)
        return replace(self, activations=activations, weights=weights)

    def in_other_formats(self, usable: Callable[[Format], bool]) -> list[Recipe]:
        """This Q/DQ recipe's rewrites and options, with each format other than plain int8."""
        return [
            replace(self.in_format(format), family=family, occasion=occasion)
            for family, (format, occasion) in _FORMATS.items()
            if usable(format)
        ]

    def __str__(self) -> str:
        if self.activations is None or self.weights:
            return self.family
        note = self.note or self.attention_note
        return f"int8 {self.family}" + ("" if self.floats == F32 else f"+{self.floats}") + (note and f", {note}")

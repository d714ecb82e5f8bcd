"""What a user asks of some layers. Flags, `convert`'s types and Neural Compressor's configs all become Rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from narrowcast.errors import InputError
from narrowcast.formats.format import BF16, F32, INT8, INT8_WEIGHTS, UINT8, Format
from narrowcast.quantization.layer import Layer
from narrowcast.quantization.methods.settings import MethodSettings
from narrowcast.quantization.recipe import Recipe, family_of, operands


@dataclass(frozen=True)
class Rule:
    format: Format = F32
    pattern: str | None = None
    """For the names of nodes and tensors. A rule with one is a pin."""
    ops: frozenset[str] | None = None
    """The op types that it is limited to."""
    flag: str = "--pin"
    """How the user gave it or, if it has no pattern, the reason that the plan shows."""
    recipe: Recipe | None = None
    """What its layers follow in the place of the model's recipe."""

    def __str__(self) -> str:
        if self.pattern is None:
            return self.flag
        return f"{self.flag} {self.pattern}" + ("" if self.flag == "--keep-f32" else f":{self.format}")


@dataclass(frozen=True)
class FloatRequest:
    """Float types for every op that is not in a quantized layer."""

    whole: Format
    """For the ops that no pin claims."""
    lists: Callable[[str, str], bool] | None = None
    """Whether `whole` applies to a node of this name and op type. None if it applies to all."""
    convert_io: bool = False
    narrows: bool = True


@dataclass(frozen=True)
class Rules:
    """All that a user asks. A subclass adds rules that depend on the model."""

    pins: tuple[Rule, ...] = ()
    methods: MethodSettings = field(default_factory=MethodSettings)

    def __post_init__(self) -> None:
        for pin in self.pins:
            require_writable(pin.format, str(pin))

    def for_layers(self, layers: Sequence[Layer], recipe: Recipe) -> Mapping[str, Rule]:
        """The rule for each layer that has one. A pin outranks it."""
        return {}

    def floats(self, recipe: Recipe | None) -> FloatRequest | None:
        """None if the file is to give no op a float type."""
        return FloatRequest(recipe.floats) if recipe and recipe.floats_by_layer and recipe.floats != F32 else None

    def conflict(self, recipe: Recipe) -> str | None:
        """Why a search cannot use `recipe`. There the runtime's one precision for the model sets every float op's."""
        for pin in self.pins:
            inputs, weights = operands(pin.format) or (UINT8, INT8_WEIGHTS)
            if pin.format.is_simulated and pin.format.is_scaled:
                return f"{pin} is simulated, and only `narrowcast convert` can write it"
            if pin.format.is_scaled and not _serves(recipe, inputs, weights):
                family = family_of(inputs, weights)
                return f"{pin} needs " + (f"--recipe {family}" if family else "a static int8 recipe")
            if not pin.format.is_scaled and pin.format not in (recipe.floats, recipe.fallback):
                fix = "" if pin.format in (F32, BF16) else f"; `narrowcast convert` can write {pin.format}"
                return f"the runtime would override {pin}, as it runs every float op in {recipe.floats}{fix}"
        return None


def parse_pins(keep_f32: str | Iterable[str] | None, pins: Mapping[str, str] | None) -> tuple[Rule, ...]:
    if not isinstance(pins, Mapping | None):
        raise InputError(f"pins is a {type(pins).__name__}. Give a dict from patterns to formats.")
    kept = [keep_f32] if isinstance(keep_f32, str) else keep_f32 or ()
    given = [Rule(Format.parse(str(format)), str(pattern)) for pattern, format in (pins or {}).items()]
    return (*given, *(Rule(F32, str(pattern), flag="--keep-f32") for pattern in kept))


def _serves(recipe: Recipe, inputs: Format, weights: Format) -> bool:
    """Any recipe that quantizes can give a layer weights in groups. Inputs need a recipe of their own kind."""
    if recipe.activations is None or inputs == F32:
        return recipe.activations is not None
    return recipe.activations in (UINT8, INT8) if inputs == UINT8 else recipe.family == family_of(inputs, weights)


def require_writable(format: Format, written: str) -> None:
    """The one list of the formats that a user can ask for by name."""
    plain_int8 = format in (INT8, UINT8) or replace(format, used_bits=None, paired=False) == INT8_WEIGHTS
    if format.is_scaled and not plain_int8 and not operands(format):
        raise InputError(
            f"{written} asks for {format}, which cannot be written. Use a float such as bf16; int8, uint8, "
            "int8/channel, int8/channel/7bit, int8/channel/pairs, int16, uint16, fp8_e4m3 or fp8_e5m2; "
            "or, for weights alone, int4, uint4, int8 or uint8 with /gall or /gN for an even N, mxfp4 or mxfp8."
        )

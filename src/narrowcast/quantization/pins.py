"""The formats that a user gives to named ops and tensors, and the ops that those names stand for."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

from narrowcast.errors import InputError
from narrowcast.formats.format import BF16, F32, INT8, INT8_WEIGHTS, UINT8, Format
from narrowcast.quantization.dt import split_types
from narrowcast.quantization.layer import GRU, LSTM
from narrowcast.quantization.recipe import Recipe, family_of, operands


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


@dataclass(frozen=True)
class SourceOp:
    """A node of the user's model, before any pass."""

    name: str
    """Unique. It is made up for a node that has none, or that repeats another's."""
    given_name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: frozenset[str]
    """Those of its inputs and outputs that no feed can change."""
    renamed: tuple[tuple[str, str], ...] = ()
    """The user's name and the unique one, for each tensor whose name another branch uses too."""


@dataclass(frozen=True)
class Pin:
    pattern: str
    format: Format
    flag: str = "--pin"

    def __str__(self) -> str:
        return f"{self.flag} {self.pattern}" + ("" if self.flag == "--keep-f32" else f":{self.format}")


@dataclass(frozen=True)
class Claim:
    """A pin's hold on one op."""

    pin: Pin
    name: str
    """The node or tensor that the pin matched."""
    part: Literal["op", "input", "weight", "bias", "result"]
    rank: tuple[bool, int]
    """A full name outranks a pattern, and a later pattern an earlier one."""

    @property
    def format(self) -> Format:
        return self.pin.format

    @property
    def exact(self) -> bool:
        return self.rank[0]


Claims = Mapping[str, Sequence[Claim]]
"""By op. The last decides; those before it may spell out the formats of other operands."""


@dataclass(frozen=True)
class Pins:
    pins: tuple[Pin, ...] = ()

    @classmethod
    def parse(cls, keep_f32: str | Iterable[str] | None, pins: Mapping[str, str] | None) -> Pins:
        if not isinstance(pins, Mapping | None):
            raise InputError(f"pins is a {type(pins).__name__}. Give a dict from patterns to formats.")
        kept = [keep_f32] if isinstance(keep_f32, str) else keep_f32 or ()
        given = [Pin(str(pattern), Format.parse(str(format))) for pattern, format in (pins or {}).items()]
        return cls((*given, *(Pin(str(pattern), F32, "--keep-f32") for pattern in kept)))

    def __post_init__(self) -> None:
        for pin in self.pins:
            require_writable(pin.format, str(pin))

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

    def claims(self, ops: Sequence[SourceOp]) -> dict[str, list[Claim]]:
        """Every claim on each of the user's ops. Raises InputError for a pin that matches nothing."""
        matcher, found = _Matcher(ops), defaultdict(list)
        for place, pin in enumerate(self.pins):
            for op, claim in matcher.claims(pin, place):
                found[op.name].append(claim)
        return dict(found)


NO_PINS = Pins()


def _serves(recipe: Recipe, inputs: Format, weights: Format) -> bool:
    """Any recipe that lowers can give a layer weights in groups. Inputs need a recipe of their own kind."""
    if recipe.activations is None or inputs == F32:
        return recipe.activations is not None
    return recipe.activations in (UINT8, INT8) if inputs == UINT8 else recipe.family == family_of(inputs, weights)


def require_writable(format: Format, written: str) -> None:
    """The one list of the formats that a user can ask for by name."""
    plain_int8 = format in (INT8, UINT8) or replace(format, used_bits=None) == INT8_WEIGHTS
    if format.is_scaled and not plain_int8 and not operands(format):
        raise InputError(
            f"{written} asks for {format}, which cannot be written. Use a float such as bf16; int8, uint8, "
            "int8/channel, int8/channel/7bit, int16, uint16, fp8_e4m3 or fp8_e5m2; or, for weights alone, "
            "int4, uint4, int8 or uint8 with /gall or /gN for an even N, mxfp4 or mxfp8."
        )


def settled(op: str, claims: Iterable[Claim]) -> list[Claim]:
    """The claims that hold on an op, the deciding one last. Two full names that disagree are an error."""
    ranked = sorted(dict.fromkeys(claims), key=lambda claim: claim.rank)
    exact = [claim for claim in ranked if claim.exact]
    # A float op can take an f32 tensor through a cast, and leave the tensor as it is.
    binding = [claim for claim in exact if claim.format != F32 or claim.part != "input"]
    if binding and not binding[-1].format.is_scaled:
        exact = binding
    for claim in exact:
        last = exact[-1]
        both_int8 = all(c.format.is_scaled and not operands(c.format) for c in (claim, last))
        if claim.format != last.format and not both_int8:
            raise InputError(
                f"{claim.pin} and {last.pin} disagree: {op} computes in one format. Give both the same, or drop one."
            )
    return exact or ranked[-1:]


class _Matcher:
    def __init__(self, ops: Sequence[SourceOp]) -> None:
        self._nodes: dict[str, list[SourceOp]] = defaultdict(list)
        self._makers: dict[str, list[SourceOp]] = defaultdict(list)
        self._readers: dict[str, list[SourceOp]] = defaultdict(list)
        for op in ops:
            for table, names in (
                (self._nodes, (op.name, op.given_name)),
                (self._makers, op.outputs),
                (self._readers, op.inputs),
            ):
                for name in dict.fromkeys(filter(None, names)):
                    table[name].append(op)
        self._renamed: dict[str, set[str]] = defaultdict(set)
        for old, new in (pair for op in ops for pair in op.renamed):
            self._renamed[old].add(new)
        self._names = dict.fromkeys((*self._nodes, *self._makers, *self._readers))

    def claims(self, pin: Pin, place: int) -> Iterator[tuple[SourceOp, Claim]]:
        exact = pin.pattern in self._names
        names = [pin.pattern] if exact else [name for name in self._names if fnmatchcase(name, pin.pattern)]
        if not names:
            close = difflib.get_close_matches(pin.pattern, self._names, 3)
            hint = f"Did you mean {' or '.join(map(repr, close))}? " if close else ""
            raise InputError(
                f"{pin} matches no node or tensor of the model. {hint}`narrowcast inspect --names` lists them all."
            )
        names += sorted({new for name in names for new in self._renamed.get(name, ())}.difference(names))
        nodes = {op: name for name in names for op in self._nodes.get(name, ())}
        claim = Claim(pin, "", "op", (exact, place))
        for op, name in nodes.items():
            yield from self._on_op(op, replace(claim, name=name))
        for name in names:
            # Exporters name a result after its node, and a pattern for the node should not spread to the next.
            if not any(maker in nodes for maker in self._makers.get(name, ())):
                yield from self._on_tensor(name, replace(claim, name=name))

    def _on_op(self, op: SourceOp, claim: Claim) -> Iterator[tuple[SourceOp, Claim]]:
        yield op, claim
        for name in op.constants.intersection(op.outputs):  # it will be folded into the weights of its readers
            yield from self._on_tensor(name, claim)

    def _on_tensor(self, name: str, claim: Claim) -> Iterator[tuple[SourceOp, Claim]]:
        makers = [op for op in self._makers.get(name, ()) if name not in op.constants]
        if not claim.format.is_scaled:
            yield from ((op, replace(claim, part="result")) for op in makers)
        if makers and claim.format != F32 and not claim.format.is_scaled:
            return
        for op in self._readers.get(name, ()):
            weights = op.inputs[: 3 if op.op in (LSTM, GRU) else 2]
            constant: Literal["weight", "bias"] = "weight" if name in weights else "bias"
            yield from self._on_op(op, replace(claim, part=constant if name in op.constants else "input"))

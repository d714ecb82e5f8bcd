"""The ops that the names in a user's pins stand for."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

from narrowcast.errors import InputError
from narrowcast.formats.format import F32, Format
from narrowcast.quantization.layer import GRU, LSTM
from narrowcast.quantization.recipe import operands
from narrowcast.quantization.rules import Rule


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
class Claim:
    """A pin's hold on one op."""

    rule: Rule
    name: str
    """The node or tensor that the pin matched."""
    part: Literal["op", "input", "weight", "bias", "result"]
    rank: tuple[bool, int]
    """A full name outranks a pattern, and a later pattern an earlier one."""

    @property
    def format(self) -> Format:
        return self.rule.format

    @property
    def exact(self) -> bool:
        return self.rank[0]


Claims = Mapping[str, Sequence[Claim]]
"""By op. The last decides; those before it may spell out the formats of other operands."""


def match_pins(pins: Sequence[Rule], ops: Sequence[SourceOp]) -> dict[str, list[Claim]]:
    """Every claim on each of the user's ops. Raises InputError for a pin that matches nothing."""
    matcher, found = _Matcher(ops), defaultdict(list)
    for place, pin in enumerate(pins):
        for op, claim in matcher.claims(pin, place):
            found[op.name].append(claim)
    return dict(found)


def resolve_claims(op: str, claims: Iterable[Claim]) -> list[Claim]:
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
                f"{claim.rule} and {last.rule} disagree: {op} computes in one format. Give both the same, or drop one."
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

    def claims(self, pin: Rule, place: int) -> Iterator[tuple[SourceOp, Claim]]:
        assert pin.pattern is not None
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

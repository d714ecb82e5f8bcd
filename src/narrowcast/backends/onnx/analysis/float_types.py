"""Deciding which ops of a prepared graph compute in a narrow float, and which only store their weights in it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.hazards import (
    COUNTS,
    INDEXES,
    KEEP_HUGE,
    MASKED,
    POWERS,
    find_hazards,
    fits,
    mask_inputs,
)
from narrowcast.backends.onnx.analysis.indices import index_floats
from narrowcast.backends.onnx.analysis.operands import (
    MOVERS,
    SOURCES,
    TYPE_BLIND,
    WEIGHTED,
    find_narrowable,
    is_f32,
    is_weight,
)
from narrowcast.backends.onnx.editing import bodies, is_op, made_by
from narrowcast.backends.onnx.writers.floats import dtype_of
from narrowcast.errors import InputError
from narrowcast.formats.format import BF16, F16, F32, Format
from narrowcast.quantization.layer import BOUNDARY, COMPUTE, STORAGE, Site
from narrowcast.quantization.network import AbsMax
from narrowcast.quantization.pins import Claim, Claims
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.rules import FloatRequest

NO_GAIN = "it only passes on f32 values"
_CHOSEN = "as asked"


@dataclass(frozen=True)
class FloatConversion:
    request: FloatRequest
    claims: Claims
    refusal: Callable[[str, int, Format], str | None]
    """Why the target cannot take an op type in a format, at an opset."""
    planned: Collection[str] = ()
    """The layers that were weighed for a format with scales, whatever came of it."""


def choose_floats(
    model: ir.Model, asked: FloatConversion, absmax: AbsMax | None, in_integers: Collection[ir.Node]
) -> tuple[dict[Site, Choice], list[str]]:
    """The choices, and warnings about the pins that were obeyed against the evidence."""
    chooser = _Chooser(model, asked, absmax)
    nodes = [node for node in model.graph.all_nodes() if node not in in_integers]
    for node in nodes:
        chooser.choose(node)
    for node in nodes:
        if is_op(node, *SOURCES):
            chooser.follow_readers(node)
    sites = {Site(str(node.name), COMPUTE): choice for node, choice in chooser.computes.items()}
    sites |= {Site(str(node.name), STORAGE): choice for node, choice in chooser.stores.items()}
    if asked.request.convert_io:
        ends = {Site(name, BOUNDARY): choice for name, choice in chooser.boundaries()}
        sites |= ends
        if not ends:
            chooser.warnings.append(
                "--convert-io changed nothing. It takes f32 inputs and outputs that --dt or --pin makes f16 or bf16."
            )
    return sites, chooser.warnings


class _Chooser:
    def __init__(self, model: ir.Model, asked: FloatConversion, absmax: AbsMax | None) -> None:
        self._model, self._asked, self._absmax, self._opset = model, asked, absmax, model.opset_imports[""]
        self._hazards = cache(lambda format: find_hazards(model, format.float_type, absmax))
        self.computes: dict[ir.Node, Choice] = {}
        self.stores: dict[ir.Node, Choice] = {}
        self.warnings: list[str] = []

    def _claims(self, node: ir.Node) -> Collection[Claim]:
        return self._asked.claims.get(str(node.name), ())

    def _named(self, node: ir.Node) -> bool:
        """The user asked for this very op, by its name or its type."""
        listed = self._asked.request.lists
        return any(claim.exact for claim in self._claims(node)) or bool(listed and listed(str(node.name), node.op_type))

    def choose(self, node: ir.Node) -> None:
        claims = list(self._claims(node))
        format = claims[-1].format if claims else self._asked.request.whole
        if format.is_scaled and self._is_passed_over(node):
            self.computes[node] = Choice(F32, reason="no kernel takes its weights, in their layout or with inf or NaN")
        if format.is_scaled or (not claims and format == F32):
            return
        exact = [claim for claim in claims if claim.exact and claim.format != F32]
        for claim in exact:
            self._require(node, claim)
        if not any(map(is_f32, (*node.inputs, *node.outputs))) or is_op(node, "Shape", "Size", "If", "Loop", "Scan"):
            return
        if format == F32:
            self.computes[node] = Choice(F32, reason=str(claims[-1].rule))
        elif not claims and self._asked.request.lists and not self._named(node):
            self.computes[node] = Choice(F32, reason="--ops leaves it out")
        elif exact:
            self.computes[node] = Choice(format, reason=str(exact[-1].rule))
            if hazard := self._hazards(format).get(node):
                self.warnings.append(f"{node.name} is in {format} as {exact[-1].rule} asks, although {hazard}.")
        elif reason := self._hazards(format).get(node) or self._refusal(node, format):
            self.computes[node] = Choice(F32, reason=reason)
            if reason not in (COUNTS, INDEXES) and self._can_store(node, format):
                self.stores[node] = Choice(format, reason="its weights are stored narrow and widened as they are read")
        elif self._only_passes_on_f32(node, format):
            self.computes[node] = Choice(F32, reason=NO_GAIN)
        else:
            self.computes[node] = Choice(format, reason=str(claims[-1].rule) if claims else _CHOSEN)

    def _is_passed_over(self, node: ir.Node) -> bool:
        """It multiplies by weights, but is no layer."""
        weighted = is_op(node, *WEIGHTED) and any(value and is_weight(value) for value in node.inputs)
        return (
            weighted and node.name not in self._asked.planned and (not self._asked.request.lists or self._named(node))
        )

    def _refusal(self, node: ir.Node, format: Format) -> str | None:
        if node.domain or bodies(node):
            return "it is not a standard op"
        if is_op(node, "Cast") and not is_f32(node.outputs[0]):
            return NO_GAIN
        if not find_narrowable(node, self._opset, dtype_of(format)):
            return f"ONNX does not define it for {format}"
        return self._asked.refusal(node.op_type, self._opset, format)

    def _require(self, node: ir.Node, claim: Claim) -> None:
        """A pin by full name is obeyed or refused, never passed over."""
        if reason := self._objection(node, claim.name, claim.format):
            works = [str(other) for other in (F16, BF16) if not self._objection(node, claim.name, other)]
            instead = " or ".join([*works, "f32"]) if any(map(is_f32, (*node.inputs, *node.outputs))) else "no pin"
            raise InputError(
                f"{claim.rule} cannot be applied: the {node.op_type} {node.name!r} cannot take {claim.name!r} as "
                f"{claim.format}, since {reason}. What would work there is {instead}."
            )

    def _objection(self, node: ir.Node, name: str, format: Format) -> str | None:
        narrow = find_narrowable(node, self._opset, dtype_of(format))
        for values, positions in ((node.inputs, narrow.inputs), (node.outputs, narrow.outputs)):
            for index, value in enumerate(values):
                if value is None or value.name != name:
                    continue
                if value.dtype and not is_f32(value):
                    return f"it is {value.dtype.name.lower()}, and only float tensors are retyped"
                if is_op(node, *TYPE_BLIND) and value in node.inputs:
                    return None
                if narrow and index not in positions:
                    return "that operand must stay f32"
        return self._refusal(node, format)

    def _can_store(self, node: ir.Node, format: Format) -> bool:
        weights = [value for value in node.inputs if value and is_weight(value)]
        return bool(weights) and not node.domain and all(fits(weight, format.float_type) for weight in weights)

    def _only_passes_on_f32(self, node: ir.Node, format: Format) -> bool:
        """Rounding a value only to copy or compare it would lose bits and save nothing."""
        if self._named(node) or not (is_op(node, *MOVERS, "Cast") or not any(map(is_f32, node.outputs))):
            return False
        computed = [value for value in node.inputs if value and is_f32(value) and not value.is_initializer()]
        return bool(computed) and not any(self._arrives_in(value, format) for value in computed)

    def _arrives_in(self, value: ir.Value, format: Format) -> bool:
        if (producer := value.producer()) is not None:
            return producer in self.computes and self.computes[producer].format == format
        return self._asked.request.convert_io and value.graph is self._model.graph

    def follow_readers(self, node: ir.Node) -> None:
        """A value that is made from nothing, or from integers, is not made narrow only to be widened."""
        choice = self.computes.get(node)
        if choice and choice.format != F32 and not self._named(node) and not is_f32(node.inputs[0]):
            result = node.outputs[0]
            widened = result.is_graph_output() and not self._asked.request.convert_io
            if widened or any(not self._reads_in(reader, choice.format) for reader in result.consumers()):
                self.computes[node] = Choice(F32, reason=NO_GAIN)

    def _reads_in(self, node: ir.Node, format: Format) -> bool:
        return is_op(node, *TYPE_BLIND) or (node in self.computes and self.computes[node].format == format)

    def boundaries(self) -> Iterator[tuple[str, Choice]]:
        graph, masks, exact = self._model.graph, mask_inputs(self._model), index_floats(self._model)
        for value in dict.fromkeys((*graph.inputs, *graph.outputs)):
            if not is_f32(value) or value.is_initializer():
                continue
            nodes = [producer] if (producer := value.producer()) else list(value.consumers())
            claims = [claim for node in nodes for claim in self._claims(node) if claim.name == value.name]
            format = claims[-1].format if claims else self._asked.request.whole
            if format in (F16, BF16):
                magnitude = (self._absmax or {}).get(str(value.name), 0.0)
                reasons = [self._hazards(format).get(node) for node in nodes]
                compressed = made_by(value, "Log")
                unbounded = (made_by(value, *KEEP_HUGE) and MASKED in reasons) or (POWERS in reasons and not compressed)
                if value in exact:
                    self.warnings.append(f"{value.name} stays f32 despite --convert-io, as {INDEXES}.")
                elif magnitude > format.float_type.largest or unbounded or value in masks:
                    self.warnings.append(f"{value.name} stays f32 despite --convert-io, as it may overflow {format}.")
                else:
                    yield str(value.name), Choice(format, reason="--convert-io")

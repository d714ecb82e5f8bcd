"""What a user asks of `convert`, checked before any work is done."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import onnx

from narrowcast.backends.onnx.passes.opset import OPSET
from narrowcast.errors import InputError
from narrowcast.formats.format import BF16, F16, F32, Format
from narrowcast.quantization.layer import Layer
from narrowcast.quantization.pins import Pin, Pins, SourceOp, parse_types, require_writable
from narrowcast.quantization.plan import AWQ, CORRECT_BIAS, GPTQ
from narrowcast.quantization.rules import MethodRules
from narrowcast.runtimes.target import Target


@dataclass(frozen=True)
class Request:
    whole: Format
    """f32 where --dt names single tensors."""
    pins: Pins
    ops: frozenset[str] | None
    given_ops: Mapping[str, str] = field(default_factory=dict)
    """Each node's op type in the user's model, which a pass may have changed."""

    @classmethod
    def parse(
        cls,
        dt: str,
        keep_f32: str | Iterable[str] | None,
        pins: Mapping[str, str] | None,
        ops: str | Iterable[str] | None,
        convert_io: bool,
    ) -> Request:
        types, given = parse_types(dt), Pins.parse(keep_f32, pins)
        op_types = (
            None if ops is None else frozenset(re.findall(r"[^,+\s]+", ops if isinstance(ops, str) else ",".join(ops)))
        )
        if any(re.search(r"int\d+(/\w+)*/tensor", text) for text in (dt, *map(str, (pins or {}).values()))):
            raise InputError("Weights always get a scale for each channel. Write int8 or int8/channel.")
        if isinstance(types, Format):
            require_writable(types, f"--dt {dt}")
            request = cls(types, given, op_types)
        elif ops is not None:
            raise InputError("--ops limits a type for the whole graph, and --dt names single tensors. Leave --ops out.")
        else:
            named = (Pin(name, format, "--dt") for name, format in types.items())
            request = cls(F32, Pins((*named, *given.pins)), None)
        if convert_io and not {F16, BF16} & request.formats:
            raise InputError(f"--convert-io is for f16 and bf16, and --dt {dt} has neither. Leave it out.")
        return request

    @property
    def formats(self) -> set[Format]:
        return {self.whole, *(pin.format for pin in self.pins.pins)}

    @property
    def sole_float(self) -> Format:
        """The format of every float op, or f32 if they differ."""
        alike = self.ops is None and all(format == self.whole or format.is_scaled for format in self.formats)
        return self.whole if alike else F32

    @property
    def quantizes(self) -> bool:
        return any(format.is_scaled for format in self.formats)

    def check_without_data(self, rules: MethodRules) -> None:
        for format in (self.whole, *(pin.format for pin in self.pins.pins)):
            if format.is_scaled and not format.in_groups:
                raise InputError(f"{format.element} takes its ranges from samples. Give some with --data.")
        if self.quantizes and (method := next(filter(rules.demands, (AWQ, GPTQ, CORRECT_BIAS)), None)):
            raise InputError(f"The method {method} works from samples. Give some with --data, or leave it out.")

    @property
    def narrows(self) -> bool:
        return any(not format.is_scaled and format != F32 for format in self.formats)

    def why_float(self, layer: Layer) -> str | None:
        """For a layer that no pin claims."""
        if not self.whole.is_scaled:
            return "--dt does not ask for integers there"
        if self.ops is not None and not self.lists(layer.name, layer.op):
            return "--ops leaves it out"
        return None if layer.weights else "it has no weights"

    def lists(self, node: str, op: str) -> bool:
        return self.given_ops.get(node, op) in (self.ops or ())

    def about(self, nodes: Collection[SourceOp]) -> Request:
        if self.ops is None:
            return self
        present = {node.op for node in nodes}
        unknown = sorted(op for op in self.ops if op not in present and not onnx.defs.has(op))
        if unknown or self.ops.isdisjoint(present):
            fault = f"{unknown[0]!r}, which is no op type" if unknown else "no op that the model has"
            raise InputError(f"--ops names {fault}. Choose from: {', '.join(sorted(present))}.")
        return replace(self, given_ops={node.name: node.op for node in nodes})

    def check_for(self, target: Target) -> None:
        """Refuse what the runtime would not run as written."""
        for format in self.formats:
            if format.is_simulated and (reason := target.float_refusal("Round", OPSET, format)):
                raise InputError(f"{format} cannot be simulated there: {reason}. Choose another target.")
            if target.stand_in and not format.is_scaled and (reason := target.float_refusal("MatMul", OPSET, format)):
                raise InputError(f"{reason}. Choose another type, or another target.")
            if reason := target.scaled_refusal(format):
                raise InputError(f"{reason}. Use int8, or choose another target for {format}.")
        if not target.sets_floats_itself:
            return
        why = f"{target.name} runs every float op of a model in one precision, whatever the file says"
        fix = "Choose another target, or leave --target out for a standard file."
        by_option = self.whole != F32 and self.whole.element in target.options_for(self.whole).values()
        for pin in self.pins.pins:
            if not pin.format.is_scaled and (pin.format != self.whole if by_option else pin.format in (F16, BF16)):
                works = "int8" if by_option else "int8 or f32"
                raise InputError(f"{why}, so it would override {pin}. {works} would work there. {fix}")
        if by_option and self.ops is not None:
            raise InputError(f"{why}, so it would override --ops. {fix}")

"""The rules of `convert` and `compile`: formats exactly as the user gives them, checked before any work is done."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from narrowcast.errors import InputError
from narrowcast.formats.format import BF16, F16, F32, Format
from narrowcast.quantization.capabilities import Capabilities
from narrowcast.quantization.dt import parse_types
from narrowcast.quantization.layer import UNROUNDED_CONV, WEIGHT, Layer
from narrowcast.quantization.layer_types.linear import MatMul
from narrowcast.quantization.pins import SourceOp
from narrowcast.quantization.recipe import Recipe, operands
from narrowcast.quantization.rules import FloatRequest, Rule, Rules, require_writable

_OPSET = 20
NO_TENSOR_SCALE = "Weights always get a scale for each channel. Write int8 or int8/channel."


@dataclass(frozen=True)
class Conversion(Rules):
    whole: Rule = field(default_factory=Rule)
    """For the whole graph. It is f32 where --dt names single tensors."""
    convert_io: bool = False
    given_ops: Mapping[str, str] = field(default_factory=dict)
    """Each node's op type in the user's model, which a pass may have changed."""

    @classmethod
    def parse(
        cls, dt: str, given: Rules | None = None, ops: str | Iterable[str] | None = None, convert_io: bool = False
    ) -> Conversion:
        types, given = parse_types(dt), given or Rules()
        if asked := [name for name, is_on in given.methods.less_work.items() if is_on]:
            raise InputError(f"The method {asked[0]} needs a search. Leave it out, or use `narrowcast optimize`.")
        if re.search(r"int\d+(/\w+)*/tensor", dt):
            raise InputError(NO_TENSOR_SCALE)
        if isinstance(types, Format):
            require_writable(types, f"--dt {dt}")
            listed = ops if ops is None or isinstance(ops, str) else ",".join(ops)
            whole = Rule(types, ops=None if listed is None else frozenset(re.findall(r"[^,+\s]+", listed)), flag="--dt")
            rules = cls(given.pins, given.methods, whole, convert_io)
        elif ops is not None:
            raise InputError("--ops limits a type for the whole graph, and --dt names single tensors. Leave --ops out.")
        else:
            named = (Rule(format, name, flag="--dt") for name, format in types.items())
            rules = cls((*named, *given.pins), given.methods, Rule(), convert_io)
        if convert_io and not {F16, BF16} & rules.formats:
            raise InputError(f"--convert-io is for f16 and bf16, and --dt {dt} has neither. Leave it out.")
        return rules

    @property
    def formats(self) -> set[Format]:
        return {rule.format for rule in (self.whole, *self.pins)}

    @property
    def sole_float(self) -> Format:
        """The format of every float op, or f32 if they differ."""
        alike = all(format == self.whole.format or format.is_scaled for format in self.formats)
        return self.whole.format if alike and self.whole.ops is None else F32

    @property
    def quantizes(self) -> bool:
        return any(format.is_scaled for format in self.formats)

    def check_without_data(self) -> None:
        for rule in (self.whole, *self.pins):
            if rule.format.is_scaled and not rule.format.in_groups:
                raise InputError(f"{rule.format.element} takes its ranges from samples. Give some with --data.")
        matmul = Layer("", "MatMul", MatMul(), {})
        for method in filter(self.methods.demands, self.methods.given):
            if method.needs_statistics and any(method.fits(matmul, WEIGHT, f) for f in self.formats if f.in_groups):
                raise InputError(f"The method {method} works from samples. Give some with --data, or leave it out.")

    @property
    def narrows(self) -> bool:
        return any(not format.is_scaled and format != F32 for format in self.formats)

    def recipe(self, capabilities: Capabilities) -> Recipe | None:
        """None if no layer is to be quantized."""
        if not self.quantizes:
            return None
        recipe = next(recipe for recipe in capabilities.recipes(frozenset()) if recipe.family == "qdq")
        recipe = replace(recipe, floats=F32, floats_by_layer=False, attention=False, options=())
        if capabilities.takes_row_scales and not operands(self.whole.format):
            # No check would show that rounding the results of its convolutions has ruined a model of sound.
            recipe = replace(
                recipe,
                convs_as_matmuls=True,
                rewrites=(*recipe.rewrites, "convs_as_matmuls"),
                no_kernel=(*recipe.no_kernel, UNROUNDED_CONV),
            )
        return recipe.in_format(self.whole.format)

    def for_layers(self, layers: Sequence[Layer], recipe: Recipe) -> Mapping[str, Rule]:
        by_window = replace(recipe, row_scales="heavy tails") if recipe.convs_as_matmuls else None
        return {
            layer.name: replace(self._rule_for(layer), recipe=by_window if layer.gives_floats else None)
            for layer in layers
        }

    def _rule_for(self, layer: Layer) -> Rule:
        if not self.whole.format.is_scaled:
            return Rule(flag="--dt does not ask for integers there")
        if self.whole.ops is not None and not self.lists(layer.name, layer.op):
            return Rule(flag="--ops leaves it out")
        return self.whole if layer.weights else Rule(flag="it has no weights")

    def floats(self, recipe: Recipe | None) -> FloatRequest:
        return FloatRequest(self.whole.format, self.lists if self.whole.ops else None, self.convert_io, self.narrows)

    def lists(self, node: str, op: str) -> bool:
        return self.given_ops.get(node, op) in (self.whole.ops or ())

    def for_nodes(self, nodes: Collection[SourceOp]) -> Conversion:
        if self.whole.ops is None:
            return self
        present = {node.op for node in nodes}
        unknown = sorted(op for op in self.whole.ops if op not in present and not onnx.defs.has(op))
        if unknown or self.whole.ops.isdisjoint(present):
            fault = f"{unknown[0]!r}, which is no op type" if unknown else "no op that the model has"
            raise InputError(f"--ops names {fault}. Choose from: {', '.join(sorted(present))}.")
        return replace(self, given_ops={node.name: node.op for node in nodes})

    def check_for(self, target: Capabilities) -> None:
        """Refuse what the runtime would not run as written."""
        for format in self.formats:
            if format.is_simulated and (reason := target.float_refusal("Round", _OPSET, format)):
                raise InputError(f"{format} cannot be simulated there: {reason}. Choose another target.")
            if target.stand_in and not format.is_scaled and (reason := target.float_refusal("MatMul", _OPSET, format)):
                raise InputError(f"{reason}. Choose another type, or another target.")
            if reason := target.scaled_refusal(format):
                raise InputError(f"{reason}. Use int8, or choose another target for {format}.")
        if not target.sets_floats_itself:
            return
        why = f"{target.name} runs every float op of a model in one precision, whatever the file says"
        fix = "Choose another target, or leave --target out for a standard file."
        whole = self.whole.format
        by_option = whole != F32 and whole.element in target.options_for(whole).values()
        for pin in self.pins:
            if not pin.format.is_scaled and (pin.format != whole if by_option else pin.format in (F16, BF16)):
                works = "int8" if by_option else "int8 or f32"
                raise InputError(f"{why}, so it would override {pin}. {works} would work there. {fix}")
        if by_option and self.whole.ops is not None:
            raise InputError(f"{why}, so it would override --ops. {fix}")

"""What an old config asks of single layers, as Rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from narrowcast.compat._notices import no_effect
from narrowcast.compat._op_rules import ACTIVATION, FLOATS, WEIGHT, OpRule, OpRules, Settings
from narrowcast.compat._recipes import AROUND, FIRST, LAST, UNROUNDED
from narrowcast.formats.format import F32, INT8, UINT8, Format
from narrowcast.quantization.layer import Layer
from narrowcast.quantization.recipe import WIDE_GROUPS, Recipe
from narrowcast.quantization.rules import Rule, Rules

_Shaped = tuple[Recipe, Mapping[tuple[str, str], str]]
"""A layer's recipe, and why each setting that it does not follow is passed over."""


@dataclass(frozen=True)
class ConfigRules(Rules):
    config: LayerConfig | None = None

    def for_layers(self, layers: Sequence[Layer], recipe: Recipe) -> Mapping[str, Rule]:
        return self.config.rules_for(layers, recipe) if self.config else {}


@dataclass
class LayerConfig:
    rules: OpRules
    recipes: Mapping[str, Any]
    source_types: Mapping[str, str]
    """Each node's op type in the user's model, where a Gemm is not yet a MatMul."""
    _matched: set[str] | None = None
    _passed_over: dict[str, str] = field(default_factory=dict)

    def rules_for(self, layers: Sequence[Layer], recipe: Recipe) -> dict[str, Rule]:
        self._matched = self._matched or set()
        exceptions: dict[str, Recipe | str] = {}
        for layer in layers:
            types = {layer.op, self.source_types.get(layer.name, layer.op)}
            rules = self._match(layer.name, types)
            own = self._follow(rules, recipe) if rules else recipe
            if isinstance(own, Recipe) and own.form == "qdq" and types & set(self.recipes.get(UNROUNDED, ())):
                own = replace(own, rounds_last_conv=False)
            if recipe.weights and layer.type.takes_groups and not layer.type.multiplies:
                own = "weight_only quantizes matmuls alone"
            if own != recipe:
                exceptions[layer.name] = own
        exceptions |= self._keep_ends_in_float(layers)
        return {
            name: Rule(flag=own) if isinstance(own, str) else Rule(own.weights or INT8, recipe=own)
            for name, own in exceptions.items()
        }

    def _keep_ends_in_float(self, layers: Sequence[Layer]) -> dict[str, str]:
        names = [layer.name for layer in layers]
        linear = [layer.name for layer in layers if layer.type.linear]
        # The old interface counted attention's matmuls, and no ConvTranspose. An end by either count stays in float.
        counted = [name for name in names if self.source_types.get(name) in ("Conv", "MatMul", "Gemm")] or linear
        around = [*names[: names.index(counted[0])], *names[names.index(counted[-1]) + 1 :]] if counted else []
        ends = {FIRST: [*linear[:1], *counted[:1]], LAST: [*linear[-1:], *counted[-1:]], AROUND: around}
        return {name: f"{key} is False" for key in ends if not self.recipes.get(key, True) for name in ends[key]}

    def ops_in_f32(self) -> list[str]:
        """An ONNX file in a 16-bit float has it in every op, and not only in the layers."""
        self._matched, names = self._matched or set(), []
        for name, op in self.source_types.items():
            if "fp32" in merge_settings(self._match(name, {op})).values():
                names.append(name)
        return names

    def _match(self, name: str, types: set[str]) -> list[OpRule]:
        # The old interface split a Gemm, so scripts know it by its parts' names too.
        names = [name, f"{name}_MatMul"] if "Gemm" in types else [name]
        rules = [rule for rule in self.rules if rule.matches(names, types)]
        assert self._matched is not None
        self._matched.update(map(str, rules))
        return rules

    def _follow(self, rules: Sequence[OpRule], recipe: Recipe) -> Recipe | str:
        setters = {key: rule for rule in rules for key in rule.settings}
        settings = merge_settings(rules)
        # Beside settings for weights that are quantized alone, a float activation only says what is so anyway.
        alone = recipe.weights and any(part == WEIGHT for part, _ in rules[-1].settings)
        for key in [(WEIGHT, "dtype")] if alone else [(WEIGHT, "dtype"), (ACTIVATION, "dtype")]:
            if (dtype := settings.get(key)) in FLOATS and (recipe.activations or Format.parse(dtype) != recipe.floats):
                if Format.parse(dtype) not in (F32, recipe.fallback):
                    self._passed_over[f"dtype={dtype!r} in {setters[key]}"] = f"its layers stay in {recipe.fallback}"
                return f"{setters[key]} asks for {dtype}"
        shape: Callable[[Recipe, Settings], _Shaped]
        shape = _in_groups if recipe.weights else _in_int8 if recipe.activations else _in_floats
        own, reasons = shape(recipe, settings)
        for key in reasons.keys() & settings.keys():
            self._passed_over[f"The {' '.join(key)} {settings[key]!r} in {setters[key]}"] = reasons[key]
        return own

    def warn(self) -> None:
        """Once the search has shown what the rules match."""
        for rule in self.rules:
            if self._matched is not None and str(rule) not in self._matched:
                no_effect(str(rule), "it matches no layer that can be quantized")
            else:
                self._passed_over.update(rule.lacking)
        for what, why in self._passed_over.items():
            no_effect(what, why)


def merge_settings(rules: Sequence[OpRule]) -> Settings:
    return {key: value for rule in rules for key, value in rule.settings.items()}


def group_format(settings: Settings) -> Format:
    """Unless they say otherwise: four bits, symmetric, in groups of 32."""
    dtype, size = settings.get((WEIGHT, "dtype"), "int"), settings.get((WEIGHT, "group_size"), 32)
    bits = settings.get((WEIGHT, "bits"), 8 if dtype.endswith("8") else 4)
    asymmetric = settings.get((WEIGHT, "scheme"), "asym" if dtype == "uint8" else "sym") == "asym"
    return Format.parse(f"{'uint' if asymmetric else 'int'}{bits}/g{'all' if size == -1 else size}")


def _in_groups(recipe: Recipe, settings: Settings) -> _Shaped:
    reasons = {key: "the weights alone are quantized" for key in settings if key[0] == ACTIVATION}
    if settings.get((ACTIVATION, "dtype")) == "fp32":
        del reasons[ACTIVATION, "dtype"]
    reasons[WEIGHT, "granularity"] = "group_size sets what shares a scale"
    # A search widens the layers that lose too much in four bits, whatever a rule gave them.
    widened = recipe.family == "w4" and recipe.weights == WIDE_GROUPS
    return recipe if widened else recipe.in_format(group_format(settings)), reasons


def _in_floats(recipe: Recipe, settings: Settings) -> _Shaped:
    return recipe, {key: "it is for integers" for key, value in settings.items() if value not in FLOATS}


def _in_int8(recipe: Recipe, settings: Settings) -> _Shaped:
    assert recipe.activations is not None
    own, asked = recipe, settings.get
    if asked((WEIGHT, "granularity")) == "per_tensor":
        own = replace(own, one_weight_scale=True)
    scheme = asked((ACTIVATION, "scheme")) or {"int8": "sym", "uint8": "asym"}.get(asked((ACTIVATION, "dtype"), ""))
    if scheme == "sym" and recipe.activations == UINT8:
        own = replace(own, activations=INT8)
    assert own.activations is not None
    followed = {
        (WEIGHT, "dtype"): "int8",
        (WEIGHT, "scheme"): "sym",
        (WEIGHT, "granularity"): "per_tensor" if own.one_weight_scale else "per_channel",
        (WEIGHT, "bits"): 8,
        (WEIGHT, "group_size"): -1,
        (ACTIVATION, "dtype"): own.activations.element,
        (ACTIVATION, "scheme"): "sym" if own.activations.symmetric else "asym",
        (ACTIVATION, "granularity"): "per_tensor",
    }
    return own, {key: f"here it is {value!r}" for key, value in followed.items() if asked(key, value) != value}

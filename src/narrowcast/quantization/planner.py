"""Turning a whole-model recipe into a Plan with a choice at every site."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from narrowcast.errors import InputError
from narrowcast.formats.format import F32, INT8, INT8_WEIGHTS, UINT8, Format
from narrowcast.progress import NO_LIMIT, Clock
from narrowcast.quantization.error_model import ErrorModel, Errors, choose_group_methods, choose_methods
from narrowcast.quantization.layer import INPUT, OUTPUT, TRANSPOSED_CONV, UNBOUNDED, WEIGHT, Layer, Site
from narrowcast.quantization.network import Network
from narrowcast.quantization.pins import NO_PINS, Pins
from narrowcast.quantization.plan import (
    CENTRE,
    CLIP,
    CORRECT_BIAS,
    EQUALIZE,
    GPTQ,
    ROW_SCALE,
    SMOOTH,
    Choice,
    Method,
    Plan,
)
from narrowcast.quantization.recipe import Recipe, operands
from narrowcast.quantization.rules import MethodRules
from narrowcast.quantization.statistics import Observation
from narrowcast.search.policy import Exceptions, no_exceptions

_PRODUCTS = ("matmul", "conv")
_HEAVY_TAIL = 0.24
_WIDEST_JOIN = 8  # the smaller input keeps five of its eight bits


def _without_kernel(layer: Layer, recipe: Recipe) -> str | None:
    return next((trait for trait in layer.traits if trait in recipe.no_kernel), None)


def _static(recipe: Recipe) -> Format:
    """For the tensors whose range is calibrated whatever the layers' inputs are. A kernel's two ends share a type."""
    return INT8 if recipe.activations == INT8 else UINT8


def _unrounded(recipe: Recipe) -> Choice:
    """The input of a layer whose weights are in groups."""
    if recipe.activations and recipe.activations.is_simulated:
        return Choice(recipe.activations, reason="the recipe")
    return Choice(recipe.floats, reason="the weights alone are lowered")


class Planner:
    def __init__(
        self,
        network: Network,
        observations: Mapping[str, Observation],
        rules: MethodRules,
        by_size: bool = False,
        pins: Pins = NO_PINS,
        excluded: Callable[[Layer], str | None] = lambda layer: None,
        exceptions: Exceptions = no_exceptions,
    ) -> None:
        """`excluded` says why a layer stays in float unless it is pinned. No recipe may conflict with `pins`."""
        self._claims, self._excluded = network.claims(pins), excluded
        self._network, self.observations, self._rules = network, observations, rules
        self._by_size, self._exceptions = by_size, exceptions
        self.layers = network.layers()
        self.statistics = {tensor: seen.statistics for tensor, seen in observations.items()}
        self._readers: dict[str, list[Layer]] = defaultdict(list)
        for layer in self.layers:
            for role in layer.input_roles:
                self._readers[layer.activations[role]].append(layer)
        self._bounds = {layer.activations[OUTPUT]: layer.bounds for layer in self.layers if OUTPUT in layer.activations}
        self._chosen: dict[tuple[str, Format, Format, str | None, bool], Choice] = {}
        self._known_errors: dict[tuple[str, Choice, Format], Errors] = {}
        self._grouped: dict[tuple[str, Format], Choice] = {}
        self._unscalable: set[str] = set()
        """In the plan being made, the results of convolutions that cannot take in a scale for each channel."""

    def plan(self, recipe: Recipe, weight_format: Format, clock: Clock = NO_LIMIT) -> Plan:
        choices, exceptions = dict[Site, Choice](), self._exceptions(self.layers, recipe)
        self._unscalable = {
            layer.activations[OUTPUT]
            for layer in self.layers
            if layer.kind == "conv" and isinstance(own := exceptions.get(layer.name, recipe), Recipe)
            if own.one_weight_scale
        }
        for layer in self.layers:
            clock.check()
            claims, own = self._claims.get(layer.name), exceptions.get(layer.name, recipe)
            if claims and claims[-1].format == F32 and recipe.floats_by_layer:
                own = str(claims[-1].pin)
            if isinstance(own, str):
                choices |= dict.fromkeys(layer.sites, Choice(recipe.fallback, reason=own))
                continue
            formats = self._pinned(layer, own, weight_format)
            reason = self._why_float(layer, formats[0])
            for site in layer.sites:
                quantized = None if reason else self._quantized(layer, site.role, *formats)
                choices[site] = quantized or Choice(recipe.floats, reason=reason or "no lowered layer reads it")
                if claims and quantized and quantized.format.is_scaled:
                    choices[site] = replace(quantized, reason=str(claims[-1].pin), pinned=True)
        return Plan(recipe.form, recipe.rewrites, recipe.options, tuple(choices.items()))

    def _pinned(self, layer: Layer, recipe: Recipe, weight_format: Format) -> tuple[Recipe, Format]:
        """A bare int8 leaves the details to the recipe and the host, unless --dt gives it to an activation."""
        if recipe.one_weight_scale:
            weight_format = replace(weight_format, granularity="tensor")
        for claim in self._claims.get(layer.name, ()):
            if operands(claim.format):
                recipe = recipe.in_format(claim.format)
                continue
            if recipe.weights:
                recipe = replace(recipe, activations=UINT8, weights=None)
            if claim.format.granularity == "channel":
                weight_format = claim.format
            elif claim.format.is_scaled and claim.part == "input" and claim.pin.flag == "--dt":
                recipe = replace(recipe, activations=claim.format)
        return recipe, recipe.weights or weight_format

    def _why_float(self, layer: Layer, recipe: Recipe) -> str | None:
        if layer.name not in self._claims:
            return self._excluded(layer) or self._obstacle(layer, recipe, self._by_size) or self._unwise(layer, recipe)
        claim = self._claims[layer.name][-1]
        if not claim.format.is_scaled:
            return str(claim.pin)
        if (obstacle := self._obstacle(layer, recipe, for_size=True)) and claim.exact:
            raise InputError(
                f"{claim.pin} cannot be applied to the {layer.op} {layer.name!r}: {obstacle}. f32 would work."
            )
        return obstacle

    def _obstacle(self, layer: Layer, recipe: Recipe, for_size: bool) -> str | None:
        if recipe.activations is None:
            return "the recipe has no integers"
        if not recipe.takes(layer.op):
            return f"the device takes no {layer.op} in int8, in this form"
        if recipe.weights:
            takers = ("matmul", "embedding") if recipe.weights.in_groups else ("matmul", "embedding", "conv")
            if layer.kind not in takers or layer.traits:
                only = "MatMuls and tables" if recipe.weights.in_groups else "MatMuls and plain convolutions"
                return f"only {only} take {recipe.weights if recipe.weights.in_groups else recipe.activations}"
            if recipe.weights.in_groups and not self.observations:
                return None  # there is no data, and rounding to the nearest code needs none
        if unusable := [tensor for tensor in layer.activations.values() if tensor not in self.observations]:
            return f"{unusable[0]} held inf or NaN, was empty, or was never reached in calibration"
        if (trait := _without_kernel(layer, recipe)) and not (for_size and recipe.expands_weights):
            return f"the runtime has no int8 kernel for {trait} in this form"
        return None

    def _unwise(self, layer: Layer, recipe: Recipe) -> str | None:
        assert recipe.activations is not None
        if layer.op == "Concat" and self._differ_in_size(layer):
            return "its inputs differ too much in size to share a scale"
        if recipe.activations.dynamic and layer.kind in ("conv", "glue"):
            return "dynamic int8 convolutions are slower than float ones"
        if layer.kind in ("scoring", "mixing") and not recipe.attention:
            return "the recipe leaves attention in float"
        return None

    def _differ_in_size(self, layer: Layer) -> bool:
        inputs = [self.statistics[layer.activations[role]] for role in layer.input_roles]
        absmaxes = [max(seen.high.max(), -seen.low.min()) for seen in inputs]
        return any(0 < _WIDEST_JOIN * absmax < max(absmaxes) for absmax in absmaxes)

    def _quantized(self, layer: Layer, role: str, recipe: Recipe, weight_format: Format) -> Choice | None:
        assert recipe.activations is not None
        pinned = layer.name in self._claims
        if weight_format.in_groups and (layer.kind != "embedding" or self._by_size or pinned):
            return self._in_groups(layer, weight_format) if role == WEIGHT else _unrounded(recipe)
        if layer.kind == "embedding":
            spelled = [claim.format for claim in self._claims.get(layer.name, ()) if claim.format.used_bits]
            table = (spelled or [INT8_WEIGHTS])[-1]
            table = replace(table, granularity="tensor" if recipe.one_weight_scale else "channel")
            return Choice(table, reason="a table is only looked up, so it cannot saturate")
        if role == WEIGHT:
            # Both rest on the statistics of all that the weights read, which a state or a stride's gaps would upset.
            names = () if layer.traits else (GPTQ, CORRECT_BIAS)
            return Choice(
                weight_format, tuple(Method(name) for name in names if self._rules.allows(name)), "the recipe"
            )
        if trait := _without_kernel(layer, recipe):
            return Choice(recipe.floats, reason=f"the runtime has no int8 kernel for {trait} in this form")
        if layer.kind == "recurrent":
            return Choice(recipe.recurrent or recipe.activations, reason="the recipe")
        tensor = layer.activations[role]
        if recipe.weights:  # these formats have range to spare, and no kernel that rounds its own result
            return self._activation(tensor, recipe.activations, weight_format, None) if role == INPUT else None
        if layer.op == TRANSPOSED_CONV and role == INPUT and self.statistics[tensor].low.min() < 0:
            return Choice(INT8, reason="this kernel takes no zero point")
        if layer.kind == "mixing" and role == INPUT:
            headroom = Method(CLIP, (1.0, 1 / float(self.statistics[tensor].high.max())))
            return Choice(_static(recipe), (headroom,), "a shorter input than any sample can raise a probability to 1")
        if layer.kind in ("scoring", "mixing"):
            # The second operand plays the weights' part in the kernel, so it must not saturate either.
            return Choice(INT8 if role == INPUT else replace(weight_format, granularity="tensor"), reason="the recipe")
        if layer.weights and role == INPUT:
            return self._input(layer, recipe, weight_format)
        is_read = any(recipe.takes(reader.op) for reader in self._readers[tensor])
        if role == OUTPUT and not recipe.rounds_last_conv and not is_read:
            return None
        return self._activation(tensor, _static(recipe), weight_format, None)

    def _in_groups(self, layer: Layer, format: Format) -> Choice:
        if layer.kind == "embedding":
            methods = choose_group_methods(format, None, [], self._rules, searching=bool(self.observations))
            return Choice(format, methods, "the recipe")
        if (key := (layer.activations[INPUT], format)) not in self._grouped:
            readers = [reader.name for reader in self._readers[key[0]] if reader.kind == "matmul"]
            weights, seen = [self._network.weights_by_input(name) for name in readers], self.statistics.get(key[0])
            methods = choose_group_methods(format, seen, weights, self._rules, searching=seen is not None)
            self._grouped[key] = Choice(format, methods, "the recipe; methods by the least error in the layer's result")
        return self._grouped[key]

    def _scaling(self, tensor: str, recipe: Recipe) -> str | None:
        readers = [reader for reader in self._readers[tensor] if reader.kind in _PRODUCTS]
        folds = all(reader.scales_fold for reader in readers)
        if all(reader.kind == "matmul" for reader in readers):
            demanded = self._rules.demands(SMOOTH) or self._rules.demands(CENTRE)
            return SMOOTH if folds or demanded or not recipe.lean else None
        # A Mul before a convolution would break the chain of integer kernels.
        return EQUALIZE if folds and tensor not in self._unscalable else None

    def _input(self, layer: Layer, recipe: Recipe, weight_format: Format) -> Choice:
        """Of a layer with int8 weights."""
        assert recipe.activations is not None
        tensor, format = layer.activations[INPUT], recipe.activations
        choose = partial(self._activation, tensor, weight_format=weight_format, scaling=self._scaling(tensor, recipe))
        static = choose(UINT8 if format.dynamic else format)
        own_range = self._rules.calibration == "auto" and CLIP not in self._rules.settings
        may_scale_rows = layer.kind == "matmul" and not layer.traits and recipe.row_scales != "never" and own_range
        if may_scale_rows and (recipe.row_scales == "always" or self._is_heavy(tensor, static, weight_format)):
            # A range for the whole batch has no tail to fear either, and costs no op.
            static = choose(UINT8 if format.dynamic else format, by_row=True)
        if format.dynamic:  # the same methods, less the range
            methods = tuple(method for method in static.methods if method.name not in (CLIP, ROW_SCALE))
            return replace(static, format=format, methods=methods)
        return static

    def _is_heavy(self, tensor: str, static: Choice, weight_format: Format) -> bool:
        return self._errors(tensor, static, weight_format).tail_index > _HEAVY_TAIL

    def _activation(
        self, tensor: str, format: Format, weight_format: Format, scaling: str | None, by_row: bool = False
    ) -> Choice:
        key = (tensor, format, weight_format, scaling, by_row)
        if key not in self._chosen:
            error = self._error_model(tensor, weight_format)
            bounds = self._bounds.get(tensor, UNBOUNDED)
            choice = choose_methods(self.observations[tensor], error, format, scaling, self._rules, by_row, bounds)
            self._known_errors[tensor, choice, weight_format] = error.parts(choice)
            self._chosen[key] = replace(choice, reason="the recipe; methods by the least error in the layer's result")
        return self._chosen[key]

    def _error_model(self, tensor: str, weight_format: Format) -> ErrorModel:
        products = [reader.name for reader in self._readers[tensor] if reader.kind in _PRODUCTS]
        weights = list(map(self._network.weights_by_input, products))
        return ErrorModel(self.observations[tensor], weights, weight_format, self._bounds.get(tensor, UNBOUNDED))

    def _errors(self, tensor: str, choice: Choice, weight_format: Format) -> Errors:
        if (key := (tensor, choice, weight_format)) not in self._known_errors:
            self._known_errors[key] = self._error_model(tensor, weight_format).parts(choice)
        return self._known_errors[key]

    def unseen_share(self, plan: Plan) -> float:
        """The loss to expect from values beyond the samples, as a share of the loss on values like theirs."""
        shares = []
        for layer in self.layers:
            choice, weights = plan.at(layer.name, INPUT), plan.at(layer.name, WEIGHT).format
            if layer.kind in _PRODUCTS and choice.format.is_integer and layer.activations[INPUT] in self.observations:
                errors = self._errors(layer.activations[INPUT], choice, weights)
                shares.append(errors.beyond / errors.within if errors.within else 0.0)
        return float(np.mean(shares)) if shares else 0.0

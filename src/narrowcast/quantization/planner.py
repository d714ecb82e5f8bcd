"""Turning a whole-model recipe into a Plan with a choice at every site."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, reduce

import numpy as np

from narrowcast.errors import InputError
from narrowcast.formats.format import F32, INT7_WEIGHTS, INT8_WEIGHTS, PAIRED_WEIGHTS, UINT8, Format
from narrowcast.progress import NO_LIMIT, Clock
from narrowcast.quantization.error_model import ErrorModel, Errors
from narrowcast.quantization.layer import INPUT, OUTPUT, UNBOUNDED, WEIGHT, Layer, Site
from narrowcast.quantization.methods.method import Method, Methods
from narrowcast.quantization.methods.registry import METHODS
from narrowcast.quantization.network import Network
from narrowcast.quantization.pins import Claim
from narrowcast.quantization.plan import Choice, Plan
from narrowcast.quantization.recipe import Recipe, operands
from narrowcast.quantization.rules import Rule, Rules
from narrowcast.quantization.site_search import SiteSearch
from narrowcast.quantization.statistics import Observation

_BY_ERROR = "the recipe; methods by the least error in the layer's result"


class Planner:
    def __init__(self, network: Network, observations: Mapping[str, Observation], rules: Rules, for_size: bool) -> None:
        self._network, self._claims = network, network.claims(rules)
        self.observations, self.rules, self.for_size = observations, rules, for_size
        self.layers = network.layers()
        self.statistics = {tensor: seen.statistics for tensor, seen in observations.items()}
        self.readers: dict[str, list[Layer]] = defaultdict(list)
        for layer in self.layers:
            for role in layer.input_roles:
                self.readers[layer.activations[role]].append(layer)
        self.bounds = {layer.activations[OUTPUT]: layer.bounds for layer in self.layers if OUTPUT in layer.activations}
        gates = [layer for layer in self.layers if layer.type.is_gate]
        self.gates_before = {name: gate for gate in gates for name in (gate.activations[OUTPUT], *gate.scaled_tensors)}
        self.unscalable: set[str | None] = set()
        """In the plan being made, the results of layers whose weights cannot take in a scale for each channel."""
        self._chosen: dict[Hashable, Methods] = {}
        self._errors: dict[tuple[str, Choice, Format], Errors] = {}
        self.error_model = lru_cache(maxsize=1)(self._error_model)  # each is as large as its layers' weights

    def plan(
        self, recipe: Recipe, weight_format: Format, clock: Clock = NO_LIMIT, only: Collection[str] | None = None
    ) -> Plan:
        """No rule may conflict with `recipe`."""
        choices, rules = dict[Site, Choice](), self.rules.for_layers(self.layers, recipe)
        recipes = {name: rule.recipe for name, rule in rules.items() if rule.recipe}
        self.unscalable = {
            layer.activations.get(OUTPUT) for layer in self.layers if recipes.get(layer.name, recipe).one_weight_scale
        }
        for layer in (layer for layer in self.layers if only is None or layer.name in only):
            clock.check()
            rule, claims = rules.get(layer.name), self._claims.get(layer.name, ())
            deciding = claims[-1].rule if claims else rule
            if deciding and deciding.format == F32 and (recipe.floats_by_layer or not claims):
                choices |= dict.fromkeys(layer.sites, Choice(recipe.fallback, reason=str(deciding)))
                continue
            site = SiteSearch(self, layer, INPUT, recipes.get(layer.name, recipe), weight_format)
            site = _follow_rules(site, rule, claims)
            reason = self._why_float(site, claims[-1] if claims else None)
            for name, role in layer.sites:
                choice = None if reason else _choose(replace(site, role=role))
                if claims and choice and choice.format.is_scaled:
                    choice = replace(choice, reason=str(deciding), pinned=True)
                choices[Site(name, role)] = choice or Choice(
                    recipe.floats, reason=reason or "no quantized layer reads it"
                )
        return Plan(recipe.form, recipe.rewrites, recipe.options, tuple(choices.items()))

    def _why_float(self, site: SiteSearch, claim: Claim | None) -> str | None:
        layer = site.layer
        if claim is None and layer.sets_length:
            return "it decides how long an output is"
        if claim is None:
            return self._obstacle(layer, site.recipe, self.for_size) or layer.type.why_float(site)
        if not claim.format.is_scaled:
            return str(claim.rule)
        if (obstacle := self._obstacle(layer, site.recipe, for_size=True)) and claim.exact:
            raise InputError(
                f"{claim.rule} cannot be applied to the {layer.op} {layer.name!r}: {obstacle}. f32 would work."
            )
        return obstacle

    def _obstacle(self, layer: Layer, recipe: Recipe, for_size: bool) -> str | None:
        if recipe.activations is None:
            return "the recipe has no integers"
        if not recipe.takes(layer.op):
            return f"the device takes no {layer.op} in int8, in this form"
        if recipe.weights and recipe.weights.in_groups:
            if not layer.type.takes_groups or layer.traits:
                return f"only embeddings and MatMuls by one right-hand matrix take {recipe.weights}"
            if not self.observations:
                return None  # there is no data, and rounding to nearest needs none
        elif recipe.weights and (not layer.type.takes_wide_formats or layer.traits):
            return f"only plain convolutions and MatMuls by one right-hand matrix take {recipe.activations}"
        if unusable := [tensor for tensor in layer.activations.values() if tensor not in self.observations]:
            return f"{unusable[0]} held inf or NaN, was empty, or was never reached in calibration"
        return None if for_size and recipe.expands_weights else _lacks_kernel(layer, recipe)

    def choose_methods(self, site: SiteSearch, format: Format) -> Choice:
        """Once for each tensor, so that its readers agree. A dynamic format gets a static one's methods."""
        gate = next((reader for reader in self.readers[site.tensor] if reader.type.is_gate), None)
        if gate and gate.activations[OUTPUT] in self.observations:
            # Its input is scaled and clipped as its result is: what is large passes through it unchanged.
            return self.choose_methods(replace(site, layer=gate, role=OUTPUT), format)
        layer, role, is_dynamic = site.layer, site.role, format.dynamic and not format.in_groups
        site = replace(site, format=UINT8 if is_dynamic else format)
        fitting = [method for method in METHODS.values() if method.fits(layer, role, site.format)]
        if site.tensor not in self.observations:
            fitting = [method for method in fitting if not method.needs_statistics]
        if not self._may_add_ops(site, [method for method in fitting if method.adds_op]):
            fitting = [method for method in fitting if not method.adds_op]
        site = replace(site, tried=tuple(method for method in fitting if method.is_tried(site)))
        row_scales = any(method.scales_rows for method in site.tried) and site.recipe.row_scales
        key = (
            site.tensor,
            role == WEIGHT,
            site.format,
            site.recipe.gates if site.gate_before else site.weight_format,  # a gate and its readers must agree
            site.tried,
            row_scales,
            site.recipe.balanced,
        )
        if key not in self._chosen:
            self._chosen[key] = reduce(lambda chosen, method: method.choose(site, chosen), site.tried, Methods())
            if role != WEIGHT and site.tried:  # while its error model is at hand
                self._errors_of(site.tensor, Choice(site.format, self._chosen[key]), site.weight_format)
        methods = tuple(applied for applied in self._chosen[key] if applied.method.fits(layer, role, format))
        by_error = role != WEIGHT or (format.in_groups and layer.type.linear)
        return Choice(format, methods, _BY_ERROR if by_error else "the recipe")

    def _may_add_ops(self, site: SiteSearch, methods: Sequence[Method]) -> bool:
        if not site.transforms_input or not all(layer.type.rowwise for layer in self.linear_readers(site.tensor)):
            return False
        return site.scales_fold or not site.recipe.lean or any(map(site.settings.demands, methods))

    def linear_readers(self, tensor: str) -> list[Layer]:
        return [layer for layer in self.readers[tensor] if layer.type.linear]

    def input_weights(self, tensor: str) -> list[np.ndarray]:
        return [self._network.weights_by_input(layer.name) for layer in self.linear_readers(tensor)]

    def _error_model(self, tensor: str, weight_format: Format) -> ErrorModel:
        bounds = self.bounds.get(tensor, UNBOUNDED)
        return ErrorModel(self.observations[tensor], self.input_weights(tensor), weight_format, bounds)

    def _errors_of(self, tensor: str, choice: Choice, weight_format: Format) -> Errors:
        if (key := (tensor, choice, weight_format)) not in self._errors:
            self._errors[key] = self.error_model(tensor, weight_format).parts(choice)
        return self._errors[key]

    def unseen_share(self, plan: Plan) -> float:
        """The loss to expect from values beyond the samples, as a share of the loss on values like theirs."""
        shares = []
        for layer in self.layers:
            choice, weights = plan.at(layer.name, INPUT), plan.at(layer.name, WEIGHT).format
            has_weights = layer.weights and layer.type.multiplies and layer.type.clips
            if has_weights and choice.format.is_integer and layer.activations[INPUT] in self.observations:
                errors = self._errors_of(layer.activations[INPUT], choice, weights)
                shares.append(errors.beyond / errors.within if errors.within else 0.0)
        return float(np.mean(shares)) if shares else 0.0


def _follow_rules(site: SiteSearch, rule: Rule | None, claims: Sequence[Claim]) -> SiteSearch:
    """A bare int8 leaves the details to the recipe and the target, unless --dt gives it to an activation."""
    recipe, weight_format = site.recipe, site.weight_format
    if not site.layer.type.saturates:
        weight_format = INT8_WEIGHTS
    if recipe.one_weight_scale:
        weight_format = replace(weight_format, granularity="tensor")
    elif recipe.pairs and site.layer.type.saturates:
        weight_format = PAIRED_WEIGHTS
    if rule and rule.format and rule.format.granularity == "channel":
        weight_format = rule.format
    for claim in claims:
        if operands(claim.format):
            recipe = recipe.in_format(claim.format)
            continue
        if recipe.weights:
            recipe = replace(recipe, activations=UINT8, weights=None)
        if claim.format.granularity == "channel":
            weight_format = claim.format
        elif claim.format.is_scaled and claim.part == "input" and claim.rule.flag == "--dt":
            recipe = replace(recipe, activations=claim.format)
    is_conv = site.layer.gives_floats and not site.gives_floats
    if weight_format.paired and (is_conv or weight_format not in site.layer.type.formats(WEIGHT)):
        weight_format = INT7_WEIGHTS  # its kernel may pair other weights, and these are safe in any order
    pinned = [claim.format for claim in claims]
    return replace(site, recipe=recipe, weight_format=recipe.weights or weight_format, pinned=pinned)


def _choose(site: SiteSearch) -> Choice | None:
    recipe, layer = site.recipe, site.layer
    assert recipe.activations is not None
    if site.role == WEIGHT:
        return layer.type.choose_weights(site)
    if site.weight_format.in_groups and recipe.activations.is_simulated:
        return Choice(recipe.activations, reason="the recipe")
    if site.weight_format.in_groups:
        return Choice(recipe.floats, reason="the weights alone are quantized")
    if reason := _lacks_kernel(layer, recipe):
        return Choice(recipe.floats, reason=reason)
    if recipe.weights:  # no kernel for these formats rounds its own result
        return site.with_methods(recipe.activations) if site.role == INPUT else None
    return layer.type.choose_activation(site)


def _lacks_kernel(layer: Layer, recipe: Recipe) -> str | None:
    if layer.gives_floats and recipe.convs_as_matmuls:
        return None
    trait = next((trait for trait in layer.traits if trait in recipe.no_kernel), None)
    return trait and f"the runtime has no int8 kernel for {trait} in this form"

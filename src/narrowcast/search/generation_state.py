"""What has been chosen so far for each graph of a model that generates, and the steps that change it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from narrowcast.formats.format import DYNAMIC_UINT8, INT8_WEIGHTS, PAIRED_WEIGHTS
from narrowcast.quantization.generation import join_plans
from narrowcast.quantization.layer import INPUT, WEIGHT, Layer, Site
from narrowcast.quantization.plan import Choice, Plan
from narrowcast.quantization.recipe import SCALES_APART, Recipe
from narrowcast.runtimes.target import Target


@dataclass(frozen=True)
class Part:
    """What was chosen for one graph."""

    target: Target
    recipe: Recipe
    plan: Plan
    words: tuple[str, ...]

    def rewritten(self, rewrite: str, words: str, instead_of: Collection[str] = ()) -> Part:
        kept = [name for name in self.plan.rewrites if name not in instead_of]
        said = [word for word in self.words if word.replace(" ", "_") not in instead_of]
        return replace(self, plan=replace(self.plan, rewrites=(*kept, rewrite)), words=(*said, words))

    def with_layers(self, other: Plan, layers: Collection[str]) -> Part:
        choices = tuple((site, other.at(*site) if site.layer in layers else own) for site, own in self.plan.choices)
        return replace(self, plan=replace(self.plan, choices=choices))

    def in_columns(self, layers: Sequence[Layer], recipe: Recipe, rotation: str) -> Part:
        """Its weights in groups get one scale for each column, and their inputs one range for each call."""
        choices, reason = dict(self.plan.choices), "the recipe without groups"
        free = self.plan.widenable_layers
        weights = PAIRED_WEIGHTS if recipe.pairs else self.target.capabilities.weight_format
        for layer in (layer for layer in layers if layer.name in free):
            own, format = self.plan.at(layer.name, WEIGHT), weights if layer.type.multiplies else INT8_WEIGHTS
            if own.format.in_groups:
                methods = tuple(applied for applied in own.methods if applied.method.fits(layer, WEIGHT, format))
                choices[Site(layer.name, WEIGHT)] = Choice(format, methods, reason)
            if own.format.in_groups and layer.type.multiplies:
                choices[Site(layer.name, INPUT)] = Choice(DYNAMIC_UINT8, reason=reason)
        plan = Plan(
            recipe.form, (*self.plan.rewrites, SCALES_APART, rotation), self.plan.options, tuple(choices.items())
        )
        return replace(self, plan=plan, words=("int8 dynamic", rotation.replace("_", " "), *self.words[1:]))


@dataclass(frozen=True)
class State:
    decoder: Part
    encoder: Part | None

    @property
    def plan(self) -> Plan:
        if self.encoder is None:
            return self.decoder.plan
        return join_plans(self.decoder.plan, self.encoder.plan, self.encoder.target.name)

    def __str__(self) -> str:
        decoder = ", ".join(self.decoder.words)
        if (encoder := self.encoder) is None:
            return decoder
        elsewhere = "" if encoder.target.name == self.decoder.target.name else f" on {encoder.target.name}"
        return f"encoder {', '.join(encoder.words)}{elsewhere}; decoder {decoder}"

"""A Plan in plain words, for someone who does not know the recipes' names."""

from __future__ import annotations

from collections import Counter

from narrowcast.formats.format import F32
from narrowcast.quantization.generation import CACHES, SHORT_WINDOWS, SHORTLISTS
from narrowcast.quantization.layer import INPUT, WEIGHT
from narrowcast.quantization.plan import Plan

# The rewrites that change the numbers. The exact ones need no mention.
_INEXACT = {
    "approximate_gelu": "an approximate GELU",
    **{name: f"an int{bits} cache" for bits, name in CACHES.items()},
    **{name: f"exact scores for only the {count} likeliest tokens" for count, name in SHORTLISTS.items()},
    **dict.fromkeys(SHORT_WINDOWS.values(), "less of the silence after a clip"),
}


def describe_plan(plan: Plan) -> str:
    """Such as `int8 weights and inputs in 34 of 38 layers, the rest in bf16`."""
    if plan.form == "original":
        return "the original model"
    rewrites = (*plan.rewrites, *(plan.encoder.rewrites if plan.encoder else ()))
    extras = [_INEXACT[name] for name in dict.fromkeys(rewrites) if name in _INEXACT]
    if 2 * sum(choice.scales_rows for _, choice in plan.choices) > len(plan.integer_layers):
        extras.append("a scale for each row of inputs")
    extras += [words for words, used in (("pruning", plan.cuts), ("token merging", plan.merges)) if used]
    extras += [f"hard-swish for {len(plan.hard_swishes)} of its SiLUs"] if plan.hard_swishes else []
    return _precision(plan) + (f", with {_listed(extras)}" if extras else "")


def _precision(plan: Plan) -> str:
    halves = [format for format in (plan.runtime_floats, *plan.formats) if format != F32 and not format.is_scaled]
    if not plan.integer_layers:
        formats = [choice.format for site, choice in plan.choices if site.role == WEIGHT]
        wide = formats.count(F32) if plan.runtime_floats == F32 else 0
        share = f" in {len(formats) - wide} of {len(formats)} layers" if 0 < wide < len(formats) else ""
        return f"{halves[0]} in place of f32{share}" if halves else "the float model"
    weighted = {site.layer for site, _ in plan.choices if site.role == WEIGHT}
    # Tables that are only looked up have no input, and would lengthen the sentence for little.
    layers = [site.layer for site, _ in plan.choices if site.role == INPUT and site.layer in weighted]
    if plan.integer_layers.isdisjoint(layers):
        layers = sorted(weighted & plan.integer_layers or plan.integer_layers)
    (first, count), *others = Counter(_operands(plan, n) for n in layers if n in plan.integer_layers).most_common()
    if count < len(layers):
        first += f" in {count} of {len(layers)} layers"
    text = _listed([first, *(f"{words} in {count}" for words, count in others)])
    return f"{text}, the rest in {halves[0]}" if halves else text


def _operands(plan: Plan, layer: str) -> str:
    weights, inputs = plan.at(layer, WEIGHT).format, plan.at(layer, INPUT).format
    own, read = (format.element.replace("uint", "int") for format in (weights, inputs))
    if not inputs.is_scaled:
        return f"{own} weights"
    text = f"{read} inputs"
    if weights.is_scaled:
        text = f"{own} weights and {'inputs' if own == read else text}"
    return f"{text} (scaled at each call)" if inputs.dynamic else text


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))

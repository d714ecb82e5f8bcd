"""What a plan can say of a model that generates, besides its layers' formats. docs/generating.md explains each."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from narrowcast.quantization.plan import GraphPlan, Plan

LAST_LOGITS = "last_logits"
ROTATIONS = {False: "rotate_outliers", True: "rotate_all"}
"""By whether every input is rotated."""
SHORT_WINDOWS = {step: f"short_window_{step}" for step in (4, 2)}
SHORTLISTS = {count: f"shortlist_{count}" for count in (32, 256)}
CACHES = {bits: f"int{bits}_cache" for bits in (8, 4)}


@dataclass(frozen=True)
class Abilities:
    """What the graphs allow."""

    heads: tuple[str, ...]
    """The layers that score the vocabulary."""
    cache: tuple[str, ...]
    """The outputs whose statistics let the cache be quantized. Empty if it cannot be."""
    has_window: bool


def rotation_of(plan: Plan) -> str | None:
    return next((name for name in plan.rewrites if name in ROTATIONS.values()), None)


def join_plans(decoder: Plan, encoder: Plan, target: str) -> Plan:
    """`target` is the encoder's."""
    own = GraphPlan(target, encoder.form, encoder.rewrites, encoder.options)
    return replace(decoder, choices=(*encoder.choices, *decoder.choices), encoder=own)


def split_plan(plan: Plan, encoder_layers: Collection[str]) -> tuple[Plan, Plan | None]:
    """The decoder's, and the encoder's."""
    if (own := plan.encoder) is None:
        return plan, None
    first = tuple((site, choice) for site, choice in plan.choices if site.layer in encoder_layers)
    rest = tuple((site, choice) for site, choice in plan.choices if site.layer not in encoder_layers)
    return replace(plan, choices=rest, encoder=None), Plan(own.form, own.rewrites, own.options, first)

"""The layers' part of report.json: what became of each, what it costs, and what it risks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from narrowcast.formats.format import F32, Format
from narrowcast.measure.profile import LayerTime
from narrowcast.quantization.layer import COMPUTE, INPUT, WEIGHT
from narrowcast.quantization.plan import Choice, Plan
from narrowcast.search.outcome import Outcome
from narrowcast.search.sensitivity import Sensitivity
from narrowcast.store.report import LayerRecord

AS_GIVEN = "as given"
"""The format of a layer in a model that came with 16-bit floats in it, and is kept."""


def describe_layers(
    outcome: Outcome, times: Mapping[str, LayerTime], on_float_kernels: Collection[str], has_halves: bool
) -> list[LayerRecord]:
    plan, sensitivities, slow = outcome.winner.plan, _sensitivities(outcome.sensitivity), set(on_float_kernels)
    by_layer: dict[str, dict[str, Choice]] = defaultdict(dict)
    for site, choice in plan.choices:
        by_layer[site.layer][site.role] = choice
    rows = []
    for layer in outcome.layers:
        choices, time = by_layer[layer.name], times.get(layer.name)
        format, reason = _fate(choices, plan)
        rows.append(
            LayerRecord(
                name=layer.name,
                op=layer.op,
                weights=layer.weights,
                format=AS_GIVEN if has_halves and plan.form == "original" and format == "f32" else format,
                formats={role: str(choice.format) for role, choice in choices.items()},
                methods=list(dict.fromkeys(str(m) for choice in choices.values() for m in choice.methods)),
                float_reason=reason,
                on_float_kernel=layer.name in slow,
                sensitivity=sensitivities.get(layer.name),
                time=asdict(time) if time else None,
            )
        )
    return rows


def _fate(choices: Mapping[str, Choice], plan: Plan) -> tuple[str, str | None]:
    """The type that stands for the layer, and why that is a float, if it is."""
    ordered = [choices[role] for role in dict.fromkeys((WEIGHT, INPUT, *choices)) if role in choices]
    if scaled := [choice.format for choice in ordered if choice.format.is_scaled]:
        return _type_name(scaled[0]), None
    if plan.form == "original" or not ordered:
        return str(plan.runtime_floats), "the original model is kept" if plan.form == "original" else "not in the plan"
    decisive = choices.get(COMPUTE, ordered[0])
    # In an f16 plan, an op that computes in f32 has its own reason. Any other has the reason for having no integers.
    reason = decisive.reason if decisive.format == F32 else ordered[0].reason
    return str(decisive.format if plan.runtime_floats == F32 else plan.runtime_floats), reason or "as the plan says"


def _type_name(format: Format) -> str:
    return format.element.replace("uint", "int")


def describe_sensitivity(sensitivity: Sensitivity | None) -> dict[str, Any] | None:
    if sensitivity is None:
        return None
    return {"formats": list(dict.fromkeys(map(_type_name, sensitivity.formats))), "samples": sensitivity.samples}


def _sensitivities(sensitivity: Sensitivity | None) -> dict[str, dict[str, Any]]:
    sensitivities = sensitivity.sensitivities if sensitivity else {}
    total = sum(sensitivities.values()) or 1.0
    return {
        name: {"share": error / total, "drift": error, "layers": len(group)}
        for group, error in sensitivities.items()
        for name in group
    }

"""The passes that write a conversion, and its note of the formats in the model's metadata."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from narrowcast.backends.onnx.writers.standard import standard_passes
from narrowcast.formats.format import Format
from narrowcast.quantization.capabilities import Capabilities
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.plan import Plan

FORMATS_KEY, SIMULATED_KEY = "narrowcast.formats", "narrowcast.simulated"


def conversion_passes(plan: Plan, target: Capabilities) -> list[Pass]:
    # A target's rewrites know nothing of casts, so a graph with narrow floats gets them only where its device's do.
    knows_casts = any(recipe.floats_by_layer for recipe in target.recipes(frozenset()))
    passes = target.passes() if plan.integer_layers and (knows_casts or not plan.narrow_floats) else standard_passes()
    return [*passes, Pass("record_formats", partial(_record_formats, formats=plan.formats))]


def _record_formats(model: ir.Model, formats: Sequence[Format]) -> None:
    for key, used in ((FORMATS_KEY, formats), (SIMULATED_KEY, [format for format in formats if format.is_simulated])):
        # What an earlier conversion rounded stays rounded.
        if names := [*map(str, used), *filter(None, model.metadata_props.get(key, "").split(","))]:
            model.metadata_props[key] = ",".join(dict.fromkeys(names))

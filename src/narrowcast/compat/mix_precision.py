"""Quantizing to bf16 or fp16."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from narrowcast.compat._backends import PYTORCH
from narrowcast.compat._evaluation import ScriptEvaluator
from narrowcast.compat._layers import LayerConfig
from narrowcast.compat._notices import no_effect
from narrowcast.compat._op_rules import OpRules
from narrowcast.compat._result import QuantizedModel
from narrowcast.compat._source import Source, open_source
from narrowcast.compat._tuning import Request, evaluation_samples, list_offered_recipes, make_stand_in_samples, tune
from narrowcast.compat._values import as_list, check_config
from narrowcast.compat.config import MixedPrecisionConfig
from narrowcast.errors import InputError
from narrowcast.formats.format import F32, Format

__all__ = ["fit"]

_SAMPLES = 32  # nothing is calibrated: they serve to time candidates and to rank layers


def fit(
    model: Any,
    conf: MixedPrecisionConfig | None = None,
    eval_func: Callable[[Any], Any] | None = None,
    eval_dataloader: Any = None,
    eval_metric: Any = None,
    *,
    config: MixedPrecisionConfig | None = None,
    **kwargs: Any,
) -> QuantizedModel | None:
    """The model in a 16-bit float, or None if none meets the accuracy criterion."""
    conf = check_config(MixedPrecisionConfig, conf, config)
    for name in kwargs:
        no_effect(name, "fit has no such argument")
    with open_source(model, conf) as source:
        exceptions = LayerConfig(OpRules.parse(conf.op_type_dict, conf.op_name_dict), {}, source.op_types)
        request = Request(_families(source, conf), exceptions, keep_f32=exceptions.ops_in_f32())
        evaluator = ScriptEvaluator.of(source, eval_func, eval_dataloader, eval_metric)
        samples = evaluation_samples(source, evaluator, _SAMPLES) or make_stand_in_samples(source, conf)
        return tune(source, conf, request, samples, evaluator)


def _families(source: Source, conf: MixedPrecisionConfig) -> list[str]:
    """The script runs the file by itself, so a precision that only a runtime's option sets would not be used."""
    floats = [
        recipe for recipe in list_offered_recipes(source, conf) if recipe.activations is None and recipe.floats != F32
    ]
    offered = {recipe.floats: recipe.family for recipe in floats if recipe.floats_by_layer}
    usable = {name: offered[format] for name in ("bf16", "fp16") if (format := Format.parse(name)) in offered}
    asked = as_list(conf.precisions)
    if families := [usable[name] for name in asked if name in usable]:
        return families
    if usable:
        fix = f"Use precisions={next(iter(usable))!r}."
    elif source.framework == PYTORCH:
        fix = "Use quantization.fit for int8."
    else:
        fix = (
            "Use quantization.fit for int8, narrowcast.optimize to try bf16 on OpenVINO, "
            "or narrowcast.convert to write a 16-bit file for another machine."
        )
    raise InputError(
        f"No model that narrowcast can save runs in {' or '.join(asked)} on {source.target.name} here. {fix}"
    )

"""Post-training quantization."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from narrowcast.compat._backends import PYTORCH
from narrowcast.compat._batches import record_calls, take_samples
from narrowcast.compat._evaluation import ScriptEvaluator
from narrowcast.compat._layers import LayerConfig, group_format, merge_settings
from narrowcast.compat._notices import no_effect
from narrowcast.compat._op_rules import ACTIVATION, WEIGHT, OpRules
from narrowcast.compat._recipes import UNROUNDED, given_recipes, recipe_methods
from narrowcast.compat._result import QuantizedModel
from narrowcast.compat._source import Source, open_source
from narrowcast.compat._tuning import Request, evaluation_samples, list_offered_recipes, make_stand_in_samples, tune
from narrowcast.compat._values import as_list, check_config
from narrowcast.compat.config import PostTrainingQuantConfig
from narrowcast.errors import InputError
from narrowcast.quantization.methods.awq import Awq
from narrowcast.quantization.methods.gptq import Gptq
from narrowcast.quantization.methods.registry import METHODS

__all__ = ["fit"]

_FORMS = {"QOperator": "qoperator", "QDQ": "qdq"}  # the first that a target has is the default


def fit(
    model: Any,
    conf: PostTrainingQuantConfig,
    calib_dataloader: Any = None,
    calib_func: Callable[[Any], object] | None = None,
    eval_func: Callable[[Any], Any] | None = None,
    eval_dataloader: Any = None,
    eval_metric: Any = None,
    **kwargs: Any,
) -> QuantizedModel | None:
    """The quantized model, or None if none meets the accuracy criterion. With no evaluator it quantizes once."""
    conf = check_config(PostTrainingQuantConfig, conf)
    for name in kwargs:
        no_effect(name, "fit has no such argument")
    with open_source(model, conf) as source:
        evaluator = ScriptEvaluator.of(source, eval_func, eval_dataloader, eval_metric)
        samples = _calibration_samples(source, conf, calib_dataloader, calib_func, evaluator)
        request = _make_request(source, conf, samples is not None)
        _warn_of_idle_settings(source, conf, request)
        return tune(
            source, conf, request, make_stand_in_samples(source, conf) if samples is None else samples, evaluator
        )


def _calibration_samples(
    source: Source, conf: PostTrainingQuantConfig, loader: Any, function: Any, evaluator: ScriptEvaluator | None
) -> Iterable[Any] | None:
    count, records = max(as_list(conf.calibration_sampling_size)), function is not None and source.framework == PYTORCH
    if function is not None and not records:
        no_effect("calib_func", "it is for PyTorch")
    if records and not callable(function):
        raise InputError(f"calib_func is a {type(function).__name__}. Give a function that calls the model.")
    if records and loader is not None:
        no_effect("calib_dataloader", "calib_func gives the samples")
    if not records and loader is None:
        return evaluation_samples(source, evaluator, count)
    if evaluator and evaluator.function and evaluator.loader is not None:
        no_effect("eval_dataloader", "eval_func gives the score")
    if records:
        return record_calls(source.model, function, "calib_func", count)
    return take_samples(loader, "calib_dataloader", source, count)


def _make_request(source: Source, conf: PostTrainingQuantConfig, has_samples: bool) -> Request:
    rules, recipes = OpRules.parse(conf.op_type_dict, conf.op_name_dict), given_recipes(conf.recipes)
    methods = {**recipe_methods(recipes), **_rounding_methods(rules)}
    calibration = _one_for_all(rules.values(ACTIVATION, "algorithm"), "activation") or "auto"
    if not has_samples:
        if demanded := [name for name, setting in methods.items() if setting is not False]:
            raise InputError(f"The method {demanded[0]} works from samples. Give a calib_dataloader.")
        methods, calibration = {name: False for name, method in METHODS.items() if method.settable}, "auto"
    exceptions = LayerConfig(rules, recipes, source.op_types)
    request = Request(_families(source, conf, has_samples), exceptions, methods=methods, calibration=calibration)
    if conf.approach != "weight_only":
        return replace(request, portable=bool(conf.reduce_range))
    # The rules that would match any MatMul set the recipe, which the layers that no rule names follow too.
    general = [rule for rule in rules if rule.matches({""}, {"MatMul"})]
    format = group_format(merge_settings(general))
    return replace(request, families=[f"w{format.bits}"])


def _families(source: Source, conf: PostTrainingQuantConfig, has_samples: bool) -> list[str]:
    if conf.approach == "static" and not has_samples:
        or_else = ", a calib_func" if source.framework == PYTORCH else ""
        raise InputError(f"Static quantization needs samples. Give a calib_dataloader{or_else}, or approach='dynamic'.")
    offered = {recipe.family for recipe in list_offered_recipes(source, conf, bool(conf.reduce_range))}
    forms = [form for form in _FORMS.values() if form in offered]
    if _FORMS.get(conf.quant_format) in forms:
        forms = [_FORMS[conf.quant_format]]
    if conf.quant_format == "QDQ" and conf.approach == "auto" and has_samples and source.framework != PYTORCH:
        offered -= {"dynamic"}  # which is always written as integer ops
    static = forms[:1] if has_samples else []
    by_approach = {"static": static, "dynamic": ["dynamic"], "auto": [*static, "dynamic"], "weight_only": ["w4"]}
    if families := [family for family in by_approach[conf.approach] if family in offered]:
        return families
    others = [approach for approach, families in by_approach.items() if offered.intersection(families)]
    raise InputError(
        f"{source.target.name} has no recipe for approach={conf.approach!r} with these settings. "
        + (f"Choose from: {', '.join(others)}." if others else "Give samples, and exclude no precision that it needs.")
    )


def _rounding_methods(rules: OpRules) -> dict[str, bool | float]:
    algorithm = _one_for_all(rules.values(WEIGHT, "algorithm") - {"minmax"}, "weight")
    return {Gptq.name: algorithm == "GPTQ", Awq.name: algorithm == "AWQ"} if algorithm else {}


def _one_for_all(algorithms: set[str], part: str) -> str | None:
    if len(algorithms) > 1:
        no_effect(f"Giving layers different {part} algorithms", "one serves the whole model, so the search chooses")
    return algorithms.pop() if len(algorithms) == 1 else None


def _warn_of_idle_settings(source: Source, conf: PostTrainingQuantConfig, request: Request) -> None:
    form = "QDQ" if request.families[0] == "qdq" or source.framework == PYTORCH else "QOperator"
    unrounded = set(given_recipes(conf.recipes).get(UNROUNDED, ())) - {"MatMul", "Gemm", "Linear"}
    may_saturate = source.target.capabilities.on_cpu and conf.approach != "weight_only"
    for what, idle, why in (
        ("domain", conf.domain != "auto", "the layers are found from the graph"),
        ("diagnosis", conf.diagnosis, "`narrowcast verify` shows where two models part"),
        ("quant_format", conf.quant_format not in ("default", form), f"on {source.target.name} this model is {form}"),
        (UNROUNDED, unrounded and "qoperator" in request.families, "an integer op rounds its own result"),
        ("reduce_range", conf.reduce_range and not may_saturate, "only int8 on a CPU can saturate"),
        ("reduce_range=False", conf.reduce_range is False and may_saturate, "8-bit weights saturate without VNNI"),
    ):
        if idle:
            no_effect(what, why)

"""One search under the old interface's rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from narrowcast.api.optimize import optimize
from narrowcast.api.result import Result
from narrowcast.compat._backends import PYTORCH
from narrowcast.compat._batches import as_item, drop_answers, record_calls, take_samples
from narrowcast.compat._evaluation import GivesAnswers, ScriptError, ScriptEvaluator
from narrowcast.compat._layers import ConfigRules, LayerConfig
from narrowcast.compat._notices import no_effect, tell, warn
from narrowcast.compat._result import QuantizedModel
from narrowcast.compat._settings import workdir
from narrowcast.compat._source import Source
from narrowcast.compat._values import as_list
from narrowcast.compat.config import AccuracyCriterion, MixedPrecisionConfig, PostTrainingQuantConfig, TuningCriterion
from narrowcast.data.generated import generate_feeds
from narrowcast.data.readers.objects import ANSWERS
from narrowcast.errors import InputError
from narrowcast.formats.format import Format
from narrowcast.quantization.methods.settings import MethodSettings
from narrowcast.quantization.recipe import Recipe
from narrowcast.quantization.rules import parse_pins
from narrowcast.report.terminal import ms_text
from narrowcast.search.policy import Policy
from narrowcast.search.recipes import list_recipes
from narrowcast.store.report import Report

Config = PostTrainingQuantConfig | MixedPrecisionConfig

# 0.99 of a score of 1 is within 1%, though in floats the difference comes to a little more.
_ROUNDING = 1e-9
_STAND_INS = 8


@dataclass(frozen=True)
class Request:
    """What is to be quantized, and how."""

    families: Sequence[str]
    layers: LayerConfig
    methods: Mapping[str, bool | float] = field(default_factory=dict)
    calibration: str = "auto"
    portable: bool = False
    keep_f32: Sequence[str] = ()


def list_offered_recipes(source: Source, conf: Config, portable: bool = False) -> list[Recipe]:
    excluded = list(map(Format.parse, as_list(conf.excluded_precisions)))
    return [recipe for recipe in list_recipes(source.target, portable) if recipe.floats not in excluded]


def evaluation_samples(source: Source, evaluator: ScriptEvaluator | None, count: int) -> Iterable[Any] | None:
    """Real samples, where no loader for calibration was given."""
    if evaluator and evaluator.loader is not None:
        return take_samples(evaluator.loader, "eval_dataloader", source, count)
    if evaluator and evaluator.function and source.framework == PYTORCH:
        return record_calls(source.model, evaluator.function, "eval_func", count)
    return None


def make_stand_in_samples(source: Source, conf: Config) -> Iterable[Any]:
    """Samples on which candidates can be run and timed, and from which nothing is to be learned."""
    if source.framework != PYTORCH:
        return generate_feeds(source.inputs, _STAND_INS)
    if conf.example_inputs is None:
        raise InputError(
            "A module has to be called to be quantized. Give example_inputs, a dataloader or an eval_func."
        )
    return [as_item(conf.example_inputs)]


def tune(
    source: Source, conf: Config, request: Request, data: Iterable[Any], evaluator: ScriptEvaluator | None
) -> QuantizedModel | None:
    _warn_of_idle_settings(source, conf, evaluator)
    tuning, offered = conf.tuning_criterion, list_offered_recipes(source, conf, request.portable)
    rules = ConfigRules(
        parse_pins(request.keep_f32, None), MethodSettings.parse(request.calibration, request.methods), request.layers
    )
    policy = Policy(
        must_quantize=True,
        takes_first=not (evaluator and tuning.timeout),
        most_scored=tuning.max_trials,
        at_face_value=True,
        any_loss=evaluator is None,
        excluded_floats=list(map(Format.parse, as_list(conf.excluded_precisions))),
        runtime_options=source.target.name != "ort-cpu",  # the script opens the file with none
    )
    settings: dict[str, Any] = _criteria(conf.accuracy_criterion, tuning, evaluator) if evaluator else {}
    search: Callable[..., Result] = partial(
        optimize,
        source.model,
        evaluate=evaluator,
        objective="size" if _objective(tuning) in ("modelsize", "footprint") else "latency",
        targets=source.target.name,
        workdir=workdir(),
        portable=request.portable,
        recipes={recipe.family for recipe in offered} & set(request.families),
        calibration=request.calibration,
        methods=request.methods,
        keep_f32=request.keep_f32,
        progress=True,
        _policy=policy,
        _rules=rules,
        **settings,
    )
    try:
        if source.framework == PYTORCH:
            result = _search_module(search, list(data), conf.example_inputs, evaluator)
        else:
            result = search(drop_answers(item, [spec.name for spec in source.inputs]) for item in data)
    except ScriptError as carrier:
        raise carrier.error from carrier.error.__cause__  # the carrier is no part of its story
    request.layers.warn()
    quantized = bool(result._plan.plan.formats)
    for line in _account(result._report, quantized, evaluator is not None):
        tell(line)
    return QuantizedModel(result, source.framework, source.config, source.files) if quantized else None


def _objective(tuning: TuningCriterion) -> str:
    """Accuracy is the budget's concern."""
    return next((name for name in tuning.objectives if name != "accuracy"), "performance")


def _search_module(
    search: Callable[..., Result], items: list[Any], example: Any, evaluator: ScriptEvaluator | None
) -> Result:
    """An export takes labels always or never. It takes them if the example has them, or `eval_func` gives them."""
    takes = [key for key in ANSWERS if isinstance(example, Mapping) and key in example]
    if evaluator:
        evaluator.takes = takes
    try:
        return search([drop_answers(item, takes) for item in items], example_inputs=example)
    except GivesAnswers as call:
        example = call.arguments
    warn("eval_func gives the model labels, so the result needs them in every call. To do without, leave them out.")
    return _search_module(search, items, example, evaluator)


def _criteria(accuracy: AccuracyCriterion, tuning: TuningCriterion, evaluator: ScriptEvaluator) -> dict[str, Any]:
    loss, relative = float(accuracy.tolerable_loss) * (1 + _ROUNDING), accuracy.criterion == "relative"
    if relative and loss >= 1:
        no_effect("A relative tolerable_loss beyond 0.9999", "a budget is less than the whole score")
        loss = 0.9999
    if evaluator.measures_error and accuracy.higher_is_better:
        no_effect("higher_is_better=True", "the metric is an error, so lower is better")
    return {
        "budget": f"{100 * loss!r}%" if relative else loss,
        "higher_is_better": accuracy.higher_is_better and not evaluator.measures_error,
        "time_limit": float(tuning.timeout) or None,
    }


def _warn_of_idle_settings(source: Source, conf: Config, evaluator: ScriptEvaluator | None) -> None:
    tuning, usual, one_search = conf.tuning_criterion, TuningCriterion(), "narrowcast has one search"
    unscored = "there is no eval_func or eval_metric, so the model is quantized once"
    for what, idle, why in (
        ("strategy", tuning.strategy != usual.strategy, one_search),
        ("strategy_kwargs", tuning.strategy_kwargs, one_search),
        ("quant_level", conf.quant_level != "auto", one_search),
        ("objective='accuracy'", tuning.objectives == ["accuracy"], "the fastest model in budget wins"),
        ("Naming several objectives", len(tuning.objectives) > 1, f"the search has one, {_objective(tuning)}"),
        ("example_inputs", source.framework != PYTORCH and conf.example_inputs is not None, "it is for PyTorch"),
        ("accuracy_criterion", not evaluator and conf.accuracy_criterion != AccuracyCriterion(), unscored),
        ("timeout", not evaluator and tuning.timeout, unscored),
    ):
        if idle:
            no_effect(what, why)


def _account(report: Report, quantized: bool, evaluated: bool) -> Iterable[str]:
    quality, miss = report.quality, report.nearest_miss
    if not quantized:
        yield f"{report.verdict.partition(', so the result is')[0].rstrip('.')}, so fit returns None."
        if miss and miss.score is not None:
            scores = f"{miss.score:.6g} against {quality.float_score:.6g}"
            yield f"The nearest was {miss.name}, which scores {scores}."
    else:
        yield report.verdict
        if evaluated:
            yield f"It scores {quality.score:.6g}, and the float model {quality.float_score:.6g}."
        else:
            yield "Its accuracy was not evaluated."
        if (own := report.latency_ms) and (original := report.float_latency_ms):
            yield f"A batch takes {ms_text(own.value)} ms, and {ms_text(original.value)} ms in float."
    if 0 < (used := quality.samples["calibration"]) < (read := quality.samples["search"]):
        yield f"Calibration used {used} of the {read} batches that were read."
    yield from report.warnings

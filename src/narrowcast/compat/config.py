"""The config classes. Scripts change them after making them, so `fit` checks them again."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field
from numbers import Integral, Real
from typing import Any

from narrowcast.compat._backends import check_names
from narrowcast.compat._op_rules import OpRules
from narrowcast.compat._recipes import check_recipes
from narrowcast.compat._values import as_list, require_kind, require_whole
from narrowcast.errors import InputError, require_one_of

__all__ = ["AccuracyCriterion", "BenchmarkConfig", "MixedPrecisionConfig", "PostTrainingQuantConfig", "TuningCriterion"]

_STRATEGIES = (
    "basic", "auto", "bayesian", "conservative", "exhaustive", "hawq_v2", "mse", "mse_v2", "random", "sigopt", "tpe",
)  # fmt: skip
_APPROACHES = ("static", "dynamic", "auto", "weight_only")
_DOMAINS = ("auto", "cv", "object_detection", "nlp", "recommendation_system")
_FLOATS = ("bf16", "fp16")


@dataclass(slots=True)
class AccuracyCriterion:
    higher_is_better: bool = True
    criterion: str = "relative"
    tolerable_loss: float = 0.01

    def __post_init__(self) -> None:
        require_kind("higher_is_better", self.higher_is_better, bool)
        require_one_of("criterion", self.criterion, ("relative", "absolute"))
        if not (isinstance(self.tolerable_loss, Real) and 0 <= self.tolerable_loss < math.inf):
            raise InputError(f"tolerable_loss cannot be {self.tolerable_loss!r}. Give a number of 0 or more.")

    @property
    def relative(self) -> float | None:
        return self.tolerable_loss if self.criterion == "relative" else None

    @relative.setter
    def relative(self, loss: float) -> None:
        self.criterion, self.tolerable_loss = "relative", loss

    @property
    def absolute(self) -> float | None:
        return self.tolerable_loss if self.criterion == "absolute" else None

    @absolute.setter
    def absolute(self, loss: float) -> None:
        self.criterion, self.tolerable_loss = "absolute", loss


@dataclass(slots=True)
class TuningCriterion:
    strategy: str = "basic"
    strategy_kwargs: Mapping[str, Any] | None = None
    timeout: float = 0
    max_trials: int = 100
    objective: str | Sequence[str] | Mapping[str, Any] = "performance"

    def __post_init__(self) -> None:
        require_one_of("strategy", self.strategy, _STRATEGIES)
        if not (isinstance(self.timeout, Real) and self.timeout >= 0):
            raise InputError(f"timeout cannot be {self.timeout!r}. Give seconds, or 0 to stop at the first in budget.")
        require_whole("max_trials", self.max_trials, 1)
        for objective in self.objectives or [None]:
            require_one_of("objective", objective, ("performance", "accuracy", "modelsize", "footprint"))

    @property
    def objectives(self) -> list[Any]:
        return as_list(self.objective.get("objective") if isinstance(self.objective, Mapping) else self.objective)


@dataclass(slots=True)
class PostTrainingQuantConfig:
    device: str = "cpu"
    backend: str = "default"
    domain: str = "auto"
    recipes: Mapping[str, Any] | None = field(default_factory=dict)
    quant_format: str = "default"
    inputs: Sequence[str] = field(default_factory=list)
    outputs: Sequence[str] = field(default_factory=list)
    approach: str = "static"
    calibration_sampling_size: int | Sequence[int] = field(default_factory=lambda: [100])
    op_type_dict: Mapping[str, Any] | None = None
    op_name_dict: Mapping[str, Any] | None = None
    reduce_range: bool | None = None
    example_inputs: Any = None
    excluded_precisions: Sequence[str] = field(default_factory=list)
    quant_level: str | int = "auto"
    accuracy_criterion: AccuracyCriterion = field(default_factory=AccuracyCriterion)
    tuning_criterion: TuningCriterion = field(default_factory=TuningCriterion)
    diagnosis: bool = False
    _: KW_ONLY
    model_name: str = ""
    ni_workload_name: str = "quantization"

    def __post_init__(self) -> None:
        _check_shared(self)
        require_one_of("domain", self.domain, _DOMAINS)
        require_one_of("quant_format", self.quant_format, ("default", "QDQ", "QOperator"))
        # The long names, such as post_training_static_quant, hold the short ones.
        self.approach = next((name for name in _APPROACHES if name in str(self.approach)), self.approach)
        require_one_of("approach", self.approach, _APPROACHES)
        for size in as_list(self.calibration_sampling_size) or [None]:
            require_whole("calibration_sampling_size", size, 1)
        if self.reduce_range is not None:
            require_kind("reduce_range", self.reduce_range, bool)
        check_recipes(self.recipes)


@dataclass(slots=True)
class MixedPrecisionConfig:
    device: str = "cpu"
    backend: str = "default"
    precisions: str | Sequence[str] = "bf16"
    inputs: Sequence[str] = field(default_factory=list)
    outputs: Sequence[str] = field(default_factory=list)
    quant_level: str | int = "auto"
    tuning_criterion: TuningCriterion = field(default_factory=TuningCriterion)
    accuracy_criterion: AccuracyCriterion = field(default_factory=AccuracyCriterion)
    excluded_precisions: Sequence[str] = field(default_factory=list)
    op_name_dict: Mapping[str, Any] | None = field(default_factory=dict)
    op_type_dict: Mapping[str, Any] | None = field(default_factory=dict)
    example_inputs: Any = None
    _: KW_ONLY
    model_name: str = ""
    precision: InitVar[str | Sequence[str] | None] = None
    """Another name for `precisions`."""

    def __post_init__(self, precision: str | Sequence[str] | None = None) -> None:  # noqa: RUF033
        self.precisions = precision or self.precisions
        _check_shared(self)
        for name in as_list(self.precisions):
            require_one_of("precision", name, _FLOATS)
        if not set(as_list(self.precisions)) - set(as_list(self.excluded_precisions)):
            raise InputError("No precision is left to try. Name one in precisions that is not in excluded_precisions.")


@dataclass(slots=True)
class BenchmarkConfig:
    inputs: Sequence[str] = field(default_factory=list)
    outputs: Sequence[str] = field(default_factory=list)
    backend: str = "default"
    device: str = "cpu"
    warmup: int = 5
    iteration: int = -1
    cores_per_instance: int | None = None
    num_of_instance: int | None = 1
    inter_num_of_threads: int | None = None
    intra_num_of_threads: int | None = None
    _: KW_ONLY
    diagnosis: bool = False
    model_name: str = ""
    ni_workload_name: str = "profiling"

    def __post_init__(self) -> None:
        check_names(self.backend, self.device)
        require_whole("warmup", self.warmup, 0)
        if not (isinstance(self.iteration, Integral) and self.iteration == -1):
            require_whole("iteration", self.iteration, 1)
        for name in ("cores_per_instance", "num_of_instance", "inter_num_of_threads", "intra_num_of_threads"):
            if (number := getattr(self, name)) is not None:
                require_whole(name, number, 1)


def _check_shared(conf: PostTrainingQuantConfig | MixedPrecisionConfig) -> None:
    check_names(conf.backend, conf.device)
    require_one_of("quant_level", str(conf.quant_level), ("auto", "0", "1"))
    for precision in as_list(conf.excluded_precisions):
        require_one_of("excluded precision", precision, _FLOATS)
    require_kind("accuracy_criterion", conf.accuracy_criterion, AccuracyCriterion)
    require_kind("tuning_criterion", conf.tuning_criterion, TuningCriterion)
    conf.accuracy_criterion.__post_init__()
    conf.tuning_criterion.__post_init__()
    OpRules.parse(conf.op_type_dict, conf.op_name_dict)

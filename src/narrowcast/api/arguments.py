"""The arguments of `optimize`, checked and grouped before any work is done."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from narrowcast.data.generation_samples import GenerationReader
from narrowcast.data.readers.reading import GUESS
from narrowcast.data.samples import Labels, SampleReader, Samples
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, require_one_of
from narrowcast.measure.budget import Budget
from narrowcast.measure.comparison import Comparison
from narrowcast.measure.evaluator import Evaluate
from narrowcast.quantization.methods.settings import MethodSettings
from narrowcast.quantization.recipe import FAMILIES
from narrowcast.quantization.rules import Rules
from narrowcast.runtimes.registry import OpLibraries, find_target, find_targets
from narrowcast.runtimes.target import Target
from narrowcast.search.objective import OBJECTIVES, Objective
from narrowcast.search.policy import Policy
from narrowcast.store.folder import PLAN, read_stored
from narrowcast.store.plan_file import PlanFile
from narrowcast.tasks.registry import KINDS, METRICS, NO_TASK, TASKS, task_of, task_to_read

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Scoring:
    """How a candidate's loss is measured, and how much is allowed."""

    budget: Budget
    evaluate: Evaluate | None
    higher_is_better: bool
    metric: str | None
    output_kinds: Mapping[str, str]
    task: str | None = None

    def __post_init__(self) -> None:
        evaluate, metric = self.evaluate, self.metric
        if metric is not None:
            require_one_of("metric", metric, METRICS)
        if evaluate is not None and not callable(evaluate):
            raise InputError(f"evaluate is a {type(evaluate).__name__}. Give a function from a Runner to a number.")
        if evaluate is not None and metric is not None:
            raise InputError("Both evaluate and a metric were given, and only one can set the loss. Leave one out.")
        if self.task is not None:
            require_one_of("task", self.task, [*TASKS, NO_TASK])
            if metric and (task_of(metric) or NO_TASK) != self.task:
                raise InputError(f"The metric {metric} is not one of the task {self.task}. Leave out --task.")
        is_share = metric is None or METRICS[metric].counts_answers or not METRICS[metric].adds_up
        if evaluate is None and is_share and self.budget.amount >= 1:
            raise InputError(
                f"The budget {self.budget} would allow any loss, as this loss is a share. Did you mean {self.budget}%?"
            )
        if metric and METRICS[metric].is_error_rate and not self.budget.relative and self.budget.amount >= 1:
            raise InputError(
                f"The budget {self.budget} would allow any loss, as {metric} is a share. "
                f"Did you mean {self.budget.amount / 100:g}, for {self.budget} in a hundred?"
            )
        for kind in self.output_kinds.values():
            require_one_of("output kind", kind, KINDS)

    @property
    def method(self) -> str:
        return "evaluate" if self.evaluate else self.metric or "distance"

    @property
    def task_to_read(self) -> str | None:
        return task_to_read(self.metric, self.task)

    def settle_task(self, comparison: Comparison, inputs: Sequence[TensorSpec], reader: SampleReader) -> None:
        """A guess is made only for plain calls."""
        samples, task = comparison.samples, self.task_to_read
        if isinstance(reader, GenerationReader):
            if self.task not in (None, NO_TASK):
                raise InputError(f"The task {self.task} is not for a model that generates. Leave out --task.")
        elif task and not (task == GUESS and (samples.decoder or samples.state or reader.synthetic)):
            comparison.choose_task(task, inputs, reader.files)

    @property
    def labels(self) -> Labels:
        return METRICS[self.metric].labels if self.metric else "given"

    def check_samples(self, samples: Samples, reader: SampleReader, labels: str | None) -> None:
        if self.metric and reader.label_problem:
            raise InputError(reader.label_problem)
        if (self.metric or labels) and samples.labelled < len(samples):
            raise InputError(
                f"{len(samples) - samples.labelled} of {len(samples)} samples have no {labels or 'label'!r}. "
                "Add the labels to the data, or name their array with --labels."
            )


@dataclass(frozen=True)
class Serving:
    """The calls that the result is for."""

    batch: int | None
    input_dims: Mapping[str, Sequence[int]]
    state: Mapping[str, str]


@dataclass(frozen=True)
class Candidates:
    """What may be tried: the recipes of some targets under the user's rules, or one stored plan."""

    targets: Sequence[Target]
    targets_given: bool
    families: Sequence[str] | None
    portable: bool
    objective: Objective
    rules: Rules
    policy: Policy
    plan: tuple[PlanFile, Path, Target] | None

    @classmethod
    def parse(
        cls,
        targets: str | Iterable[str] | None,
        op_libraries: OpLibraries,
        recipes: str | Iterable[str] | None,
        portable: bool,
        cross: bool,
        objective: str,
        rules: Rules,
        policy: Policy,
        plan: StrPath | None,
    ) -> Candidates:
        require_one_of("objective", objective, OBJECTIVES)
        families = None if recipes is None else [recipes] if isinstance(recipes, str) else list(recipes)
        for family in families or ():
            require_one_of("recipe", family, FAMILIES)
        stored = None if plan is None else _read_plan(plan, rules, op_libraries, cross)
        # A device's own float model is the reference for its plan, and its shapes are the only ones.
        own = stored and targets is None and (stored[2].on_request or stored[2].capabilities.reads != "onnx")
        found = [stored[2]] if stored and own else find_targets(targets, op_libraries, cross)
        if other := next((t for t in found if t.capabilities.reads != found[0].capabilities.reads), None):
            raise InputError(f"{found[0].name} and {other.name} run different kinds of file. Run one search for each.")
        return cls(
            found, targets is not None, families, portable, OBJECTIVES[objective](not cross), rules, policy, stored
        )


def _read_plan(path: StrPath, rules: Rules, op_libraries: OpLibraries, cross: bool) -> tuple[PlanFile, Path, Target]:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The plan is a {type(path).__name__}. Give the path of a plan.json, or of its folder.")
    if rules.methods != MethodSettings():
        raise InputError("A plan already holds its methods and ranges. Leave out --method and --calibration.")
    if rules.pins:
        raise InputError("A plan already holds its formats. Leave out --keep-f32 and --pin.")
    file = Path(path) / PLAN if Path(path).is_dir() else Path(path)
    stored = read_stored(PlanFile, file)
    try:
        return stored, file, find_target(stored.target, op_libraries, cross)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def parse_outputs(given: str | Iterable[str] | None) -> list[str]:
    return [name.strip() for name in (given.split(",") if isinstance(given, str) else given or ())]


def check_numbers(threads: object, batch: object, time_limit: object) -> None:
    for what, number in (("number of threads", threads), ("batch size", batch)):
        if number is not None and not (isinstance(number, int) and number > 0):
            raise InputError(f"The {what} cannot be {number!r}. Give a whole number of 1 or more.")
    if time_limit is not None and not (isinstance(time_limit, int | float) and 0 < time_limit <= math.inf):
        raise InputError(f"The time limit cannot be {time_limit!r}. Give a number of seconds above 0.")


def check_sources(plan: object, data: object, scoring: Scoring, cluster: object) -> None:
    if plan is None and data is None:
        raise InputError("A search needs samples. Give --data, or a plan to build with --plan.")
    if data is None and (scoring.evaluate or scoring.metric):
        raise InputError("Without data nothing is measured. Give --data, or leave out the metric or evaluate.")
    if plan is not None and cluster is not None:
        raise InputError("A plan gets only the final check, which runs on this machine. Leave out --cluster.")

"""Measuring a saved result on new data, against its original and its own budget."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from narrowcast.api.arguments import Scoring, StrPath, check_numbers, parse_outputs
from narrowcast.api.saved_settings import add_saved_probes, read_new_data, saved_options, saved_scoring, saved_task
from narrowcast.data.generation_samples import GenerationReader
from narrowcast.data.options import DataOptions, check_keywords
from narrowcast.data.samples import Data, SampleReader, Samples
from narrowcast.errors import InputError, TrialError
from narrowcast.measure.comparison import Comparison
from narrowcast.measure.evaluator import Evaluate, Evaluator
from narrowcast.measure.quality import Candidate
from narrowcast.models.artifact import open_artifact
from narrowcast.models.model import Examples, Model, ModelSource
from narrowcast.models.original import find_original, open_original
from narrowcast.progress import Progress
from narrowcast.quantization.unpadding import Unpadding
from narrowcast.report.check import CheckReport, describe_check, show_check
from narrowcast.report.terminal import Bars, as_text
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import OpLibraries
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.same_noise import open_repeatable
from narrowcast.search.data_dependent import leave_out_bad_samples
from narrowcast.search.padding import compare_filled
from narrowcast.store.folder import PLAN, REPORT, read_stored
from narrowcast.store.plan_file import PlanFile
from narrowcast.store.report import Report
from narrowcast.store.workdir import Workdir
from narrowcast.tasks.registry import METRICS, task_to_read


class CheckResult:
    """True if the result is in budget on the new data. Made by `check`."""

    def __init__(self, report: CheckReport) -> None:
        self.report = report.model_dump()
        """What `narrowcast check --json` prints."""
        self._report = report

    def __bool__(self) -> bool:
        return self._report.in_budget

    def __str__(self) -> str:
        return as_text(show_check, self._report)


def check(
    folder: StrPath,
    data: Data,
    evaluate: Evaluate | None = None,
    *,
    model: ModelSource | None = None,
    budget: str | float | None = None,
    metric: str | None = None,
    higher_is_better: bool | None = None,
    example_inputs: object = None,
    threads: int | None = None,
    op_libraries: OpLibraries = (),
    progress: bool = False,
    **data_options: Unpack[DataOptions],
) -> CheckResult:
    """Measure the result in `folder` on all of `data`, against the model that it was made from.

    What is not given is as it was in the search. docs/quality.md describes every argument. Raises InputError for
    anything the caller must fix.
    """
    check_keywords("check", data_options)
    check_numbers(threads, None, None)
    if data is None:
        raise InputError("A check needs samples. Give --data.")
    artifact = open_artifact(folder := Path(folder))
    if artifact.command != "optimize":
        raise InputError(f"{folder} holds {artifact.holds}, with no budget. Give the folder that `optimize` wrote.")
    report, launch = read_stored(Report, folder / REPORT), artifact.launch(threads, op_libraries)
    plan = read_stored(PlanFile, folder / PLAN) if (folder / PLAN).is_file() else None
    sha256 = report.repeat.model_sha256 or (plan.model_sha256 if plan else None)
    source = find_original(folder, report) if model is None else model

    with Workdir(None) as work, ExitStack() as stack:
        stack.callback(work.scratch.remove)
        context = Context(work.scratch.path, op_libraries, launch.threads, Bars() if progress else Progress())
        examples = Examples(data, example_inputs, saved_options(report, data, data_options))
        original = open_original(
            source, artifact, sha256, context, examples, parse_outputs(report.repeat.settings.get("outputs"))
        )
        assert examples.data is not None
        method = "" if evaluate else metric or report.quality.method or ""
        likely = METRICS.get(method)
        reader, samples, notes = read_new_data(
            original,
            examples.data,
            examples.options,
            data_options,
            artifact.preparation,
            labels=likely.labels if likely else "given",
            task=task_to_read(method if likely else None, saved_task(report)),
        )
        scoring, fallbacks = saved_scoring(report, samples, reader, budget, metric, evaluate, higher_is_better)
        scoring.check_samples(samples, reader, data_options.get("labels"))
        notes += leave_out_bad_samples(samples, original.network)
        open_float = partial(original.open_file, original.network.runnable)
        if isinstance(reader, GenerationReader):
            reader.add_long_texts(samples)
        else:
            add_saved_probes(report, samples, replace(original.in_float, running=open_float))
        evaluator = _evaluator(original, open_float, samples, reader, scoring, plan.unpadded if plan else None)
        try:
            runner = stack.enter_context(open_repeatable(original.network, launch, context.open))
            candidate = _Saved(runner, plan is None or plan.plan.mixes_rows)
            quality = evaluator.check(candidate, samples.search, "Running the result")
            # A plan that was built without data has no measured loss in its report.
            if (plan and plan.guarded) or (report.less_work and report.less_work.label_free_loss):
                quality = evaluator.guarded(quality)
        except TrialError as error:
            raise InputError(
                f"{report.target} cannot run {artifact.file} on this data: {error} "
                "Check the samples' shapes, or run `narrowcast optimize` with such samples."
            ) from error
    notes = [*fallbacks, *notes, *original.notes, *reader.notes]
    return CheckResult(describe_check(quality, evaluator, scoring.method, reader.synthetic, original.name, notes))


def _evaluator(
    original: Model[Any],
    open_float: Callable[[], Runner],
    samples: Samples,
    reader: SampleReader,
    scoring: Scoring,
    unpadding: Unpadding | None,
) -> Evaluator:
    """With the float model's outputs for every sample, so that it and the result are not in memory together."""
    context, metric = original.context, METRICS.get(scoring.metric or "")
    outputs, file = original.network.outputs, context.scratch / "outputs"
    comparison = Comparison(samples, outputs, open_float, scoring.output_kinds, metric, file, context.progress)
    scoring.settle_task(comparison, original.network.inputs, reader)
    comparison.fit_kinds()
    compare_filled(comparison, original.network, unpadding)
    comparison.prepare([*samples.search, *(index for probe in samples.probes for index in probe.checks)])
    evaluator = Evaluator(
        comparison, scoring.budget, scoring.evaluate, scoring.higher_is_better, metric, context.progress
    )
    if scoring.evaluate:
        with open_float() as runner:
            evaluator.score_float(runner)
    return evaluator


class _Saved(Candidate):
    """It has no journal, so nothing is remembered."""

    name, unseen_share = "the result", 0.0

    def __init__(self, runner: Runner, mixes_rows: bool) -> None:
        self._runner, self.mixes_rows = runner, mixes_rows

    def running(self) -> AbstractContextManager[Runner]:
        return nullcontext(self._runner)

    def results(self, key: object, measure: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return measure()

    def score(self, key: object, measure: Callable[[], float]) -> float:
        return measure()

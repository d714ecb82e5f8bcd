"""The settings of the search that made a saved result, carried over to new data."""

from __future__ import annotations

import math
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from narrowcast.api.arguments import Scoring
from narrowcast.data.drivers.decoding import RunnableGraph
from narrowcast.data.options import DataOptions, Preparation
from narrowcast.data.probes import Prober
from narrowcast.data.samples import Data, SampleReader, Samples
from narrowcast.data.serving import rows_in, serving_feed
from narrowcast.errors import InputError
from narrowcast.measure.budget import Budget
from narrowcast.measure.evaluator import Evaluate
from narrowcast.models.model import Model
from narrowcast.store.report import Report
from narrowcast.tasks.registry import KINDS, METRICS, NO_TASK

_COLUMNS = ("labels", "text_column", "pair_column")


def saved_options(report: Report, data: Data, given: DataOptions) -> DataOptions:
    """Those that the result's `preparation` does not hold, under the ones that were given."""
    settings = report.repeat.settings
    saved = {name: settings[name] for name in ("max_length", *_COLUMNS) if settings.get(name) is not None}
    labels = Path(saved.get("labels", "none"))
    if isinstance(data, str | os.PathLike) and Path(data).is_dir() and (labels.suffix or labels.is_dir()):
        del saved["labels"]  # it lists the files of another folder
    return cast(DataOptions, saved | {name: value for name, value in given.items() if value is not None})


def read_new_data(
    original: Model[Any],
    data: Data,
    options: DataOptions,
    given: DataOptions,
    earlier: Preparation | None,
    **settings: Any,
) -> tuple[SampleReader, Samples, list[str]]:
    """With notes. A new file need not have the old one's columns, so those that were not `given` may be dropped."""
    is_path = isinstance(data, str | os.PathLike)
    inherited = [name for name in _COLUMNS if is_path and name in options and given.get(name) is None]
    refusals = []
    for count in range(len(inherited) + 1):
        kept = cast(DataOptions, {name: value for name, value in options.items() if name not in inherited[:count]})
        context = original.context.inside(f"reading{count}")
        reader = replace(original, context=context).reader(data, kept, capped=False, earlier=earlier, **settings)
        try:
            with context.progress.stage("Reading the samples"):
                samples = Samples(reader, context.scratch / "samples", holds_out=False)
        except InputError as error:
            refusals.append(error)
            continue
        flags = ", ".join(f"--{name.replace('_', '-')} {options.get(name)}" for name in inherited[:count])
        return (
            reader,
            samples,
            [f"The result's {flags} did not fit this data, which was read without."] if count else [],
        )
    raise refusals[0]


def saved_task(report: Report) -> str | None:
    """None where it is to be guessed: again, or for the first time if a plan was built without data."""
    if report.quality.method is None:
        return cast(str | None, report.repeat.settings.get("task"))
    task = report.quality.task
    return NO_TASK if task is None else None if task.guessed else task.name


def saved_scoring(
    report: Report,
    samples: Samples,
    reader: SampleReader,
    budget: str | float | None,
    metric: str | None,
    evaluate: Evaluate | None,
    higher_is_better: bool | None,
) -> tuple[Scoring, list[str]]:
    """With notes. Unless another is given, the score is the result's own, or else the distance."""
    own, notes = report.quality.method or "distance", []
    if own != "distance" and metric is None and evaluate is None:
        if own in METRICS and samples.labelled and not reader.label_problem:
            metric = own
        else:
            lack = "No evaluate was given" if own == "evaluate" else reader.label_problem or "The data has no labels"
            notes.append(
                f"{lack.rstrip('.')}. So the loss is the distance from the float model. The search used {own}."
            )
    allowed, method = Budget.parse(report.budget if budget is None else budget), metric or "distance"
    if budget is None and not allowed.relative and own != (method := "evaluate" if evaluate else method):
        fix = {"evaluate": ", or pass evaluate in Python", "distance": ""}.get(own, f", or labels for {own}")
        raise InputError(
            f"The result's budget of {allowed} is in the units of {own}, but the loss here would be by {method}. "
            f"Give a budget for that, such as --budget 1%{fix}."
        )
    if higher_is_better is None:
        higher_is_better = report.repeat.settings.get("higher_is_better", True)
    cache = samples.decoder.state if samples.decoder else ()
    kinds = {name: kind for name, kind in report.quality.output_kinds.items() if kind in KINDS and name not in cache}
    return Scoring(allowed, evaluate, higher_is_better, metric, kinds, None if metric else saved_task(report)), notes


def add_saved_probes(report: Report, samples: Samples, graph: RunnableGraph) -> None:
    """The result is run as its search ran it: on its own state, and in batches of the timed size."""
    state = {**(report.repeat.settings.get("state") or {}), **(report.coverage.state if report.coverage else {})}
    typical = samples.typical()
    timed = (report.timed_shapes.get(spec.name) for spec in graph.inputs if spec.shape and spec.fixed(0) is None)
    rows = report.decoder.batch if report.decoder else next((shape[0] for shape in timed if shape), 1)
    seconds = report.float_latency_ms.value / 1000 if report.float_latency_ms else math.inf
    with ExitStack() as runners:
        prober = Prober(samples, graph, seconds, runners)
        if state:
            prober.add_state(state)
        if rows > rows_in(typical):
            prober.add_serving_shape(serving_feed(typical, graph.inputs, rows, {}, graph.outputs))

"""The main job: the fastest version of a model that stays inside an accuracy budget."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from narrowcast.api.arguments import Candidates, Scoring, Serving, StrPath, check_numbers, check_sources, parse_outputs
from narrowcast.api.generation_job import GenerationJob, open_if_generating
from narrowcast.api.job import Job
from narrowcast.api.packaging import Packaging, library_targets, limit_to_library
from narrowcast.api.reporting import make_result
from narrowcast.api.result import Interrupted, Result
from narrowcast.data.options import DataOptions
from narrowcast.data.samples import Data
from narrowcast.errors import InputError
from narrowcast.layouts.registry import find_layout
from narrowcast.measure.budget import Budget
from narrowcast.measure.evaluator import Evaluate
from narrowcast.models.model import Examples, ModelSource, open_model
from narrowcast.progress import Clock, Progress
from narrowcast.quantization.capabilities import Capabilities
from narrowcast.quantization.methods.settings import MethodSettings
from narrowcast.quantization.rules import Rules, parse_pins
from narrowcast.report.repeat import describe_call
from narrowcast.report.terminal import Bars
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import OpLibraries
from narrowcast.runtimes.workers.cluster import Cluster
from narrowcast.search.cluster_scoring import ClusterScoring
from narrowcast.search.policy import USUAL, Policy
from narrowcast.store.folder import check_destination, without_users_own
from narrowcast.store.workdir import Workdir


def optimize(
    model: ModelSource,
    data: Data | None = None,
    evaluate: Evaluate | None = None,
    higher_is_better: bool = True,
    budget: str | float = "1%",
    objective: str = "latency",
    targets: str | Iterable[str] | None = None,
    threads: int | None = None,
    time_limit: float | None = None,
    workdir: StrPath | None = None,
    *,
    for_: str | None = None,
    example_inputs: object = None,
    plan: StrPath | None = None,
    metric: str | None = None,
    task: str | None = None,
    outputs: str | Iterable[str] | None = None,
    output_kinds: Mapping[str, str] | None = None,
    op_libraries: OpLibraries = (),
    batch: int | None = None,
    input_dims: Mapping[str, Sequence[int]] | None = None,
    state: Mapping[str, str] | None = None,
    portable: bool = False,
    cross: bool = False,
    recipes: str | Iterable[str] | None = None,
    calibration: str = "auto",
    methods: Mapping[str, bool | float | str] | None = None,
    keep_f32: str | Iterable[str] | None = None,
    pins: Mapping[str, str] | None = None,
    trace: bool | StrPath = False,
    progress: bool = False,
    cluster: str | None = None,
    _policy: Policy = USUAL,
    _rules: Rules | None = None,
    _output: Path | None = None,
    **data_options: Unpack[DataOptions],
) -> Result:
    """Find the fastest version of `model` whose measured loss on `data` is within `budget`, on this machine.

    Quality is `evaluate(run)` if that is given, else `metric` on the data's labels, else the distance from the float
    model's outputs. docs/reference.md describes every argument. Raises InputError for anything the caller must fix.

    With a `workdir`, the same call resumes a search that was cut off. Ctrl-C raises Interrupted, which holds the best
    result so far. With a `plan`, that is built and nothing is searched. With `cross`, the one target need not be here:
    nothing is timed, and the most-quantized plan that is in budget on the CPU wins. With the address of a dask
    `cluster`, its workers score the candidates, while timing and the final check stay here. `for_` names a library:
    only what that will run is searched, and the saved folder has its layout.
    """
    given = dict(locals())
    check_numbers(threads, batch, time_limit)
    clock = Clock(time_limit)
    scoring = Scoring(Budget.parse(budget), evaluate, higher_is_better, metric, output_kinds or {}, task)
    check_sources(plan, data, scoring, cluster)
    rules = _rules or Rules(parse_pins(keep_f32, pins), MethodSettings.parse(calibration, methods or {}))
    targets = library_targets(layout := find_layout(for_), targets)
    candidates = Candidates.parse(targets, op_libraries, recipes, portable, cross, objective, rules, _policy, plan)
    candidates = limit_to_library(layout, candidates, model, op_libraries)

    with Workdir(None if workdir is None else Path(workdir)) as work, ExitStack() as stack:
        context, workers = Context(work.scratch.path, op_libraries, threads, Bars() if progress else Progress()), None
        stack.callback(context.progress.flush)
        if cluster is not None:
            with context.progress.stage("Reaching the cluster"):
                workers = ClusterScoring(stack.enter_context(Cluster(cluster)), candidates.targets)
        examples, first = Examples(data, example_inputs, data_options), candidates.targets[0].capabilities
        with context.progress.stage("Opening the model"):
            generator, notes = open_if_generating(model, context, examples, candidates, scoring, _for_one_graph(given))
            if generator:
                job: Job = GenerationJob(generator, candidates, scoring, work)
            else:
                job = Job(
                    open_model(model, context, first.reads, examples, parse_outputs(outputs)), candidates, scoring, work
                )
            job.notes += notes
            packaging = Packaging.of(layout, job, data_options)
        if _output:  # a folder that cannot take the result is refused before the search
            check_destination(_output, job.model.network.source_files, without_users_own(_output, packaging.expected()))
        traces = _trace_folder(trace, first, job.model.network.source)
        if examples.data is None:
            job.prepare_without_data()
        else:
            options = packaging.data_options(data_options)
            job.prepare(examples.data, options, Serving(batch, input_dims or {}, state or {}), workers)
        outcome = job.run(clock)
        repeat = describe_call(optimize, given, job.model.network.sha256, job.data_sha256)
        result = make_result(job, outcome, packaging, repeat, bool(trace), traces, clock, work.scratch)
    if outcome.ending == "interrupted":
        raise Interrupted(result)
    return result


def _for_one_graph(given: Mapping[str, object]) -> list[str]:
    """The arguments that describe the calls of a single graph, as the user spells them."""
    flags = {"batch": "--batch", "input_dims": "--input-dim", "state": "--state", "cluster": "--cluster"}
    flags |= {"outputs": "--outputs", "output_kinds": "--output-kind"}
    asked = [flag for name, flag in flags.items() if given[name]]
    asked += ["example_inputs"] if given["example_inputs"] is not None else []
    return [*asked, *(["--objective throughput"] if given["objective"] == "throughput" else [])]


def _trace_folder(trace: bool | StrPath, target: Capabilities, source: Path) -> Path | None:
    if trace and not target.passes():
        raise InputError(f"A trace shows the passes over an ONNX graph, and {target.name} has none. Leave it out.")
    if isinstance(trace, bool):
        return None
    try:
        (folder := Path(trace)).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot save the trace in {trace}: {error.strerror}. Choose another folder.") from error
    if any(file.exists() and file.samefile(source) for file in folder.glob("[0-9][0-9]-*")):
        raise InputError(f"A trace in {folder} could overwrite the input model {source}. Choose another folder.")
    return folder

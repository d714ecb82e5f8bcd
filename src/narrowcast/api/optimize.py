"""The main job: the fastest version of a model that stays inside an accuracy budget."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Unpack

from narrowcast.api.identity import job_identity, samples_digest
from narrowcast.api.result import Interrupted, Result
from narrowcast.api.trace import trace_folder, trace_json
from narrowcast.backends.onnx.io.files import files_of
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.data import hub
from narrowcast.data.drivers.decoding import RunnableGraph
from narrowcast.data.options import DataOptions
from narrowcast.data.probes import Prober
from narrowcast.data.samples import Data, SampleReader, Samples
from narrowcast.data.serving import serving_feed
from narrowcast.errors import InputError, require_one_of
from narrowcast.measure.budget import Budget
from narrowcast.measure.comparison import Comparison
from narrowcast.measure.evaluator import Evaluate, Evaluator
from narrowcast.models.artifact import cpu_targets, in_worker, sample_reader
from narrowcast.models.model import Model, model_name, open_source
from narrowcast.progress import Clock, Progress
from narrowcast.quantization.fixed_shapes import fit_shapes, with_shapes
from narrowcast.quantization.pins import Pins
from narrowcast.quantization.recipe import FAMILIES
from narrowcast.quantization.rules import MethodRules
from narrowcast.report.evidence import describe
from narrowcast.report.repeat import repeat_json
from narrowcast.report.summary import relied_on
from narrowcast.report.terminal import Bars
from narrowcast.runtimes.registry import TARGETS, OpLibraries, find_targets
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.cluster import Cluster
from narrowcast.search.candidates import add_original, analysis_target, offered, open_baseline
from narrowcast.search.cluster_scoring import Spread
from narrowcast.search.loop import Search
from narrowcast.search.outcome import Goal
from narrowcast.search.policy import USUAL, Policy
from narrowcast.search.recipes import respecting
from narrowcast.search.replay import Replay
from narrowcast.search.survey import survey
from narrowcast.search.testbed import Testbed
from narrowcast.store.calibration import CALIBRATION
from narrowcast.store.folder import PLAN
from narrowcast.store.plan_file import plan_json, read_plan
from narrowcast.store.workdir import Workdir
from narrowcast.tasks.metrics import METRICS
from narrowcast.tasks.task import KINDS

StrPath = str | os.PathLike[str]
OBJECTIVES = ("latency", "throughput", "size")
_THROUGHPUT_BATCH = 16


def optimize(
    model: Model,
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
    example_inputs: object = None,
    plan: StrPath | None = None,
    metric: str | None = None,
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
    **data_options: Unpack[DataOptions],
) -> Result:
    """Find the fastest version of `model` whose measured loss on `data` is within `budget`, on this machine.

    Quality is `evaluate(run)` if that is given, else `metric` on the data's labels, else the distance from the float
    model's outputs. docs/reference.md describes every argument. Raises InputError for anything the caller must fix.

    With a `workdir`, the same call resumes a search that was cut off. Ctrl-C raises Interrupted, which holds the best
    result so far. With a `plan`, that is built and nothing is searched. With `cross`, the one target need not be here:
    nothing is timed, and the most-lowered plan that is in budget on the CPU wins. With the address of a dask
    `cluster`, its workers score the candidates, while timing and the final check stay here.
    """
    given = dict(locals())
    _check_arguments(evaluate, metric, objective, threads, batch, time_limit)
    _check_plan_arguments(plan, data, evaluate or metric, calibration, methods)
    clock, shown = Clock(time_limit), Bars() if progress else Progress()
    allowed, rules = Budget.parse(budget), MethodRules.parse(calibration, methods or {})
    pinned = Pins.parse(keep_f32, pins)
    if plan is not None and cluster is not None:
        raise InputError("A plan gets only the final check, which runs on this machine. Leave out --cluster.")
    if plan is not None and pinned.pins:
        raise InputError("A plan already holds its formats. Leave out --keep-f32 and --pin.")
    loss_is_a_share = evaluate is None and (metric is None or METRICS[metric].counts_answers)
    if loss_is_a_share and allowed.amount >= 1:
        raise InputError(
            f"The budget {allowed} would allow any loss, as this loss is a share. Did you mean {allowed}%?"
        )
    # A cross build of a plan is for the plan's own device.
    named = _plan_target(Path(plan)).name if cross and plan is not None and targets is None else targets
    chosen_targets = find_targets(named, op_libraries, cross)
    families = None if recipes is None else [recipes] if isinstance(recipes, str) else list(recipes)
    for family in families or ():
        require_one_of("recipe", family, FAMILIES)
    with Workdir(None if workdir is None else Path(workdir)) as work, ExitStack() as stack:
        spread = None
        if cluster is not None:
            with shown.stage("Reaching the cluster"):
                spread = Spread(stack.enter_context(Cluster(cluster)), chosen_targets, relied_on)
        folder, by_size = work.scratch.path, objective == "size"
        # A plan says which kind of file it is for.
        readers = [_plan_target(Path(plan))] if plan is not None and named is None else chosen_targets
        source = open_source(model, readers, data, example_inputs, data_options, folder)
        name, network, digest, data = model_name(model), source.network, source.sha256, source.data
        if trace and not isinstance(network, OnnxNetwork):
            raise InputError(
                f"A trace shows the passes over an ONNX graph, and {readers[0].name} has none. Leave it out."
            )
        if not isinstance(network, OnnxNetwork):
            chosen_targets = readers
        traces = None if isinstance(trace, bool) else trace_folder(Path(trace), network.source)
        for output, kind in (output_kinds or {}).items():
            require_one_of("output", output, [spec.name for spec in network.outputs])
            require_one_of("output kind", kind, KINDS)
        replay = None if plan is None else Replay.read(Path(plan), network, digest, op_libraries, cross)
        if replay:
            replay.check_agrees(None if targets is None else chosen_targets, families, portable)
            if replay.target.stand_in:  # its float model is the reference, and its shapes are the only ones
                chosen_targets = [replay.target]
        notes, evaluator, synthetic, surveyor, data_digest = list(source.notes), None, False, None, None
        preparation = None
        if data is None:
            assert replay is not None
            testbed = Testbed(network, {}, threads, Clock(), shown, work.journal(None))
            baseline = add_original(testbed, replay.target)
            assert baseline is not None
        else:
            original = in_worker(network, op_libraries, threads)
            reader = sample_reader(data, original, name, data_options, folder, op_libraries, shapes=input_dims)
            if (synthetic := reader.synthetic) and metric:
                raise InputError(f"Random data has no labels, so it has no {metric}. Give real data, or no metric.")
            with shown.stage("Reading the samples"):
                samples = Samples(reader, folder / "samples", holds_out=not _policy.at_face_value)
            _check_labels(samples, reader, metric, data_options.get("labels"))
            preparation = reader.preparation
            has_free_batch = any(spec.shape and not spec.fixed(0) for spec in network.inputs)
            has_free_batch &= all(target.shapes == "free" for target in chosen_targets)
            if objective == "throughput" and batch is None and not input_dims and has_free_batch:
                batch = _THROUGHPUT_BATCH
            typical = samples[samples.median].feeds
            analyst = cpu_targets(network, op_libraries)[0]
            timed = serving_feed(samples.typical(), network.inputs, batch, input_dims or {}, network.outputs)
            fit_shapes(network, chosen_targets, samples, timed)
            offers = [] if replay else offered(chosen_targets, families, portable)
            offers = [(target, adapted) for target, recipe in offers if (adapted := _policy.adapt(recipe))]
            offers = [offer for offer in offers if offer[1].family != "f32" or not _policy.must_quantize]
            offers, ruled_out = respecting(pinned, network, offers)
            notes += ruled_out
            settings = {"threads": threads, "metric": metric, "output_kinds": dict(output_kinds or {})}
            resumable = workdir is not None and not replay
            job = job_identity(digest, samples, timed, [*chosen_targets, analyst], settings) if resumable else None
            data_digest = job["data"] if job else samples_digest(samples)
            # The baseline is opened with no time limit: without it there would be no result at all.
            testbed = Testbed(network, timed, threads, Clock(), shown, work.journal(job), spread)
            baseline, sample_seconds = open_baseline(testbed, chosen_targets, typical)
            open_float, scorer = partial(testbed.open, baseline), METRICS[metric] if metric else None
            if not _policy.at_face_value:
                with shown.stage("Making longer inputs, batches and streams"), ExitStack() as runners:
                    prober = Prober(
                        samples, RunnableGraph(network.inputs, network.outputs, open_float), sample_seconds, runners
                    )
                    prober.add_state(state or {})
                    prober.add_lengths(reader)
                    prober.add_serving_shape(timed)
            notes += _data_notes(samples, reader, metric or evaluate)
            comparison = Comparison(
                samples,
                network.outputs,
                open_float,
                output_kinds or {},
                scorer,
                folder / "outputs",
                shown,
                partial(testbed.open_anywhere, baseline),
            )
            evaluator = Evaluator(comparison, allowed, evaluate, higher_is_better, scorer, shown)
            analyst = analysis_target(testbed, analyst, baseline)
            surveyor = None if _policy.at_face_value else partial(survey, analyst, sample_seconds)
        if replay:
            notes += ["A plan is not searched for, so the time limit was not used."] if time_limit else []
            outcome = replay.run(testbed, evaluator, baseline)
        else:
            assert evaluator is not None
            goal = Goal(offers, analyst, rules, by_size, pinned, _policy, cross)
            testbed.clock = clock
            outcome = Search(testbed, evaluator, goal, baseline, sample_seconds).run()

        outcome.warnings[:0] = notes
        outcome.warnings += spread.warnings if spread else []
        method = "evaluate" if evaluate else metric or "distance"
        report = describe(outcome, testbed, evaluator, chosen_targets, objective, method, allowed, synthetic, surveyor)
        report["model"] = name and (name if name.startswith(hub.SCHEME) else Path(name).name)
        report["portable"], report["op_libraries"] = portable, [file.name for file in chosen_targets[0].libraries]
        report["cluster"], report["preparation"] = spread and spread.to_json(), preparation
        if trace and not report["interrupted"] and isinstance(network, OnnxNetwork):
            report["trace"] = trace_json(network, testbed, outcome, traces)
        files = files_of(network.detach(testbed.launches[outcome.winner].file))
        report["file"], launch = files[0].name, testbed.launches[outcome.winner]
        report["code"] = launch.target.plain_code(report["file"], launch.options, threads)
        report["repeat"] = repeat_json(optimize, given, digest, data_digest)
        if not report["interrupted"]:
            testbed.journal.drop_arrays(CALIBRATION)  # it is large, and holds rows of the samples
        work.scratch.keep_only(files[0].parent)
        report["seconds"] = round(clock.elapsed, 1)
        whole = with_shapes(outcome.winner.plan, network, testbed.launches[outcome.winner].target)
        decided = plan_json(outcome.winner.target, whole, outcome.statistics, digest)
        result = Result(report, decided, files, network.source_files, work.scratch)
    if report["interrupted"]:
        raise Interrupted(result)
    return result


def _plan_target(path: Path) -> Target:
    name = read_plan(path / PLAN if path.is_dir() else path)[0]
    return TARGETS.get(name, TARGETS["ort-cpu"])  # replaying refuses an unknown one


def _check_plan_arguments(plan: object, data: object, scorer: object, calibration: str, methods: object) -> None:
    if plan is None and data is None:
        raise InputError("A search needs samples. Give --data, or a plan to build with --plan.")
    if plan is not None and not isinstance(plan, str | os.PathLike):
        raise InputError(f"The plan is a {type(plan).__name__}. Give the path of a plan.json, or of its folder.")
    if plan is not None and (methods or calibration != "auto"):
        raise InputError("A plan already holds its methods and ranges. Leave out --method and --calibration.")
    if data is None and scorer:
        raise InputError("Without data nothing is measured. Give --data, or leave out the metric or evaluate.")


def _check_arguments(
    evaluate: object, metric: str | None, objective: str, threads: object, batch: object, time_limit: object
) -> None:
    require_one_of("objective", objective, OBJECTIVES)
    if metric is not None:
        require_one_of("metric", metric, METRICS)
    if evaluate is not None and not callable(evaluate):
        raise InputError(f"evaluate is a {type(evaluate).__name__}. Give a function from a Runner to a number.")
    if evaluate is not None and metric is not None:
        raise InputError("Both evaluate and a metric were given, and only one can set the loss. Leave one out.")
    for what, number in (("number of threads", threads), ("batch size", batch)):
        if number is not None and not (isinstance(number, int) and number > 0):
            raise InputError(f"The {what} cannot be {number!r}. Give a whole number of 1 or more.")
    if time_limit is not None and not (isinstance(time_limit, int | float) and 0 < time_limit <= math.inf):
        raise InputError(f"The time limit cannot be {time_limit!r}. Give a number of seconds above 0.")


def _check_labels(samples: Samples, reader: SampleReader, metric: str | None, labels: str | None) -> None:
    if metric and reader.label_problem:
        raise InputError(reader.label_problem)
    if (metric or labels) and samples.labelled < len(samples):
        raise InputError(
            f"{len(samples) - samples.labelled} of {len(samples)} samples have no {labels or 'label'!r}. "
            "Add the labels to the data, or name their array with --labels."
        )


def _data_notes(samples: Samples, reader: SampleReader, scorer: object) -> list[str]:
    notes = reader.notes
    if samples.labelled and not scorer:
        notes.append("The data has labels, but no metric was named, so they were not used.")
    return notes

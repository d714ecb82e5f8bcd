"""A finished job as a Result, with its report."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

from narrowcast.api.job import Job
from narrowcast.api.packaging import Packaging
from narrowcast.api.result import Result
from narrowcast.data import hub
from narrowcast.data.drivers.script import KEPT, SCORED
from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import real_tokens
from narrowcast.data.serving import rows_in
from narrowcast.progress import Clock
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.fixed_shapes import with_shapes
from narrowcast.quantization.plan import cpu_features
from narrowcast.report.advice import advise
from narrowcast.report.coverage import describe_coverage
from narrowcast.report.evidence import Evidence, list_warnings
from narrowcast.report.layers import describe_layers, describe_sensitivity
from narrowcast.report.less_work import describe_less_work
from narrowcast.report.summary import describe_host, describe_quality, describe_step, nearest_miss, second_choice
from narrowcast.report.verdict import BUSY_MACHINE, verdict
from narrowcast.search.calibration import CALIBRATION
from narrowcast.search.outcome import Outcome
from narrowcast.search.testbed import Testbed
from narrowcast.store.plan_file import PlanFile
from narrowcast.store.report import Measurement, Repeat, Report, Shape, TimedCall
from narrowcast.store.scratch import Scratch
from narrowcast.versioned import Json


def make_result(
    job: Job,
    outcome: Outcome,
    packaging: Packaging,
    repeat: Repeat,
    trace: bool,
    traces: Path | None,
    clock: Clock,
    scratch: Scratch,
) -> Result:
    testbed, network, evaluator, objective = job.testbed, job.model.network, job.evaluator, job.candidates.objective
    winner, baseline, launch = outcome.winner, outcome.baseline, testbed.launches[outcome.winner]
    target, name, synthetic = launch.target, job.model.name, bool(job.reader and job.reader.synthetic)
    stand_in = target.runtime.executor.name if target.runtime.stands_in else None
    timed, calls = ({}, ()) if stand_in or not testbed.feeds else (testbed.feeds, testbed.calls)
    evidence = Evidence.gather(outcome, testbed, evaluator, job.rank_layers)
    generation = job.describe_generation(outcome)
    quality = describe_quality(outcome, evaluator, job.scoring.method, synthetic)
    coverage = (
        describe_coverage(evaluator.comparison.samples, outcome.final, calls, winner.plan.is_fitted)
        if evaluator
        else None
    )
    busy = outcome.busy or any(trial.status in ("chosen", "not scored", "no faster") for trial in testbed.disturbed)
    decided = verdict(outcome, testbed.trials, objective.for_size, quality.in_budget, synthetic, stand_in)
    less_work, second = describe_less_work(outcome, network, objective), second_choice(testbed.trials, winner)
    remarks = [
        less_work.text if less_work else "",
        f"It is in the plain form, which is slower, as {reason}."
        if (reason := generation and generation.plain_reason)
        else "",
        coverage.text if coverage and outcome.final else "",
        BUSY_MACHINE if busy else "",
    ]
    interrupted, miss = outcome.ending == "interrupted", nearest_miss(testbed.trials)
    passes = _trace(testbed, outcome, traces) if trace and not interrupted else None
    files = network.files(launch.file)
    contents = packaging.contents(launch, files)
    code = packaging.listings(job, replace(launch, file=files[0]), generation)
    loading_code, plain_code = code(Path())
    report = Report(
        model=name and (name if name.startswith(hub.SCHEME) else Path(name).name),
        target=target.name,
        file=packaging.place(files[0].name),
        files=list(contents),
        standalone=packaging.is_standalone,
        library=packaging.layout.name,
        runtime_options=dict(launch.options),
        threads=launch.threads,
        cpu_features=cpu_features(winner.plan, outcome.layers) if target.capabilities.on_cpu else [],
        oldest_runtime=target.runtime.oldest_version(winner.plan),
        op_libraries=[file.name for file in target.runtime.libraries],
        preparation=dict(job.reader.preparation) if job.reader else None,
        verdict=" ".join(filter(None, [decided, *remarks])),
        advice=advise(outcome, miss, quality, job.scoring.budget, objective, synthetic),
        objective=objective.name,
        budget=str(job.scoring.budget),
        quality=quality,
        coverage=coverage,
        speedup=Measurement.of(outcome.speedup),
        latency_ms=Measurement.of(winner.latency),
        float_latency_ms=Measurement.of(baseline.latency),
        samples_per_second=1000 * fmean(map(rows_in, testbed.calls)) / winner.latency.value if winner.latency else None,
        decoder=describe_step(outcome, network, timed),
        timed_shapes=_shapes(timed),
        timed_calls=[TimedCall(shapes=_shapes(call), real_tokens=real_tokens(call)) for call in calls],
        size_bytes=winner.size or 0,
        float_size_bytes=baseline.size or 0,
        outputs=[spec.name for spec in network.outputs],
        busy=busy,
        interrupted=interrupted,
        replayed=outcome.ending == "replayed",
        portable=job.candidates.portable,
        cross={"stand_in": stand_in} if stand_in else None,
        cluster=testbed.cluster.to_json() if testbed.cluster else None,
        measurements={"new": testbed.journal.measured, "reused": testbed.journal.reused},
        kernels=evidence.kernels,
        layers=describe_layers(outcome, evidence.times, evidence.on_float_kernels, network.has_halves),
        sensitivity=describe_sensitivity(outcome.sensitivity),
        time_outside_layers=evidence.outside_layers,
        not_measured=evidence.missing,
        nearest_miss=miss.record() if miss else None,
        warnings=[
            *outcome.warnings,
            *list_warnings(outcome, testbed, evidence, objective),
            *packaging.warnings(launch, generation),
        ],
        trials=[trial.record() for trial in testbed.trials],
        host=describe_host(job.targets),
        loading_code=loading_code,
        code=plain_code,
        repeat=repeat,
        seconds=round(clock.elapsed, 1),
        stages={kind: round(seconds, 2) for kind, seconds in testbed.context.progress.seconds.items()},
        less_work=less_work,
        generation=generation,
        second_choice=second.record() if second else None,
        trace=passes,
    )
    if not interrupted:
        testbed.journal.drop_arrays(CALIBRATION)  # it is large, and holds rows of the samples
    scratch.keep_only(files[0].parent)
    plan = with_shapes(winner.plan, network, target.capabilities)
    stored = PlanFile.of(target.name, plan, job.quantizer.statistics, network.sha256)
    stored.guarded, stored.generates = outcome.guarded, generation is not None
    return Result(report, stored, contents, code, network.source_files, scratch)


def _shapes(feeds: Feeds) -> dict[str, Shape]:
    return {name: list(array.shape) for name, array in feeds.items() if name not in (SCORED, KEPT)}


def _trace(testbed: Testbed, outcome: Outcome, folder: Path | None) -> Json | None:
    """The winner's passes or, if the original won, those of the first candidate that was built."""
    trial = next((t for t in (outcome.winner, *testbed.launches) if t.plan.form != "original"), None)
    if trial is None:
        return None
    passes = testbed.launches[trial].target.capabilities.passes()
    records = testbed.network.trace(CalibratedPlan(trial.plan, testbed.quantizer.statistics), passes, folder)
    return {"trial": trial.name, "target": trial.target, "passes": list(map(asdict, records))}

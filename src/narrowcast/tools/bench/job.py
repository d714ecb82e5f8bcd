"""Timing a set of cases. They take turns, one fresh load at a time, so a change in the machine meets all of them."""

from __future__ import annotations

import platform
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from narrowcast.errors import InputError, TrialError, brief
from narrowcast.measure.cores import CAN_PIN, share_out
from narrowcast.measure.estimate import geometric_mean
from narrowcast.measure.reservation import moved_to_free
from narrowcast.progress import Clock, OutOfTime, Progress
from narrowcast.report.summary import describe_host
from narrowcast.runtimes.workers.remote import profile
from narrowcast.store.folder import DEPLOYMENT
from narrowcast.store.report import Figure
from narrowcast.tools.bench.bench_file import (
    BenchFile,
    BenchHost,
    CaseResult,
    Interval,
    Latency,
    LoadRecord,
    ProfileLine,
    Speed,
)
from narrowcast.tools.bench.control import Control
from narrowcast.tools.bench.loads import Load, Sampling, Schedule
from narrowcast.tools.bench.preparation import CasePreparation
from narrowcast.tools.bench.suite import Case


@dataclass
class _Row:
    result: CaseResult
    sampling: Sampling | None = None


def bench(
    cases: Sequence[Case],
    schedule: Schedule,
    *,
    verifies: bool,
    profiles: bool,
    op_libraries: Sequence[Path],
    shown: Progress,
    strict: bool = False,
) -> BenchFile:
    """A case that fails becomes a row that says so. With `strict`, bad input is raised instead."""
    rows = [_Row(CaseResult(name=case.name, model=case.model, batch=case.batch, dt=case.dt)) for case in cases]
    with TemporaryDirectory(prefix="narrowcast-") as folder:
        control = Control.written(Path(folder) / "control.onnx")
        for number, (case, row) in enumerate(zip(cases, rows, strict=True)):
            with shown.stage(f"Preparing {row.result.label}"), _contained(row, schedule, strict):
                (scratch := Path(folder) / str(number)).mkdir()
                cpus = _shares(case)
                threads = None if _is_compiled(case) else len(cpus[0])
                prepared = CasePreparation(case, threads, op_libraries, scratch, schedule.timeout).prepared(verifies)
                launch, result = prepared.launch, row.result
                row.sampling = Sampling(
                    launch, cpus, prepared.feeds, schedule, control if launch.target.capabilities.on_cpu else None
                )
                result.batch, result.accuracy = prepared.batch, prepared.accuracy
                result.target, result.runtime_options = launch.target.name, dict(launch.options)
                result.instances, result.cores_per_instance = len(cpus), len(cpus[0]) or None
                result.shapes = {name: list(array.shape) for name, array in prepared.feeds.items()}
                result.notes = list(dict.fromkeys(prepared.notes))
                result.notes += [] if CAN_PIN else ["This system cannot pin a process, so only its threads were set."]
        while waiting := [row for row in rows if row.sampling and not row.sampling.done]:
            _load_each(waiting, schedule, shown)
        for row in rows:
            if row.sampling:
                row.result.speed = _speed(row.sampling.loads, row.result.batch or 1)
                if profiles:
                    with shown.stage(f"Profiling {row.result.label}"):
                        _add_profile(row.result, row.sampling)
    targets = {row.sampling.launch.target.name: row.sampling.launch.target for row in rows if row.sampling}
    return BenchFile(
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        host=BenchHost(**dict(describe_host(list(targets.values()))), python=platform.python_version()),
        control=Control.name(),
        cases=[row.result for row in rows],
    )


def _is_compiled(case: Case) -> bool:
    return (Path(case.model) / DEPLOYMENT).is_file()


def _shares(case: Case) -> list[list[int]]:
    """A compiled folder pins its own devices, among the cores that it is left."""
    if not _is_compiled(case):
        return share_out(case.instances or 1, case.cores_per_instance or 1)
    confined = (case.instances or 1) > 1 or case.cores_per_instance
    return share_out(case.instances or 1, case.cores_per_instance) if confined else [[]]


def _load_each(rows: Sequence[_Row], schedule: Schedule, shown: Progress) -> None:
    number = 1 + max(len(row.sampling.loads) for row in rows if row.sampling)
    with shown.stage(f"Timing load {number}", len(rows)) as advance:
        for row in rows:
            with _contained(row, schedule):
                assert row.sampling
                with moved_to_free(row.sampling.shares) as row.sampling.shares:
                    row.sampling.add_load()
            advance()


@contextmanager
def _contained(row: _Row, schedule: Schedule, strict: bool = False) -> Iterator[None]:
    try:
        yield
    except (Exception, OutOfTime) as error:  # whatever one model does to a library, the other cases go on
        if strict and isinstance(error, InputError):
            raise
        row.sampling, row.result.failure = None, _failure(error, schedule)


def _failure(error: BaseException, schedule: Schedule) -> str:
    if isinstance(error, OutOfTime):
        return f"It was still running after {schedule.timeout:g} s. If it is only slow, raise --timeout."
    return (
        brief(error, 600) if isinstance(error, InputError | TrialError) else f"{type(error).__name__}: {brief(error)}"
    )


def _latency(seconds: np.ndarray) -> Latency:
    p50, p90, p99 = 1000 * np.percentile(seconds, (50, 90, 99))
    return Latency(p50=p50, p90=p90, p99=p99)


def _speed(loads: Sequence[Load], batch: int) -> Speed:
    records = [
        LoadRecord(
            rate=batch * load.calls_per_second,
            control_rate=load.control_per_second,
            calls=len(load.seconds),
            latency_ms=_latency(load.seconds),
            load_seconds=load.load_seconds,
            peak_bytes=load.peak_bytes,
        )
        for load in loads
    ]
    return Speed(
        rate=Interval.model_validate(Figure.of(geometric_mean([r.rate for r in records])), from_attributes=True),
        calls=sum(record.calls for record in records),
        latency_ms=_latency(np.concatenate([load.seconds for load in loads])),
        load_seconds=float(np.median([load.load_seconds for load in loads])),
        peak_bytes=max(load.peak_bytes for load in loads),
        loads=records,
    )


def _add_profile(result: CaseResult, sampling: Sampling) -> None:
    try:
        runs = profile(sampling.launch, sampling.feeds, Clock(sampling.schedule.timeout))
    except (TrialError, OutOfTime) as error:
        result.notes.append(f"It could not be profiled: {_failure(error, sampling.schedule)}")
        return
    times = defaultdict(list)
    for run in runs:
        times[run.op, run.precision].append(run.milliseconds)
    lines = [
        ProfileLine(op=op, precision=precision, kernels=len(each), milliseconds=sum(each))
        for (op, precision), each in times.items()
    ]
    result.profile = sorted(lines, key=lambda line: -line.milliseconds)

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

from narrowcast.errors import InputError, TrialError, brief
from narrowcast.measure.reservation import moved_to_free
from narrowcast.progress import Clock, OutOfTime, Progress
from narrowcast.report.summary import describe_host
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.workers.remote import profile
from narrowcast.tools.bench.bench_file import BenchFile, BenchHost, CaseResult, ProfileLine
from narrowcast.tools.bench.control import Control
from narrowcast.tools.bench.loads import Sampling, Schedule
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
        context = Context(Path(folder), op_libraries)
        control = Control.write(context.scratch / "control.onnx")
        for number, (case, row) in enumerate(zip(cases, rows, strict=True)):
            with shown.stage(f"Preparing {row.result.label}"), _contain_failure(row, schedule, strict):
                preparation = CasePreparation(case, schedule, context.inside(str(number)))
                row.sampling = preparation.prepare(row.result, control, verifies)
        while waiting := [row for row in rows if row.sampling and not row.sampling.done]:
            _load_each(waiting, schedule, shown)
        for row in rows:
            if row.sampling:
                row.result.speed = row.sampling.summarize()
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


def _load_each(rows: Sequence[_Row], schedule: Schedule, shown: Progress) -> None:
    number = 1 + max(len(row.sampling.loads) for row in rows if row.sampling)
    with shown.stage(f"Timing load {number}", len(rows)) as advance:
        for row in rows:
            with _contain_failure(row, schedule):
                assert row.sampling
                with moved_to_free(row.sampling.shares) as row.sampling.shares:
                    row.sampling.add_load()
            advance()


@contextmanager
def _contain_failure(row: _Row, schedule: Schedule, strict: bool = False) -> Iterator[None]:
    try:
        yield
    except (Exception, OutOfTime) as error:  # whatever one model does to a library, the other cases go on
        if strict and isinstance(error, InputError):
            raise
        row.sampling, row.result.failure = None, _explain_failure(error, schedule)


def _explain_failure(error: BaseException, schedule: Schedule) -> str:
    if isinstance(error, OutOfTime):
        return f"It was still running after {schedule.timeout:g} s. If it is only slow, raise --timeout."
    return (
        brief(error, 600) if isinstance(error, InputError | TrialError) else f"{type(error).__name__}: {brief(error)}"
    )


def _add_profile(result: CaseResult, sampling: Sampling) -> None:
    try:
        runs = profile(sampling.launch, sampling.feeds, Clock(sampling.schedule.timeout))
    except (TrialError, OutOfTime) as error:
        result.notes.append(f"It could not be profiled: {_explain_failure(error, sampling.schedule)}")
        return
    times = defaultdict(list)
    for run in runs:
        times[run.op, run.precision].append(run.milliseconds)
    lines = [
        ProfileLine(op=op, precision=precision, kernels=len(each), milliseconds=sum(each))
        for (op, precision), each in times.items()
    ]
    result.profile = sorted(lines, key=lambda line: -line.milliseconds)

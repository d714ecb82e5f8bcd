"""The results of `bench`, as the terminal shows them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from rich.console import Console

from narrowcast.report.terminal import ms_text, say, size_text, table
from narrowcast.tools.bench.bench_file import BenchFile, CaseResult, ProfileLine, Speed

_MOST_OPS = 12
_CALLS_FOR_P99 = 100


def rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 1000 else f"{rate:#.4g}"


def show_rates(out: Console, results: BenchFile) -> None:
    host, cases = results.host, results.cases
    versions = "".join(f", {name} {target.get('version')}" for name, target in host.targets.items())
    say(out, f"{host.cpu}, {host.cores} cores{versions}", "bold")
    columns = ("Test", "Target", "Cores", "Batch", "Rate/s", "±", "p50 ms", "p90 ms", "p99 ms", "Load s", "Peak")
    out.print(table(columns, map(_row, cases), right=columns[2:]))
    out.print()
    if timed := [case.speed for case in cases if case.speed]:
        say(out, "The rate is in samples a second, and ± is its 95% interval. --cores-per-instance gives more cores.")
        if any(speed.calls < _CALLS_FOR_P99 for speed in timed):
            say(
                out, f"* Under {_CALLS_FOR_P99} calls were timed, so this is near the slowest. --iterations gives more."
            )
    for case in cases:
        if case.speed and len(case.speed.loads) > 1:
            say(out, f"{case.label}: {_spread(case.speed)}")
    for case in cases:
        if case.profile:
            _show_profile(out, case.label, case.profile)
    for case in cases:
        for note in case.notes:
            say(out, f"Note: {case.label}: {note}", "yellow")
    for case in cases:
        if case.accuracy and not case.fails_accuracy:
            say(out, f"{case.label}: accuracy {case.accuracy.result}. {case.accuracy.detail}")
    show_failures(out, results)


def show_failures(out: Console, results: BenchFile) -> None:
    for case in results.cases:
        if case.accuracy and case.fails_accuracy:
            say(out, f"{case.label}: accuracy failed. {case.accuracy.detail}", "red")
        if case.failure:
            say(out, f"{case.label} failed: {case.failure}", "red")


def _row(case: CaseResult) -> Sequence[object]:
    cores = case.cores_per_instance or "own"
    shared = f"{case.instances} x {cores}" if case.instances > 1 else cores
    start = (case.name, case.target or "", shared if case.target else "", case.batch or "")
    if (speed := case.speed) is None:
        return (*start, "failed")
    rate, latency = speed.rate, speed.latency_ms
    return (
        *start,
        rate_text(rate.value),
        f"{rate.high / rate.value - 1:.1%}" if rate.high else "",
        ms_text(latency.p50),
        ms_text(latency.p90),
        ms_text(latency.p99) + ("*" if speed.calls < _CALLS_FOR_P99 else ""),
        f"{speed.load_seconds:.2f}",
        size_text(speed.peak_bytes),
    )


def _spread(speed: Speed) -> str:
    figures = (
        ("p50", [load.latency_ms.p50 for load in speed.loads], ms_text, " ms"),
        ("p99", [load.latency_ms.p99 for load in speed.loads], ms_text, " ms"),
        ("load", [load.load_seconds for load in speed.loads], "{:.2f}".format, " s"),
        ("peak", [load.peak_bytes / 2**20 for load in speed.loads], "{:.0f}".format, " MiB"),
    )
    spans = ", ".join(f"{name} {text(min(each))} to {text(max(each))}{unit}" for name, each, text, unit in figures)
    return f"{speed.calls:,} calls in {len(speed.loads)} loads; {spans}"


def _show_profile(out: Console, label: str, lines: Sequence[ProfileLine]) -> None:
    total = sum(line.milliseconds for line in lines) or 1.0
    out.print()
    say(out, f"{label}, by the runtime's profile, which slows each kernel a little", "bold")
    for heading, key in (("Op", "op"), ("Precision", "precision")):
        times, kernels = Counter[str](), Counter[str]()
        for line in lines:
            times.update({getattr(line, key): line.milliseconds})
            kernels.update({getattr(line, key): line.kernels})
        groups = [(name, kernels[name], time) for name, time in times.most_common()]
        if rest := groups[_MOST_OPS:]:
            groups[_MOST_OPS:] = [(f"{len(rest)} others", sum(g[1] for g in rest), sum(g[2] for g in rest))]
        rows = [(name, count, f"{time:.3f}", f"{time / total:.1%}") for name, count, time in groups]
        out.print(table((heading, "Kernels", "ms", "Share"), rows, right=("Kernels", "ms", "Share")))
        out.print()

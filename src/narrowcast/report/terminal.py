"""A report, and the work towards it, as the terminal shows them. Users' text is never read as markup."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from narrowcast.progress import Progress, stage_kind
from narrowcast.store.report import Figure, GenerationRecord, Report, TrialRecord
from narrowcast.store.slices import Slices

Shown = TypeVar("Shown")

_MOST_ROWS = 12
_FOLDED_SECONDS = 10.0
_TERMS = {
    "qdq": "standard ONNX, with quantize and dequantize ops",
    "qoperator": "ONNX Runtime's own integer ops",
    "dynamic": "inputs are scaled at each call",
    "lean": "fewer ops between the layers",
    "Q, K, V apart": "attention is not fused in integers",
    "joint QKV": "one MatMul makes the queries, keys and values",
    "scales apart": "the weights' scales are applied after each kernel",
    "row scales": "each row of an input has its own scale",
    "w8": "only the weights, in 8 bits",
    "w4": "only the weights, in 4 bits",
    "fell back": "layers that returned to a wider format",
    "pruned": "heads and channels are removed",
    "merged": "similar tokens are joined",
}


def console(stderr: bool = False, **settings: Any) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, **settings)


def printable(text: object) -> str:
    """Control characters in a name must not reach the terminal as commands."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def say(out: Console, text: str, style: str = "") -> None:
    out.print(Text(printable(text), style), soft_wrap=True)


def show_labelled(out: Console, lines: Mapping[str, str]) -> None:
    for label, text in lines.items():
        say(out, f"  {label:<13}{text}")


def as_text(show: Callable[[Console, Shown], None], report: Shown) -> str:
    text = io.StringIO()
    show(console(file=text, width=120), report)
    return text.getvalue()


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = (), bold: int = -1) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in columns:
        result.add_column(name, justify="right" if name in right else "left", overflow="fold", no_wrap=name in right)
    for number, row in enumerate(rows):
        result.add_row(*(Text(printable(cell)) for cell in row), style="bold" if number == bold else None)
    return result


class Bars(Progress):
    """On standard error. A finished stage leaves a line with its seconds, and its repeats are folded into a few.

    Where that is a log and not a terminal, the start of each kind of stage is a line too, in place of a bar.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[str, list[float]] = {}
        """For each kind that has had a line, the seconds of its repeats since."""
        self._console = console(stderr=True)
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
        )
        # Redrawn rarely, since it shares the cores with the models that are being timed.
        self._bars = progress.Progress(*columns, console=self._console, transient=True, refresh_per_second=2)

    @contextmanager
    def _showing(self, description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
        if not self._console.is_terminal:
            if stage_kind(description) not in self.seconds:
                say(self._console, f"{'':10}{description}...")
            yield lambda: None
            return
        self._bars.start()
        task = self._bars.add_task(printable(description), total=total)
        try:
            yield lambda: self._bars.advance(task)
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks:
                self._bars.stop()

    def _finished(self, description: str, seconds: float) -> None:
        if (kind := stage_kind(description)) not in self._held:
            self._held[kind] = []
            self._line(description, seconds)
            return
        self._held[kind].append(seconds)
        if sum(self._held[kind]) >= _FOLDED_SECONDS:
            self._release(kind)

    def flush(self) -> None:
        for kind in self._held:
            self._release(kind)

    def _release(self, kind: str) -> None:
        if held := self._held[kind]:
            self._line(f"{kind} ({len(held)} more)", sum(held))
            held.clear()

    def _line(self, text: str, seconds: float) -> None:
        say(self._console, f"{seconds:6.1f} s  {text}")


def size_text(size: int | None) -> str:
    return "" if size is None else f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def ms_text(milliseconds: float) -> str:
    return f"{milliseconds:.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"


def loss_text(loss: float | None, as_share: bool) -> str:
    return "unbounded" if loss is None else f"{loss:.2%}" if as_share else f"{loss:.3g}"


def estimate_text(estimate: Figure, as_share: bool) -> str:
    text = loss_text(estimate.value, as_share)
    if estimate.low is None:
        return text
    span = " to ".join(loss_text(end, as_share) for end in (estimate.low, estimate.high))
    return f"{text} (95% interval {span}, {estimate.samples} samples)"


def kinds_text(kinds: Mapping[str, str]) -> str:
    if len(kinds) <= _MOST_ROWS:
        return ", ".join(f"{name} as {kind}" for name, kind in kinds.items())
    groups = {kind: [name for name in kinds if kinds[name] == kind] for kind in dict.fromkeys(kinds.values())}
    return ", ".join(
        names[0] + f" and {len(names) - 1} more" * (len(names) > 1) + f" as {kind}" for kind, names in groups.items()
    )


def speed_lines(generation: GenerationRecord) -> dict[str, str]:
    """From the float model's to the result's."""
    parts: dict[str, list[str]] = {}
    for speed in generation.speeds:
        if speed.tokens:
            own, result = (1000 * speed.tokens / ms for ms in (speed.float_ms, speed.ms))
            where = f"after {speed.context}" if speed.context else f"for {speed.tokens}"
            text = f"{own:.0f} to {result:.0f} tokens/s {where}"
        else:
            text = f"{ms_text(speed.float_ms)} ms to {ms_text(speed.ms)} ms until the first token"
        parts.setdefault(speed.stage.capitalize(), []).append(text)
    return {label: "; ".join(texts) for label, texts in parts.items()}


def titled_code(report: Report, start: str, own: list[str], other: list[str]) -> dict[str, list[str]]:
    """`own` loads the result with narrowcast. The library that it was made for comes first."""
    unchecked = ", which does not check the CPU" if report.cpu_features else ""
    if report.library:
        listings = {f"{start} in {report.library}{unchecked}": other, "Or with narrowcast": own}
    else:
        listings = {start + " on the device" * bool(report.cross): own, f"Or on the plain runtime{unchecked}": other}
    return {title: lines for title, lines in listings.items() if lines}


def show_report(out: Console, report: Report) -> None:
    quality, as_share = report.quality, report.budget.endswith("%")
    _show_trials(out, report, as_share)
    say(out, report.verdict, "bold")
    lines = {}
    if (miss := report.nearest_miss) and miss.loss:
        loss = loss_text(miss.loss.value, as_share)
        lines["Nearest miss"] = f"{miss.in_words}, loss {loss}: {miss.note or miss.status}"
    if report.speedup and report.latency_ms and report.float_latency_ms:
        speedup, before = report.speedup, report.float_latency_ms.value
        after = before / speedup.value
        span = f" (95% interval {speedup.low:.2f} to {speedup.high:.2f})" if speedup.low else ""
        rate = f", {report.samples_per_second:.0f} samples/s" if report.objective == "throughput" else ""
        lines["Speed-up"] = f"{speedup.value:.2f}x{span}: {ms_text(before)} ms to {ms_text(after)} ms{rate}"
        if step := report.decoder:
            lines["Tokens/s"] = (
                f"{step.float_tokens_per_second:.1f} to {step.tokens_per_second:.1f}, for a step of "
                f"{step.batch} x {step.new_tokens} after {step.cached_tokens} in the cache"
            )
    if report.generation:
        lines |= speed_lines(report.generation)
    if cross := report.cross:
        lines["Speed-up"] = f"not measured: this is a cross build, and {cross['stand_in']} stood in for the device"
    if quality.loss:
        loss = estimate_text(quality.loss, as_share)
        lines["Loss"] = f"{loss} by {quality.method}; the budget is {report.budget}"
        lines[""] = quality.conclusion
        if quality.meaning:
            lines["Meaning"] = quality.meaning
    if quality.score is not None and quality.float_score is not None:
        lines["Score"] = f"{quality.float_score:.4g} to {quality.score:.4g}"
    if quality.distance and quality.method != "distance":
        lines["Distance"] = estimate_text(quality.distance, True)
    if worst := max(quality.slices.listed, key=lambda part: part.loss or 0.0, default=None):
        loss = loss_text(worst.loss, as_share or quality.slices.is_distance)
        what = "a distance" if quality.slices.is_distance else "a loss"
        lines["Worst slice"] = f"{worst.name}, with {what} of {loss} on {worst.samples} samples"
    if (second := report.second_choice) and second.loss:
        figures = f"{ms_text(second.milliseconds)} ms, loss {loss_text(second.loss.value, as_share)}"
        lines["Runner-up"] = (
            f"{second.description or second.name}: {figures} before any final check. Try --target {second.target}"
        )
    if quality.task:
        lines["Task"] = str(quality.task)
    if quality.output_kinds:
        lines["Compared"] = kinds_text(quality.output_kinds)
    lines["Size"] = f"{size_text(report.float_size_bytes)} to {size_text(report.size_bytes)}"
    relies = f"relies on {', '.join(report.cpu_features) or 'no special feature'}"
    lines["Built on" if cross else "CPU"] = report.host.cpu + ("" if cross else f"; {relies}")
    if measured := report.host.targets.get(report.target):
        oldest = report.oldest_runtime
        older = f"such files pass narrowcast's tests from {oldest}" if oldest else "no older release was tried"
        lines["Runtime"] = f"{report.target} {measured['version']}; {older}"
    if reused := report.measurements["reused"]:
        lines["Reused"] = f"{reused} of {reused + report.measurements['new']} measurements, from an earlier run"
    show_labelled(out, lines)
    if report.generation and report.generation.examples:
        rows = [(one.source, one.float_text, one.text) for one in report.generation.examples]
        out.print()
        out.print(table(("Given", "Float model", "Result"), rows))
    for warning in report.warnings:
        say(out, f"Warning: {warning}", "yellow")
    if report.advice:
        say(out, f"Next: {' '.join(report.advice)}", "bold")


def _show_trials(out: Console, report: Report, as_share: bool) -> None:
    by_interest = sorted(report.trials, key=lambda t: (t.status != "chosen", t.form != "original", t.milliseconds))
    trials = sorted(by_interest[:_MOST_ROWS], key=report.milliseconds_of)
    rows = [
        (
            trial.name,
            trial.target,
            ms_text(report.milliseconds_of(trial)) if trial.latency_ms else "",
            f"{speedup:.2f}x" if (speedup := report.speedup_of(trial)) else "",
            loss_text(trial.loss.value, as_share) if trial.loss else "",
            size_text(trial.size_bytes),
            trial.status,
        )
        for trial in trials
    ]
    columns = ("Candidate", "Target", "ms", "Speed", "Loss", "Size", "Status")
    out.print(table(columns, rows, right=columns[2:6], bold=[trial.status for trial in trials].index("chosen")))
    if len(by_interest) > len(trials):
        say(out, f"{len(by_interest) - len(trials)} more are in report.json.")
    if terms := explain_names(trials):
        say(out, terms, "dim")
    out.print()


def explain_names(trials: Sequence[TrialRecord]) -> str:
    names = " ".join(trial.name for trial in trials)
    return " ".join(
        f"{term}: {words}." for term, words in _TERMS.items() if re.search(rf"(?<!\w){re.escape(term)}\b", names)
    )


def slice_table(slices: Slices, budget: str) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """Its columns and its rows."""

    def text(loss: float | None) -> str:
        return loss_text(loss, slices.is_distance or budget.endswith("%"))

    rows: list[tuple[str, ...]] = [
        (
            part.name,
            str(part.samples),
            text(part.loss),
            "" if part.low is None else f"{text(part.low)} to {text(part.high)}",
            text(part.limit),
            "ruined" if part.ruined else "",
        )
        for part in slices.listed
    ]
    return ("Slice", "Samples", "Distance" if slices.is_distance else "Loss", "Interval", "Limit", ""), rows


def show_slices(out: Console, slices: Slices, budget: str) -> None:
    if not slices.listed:
        return
    columns, rows = slice_table(slices, budget)
    out.print()
    out.print(table(columns, rows, right=columns[1:5]))
    if more := slices.measured - len(slices.listed):
        say(out, f"These are the worst classes. {more} more were measured.")


def show_passes(out: Console, passes: Sequence[Mapping[str, Any]]) -> None:
    rows = [
        (
            step["name"],
            f"{1000 * step['seconds']:.0f}",
            step["nodes"],
            ", ".join(f"{op} {n:+}" for op, n in step["changes"].items()),
        )
        for step in passes
    ]
    out.print(table(("Pass", "ms", "Nodes", "Changes"), rows, right=("ms", "Nodes")))
    out.print()

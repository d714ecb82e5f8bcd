"""Two runs of `bench` side by side, with a verdict, for the terminal or as Markdown."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rich.console import Console

from narrowcast.report.terminal import printable, say, table
from narrowcast.tools.bench.bench_file import CaseResult
from narrowcast.tools.bench.regression import Change
from narrowcast.tools.bench.view import rate_text

Status = Literal["regression", "faster", "same", "too noisy", "new", "missing", "failed"]
_COLUMNS = ("Test", "Batch", "Rate new", "Rate old", "Diff", "Compare")
_BLOCKING = {"regression": "regression", "missing": "missing case", "failed": "failed case"}


@dataclass(frozen=True)
class Pair:
    """One case in both runs. At least one side is there."""

    old: CaseResult | None
    new: CaseResult | None
    status: Status
    change: Change | None = None

    @property
    def case(self) -> CaseResult:
        case = self.new or self.old
        assert case is not None
        return case

    def may_be_slower(self, threshold: float) -> bool:
        return self.change is not None and -math.expm1(self.change.net) > threshold


@dataclass(frozen=True)
class RunComparison:
    pairs: Sequence[Pair]
    threshold: float
    warnings: Sequence[str]

    @property
    def blockers(self) -> list[str]:
        counts = Counter(_BLOCKING[pair.status] for pair in self.pairs if pair.status in _BLOCKING)
        counts["failed accuracy check"] = sum(bool(pair.new and pair.new.fails_accuracy) for pair in self.pairs)
        return [_count_text(count, what) for what, count in counts.items() if count]

    @property
    def verdict(self) -> str:
        if self.blockers:
            return f"Do not merge: {', '.join(self.blockers)}."
        compared = sum(pair.change is not None for pair in self.pairs)
        noisy = sum(pair.status == "too noisy" for pair in self.pairs)
        if doubts := sum(pair.status == "too noisy" and pair.may_be_slower(self.threshold) for pair in self.pairs):
            return (
                f"Cannot tell: {_count_text(doubts, 'case')} slowed, but within the noise. Measure with more --loads."
            )
        unchecked = sum(_accuracy(pair)[0] != "passed" for pair in self.pairs)
        speed = f"no regression past {100 * self.threshold:g}% in {_count_text(compared, 'case')}"
        speed += f" ({noisy} too noisy to tell)" if noisy else ""
        accuracy = f"accuracy was not checked in {unchecked}" if unchecked else "every accuracy check passed"
        return f"OK to merge: {speed}, and {accuracy}."


def _count_text(count: int, what: str) -> str:
    return f"{count} {what}{'' if count == 1 else 's'}"


def _rate(case: CaseResult | None) -> float | None:
    return case.speed.rate.value if case and case.speed else None


def _row(pair: Pair) -> list[str]:
    new, old = _rate(pair.new), _rate(pair.old)
    compare: str = pair.status.upper() if pair.status in _BLOCKING else pair.status
    if change := pair.change:
        noise = f"±{math.expm1(change.noise):.1%}" if change.noise < 1 else "noise unknown"
        machine = "" if change.machine is None else f", machine {math.expm1(change.machine):+.1%}"
        compare += f" ({math.expm1(change.net):+.1%} {noise}{machine})"
    batch = pair.case.batch or (pair.old and pair.old.batch)
    rates = [rate_text(rate) if rate else "" for rate in (new, old)]
    return [pair.case.name, str(batch or ""), *rates, f"{new / old - 1:+.1%}" if new and old else "", compare]


def _accuracy(pair: Pair) -> tuple[str, str]:
    if pair.new is None:
        return "not checked", "The case is not in the new run."
    if pair.new.failure and not pair.new.fails_accuracy:
        return "not checked", f"The case failed: {pair.new.failure}"
    if pair.new.accuracy is None:
        return "not checked", "bench ran without --verify."
    before = pair.old.accuracy.error if pair.old and pair.old.accuracy else None
    earlier = "" if before is None else f" The old run's error was {before:.2g}."
    return pair.new.accuracy.result, pair.new.accuracy.detail + earlier


def _legend(comparison: RunComparison) -> str:
    paced = any(pair.change and pair.change.machine is not None for pair in comparison.pairs)
    machine = ", after the change in the machine's own speed is taken out" if paced else ""
    return f"Rates are samples a second. Compare gives the change and its noise{machine}."


def show_comparison(out: Console, comparison: RunComparison) -> None:
    out.print(table(_COLUMNS, map(_row, comparison.pairs), right=_COLUMNS[1:5]))
    out.print()
    say(out, _legend(comparison))
    out.print()
    for pair in comparison.pairs:
        result, detail = _accuracy(pair)
        say(out, f"{pair.case.label}: accuracy {result}. {detail}", "red" if result == "failed" else "")
    out.print()
    for warning in comparison.warnings:
        say(out, f"Warning: {warning}", "yellow")
    say(out, comparison.verdict, "bold")


def as_markdown(comparison: RunComparison) -> str:
    lines = [f"| {' | '.join(_COLUMNS)} |", "|---|--:|--:|--:|--:|---|"]
    for pair in comparison.pairs:
        name, *figures, compare = _row(pair)
        cells = [_code(name).replace("|", r"\|"), *figures, f"**{compare}**" if pair.status in _BLOCKING else compare]
        lines.append(f"| {' | '.join(cells)} |")
    lines += ["", _legend(comparison), ""]
    for pair in comparison.pairs:
        result, detail = _accuracy(pair)
        shown = "**failed**" if result == "failed" else result
        lines.append(f"- {_code(pair.case.label)}: accuracy {shown}. {_code(detail)}")
    for warning in comparison.warnings:
        lines += ["", f"> **Warning:** {_code(warning)}"]
    return "\n".join([*lines, "", f"**{comparison.verdict}**"])


def _code(text: str) -> str:
    """Escapes would not stop a forge from linking addresses, @names and #numbers. A code span does."""
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"

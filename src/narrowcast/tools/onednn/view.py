"""The lines that benchdnn prints for graph cases, with notes of our own between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from narrowcast.tools.onednn.running import CaseOutcome
from narrowcast.tools.onednn.script import Run

_BRACKETS = str.maketrans("()", "[]")  # a reason stands in parentheses, which scripts look for
_COUNTED = ("PASSED", "SKIPPED", "MISTRUSTED", "UNIMPLEMENTED", "INVALID_ARGUMENTS")


class CaseLog:
    def __init__(self, target: str) -> None:
        self._target = target
        self._states = Counter[str]()
        self._said: set[str] = set()
        self.failed = 0

    def lines(self, run: Run, outcome: CaseOutcome) -> Iterator[str]:
        number, flags = self._states.total(), " ".join(run.flags)
        self._states[outcome.state] += 1
        self.failed += outcome.failed
        for note in self._standing_notes(run) if outcome.ran else ():
            if note not in self._said:
                self._said.add(note)
                yield f"Note: {note}"
        yield from (f"Note: in run {number}, {note}" for note in outcome.notes)
        if outcome.detail:
            yield f"Error: in run {number}, {outcome.detail}."
        reason = f" ({outcome.reason.translate(_BRACKETS)})" if outcome.reason else ""
        errors = f" (errors:{outcome.errors} total:{outcome.total})" if outcome.errors else ""
        yield f"{number}:{outcome.state}{reason}{errors} ({outcome.milliseconds:.0f} ms) __REPRO: {flags}"
        if outcome.latency:
            yield f"perf,{self._target},{flags},{outcome.latency[0]:.6g},{outcome.latency[1]:.6g}"

    def _standing_notes(self, run: Run) -> Iterator[str]:
        if run.rewrites.expected_n_partitions:
            yield f"--expected-n-partitions was not checked, as {self._target} does not report its partitions."
        if run.timed:
            yield "mode P checks no values, and times every tensor in row-major order, whatever its strides."

    def summary(self) -> str:
        counts = " ".join(f"{state.lower()}:{self._states[state]}" for state in _COUNTED)
        return f"tests:{self._states.total()} {counts} failed:{self.failed} listed:0"

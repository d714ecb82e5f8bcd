"""Choosing the cuts: the slowest stage as quick as can be and, among cuts that nearly tie, the fewest bytes across."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import add

from narrowcast.tools.deploy.blocks import Blocks, Span

# A first guess at a pipe between two processes. The stages that are chosen are then timed with their real traffic.
_BYTES_PER_MILLISECOND = 1e6
_TIE = 1.02


@dataclass(frozen=True)
class Costs:
    blocks: Blocks
    milliseconds: Sequence[float]
    """Of each block."""

    def of(self, span: Span) -> float:
        return sum(self.milliseconds[span.start : span.stop]) + (span.received + span.sent) / _BYTES_PER_MILLISECOND

    def correct(self, spans: Sequence[Span], measured: Sequence[float]) -> Costs:
        """Scaled within each stage to the time that the stage took."""
        scaled: list[float] = []
        for span, taken in zip(spans, measured, strict=True):
            scaled += [cost * taken / self.of(span) for cost in self.milliseconds[span.start : span.stop]]
        return replace(self, milliseconds=scaled)

    def partition(self, stages: int, memory: float) -> list[Span] | None:
        """None if no stages fit in `memory`."""
        slowest, _ = _best(self.blocks, stages, lambda span: self.of(span) if span.memory <= memory else math.inf, max)
        if math.isinf(slowest):
            return None

        def traffic(span: Span) -> float:
            return span.received + span.sent if span.memory <= memory and self.of(span) <= _TIE * slowest else math.inf

        return _best(self.blocks, stages, traffic, add)[1]


def least_memory(blocks: Blocks, stages: int) -> float:
    """What the largest stage needs, however the cuts fall."""
    return _best(blocks, stages, lambda span: span.memory, max)[0]


def _best(
    blocks: Blocks, stages: int, price: Callable[[Span], float], combine: Callable[[float, float], float]
) -> tuple[float, list[Span]]:
    """By dynamic programming over where each stage ends."""
    ending: dict[int, tuple[float, list[Span]]] = {0: (0.0, [])}
    for left in reversed(range(stages)):
        before, ending = ending, {}
        for stop in range(stages - left, len(blocks) - left + 1) if left else [len(blocks)]:
            totals = {s: combine(total, price(blocks.span(s, stop))) for s, (total, _) in before.items() if s < stop}
            if totals:
                start = min(totals, key=totals.__getitem__)
                ending[stop] = totals[start], [*before[start][1], blocks.span(start, stop)]
    return ending.get(len(blocks), (math.inf, []))

"""Where each trial goes on a plot of loss against latency or size. Places are percentages, so it fits any width."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from narrowcast.store.report import Figure, TrialRecord

_MARGIN = 0.08
_MOST_TICKS = 6
_FEW_MARKS = 6
_FINEST_SHARE = 1e-9
# Past these ratios a linear axis would crowd the trials that matter into a corner.
_LINEAR_COSTS, _LINEAR_LOSSES = 5.0, 4.0
# The room that a mark or a number needs on a phone, as percentages of the plot's width and height.
_WIDTH, _HEIGHT = 5.5, 4.5
_LETTER = 0.9
"""The width of one, where the plot is wide enough for names."""
# Whiskers and the front run level and upright, so the corners come first.
_SIDES = {"up right": (1, -1), "down left": (-1, 1), "up left": (-1, -1), "down right": (1, 1), "left": (-1, 0)}


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    warp: Callable[[float], float] = float

    def place(self, value: float) -> float:
        """An interval may reach past the axis, and is cut off there."""
        low, high = self.warp(self.low), self.warp(self.high)
        share = (self.warp(value) - low) / (high - low) if high > low else 0.5
        return round(100 * min(max(_MARGIN + (1 - 2 * _MARGIN) * share, 0), 1), 2)


@dataclass
class Mark:
    number: int
    trial: TrialRecord
    x: float
    y: float = 0.0
    """From the top. In a lane, the row."""
    across: tuple[float, float] | None = None
    upright: tuple[float, float] | None = None
    side: str = "right"
    named: bool = False
    """Its name follows its number, where the plot is wide."""
    on_front: bool = False


@dataclass
class Plot:
    by_size: bool
    unit: str = ""
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    x_is_log: bool = False
    y_is_log: bool = False
    budget: float = 0.0
    marks: list[Mark] = field(default_factory=list)
    front: list[tuple[float, float]] = field(default_factory=list)
    """The corners of its staircase."""
    lanes: dict[str, list[Mark]] = field(default_factory=dict)
    """Trials that have a place along the plot but no loss to draw, under the reason."""
    unplaced: list[Mark] = field(default_factory=list)


def pareto_front(points: Mapping[int, tuple[float, float]]) -> list[int]:
    """Those that no other beats in one figure and matches in the other, from the least first figure up."""
    front: list[int] = []
    for key in sorted(points, key=points.__getitem__):
        if not front or points[key][1] < points[front[-1]][1] or points[key] == points[front[-1]]:
            front.append(key)
    return front


def lay_out(trials: Sequence[TrialRecord], budget: float, as_share: bool, by_size: bool) -> Plot:
    numbered, plot = dict(enumerate(trials, 1)), Plot(by_size)
    found = {n: t.size_bytes if by_size else t.latency_ms.value if t.latency_ms else None for n, t in numbered.items()}
    costs = {number: cost for number, cost in found.items() if cost}
    losses = {n: loss.value for n in costs if (loss := numbered[n].loss) and loss.value is not None}
    plot.unplaced = [Mark(number, trial, 0) for number, trial in numbered.items() if number not in costs]
    if not costs:
        return plot
    across = _cost_axis(plot, list(costs.values()))
    upright = _loss_axis(plot, list(losses.values()), budget, as_share)
    plot.budget = 100 - upright.place(budget)
    marks = {}
    for number in sorted(costs, key=costs.__getitem__):
        trial = numbered[number]
        marks[number] = mark = Mark(number, trial, across.place(costs[number]))
        if number not in losses:
            lane = plot.lanes.setdefault("unbounded loss" if trial.loss else "not scored", [])
            near = {other.y for other in lane if mark.x - other.x < 2 * _WIDTH}
            mark.y = next(row for row in itertools.count() if row not in near)
            lane.append(mark)
            continue
        mark.y = 100 - upright.place(losses[number])
        if ends := _ends(trial.loss, upright):
            mark.upright = 100 - ends[0], 100 - ends[1]
        mark.across = None if by_size else _ends(trial.latency_ms, across)
        plot.marks.append(mark)
    front = pareto_front({n: (costs[n], losses[n]) for n in losses if numbered[n].status != "failed"})
    for number in front:
        mark = marks[number]
        mark.on_front = True
        plot.front += [*((mark.x, y) for _, y in plot.front[-1:]), (mark.x, mark.y)]
    plot.front += [(100.0, y) for _, y in plot.front[-1:]]
    _place_numbers(plot.marks, plot.budget)
    plot.marks.sort(key=lambda mark: mark.trial.status == "chosen")  # so that it is drawn last
    return plot


def _ends(estimate: Figure | None, axis: Axis) -> tuple[float, float] | None:
    if estimate is None or estimate.low is None:
        return None
    return axis.place(estimate.low), 100.0 if estimate.high is None else axis.place(estimate.high)


def _cost_axis(plot: Plot, costs: Sequence[float]) -> Axis:
    low, high = min(costs), max(costs)
    plot.x_is_log = high > _LINEAR_COSTS * low
    room = max(0.1 * high - (high - low), 0) / 2  # so that noise does not look like a difference
    axis = Axis(low - room, high + room, (lambda cost: math.log(max(cost, low / 2))) if plot.x_is_log else float)
    plot.unit, unit = (("MiB", 2**20) if high >= 2**20 else ("KiB", 2**10)) if plot.by_size else ("ms", 1)
    ticks = (_decades if plot.x_is_log else _steps)(axis.low / unit, axis.high / unit)
    plot.x_ticks = [(axis.place(unit * tick), f"{tick:g}") for tick in ticks]
    return axis


def _loss_axis(plot: Plot, losses: Sequence[float], budget: float, as_share: bool) -> Axis:
    low, high = min([0.0, *losses]), max([1.25 * budget, *losses]) or 0.01
    knee = budget or min((abs(loss) for loss in losses if loss), default=high)
    knee = max(knee, _FINEST_SHARE * (high - low))
    plot.y_is_log = high - low > _LINEAR_LOSSES * knee
    if plot.y_is_log:
        axis = Axis(low, high, lambda loss: math.asinh(2 * loss / knee))
        ticks = [0.0, *_decades(knee / 2, high), *(-tick for tick in _decades(knee / 2, -low))]
    else:
        axis, ticks = Axis(low, high), _steps(low, high)
    kept: dict[float, float] = {}
    for tick in ticks:
        if all(abs(axis.place(tick) - place) > 1.5 * _HEIGHT for place in kept):
            kept[axis.place(tick)] = tick
    plot.y_ticks = [(100 - y, f"{100 * tick:g}%" if as_share else f"{tick:g}") for y, tick in kept.items()]
    return axis


def _steps(low: float, high: float) -> list[float]:
    least = (high - low) / (_MOST_TICKS - 1)
    step = min(size for digit in (1, 2, 5, 10) if (size := digit * 10 ** math.floor(math.log10(least))) >= least)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _decades(low: float, high: float) -> list[float]:
    if high <= low:
        return []
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for digits in ((1, 2, 5), (1, 3), (1,)):
        ticks = [tick for power in powers for digit in digits if low <= (tick := digit * 10.0**power) <= high]
        if len(ticks) <= _MOST_TICKS:
            break
    return ticks[:: len(ticks) // (_MOST_TICKS + 1) + 1]


def _place_numbers(marks: Sequence[Mark], budget_line: float) -> None:
    """Each on the side of its mark that is least crowded. Names follow, the result's first, where they fit."""
    taken = [(0.0, 100.0, budget_line), *((mark.x - 1, mark.x + 1, mark.y) for mark in marks)]

    def span(mark: Mark, side: str, width: float) -> tuple[float, float, float]:
        start = mark.x + 1 if _SIDES[side][0] > 0 else mark.x - 1 - width
        return start, start + width, mark.y + _SIDES[side][1] * _HEIGHT

    def crowd(left: float, right: float, y: float) -> int:
        met = sum(left < end and start < right and abs(y - level) < 0.9 * _HEIGHT for start, end, level in taken)
        return met + (left < 0 or right > 100)

    by_interest = sorted(marks, key=lambda mark: (mark.trial.status != "chosen", not mark.on_front))
    for mark in by_interest:
        widths = (_LETTER * (len(mark.trial.name) + 3), _WIDTH / 2)
        is_key = mark.on_front or len(marks) <= _FEW_MARKS or mark is by_interest[0]
        options = [(side, width) for width in widths[not is_key :] for side in _SIDES]
        mark.side, width = min(options, key=lambda option: crowd(*span(mark, *option)))
        mark.named = width == widths[0]
        taken.append(span(mark, mark.side, width))

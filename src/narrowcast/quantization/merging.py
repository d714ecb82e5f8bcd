"""Token merging: the places where a vision transformer allows it, and how many tokens to merge at each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

SHAPES = {
    "late": (0.5, 0.65, 0.8),
    "middle": (0.3, 0.5, 0.7),
    "early": (0.1, 0.3, 0.5, 0.7),
}
"""The depths at which a schedule merges, from 0 at the first point to 1 at the output. Later ones tend to lose less,
and earlier ones can save more."""
_MOST_AT_ONCE = 0.6
"""Of the tokens at a point. Beyond that, too few are left for each merged one to have its like among them."""


@dataclass(frozen=True)
class MergePoint:
    """The residual stream just after an attention."""

    name: str
    """That of the attention's Softmax. It is stored in plans."""
    tokens: int
    """In the unmerged model."""
    protected: int
    """How many of the first, such as the class token, are never merged."""
    work: float
    """The share of the model's multiplications that each token costs from here on."""


def schedule(points: Sequence[MergePoint], share: float, shape: str = "middle") -> dict[str, int]:
    """How many tokens to merge where, to save about `share` of the work. Empty if the shape cannot save so much.

    Each merge takes the same part of the tokens that are left.
    """
    if not points or most_saved(points, shape) < share:
        return {}
    chosen = _points_of(points, shape)
    options = [_merge_part(chosen, _MOST_AT_ONCE * step / 1000) for step in range(1001)]
    return min(options, key=lambda merges: abs(work_saved(points, merges) - share))


def most_saved(points: Sequence[MergePoint], shape: str) -> float:
    return work_saved(points, _merge_part(_points_of(points, shape), _MOST_AT_ONCE))


def _points_of(points: Sequence[MergePoint], shape: str) -> list[MergePoint]:
    most = max(point.work for point in points)
    nearest = {min(points, key=lambda point: abs(1 - point.work / most - depth)) for depth in SHAPES[shape]}
    return [point for point in points if point in nearest]


def work_saved(points: Sequence[MergePoint], merges: Mapping[str, int]) -> float:
    """As a share of the model's multiplications. It is a little low, since attention's work falls with the square."""
    return sum(point.work * merges.get(point.name, 0) for point in points)


def _merge_part(points: Sequence[MergePoint], part: float) -> dict[str, int]:
    merges: dict[str, int] = {}
    for point in points:
        if (count := int(part * (point.tokens - point.protected - sum(merges.values())))) > 0:
            merges[point.name] = count
    return merges

"""Schedules for token merging."""

import pytest

from narrowcast.quantization.merging import SHAPES, MergePoint, schedule, work_saved


def points_of(depth, tokens):
    return [MergePoint(str(layer), tokens, 1, (depth - layer - 0.4) / depth / tokens) for layer in range(depth)]


def simulated_saving(merges, depth, tokens):
    work, left = 0, tokens
    for layer in range(depth):
        work += 0.4 * left
        left -= merges.get(str(layer), 0)
        work += 0.6 * left
    assert left > 1
    return 1 - work / depth / tokens


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("depth", "tokens"), [(4, 50), (12, 197), (24, 577)])
@pytest.mark.parametrize("share", [0.1, 0.25])
def test_a_schedule_saves_its_share(shape, depth, tokens, share):
    points = points_of(depth, tokens)
    merges = schedule(points, share, shape)
    assert simulated_saving(merges, depth, tokens) == pytest.approx(share, abs=0.015)
    assert work_saved(points, merges) == pytest.approx(simulated_saving(merges, depth, tokens))


def test_shapes_start_at_their_depths():
    starts = [min(map(int, schedule(points_of(24, 197), 0.2, shape))) for shape in ("early", "middle", "late")]
    assert starts == [2, 7, 12]


def test_what_cannot_be_saved_gives_no_schedule():
    assert schedule(points_of(12, 197), 0.6, "late") == schedule([], 0.2) == schedule(points_of(12, 197), 0) == {}

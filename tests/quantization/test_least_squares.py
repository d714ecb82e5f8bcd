import numpy as np
import pytest

from narrowcast.quantization.pruning import least_squares
from narrowcast.quantization.pruning.allocation import Allocation
from narrowcast.quantization.pruning.block import Block
from narrowcast.quantization.pruning.fitting import Ranking
from narrowcast.quantization.pruning.least_squares import Moments, remove_units

from graphs import normal

ROWS = 5 + normal(400, 40) @ normal(40, 40, scale=0.3) + normal(400, 40, seed=1)
WEIGHTS = normal(40, 8)


@pytest.fixture(autouse=True)
def undamped(monkeypatch):
    monkeypatch.setattr(least_squares, "_DAMPING", 0.0)


def solved(inputs, wanted):
    """By NumPy: the weights with a last row for the bias, and the mean squared error."""
    with_ones = np.hstack([inputs, np.ones((len(inputs), 1))]).astype(np.float64)
    weights = np.linalg.lstsq(with_ones, wanted)[0]
    return weights, np.sum((with_ones @ weights - wanted) ** 2) / len(inputs)


def test_a_refit_is_the_least_squares_answer_with_each_row_counted_by_its_weight():
    errors, moments = ROWS @ WEIGHTS + 3 + normal(400, 8), Moments()
    moments.add(ROWS[:100], errors[:100], np.full(100, 2, np.float32))
    moments.add(ROWS[100:], errors[100:], np.ones(300, np.float32))
    refit, (wanted, _) = moments.finish().refit(), solved(*(np.vstack([a[:100], a]) for a in (ROWS, errors)))
    assert (np.abs(refit.weights - wanted[:-1]) <= 0.51 * refit.scale).all()
    assert np.average(ROWS @ refit.weights + refit.bias - errors, 0, [2] * 100 + [1] * 300) == pytest.approx(
        0, abs=1e-3
    )


@pytest.mark.parametrize(("kind", "units", "counts"), [("heads", 5, [1, 1, 1, 1]), ("channels", 40, [8, 16])])
def test_each_removal_has_the_error_and_the_weights_of_a_fresh_fit(kind, units, counts):
    block, moments = Block("b", kind, units, WEIGHTS.shape, 0, frozenset()), Moments()
    moments.add(ROWS, ROWS[:, :0], np.ones(400, np.float32))
    steps, gone, total = list(remove_units(block, moments.finish().inputs, WEIGHTS)), [], 0
    assert [len(step.units) for step in steps] == counts
    for step in steps:
        gone, total = [*gone, *step.units], total + step.error
        weights, error = solved(ROWS[:, block.kept_channels(gone)], ROWS @ WEIGHTS)
        assert total == pytest.approx(error, rel=1e-3)
        np.testing.assert_allclose(step.weights, weights[:-1], atol=2e-3)
    if kind == "heads":
        alone = [solved(ROWS[:, block.kept_channels([head])], ROWS @ WEIGHTS)[1] for head in range(units)]
        assert steps[0].units == np.argmin(alone)


def test_the_cut_goes_where_it_costs_the_least_error_for_the_time_saved():
    ranking = Ranking(np.array([2, 0, 1]), np.array([1, 2, 3]), np.array([1.0, 3.0, 9.0]), np.array([0, 2]))
    measured = {"slow": np.array([1.0, 9.0]), "quick": np.array([0.5, 4.5]), "touchy": np.array([100.0, 900.0])}
    allocation = Allocation.of(dict.fromkeys(measured, ranking), measured, {"slow": 0.1, "quick": 0.01, "touchy": 0.1})
    assert allocation.up_to(0.215) == {"slow": (0, 2), "quick": (2,)}
    assert allocation.errors[:4] == pytest.approx([1, 3, 3.5, 9.5])

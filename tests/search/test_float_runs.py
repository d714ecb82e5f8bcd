"""Convolutions fall back in runs, by what the profiles say that they save."""

from itertools import takewhile

import numpy as np
import pytest

import narrowcast
from narrowcast.runtimes.runtime import KernelRun
from narrowcast.search.float_runs import FloatRuns
from narrowcast.store.plan_file import PlanFile

from building import Calibrated
from graphs import normal, parse

FEEDS = [{"t0": normal(1, 48, 4, 4, seed=seed)} for seed in range(24)]


def chain(length):
    """With 48 channels, a change of format costs half as much as one of its convolutions."""
    body = " ".join(f"t{index + 1} = Conv(t{index}, w{index})" for index in range(length))
    weights = {f"w{index}": np.linalg.qr(normal(48, 48, seed=index))[0][..., None, None] for index in range(length)}
    return parse(f"chain (float[1, 48, 4, 4] t0) => (float[1, 48, 4, 4] t{length}) {{ {body} }}", **weights)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    calibrated = Calibrated(chain(10), FEEDS[:2], tmp_path_factory.mktemp("chain"))
    layers = calibrated.network.layers()
    return FloatRuns([[layer] for layer in layers], layers, calibrated.observations)


def test_a_harmless_layer_goes_with_the_sensitive_ones_on_both_sides(runs):
    errors = np.array([0, 0, 0, 1, 0, 1, 0, 0, 0, 0], float)
    order = [(run.tolist(), cost) for run, cost in runs.in_order(errors, np.full(10, 0.05))]
    assert order[0] == ([3, 4, 5], pytest.approx(3 * 0.05 + 2 * 0.05))
    assert sorted(index for run, _ in order for index in run) == list(range(10))
    assert sum(cost for _, cost in order) == pytest.approx(10 * 0.05 - 2 * 0.05)


def test_a_slow_layer_falls_back_for_nothing_only_if_that_pays_for_the_changes_of_format(runs):
    savings = np.array([-0.02, 0.2, 0.2, 0.2, -0.02, 0.2, 0.2, -0.15, 0.2, 0.2])
    free = takewhile(lambda found: found[1] < 0, runs.in_order(np.zeros(10), savings))
    assert [run.tolist() for run, _ in free] == [[7], [0]]


def test_the_search_leaves_in_float_what_is_slower_in_integers(stopwatch, monkeypatch, tmp_path):
    def time_of(index, is_integer):
        return (3.0 if index <= 4 else 0.3) if is_integer else 1.0

    def profile(launch, feeds, clock):
        is_integer = b"QLinearConv" in launch.file.read_bytes()
        return [KernelRun((f"t{i}_node",), "Conv", True, is_integer, time_of(i, is_integer)) for i in range(1, 17)]

    monkeypatch.setattr("narrowcast.search.float_runs.profile", profile)
    stopwatch.milliseconds = lambda t: sum(time_of(i, f"t{i}_node" in t.plan.integer_layers) for i in range(1, 17))
    result = narrowcast.optimize(
        chain(16), FEEDS, budget="5%", targets="ort-cpu", recipes=["qoperator", "f32"], threads=1
    )
    result.save(tmp_path)
    stored = PlanFile.model_validate_json((tmp_path / "plan.json").read_text())
    assert stored.plan.integer_layers == {f"t{index}_node" for index in range(5, 17)}

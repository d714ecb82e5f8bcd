import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.measure.timing import Timings
from narrowcast.runtimes.runner import Runner

from graphs import dense, error_energy, mlp, mlp_feeds, normal, parse, run

QUICK = {"targets": "ort-cpu", "recipes": "qoperator", "threads": 1}


def test_samples_that_cause_no_work_are_not_all_that_is_timed(stopwatch, monkeypatch):
    model = parse(
        """g (float[8, 64] x, float[8] keep) => (float[1, 64] y) {
            places = NonZero(keep)  rows = Gather(x, places)  h = MatMul(rows, w)
            y = ReduceSum<keepdims = 0>(h, axis) }""",
        w=dense(64, 64, 0),
        axis=[1],
    )
    data = [{"x": normal(8, 64, seed=i), "keep": np.full(8, i % 3 != 0, np.float32)} for i in range(30)]
    timed = []

    def by_rows(self, batches, warmup, calls, seconds):
        return [1e-3 * (1 + batches[i % len(batches)]["keep"].sum().item()) for i in range(calls)]

    def race(openers, calls, *rest):
        timed[:] = [bool(call["keep"].any()) for call in calls]
        return Timings({trial: np.full(8, stopwatch.milliseconds(trial)) for trial in openers}, {})

    monkeypatch.setattr(Runner, "_time_calls", by_rows)
    monkeypatch.setattr("narrowcast.search.testbed.time_interleaved", race)
    assert narrowcast.optimize(model, data, **QUICK).report["verdict"].startswith("Chose int8")
    assert 0.5 <= np.mean(timed) < 1


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_sample_with_inf_or_nan_is_left_out_and_named(bad, stopwatch):
    data = mlp_feeds(48)
    data[6]["x"][0, 3] = bad
    report = narrowcast.optimize(mlp(), data, budget="5%", **QUICK).report
    assert report["verdict"].startswith("Chose int8")
    assert any("left out: 7." in warning for warning in report["warnings"])


def test_samples_that_make_nan_inside_the_model_do_not_calibrate(stopwatch, tmp_path):
    model = parse("g (float[n, 64] x) => (float[n, 64] y) { r = Sqrt(x)  y = MatMul(r, w) }", w=dense(64, 64, 0))
    data = [{"x": np.abs(normal(4, 64, seed=i))} for i in range(48)]
    for feed in data[:6]:  # some are searched on, and some held out
        feed["x"][0, 0] = -1
    (result := narrowcast.optimize(model, data, **QUICK)).save(tmp_path)
    assert result.report["verdict"].startswith("Chose int8")
    assert any("the others gave their ranges: r" in warning for warning in result.report["warnings"])
    assert error_energy(run(model, data[-1]), run(onnx.load(tmp_path / "model.onnx"), data[-1])) < 1e-3

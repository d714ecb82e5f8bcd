"""HQQ, judged by the weights that a plain runtime reads from the file."""

import numpy as np
import pytest

import narrowcast

from converting import converter, run_narrow
from graphs import mlp, mlp_feeds, normal, parse, saved

converted = pytest.fixture(converter)
WEIGHTS = np.random.default_rng(0).standard_t(3, (72, 48)).astype(np.float32)
WEIGHTS[:, 0] = 0


def error_of(converted, dt, weights=WEIGHTS, **methods):
    model = parse("g (float[n, 72] x) => (float[n, 48] y) { y = MatMul(x, w) }", w=weights)
    stored = converted(model, dt, methods=methods)
    return run_narrow(stored, {"x": np.eye(72, dtype=np.float32)})[0] - weights


@pytest.mark.parametrize("dt", ["int4/g32", "uint4/g32", "uint4/g16"])
def test_without_data_no_column_is_worse_than_rounding_to_nearest_and_most_are_better(converted, dt):
    plain, fitted = (np.sum(np.abs(error_of(converted, dt, hqq=on)) ** 0.7, axis=0) for on in ("off", "on"))
    assert (fitted <= plain * 1.0001).all()
    assert np.mean(fitted < 0.999 * plain) > 0.5
    assert fitted[0] == 0


def test_it_is_off_unless_it_is_asked_for(converted):
    np.testing.assert_array_equal(error_of(converted, "uint4/g32"), error_of(converted, "uint4/g32", hqq="off"))


def test_the_size_of_the_weights_does_not_matter(converted):
    small = error_of(converted, "uint4/g32", WEIGHTS / 1024, hqq="on")
    np.testing.assert_allclose(1024 * small, error_of(converted, "uint4/g32", hqq="on"), atol=1e-5)


def test_a_search_stores_it_in_the_plan_which_replays(stopwatch, tmp_path):
    model = saved(mlp(), tmp_path / "mlp.onnx")
    settings = {"targets": "ort-cpu", "recipes": "w4", "budget": "20%", "methods": {"hqq": "on"}}
    result = narrowcast.optimize(model, mlp_feeds(30), **settings)
    assert all("hqq" in layer["methods"] for layer in result.report["layers"])
    result.save(tmp_path / "found")
    narrowcast.optimize(model, plan=tmp_path / "found").save(tmp_path / "again")
    assert (tmp_path / "found/model.onnx").read_bytes() == (tmp_path / "again/model.onnx").read_bytes()


def test_with_samples_the_error_goes_to_the_quiet_inputs(converted):
    sizes = np.where(np.arange(72) % 8, 0.05, 1).astype(np.float32)
    model = parse("g (float[n, 72] x) => (float[n, 48] y) { y = MatMul(x, w) }", w=WEIGHTS)
    feeds, errors = [{"x": sizes * normal(16, 72, seed=seed)} for seed in range(8)], []
    for hqq in ("off", "on"):
        methods = {"hqq": hqq, **dict.fromkeys(("clip", "awq", "gptq", "correct_bias"), "off")}
        stored = run_narrow(converted(model, "int4/g32", feeds, methods=methods), {"x": np.eye(72, dtype=np.float32)})
        errors.append(np.square(sizes[:, None] * (stored[0] - WEIGHTS)).sum())
    assert errors[1] < errors[0]

import tracemalloc

import numpy as np
import pytest

from narrowcast.quantization.methods.range_estimators import kept_shares

from building import ORT, Calibrated, recipe_of
from graphs import convnet, convnet_feeds, dense, mlp, mlp_feeds, normal, parse


def test_statistics_are_numpys_by_channel(tmp_path):
    feeds = convnet_feeds(12)
    seen = Calibrated(convnet(), feeds, tmp_path).statistics["image"]
    pixels = np.concatenate([feed["image"][0].reshape(3, -1) for feed in feeds], axis=1)
    np.testing.assert_array_equal(seen.low, pixels.min(axis=1))
    np.testing.assert_array_equal(seen.high, pixels.max(axis=1))
    np.testing.assert_allclose(seen.mean, pixels.mean(axis=1), atol=1e-6)
    np.testing.assert_allclose(seen.deviation, pixels.std(axis=1), rtol=0.05)  # from a sample of the rows


def test_memory_does_not_grow_with_the_samples(tmp_path):
    network = Calibrated(mlp(), mlp_feeds(2), tmp_path).network

    def peak(count):
        feeds = ({"x": normal(256, 64, seed=seed)} for seed in range(count))
        tracemalloc.start()
        network.observe(feeds, count, lambda file: ORT.runtime.open(file, {}, 1))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(400) < 1.2 * peak(20)


def test_a_tensor_with_inf_leaves_its_layer_in_float(tmp_path):
    model = parse(
        "g (float[n, 8] x) => (float[n, 8] y, float[n, 8] z) { y = MatMul(x, w) l = Log(x) z = MatMul(l, w) }",
        w=dense(8, 8, 0),
    )
    feeds = [{"x": np.ones((4, 8), np.float32)}, {"x": np.zeros((4, 8), np.float32)}]
    plan = Calibrated(model, feeds, tmp_path).plan(ORT, recipe_of(ORT, "qdq"))
    assert plan.integer_layers == {"y_node"}
    assert "inf or NaN" in plan.at("z_node", "weight").reason


def test_a_tensor_that_is_sometimes_empty_is_calibrated_on_the_rest(tmp_path):
    model = parse(
        """g (float[n, 8, 2, 2] x, bool[n] keep) => (float[?, 4] y) {
            kept = Compress<axis = 0>(x, keep)  c = Conv(kept, filters)
            rows = Reshape(c, flat)  y = MatMul(rows, w) }""",
        filters=normal(8, 8, 2, 2),
        flat=[-1, 8],
        w=dense(8, 4, 0),
    )
    feeds = [{"x": normal(3, 8, 2, 2, seed=seed), "keep": np.full(3, seed != 1)} for seed in range(4)]
    seen = Calibrated(model, feeds, tmp_path).statistics
    np.testing.assert_array_equal(
        seen["kept"].high, np.max([f["x"][f["keep"]] for f in feeds if f["keep"][0]], (0, 1, 3, 4))
    )
    assert "rows" in seen


def test_minmax_keeps_everything_and_percentile_is_numpys():
    values = normal(200_000)
    low, high = float(values.min()), float(values.max())
    assert kept_shares("minmax", values, low, high) == (1, 1)
    wanted = np.percentile(values, [0.01, 99.99]) / [low, high]
    np.testing.assert_allclose(kept_shares("percentile", values, low, high), wanted, atol=1e-4)


def test_mse_finds_the_known_best_range_for_a_gaussian():
    """An optimal 8-bit uniform quantizer of a unit Gaussian spans about ±3.9."""
    _, share = kept_shares("mse", normal(1_000_000), -20, 20)
    assert 20 * share == pytest.approx(3.9, abs=0.35)


def test_entropy_drops_an_outlier_and_keeps_a_flat_distribution():
    _, share = kept_shares("entropy", np.append(normal(100_000), 100), -5, 100)
    assert 3 < 100 * share < 12
    flat = np.random.default_rng(0).uniform(-1, 1, 100_000)
    assert kept_shares("entropy", flat, -1, 1) == (1, 1)


@pytest.mark.parametrize("rule", ["minmax", "percentile", "entropy", "mse"])
def test_each_rule_copes_with_a_tensor_that_is_constant(rule):
    assert kept_shares(rule, np.zeros(100), 0, 0) == (1, 1)
    assert kept_shares(rule, np.full(100, 3.0), 3, 3)[1] == 1

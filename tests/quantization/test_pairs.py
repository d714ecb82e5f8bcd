"""Eight-bit weights whose neighbours keep to a bound, so that no sum of two products leaves int16."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from narrowcast.errors import InputError
from narrowcast.formats.format import F32, INT7_WEIGHTS, PAIRED_WEIGHTS, Format
from narrowcast.formats.pairs import limit_pairs
from narrowcast.quantization.plan import INT8_PAIRS, cpu_features
from narrowcast.quantization.validation import check_layers
from narrowcast.runtimes.probe import pairs_neighbours
from narrowcast.runtimes.registry import TARGETS

from building import ORT, Calibrated, recipe_of, recipes_of
from graphs import convnet, convnet_feeds, encoder, encoder_feeds, error_energy, mlp, mlp_feeds, normal, parse, run


def int8_tensors(file):
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(file).graph.initializer}
    return {name: array.astype(int) for name, array in arrays.items() if array.dtype == np.int8 and array.ndim > 1}


def test_the_format_is_for_int8_alone():
    assert str(Format.parse("s8/pairs/channel")) == "int8/channel/pairs"
    with pytest.raises(InputError, match="cannot take 'pairs'"):
        Format.parse("uint8/channel/pairs")


def test_only_a_pair_past_the_bound_is_changed():
    weights = np.array([[127, -70, 127, 64], [4, -64, -127, 64], [127, -127, 0, 127]], np.int8)
    limit_pairs(weights)
    assert weights.tolist() == [[126, -67, 127, 64], [2, -61, -127, 64], [127, -127, 0, 127]]


@pytest.mark.parametrize("gptq", [False, True])
def test_every_written_matrix_keeps_the_bound(target, tmp_path, gptq):
    calibrated = Calibrated(encoder(), encoder_feeds(12), tmp_path)
    planner = calibrated.planner(gptq=gptq)
    for recipe in (recipe for recipe in recipes_of(target) if recipe.activations and not recipe.weights):
        plan = planner.plan(replace(recipe, floats=F32), PAIRED_WEIGHTS)
        matrices = [w for name, w in int8_tensors(calibrated.build(target, plan)).items() if "table" not in name]
        assert {np.abs(w[::2] + w[1::2]).max() for w in matrices} == {128}
        assert max(np.abs(w).max() for w in matrices) == 127
        assert not any(choice.format.paired for site, choice in plan.choices if site.role != "weight")
        assert INT8_PAIRS in cpu_features(plan, planner.layers)
        assert "vnni" not in cpu_features(plan, planner.layers)


@pytest.mark.parametrize("inputs", [2, 7, 130, 1027])
def test_the_largest_products_do_not_saturate(target, tmp_path, inputs):
    if INT8_PAIRS not in target.runtime.features:
        pytest.skip("this CPU's kernels pair other weights")
    first = np.random.default_rng(0).choice([1, 127], (inputs, 80))
    weights = np.stack([first, 128 - first], axis=1).reshape(-1, 80)[:inputs] * np.resize([1, -1], 80)
    model = parse(
        f"g (float[1, n, {inputs}] x) => (float[1, n, 80] y) {{ y = MatMul(x, w) }}", w=weights.astype(np.float32)
    )
    feeds = [{"x": np.ones((1, rows, inputs), np.float32)} for rows in (1, 3, 70)]
    calibrated = Calibrated(model, feeds, tmp_path)
    planner = calibrated.planner(smooth=False, centre=False, clip=False)
    for recipe in (recipe for recipe in recipes_of(target) if recipe.activations and not recipe.weights):
        file = calibrated.build(target, planner.plan(replace(recipe, floats=F32), PAIRED_WEIGHTS))
        runner = target.runtime.open(file, target.capabilities.float_options, 2)
        for feed in feeds:
            np.testing.assert_allclose(runner(feed)[0], feed["x"] @ weights, rtol=1e-4)


def test_pairs_lose_less_than_seven_bits(tmp_path):
    calibrated, feed = Calibrated(mlp(), mlp_feeds(200), tmp_path), {"x": normal(200, 64, seed=0)}
    errors = {}
    for format in (INT7_WEIGHTS, PAIRED_WEIGHTS):
        plan = calibrated.planner().plan(recipe_of(ORT, "qdq"), format)
        errors[format] = error_energy(run(mlp(), feed), run(calibrated.build(ORT, plan), feed))
    assert errors[PAIRED_WEIGHTS] < 0.85 * errors[INT7_WEIGHTS]


def test_convolutions_keep_seven_bits(tmp_path):
    calibrated = Calibrated(convnet(), convnet_feeds(6), tmp_path)
    plan = calibrated.planner().plan(recipe_of(ORT, "qdq"), PAIRED_WEIGHTS)
    formats = {
        (layer.op == "Conv", plan.at(layer.name, "weight").format)
        for layer in calibrated.network.layers()
        if layer.weights and layer.name != "depthwise_node"
    }
    assert formats == {(True, INT7_WEIGHTS), (False, PAIRED_WEIGHTS)}


@pytest.mark.parametrize("name", ["torch-cpu", "ort-dnnl"])
def test_a_target_that_is_not_probed_refuses_pairs(name, tmp_path):
    calibrated = Calibrated(mlp(), mlp_feeds(4), tmp_path)
    plan = calibrated.planner().plan(recipe_of(ORT, "qdq"), PAIRED_WEIGHTS)
    with pytest.raises(InputError, match=f"which weights {name} adds in pairs"):
        check_layers(plan, calibrated.network.layers(), TARGETS[name].capabilities)


def kernel(order):
    """Adds in int16 each two products that `order(rows, inputs)` puts side by side."""

    def open_runner(path):
        weights = int8_tensors(path).values()

        def product(rows, matrix):
            terms = 255 * matrix[order(rows.shape[1], len(matrix))]
            pairs = np.add.reduceat(terms, np.arange(0, len(terms), 2))
            return pairs.clip(-(2**15), 2**15 - 1).sum(axis=0)

        return lambda feeds: list(map(product, feeds.values(), weights))

    return open_runner


@pytest.mark.parametrize(
    ("order", "passes"),
    [
        (lambda rows, inputs: np.arange(inputs), True),
        (lambda rows, inputs: np.argsort(np.arange(inputs) % 8, kind="stable"), False),
        (lambda rows, inputs: np.roll(np.arange(inputs), rows == 1), False),
        (lambda rows, inputs: np.arange(inputs)[::-1], False),
        (lambda rows, inputs: np.r_[0, 2, 1, 3:inputs], False),
    ],
    ids=["neighbours", "eight apart", "shifted for one row", "from an odd end", "two pairs alone"],
)
def test_the_probe_finds_any_other_pairing(order, passes, tmp_path):
    assert pairs_neighbours(kernel(order), tmp_path) == passes

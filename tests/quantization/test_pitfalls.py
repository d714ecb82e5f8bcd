"""Faults that quantizers are known for, each with the right result. Those of narrow floats are with their pass."""

import json

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.formats.format import INT7_WEIGHTS

from building import ORT, Calibrated, recipe_of
from graphs import (
    ATTENTION,
    ATTENTION_CONSTANTS,
    convnet,
    convnet_feeds,
    dense,
    error_energy,
    mlp,
    mlp_feeds,
    normal,
    ops,
    parse,
    run,
)

QUICK = {"targets": "ort-cpu", "recipes": "qdq", "threads": 1}


def int8_files(model, feeds, target, folder):
    """The model under each of the target's static int8 recipes, checked and opened."""
    calibrated = Calibrated(model, feeds, folder)
    for recipe in (r for r in target.capabilities.recipes(target.runtime.features - {"bf16"}) if not r.weights):
        if recipe.activations and not recipe.activations.dynamic:
            file = calibrated.build(target, calibrated.plan(target, recipe))
            onnx.checker.check_model(file, full_check=True)
            yield onnx.load(file), target.runtime.open(file, dict(recipe.options), 1)


def assert_right_in_int8(model, feeds, target, folder, most=2e-3):
    for quantized, runner in int8_files(model, feeds, target, folder):
        constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in quantized.graph.initializer}
        assert any(array.dtype == np.int8 and array.any() for array in constants.values())
        assert all(np.isfinite(a).all() and (a > 0).all() for name, a in constants.items() if "_scale" in name)
        for feed in feeds[:3]:
            for wanted, got in zip(run(model, feed), runner(feed), strict=True):
                assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
                assert error_energy([wanted], [got]) < most


def images(count, channels=8):
    return [{"x": normal(1, channels, 6, 6, seed=seed)} for seed in range(count)]


def test_batches_of_different_shapes_and_a_short_last_one(target, tmp_path):
    model = parse("g (float[b, n, 32] x) => (float[b, n, 16] y) { y = MatMul(x, w) }", w=dense(32, 16, 0))
    assert_right_in_int8(model, [{"x": normal(*shape, 32)} for shape in ((4, 5), (4, 7), (1, 6))], target, tmp_path)


@pytest.mark.parametrize("free", ["N, 3, H, W", "?, 3, ?, ?"])
def test_symbolic_dimensions_and_one_image(free, target, tmp_path):
    model = parse(f"g (float[{free}] x) => (float[?, 8, ?, ?] y) {{ y = Conv(x, w) }}", w=normal(8, 3, 3, 3))
    assert_right_in_int8(model, [{"x": normal(1, 3, 20, 24)}], target, tmp_path)


@pytest.mark.parametrize("masked", [np.finfo(np.float32).min, -np.inf, -1e4])
def test_a_mask_sets_no_range_and_adds_no_nan(masked, target, tmp_path):
    model = parse(
        f"g (float[1, 8, 64] x, float[1, 1, 8, 8] mask) => (float[1, 8, 64] context) {{ {ATTENTION} }}",
        **ATTENTION_CONSTANTS,
    )
    mask = np.triu(np.full((1, 1, 8, 8), masked, np.float32), 1)
    feeds = [{"x": normal(1, 8, 64, seed=seed), "mask": mask} for seed in range(16)]
    blind = {**feeds[0], "mask": np.where(np.arange(8)[:, None] == 3, np.float32(masked), mask)}
    (wanted,), others = run(model, blind), np.arange(8) != 3
    for _, runner in int8_files(model, [*feeds, blind], target, tmp_path):
        (got,) = runner(blind)
        assert np.isnan(got).sum() <= np.isnan(wanted).sum()
        assert error_energy([wanted[:, others]], [got[:, others]]) < 3e-3


def test_a_tensor_with_inf_is_named_and_gives_no_scale(stopwatch, tmp_path):
    model = parse(
        """g (float[n, 8] x, float[n, 8] by) => (float[n, 8] y, float[n, 8] z) {
            y = MatMul(x, w)  ratio = Div(x, by)  z = MatMul(ratio, w) }""",
        w=dense(8, 8, 0),
    )
    by = np.where(np.eye(16, 8) * (np.arange(8) == 0), 0, 1).astype(np.float32)
    result = narrowcast.optimize(model, [{"x": normal(16, 8, seed=i), "by": by} for i in range(30)], **QUICK)
    result.save(tmp_path)
    assert result.report["verdict"].startswith("Chose int8")
    assert any("inf" in warning and "ratio" in warning for warning in result.report["warnings"])
    tensors = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert all(np.isfinite(onnx.numpy_helper.to_array(tensor)).all() for tensor in tensors)


def test_shared_weights_and_names_that_are_taken(target, tmp_path):
    model = parse(
        """g (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y, float[1, 8, 6, 6] x_scale, float[8] b_copy) {
            y = Conv(x, w, b)  b0 = Mul(x, far)  y_node_bias = Conv(b0, w, b)  x_scale = Neg(y_node_bias)
            b_copy = Identity(b) }""",
        w=normal(8, 8, 1, 1),
        b=normal(8, scale=3),
        far=0.01,
    )
    assert_right_in_int8(model, images(16), target, tmp_path)


@pytest.mark.parametrize("opset", [7, 9, 11, 12, 13, 18, 21, 23])
def test_any_opset_takes_scales_by_channel(opset, target, tmp_path):
    text = "g (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y) { c = Conv(x, w)  y = Softmax<axis = 2>(c) }"
    model = parse(text, opset, w=normal(8, 8, 1, 1, scale=0.1))
    model.ir_version = 11 if opset > 20 else 4
    assert_right_in_int8(model, images(16), target, tmp_path)


SIZES = np.geomspace(1e-3, 10, 8, dtype=np.float32)


@pytest.mark.parametrize(
    ("node", "weight", "shape"),
    [
        ("ConvTranspose<strides = [2, 2]>", normal(8, 8, 3, 3) * SIZES[:, None, None], (1, 8, 6, 6)),
        (
            "ConvTranspose<group = 2>",
            normal(8, 4, 3, 3) * SIZES.reshape(2, 4).repeat(4, 0)[..., None, None],
            (1, 8, 6, 6),
        ),
        ("ConvTranspose<group = 8>", normal(8, 1, 3) * SIZES[:, None, None], (1, 8, 36)),
        ("Gemm<transB = 1>", normal(8, 8) * SIZES[:, None], (36, 8)),
        ("Gemm", normal(8, 8) * SIZES, (36, 8)),
    ],
    ids=["transposed", "in groups", "depthwise", "transB", "Gemm"],
)
def test_scales_follow_the_output_channels(node, weight, shape, tmp_path):
    """The channels' sizes span 10⁴, so on any other axis the small ones would round to nothing."""
    text = f"g (float{list(shape)} x) => (float[{', '.join('?' * len(shape))}] y) {{ y = {node}(x, w, b) }}"
    model, feeds = parse(text, w=weight, b=SIZES), [{"x": normal(*shape, seed=seed)} for seed in range(8)]
    calibrated = Calibrated(model, feeds, tmp_path)
    planner = calibrated.planner(for_size=True)
    file = calibrated.build(ORT, planner.plan(recipe_of(ORT, "qdq"), INT7_WEIGHTS))
    onnx.checker.check_model(file, full_check=True)
    for wanted, got in zip(*(run(source, feeds[0])[0].swapaxes(0, 1) for source in (model, file)), strict=True):
        assert 0 < error_energy([wanted], [got]) < 2e-3


@pytest.mark.parametrize("before", ["Relu", "Neg"])
def test_a_transposed_convolution_is_quantized_only_onto_an_integer_kernel(before, target, tmp_path):
    model = parse(
        f"""g (float[1, 32, 6, 6] x) => (float[1, 32, 13, 13] y) {{
            r = {before}(x)  y = ConvTranspose<strides = [2, 2]>(r, w, b) }}""",
        w=normal(32, 32, 3, 3, scale=0.1),
        b=normal(32),
    )
    feeds = images(8, 32)
    calibrated = Calibrated(model, feeds, tmp_path)
    plan = calibrated.plan(target, target.capabilities.recipes(frozenset())[0])
    file = calibrated.build(target, plan)
    assert bool(plan.integer_layers) == (target is not ORT)
    assert [kernel.integer for kernel in target.runtime.profile(file, {}, 1, feeds[0]) if "onv" in kernel.op] == [
        target is not ORT
    ]
    assert error_energy(run(model, feeds[0]), target.runtime.open(file, {}, 1)(feeds[0])) < 2e-3


def test_the_worst_case_for_pairs_of_products_is_exact(target, tmp_path):
    model = parse("g (float[1, 4, 64] x) => (float[1, 4, 16] y) { y = MatMul(x, w) }", w=np.full((64, 16), 127.0))
    assert_right_in_int8(model, [{"x": np.full((1, 4, 64), 255, np.float32)}], target, tmp_path, most=1e-8)


@pytest.mark.parametrize("op", ["Conv", "Gemm"])
def test_one_channel_of_tiny_weights_keeps_its_bias(op, target, tmp_path):
    weight, spatial = normal(8, 8), (4, 4) if op == "Conv" else ()
    weight[2] *= 1e-7
    shape = [4, 8, *spatial]
    model = parse(
        f"g (float{shape} x) => (float{shape} y) {{ y = {op}{'' if spatial else '<transB = 1>'}(x, w, b) }}",
        w=weight.reshape(8, 8, *[1] * len(spatial)),
        b=np.full(8, 5.0),
    )
    feeds = [{"x": normal(*shape, seed=seed)} for seed in range(16)]
    for _, runner in int8_files(model, feeds, target, tmp_path):
        np.testing.assert_allclose(runner(feeds[0])[0][:, 2], 5, atol=0.1)


@pytest.mark.parametrize("side", [8, 5])
def test_one_tensor_with_channels_on_two_axes(side, target, tmp_path):
    model = parse(
        f"""g (float[1, 8, 6, {side}] x) => (float[1, 8, 6, {side}] y, float[1, 8, 6, 4] z) {{
            y = Conv(x, filters)  z = MatMul(x, w) }}""",
        filters=normal(8, 8, 1, 1),
        w=dense(side, 4, 0),
    )
    means = np.arange(side, dtype=np.float32)
    feeds = [{"x": normal(1, 8, 6, side, seed=seed) + means} for seed in range(8)]
    calibrated = Calibrated(model, feeds, tmp_path)
    seen = {layer.type.name: calibrated.statistics[layer.activations["input"]] for layer in calibrated.network.layers()}
    np.testing.assert_allclose(seen["matmul"].mean, means, atol=0.2)
    np.testing.assert_allclose(seen["conv"].mean, np.full(8, means.mean()), atol=0.2)
    (tmp_path / "again").mkdir()
    assert_right_in_int8(model, feeds, target, tmp_path / "again")


def test_a_bias_that_masks_a_class(target, tmp_path):
    model = parse(
        "g (float[n, 32] x) => (float[n, 16] y) { p = MatMul(x, w)  s = Add(p, b)  y = Softmax(s) }",
        w=dense(32, 16, 0),
        b=np.r_[-np.inf, normal(15)],
    )
    assert_right_in_int8(model, [{"x": normal(16, 32, seed=seed)} for seed in range(8)], target, tmp_path)


@pytest.mark.parametrize(
    ("before", "settings"),
    [
        ("Identity(c)", "dilations = [1, 1]"),
        ("Identity(c)", "dilations = [2, 2]"),
        ("Identity(c)", "strides = [2, 2], ceil_mode = 1, count_include_pad = 1"),
        ("Identity(c)", "strides = [2, 2], ceil_mode = 1, count_include_pad = 1, pads = [1, 1, 1, 1]"),
        ("Identity(c)", "count_include_pad = 1, pads = [1, 1, 1, 1]"),
        ("Mul(gain, c)", "count_include_pad = 1, pads = [1, 1, 1, 1]"),
    ],
)
def test_a_pool_that_an_integer_kernel_gets_wrong(before, settings, target, tmp_path):
    if target is not ORT and "ceil_mode" in settings and "pads" in settings:
        pytest.skip("OpenVINO counts the overhang in float too")
    model = parse(
        f"""g (float[1, 8, 6, 6] x) => (float[1, 8, ?, ?] y, float[1, 8, 6, 6] z) {{ c = Conv(x, w)  z = Conv(c, w)
            a = {before}  p = AveragePool<kernel_shape = [3, 3], {settings}>(a)  y = Conv(p, w) }}""",
        w=normal(8, 8, 1, 1, scale=0.3),
        gain=normal(8, 1, 1),
    )
    assert_right_in_int8(model, images(8), target, tmp_path, most=1e-2)


def test_a_filter_of_zeros_and_a_relu_that_is_always_zero(target, tmp_path):
    weight = normal(8, 8, 1, 1)
    weight[3] = 0
    model = parse(
        """g (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y, float[1, 8, 6, 6] z) {
            y = Conv(x, w, b)  sunk = Conv(x, w, deep)  dead = Relu(sunk)  z = Conv(dead, w, b) }""",
        w=weight,
        b=normal(8),
        deep=np.full(8, -100.0),
    )
    assert_right_in_int8(model, images(16), target, tmp_path)


@pytest.mark.parametrize("last", ["Identity(both)", "Reshape(both, flat)", "Transpose<perm = [0, 2, 3, 1]>(both)"])
@pytest.mark.parametrize("scoring", ["Sigmoid", "Relu"])
def test_scores_survive_beside_boxes(scoring, last, target, tmp_path):
    model = parse(
        f"""g (float[1, 8, 6, 6] x) => (float[{"?, " * (2 if "flat" in last else 3)}?] y) {{
            boxes = Conv(x, wb, middle)  raw = Conv(x, ws)  scores = {scoring}(raw)
            both = Concat<axis = 1>(boxes, scores)  y = {last} }}""",
        wb=normal(4, 8, 1, 1, scale=30),
        middle=np.full(4, 320.0),
        ws=normal(2, 8, 1, 1, scale=0.1),
        flat=[1, 6, 36],
    )
    feeds = images(16)
    (wanted,) = run(model, feeds[0])
    for _, runner in int8_files(model, feeds, target, tmp_path):
        assert error_energy([wanted[wanted < 2]], [runner(feeds[0])[0][wanted < 2]]) < 3e-3


def test_the_report_says_when_a_row_depends_on_its_batch_mates(stopwatch, tmp_path):
    row = normal(1, 64, scale=0.5)
    for recipe, depends in (("dynamic", True), ("qoperator", False)):
        result = narrowcast.optimize(mlp(), mlp_feeds(60), **{**QUICK, "recipes": recipe})
        result.save(tmp_path)
        alone, beside = (narrowcast.load(tmp_path)({"x": x})[0][0] for x in (row, np.vstack([row, 100 * row])))
        assert (not np.allclose(alone, beside, atol=1e-5)) == depends
        assert any("batch mates" in warning for warning in result.report["warnings"]) == depends


def test_dynamic_int8_never_takes_a_convolution(tmp_path):
    plan = Calibrated(convnet(), convnet_feeds(4), tmp_path).plan(ORT, recipe_of(ORT, "dynamic"))
    assert plan.integer_layers == {"y_node"}
    assert "slower" in plan.at("stem_node", "weight").reason


def test_an_evaluator_that_nothing_satisfies_ends_with_the_float_model(stopwatch):
    feed, calls = {"x": normal(50, 64)}, []

    def unchanged(runner):
        calls.append(error_energy(run(mlp(), feed), runner(feed)))
        return 1.0 if calls[-1] < 1e-10 else 0.5

    report = narrowcast.optimize(mlp(), mlp_feeds(30), unchanged, **QUICK).report
    assert "the original model" in report["verdict"]
    assert report["nearest_miss"]["loss"]["value"] == 0.5
    assert len(calls) < 6


def test_the_loss_is_that_of_the_saved_file_after_the_runtimes_own_rewrites(stopwatch, target, tmp_path):
    model = parse(
        """g (float[1, 8, 6, 6] x) => (float[1, 8, 3, 3] y) {
            a = Conv(x, w)  b = Conv(a, w)  c = Add(a, b)  p = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(c)
            y = Conv(p, w) }""",
        w=normal(8, 8, 1, 1, scale=0.3),
    )
    feeds, before = images(30), model.SerializeToString()
    result = narrowcast.optimize(model, feeds, **{**QUICK, "targets": target.name})
    result.save(tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    runner = target.runtime.open(tmp_path / "model.onnx", report["runtime_options"], 1)
    held_out = [feeds[index] for index in np.random.default_rng(0).permutation(30)[:10]]
    wanted = error_energy([run(model, feed)[0] for feed in held_out], [runner(feed)[0] for feed in held_out])
    assert report["quality"]["loss"]["value"] == pytest.approx(wanted, rel=1e-2)
    assert ops(onnx.load(tmp_path / "model.onnx"))["QuantizeLinear"]
    assert model.SerializeToString() == before

"""What the writer computes, and what each method buys."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from narrowcast.formats.format import F32, INT8_WEIGHTS
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.encoding import Encoding
from narrowcast.quantization.network import SWITCH
from narrowcast.quantization.plan import VNNI
from narrowcast.store.plan_file import PlanFile

from building import ORT, Calibrated, recipe_of
from graphs import (
    PADDING_MASK,
    convnet,
    convnet_feeds,
    dense,
    encoder,
    encoder_feeds,
    error_energy,
    mlp,
    mlp_feeds,
    normal,
    ops,
    parse,
    run,
)

PLAIN = dict.fromkeys(("smooth", "equalize", "centre", "clip", "gptq", "correct_bias"), False)
QDQ = recipe_of(ORT, "qdq")


def one_layer(weight, bias=0.0):
    inputs, outputs = weight.shape
    text = f"g (float[1, n, {inputs}] x) => (float[1, n, {outputs}] y) {{ product = MatMul(x, w) y = Add(product, b) }}"
    return parse(text, w=weight, b=np.broadcast_to(np.float32(bias), outputs))


@pytest.mark.parametrize("family", ["qdq", "qoperator", "dynamic"])
def test_each_form_computes_textbook_int8(family, tmp_path):
    weight, bias, x = dense(32, 16, 0), normal(16), normal(1, 50, 32) + 1
    calibrated = Calibrated(one_layer(weight, bias), [{"x": x}], tmp_path)
    plan = calibrated.plan(ORT, recipe_of(ORT, family), **PLAIN)
    step = (x.max() - x.min()) / 255
    zero = np.rint(-x.min() / step)
    weight_steps = np.abs(weight).max(axis=0) / plan.at("product_node", "weight").format.limits[1]
    codes = np.clip(np.rint(x / step) + zero, 0, 255) - zero
    wanted = codes @ np.rint(weight / weight_steps) * step * weight_steps + bias
    np.testing.assert_allclose(run(calibrated.build(ORT, plan), {"x": x})[0], wanted, atol=1e-5)


def loss_with(model, feeds, folder, **methods):
    """Calibrated on half of the feeds and measured on the rest."""
    (folder := folder / str(len(list(folder.iterdir())))).mkdir()
    calibrated, rest = Calibrated(model, feeds[::2], folder), feeds[1::2]
    file = calibrated.build(ORT, calibrated.plan(ORT, QDQ, **{**PLAIN, **methods}))
    return error_energy(*([run(source, feed)[0] for feed in rest] for source in (model, file)))


def as_feeds(rows):
    return [{"x": part[None]} for part in np.split(rows.astype(np.float32), 8)]


def outlier_channels():
    sizes = np.where(np.arange(64) < 2, 100, 1).astype(np.float32)
    return one_layer(dense(64, 32, 0) / sizes[:, None]), as_feeds(normal(2048, 64) * sizes)


def offset_channels():
    return one_layer(dense(64, 32, 0)), as_feeds(normal(2048, 64) + normal(64, scale=30))


def correlated_channels():
    weight = dense(64, 32, 0)
    weight[0] = 3  # coarse weight steps, so that their error is the larger one
    rows = normal(2048, 4) @ normal(4, 64) + normal(2048, 64, scale=0.05)
    return one_layer(weight), as_feeds(rows * (np.arange(64) > 0))


def positive_channels():
    model, _ = correlated_channels()
    return model, as_feeds((1 + normal(2048, 64, scale=0.1)) * (np.arange(64) > 0))


def uneven_convolutions():
    sizes = np.geomspace(1, 100, 16, dtype=np.float32)
    model = parse(
        "g (float[1, 8, 8, 8] x) => (float[1, 8, 8, 8] y) { a = Conv(x, w1) r = Relu(a) y = Conv(r, w2) }",
        w1=normal(16, 8, 1, 1) * sizes[:, None, None, None],
        w2=normal(8, 16, 1, 1) / sizes[:, None, None],
    )
    return model, [{"x": normal(1, 8, 8, 8, seed=seed)} for seed in range(32)]


@pytest.mark.parametrize(
    ("method", "setting", "case"),
    [
        ("smooth", "auto", outlier_channels),
        ("smooth", 0.5, outlier_channels),
        ("centre", "auto", offset_channels),
        ("gptq", "auto", correlated_channels),
        ("gptq", "auto", positive_channels),
        ("correct_bias", "auto", positive_channels),
        ("equalize", "auto", uneven_convolutions),
    ],
)
def test_a_method_removes_most_of_the_error_that_it_is_for(method, setting, case, tmp_path):
    model, feeds = case()
    assert loss_with(model, feeds, tmp_path, **{method: setting}) < loss_with(model, feeds, tmp_path) / 3


def test_the_search_clips_a_tail_that_no_weight_reads(tmp_path):
    weight, rows = dense(64, 32, 0), normal(2048, 64)
    weight[0], rows[:, 0] = 0, 10 * rows[:, 0]
    model, feeds = one_layer(weight), as_feeds(rows)
    assert loss_with(model, feeds, tmp_path, clip="auto") < loss_with(model, feeds, tmp_path) / 2


def test_a_method_is_left_out_where_it_buys_nothing_unless_the_user_sets_it(tmp_path):
    rows = np.random.default_rng(0).uniform(-1, 1, (2048, 64))
    calibrated = Calibrated(one_layer(np.sign(dense(64, 32, 0))), as_feeds(rows), tmp_path)

    def methods(**settings):
        return list(map(str, calibrated.plan(ORT, QDQ, **settings).at("product_node", "input").methods))

    assert methods() == []
    assert methods(smooth=0.7, centre="on", clip=0.9) == ["smooth=0.7", "centre", "clip=0.9:0.9"]


def test_tiny_weights_do_not_overflow_an_integer_bias(target, tmp_path):
    model = parse(
        "g (float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) { y = Conv(x, w, b) }",
        w=normal(8, 8, 1, 1, scale=1e-9),
        b=normal(8),
    )
    feed = {"x": normal(1, 8, 4, 4)}
    calibrated = Calibrated(model, [feed], tmp_path)
    file = calibrated.build(target, calibrated.plan(target, recipe_of(target, "qdq"), clip=False))
    assert error_energy(run(model, feed), target.runtime.open(file, {}, 1)(feed)) < 1e-3


def test_an_embedding_table_shrinks_to_about_a_quarter(tmp_path):
    table = normal(2000, 128) * np.geomspace(1e-3, 10, 2000, dtype=np.float32)[:, None]
    model = parse("g (int64[n] ids) => (float[n, 128] y) { y = Gather(table, ids) }", table=table)
    calibrated = Calibrated(model, [{"ids": np.arange(3)}], tmp_path)
    file = calibrated.build(ORT, calibrated.plan(ORT, QDQ))
    assert file.stat().st_size < 0.27 * table.nbytes
    half_steps = np.abs(table).max(axis=1, keepdims=True) / 254
    assert (np.abs(run(file, {"ids": np.arange(2000)})[0] - table) <= 1.001 * half_steps).all()


def test_a_widened_layer_keeps_its_float_weights(tmp_path):
    model = mlp()
    calibrated = Calibrated(model, mlp_feeds(32), tmp_path)
    plan = calibrated.plan(ORT, QDQ, **PLAIN).widen({"second_node": "a test"}, F32)
    built = onnx.load(calibrated.build(ORT, plan))
    weights = {tensor.name: tensor for tensor in built.graph.initializer}
    second = next(node for node in built.graph.node if node.name == "second_node")
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weights[second.input[1]]), dense(128, 128, 2))
    assert sum(tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) == 2 for tensor in weights.values()) == 2


@pytest.mark.parametrize(("build", "feeds"), [(convnet, convnet_feeds), (encoder, encoder_feeds)])
def test_integer_ops_compute_what_their_qdq_form_does(build, feeds, tmp_path):
    calibrated = Calibrated(build(), feeds(16), tmp_path)
    plan = calibrated.plan(ORT, recipe_of(ORT, "qoperator"))
    fused, plain = calibrated.build(ORT, plan), calibrated.build(ORT, replace(plan, form="qdq", rewrites=()))
    wanted = {"QLinearConv": 4, "QLinearAdd": 1} if build is convnet else {"QAttention": 1, "MatMulIntegerToFloat": 3}
    assert wanted.items() <= ops(onnx.load(fused)).items()
    feed = feeds(1, seed=1)[0]
    rounding = error_energy(run(build(), feed), run(plain, feed))
    assert error_energy(run(plain, feed), run(fused, feed)) < rounding / 10


def test_a_lean_plan_smooths_only_where_no_op_is_added(tmp_path):
    gain = np.where(np.arange(64) < 2, 100, 1).astype(np.float32)
    model = parse(
        """g (float[1, n, 64] x) => (float[1, n, 64] y) {
            private = LayerNormalization(x, gain)  first = MatMul(private, w)
            shared = LayerNormalization(first, gain)  second = MatMul(shared, w)  y = Add(second, shared) }""",
        gain=gain,
        w=dense(64, 64, 0) / gain[:, None],
    )
    calibrated, full = Calibrated(model, as_feeds(normal(512, 64)), tmp_path), recipe_of(ORT, "qoperator")
    for recipe, smoothed, norms in ((full, [True, True], 3), (replace(full, lean=True), [True, False], 2)):
        plan = calibrated.plan(ORT, recipe)
        assert ["smooth" in str(plan.at(name, "input").methods) for name in ("first_node", "second_node")] == smoothed
        left = ops(onnx.load(calibrated.build(ORT, plan)))
        assert (left["LayerNormalization"], left["Mul"]) == (norms, 0)


def test_integer_attention_declines_a_mask_that_is_not_all_or_nothing(tmp_path):
    model = encoder(PADDING_MASK.replace("lowest", "mild"), mild=-2.0)
    calibrated, feed = Calibrated(model, encoder_feeds(16), tmp_path), encoder_feeds(1, seed=1)[0]
    file = calibrated.build(ORT, calibrated.plan(ORT, recipe_of(ORT, "qoperator")))
    assert "QAttention" not in ops(onnx.load(file))
    assert error_energy(run(model, feed), run(file, feed)) < 2e-3


def test_a_switch_quantizes_one_group_and_no_other(tmp_path):
    calibrated, feed = Calibrated(mlp(), mlp_feeds(32), tmp_path), mlp_feeds(1, seed=1)[0]
    plan = calibrated.plan(ORT, QDQ)
    layers = sorted(plan.integer_layers)
    switched = calibrated.network.build_switched(
        CalibratedPlan(plan, calibrated.statistics), [[layer] for layer in layers]
    )
    for index, layer in enumerate(layers):
        alone = plan.widen(dict.fromkeys(set(layers) - {layer}, ""), F32)
        wanted = run(calibrated.build(ORT, alone), feed)
        np.testing.assert_allclose(run(switched, {**feed, SWITCH: np.array(index)}), wanted, atol=1e-3)


def test_a_plan_is_hashable_and_survives_json(tmp_path):
    plan = Calibrated(encoder(), encoder_feeds(8), tmp_path).plan(ORT, QDQ)
    assert {plan: "found"}[PlanFile(target="ort-cpu", **plan.to_json()).plan] == "found"


@pytest.mark.parametrize(
    "recipe", [r for r in ORT.capabilities.recipes(frozenset({VNNI})) if r.activations and not r.weights], ids=str
)
@pytest.mark.parametrize(("build", "feeds"), [(convnet, convnet_feeds), (encoder, encoder_feeds)])
def test_full_range_weights_are_right_on_the_kernel_that_load_falls_back_to(recipe, build, feeds, tmp_path):
    """Only a CPU without VNNI can fail this: there, an op that the runtime does not move to that kernel saturates."""
    calibrated, feed = Calibrated(build(), feeds(16), tmp_path), feeds(1, seed=1)[0]
    plan = calibrated.planner().plan(recipe, INT8_WEIGHTS)
    runner = ORT.runtime.open(calibrated.build(ORT, plan), ORT.runtime.options_without(VNNI, dict(plan.options)), 1)
    unfused = calibrated.build(ORT, replace(plan, form="qdq", rewrites=()))
    assert error_energy(run(unfused, feed), runner(feed)) < error_energy(run(build(), feed), run(unfused, feed)) / 2


def lowered_on_one_row(model, folder):
    calibrated = Calibrated(model, [{"x": normal(1, 8, seed=seed)} for seed in range(64)], folder)
    return onnx.load(calibrated.build(ORT, calibrated.plan(ORT, QDQ, "minmax")))


def test_a_free_dimension_written_as_minus_one_stays_free(tmp_path):
    model = parse(
        """g (float[-1, 8] x) => (float[-1, 8] y) {
            s = Shape(x)  ones = ConstantOfShape(s)  p = MatMul(x, w)  y = Add(p, ones) }""",
        w=dense(8, 8, 0),
    )
    feed = {"x": 0.5 * normal(3, 8)}
    assert error_energy(run(model, feed), run(lowered_on_one_row(model, tmp_path), feed)) < 1e-3


@pytest.mark.parametrize("last", ["Identity", "Cast<to = 1>"])
def test_stale_shapes_and_idle_ops_leave_the_signature_alone(last, tmp_path):
    model = parse(
        f"""g (float[batch, 8] x) => (float[batch, 8] y) <float[1, 8] t, float[1, 8] p> {{
            t = Identity(x)  p = MatMul(t, w)  y = {last}(p) }}""",
        opset=17,
        w=dense(8, 8, 0),
    )
    graph = lowered_on_one_row(model, tmp_path).graph
    assert [(v.name, v.type) for v in (*graph.input, *graph.output)] == [
        (v.name, v.type) for v in (*model.graph.input, *model.graph.output)
    ]


def test_int8_attention_reaches_a_probability_that_no_sample_had(tmp_path):
    calibrated = Calibrated(
        encoder(), [feed for feed in encoder_feeds(40) if feed["input_ids"].shape[1] > 16], tmp_path
    )
    choice = calibrated.plan(ORT, replace(QDQ, attention=True)).at("mixed_node", "input")
    seen = calibrated.statistics["chances"]
    assert seen.high.max() < 0.999
    assert Encoding.of(choice, seen).qparams.scale == pytest.approx(1 / 255, rel=1e-3)


CAUSAL_MASK = """
    size = Shape<start = 1>(input_ids)  length = Squeeze(size)  places = Range(start, length, step)
    asking = Unsqueeze(places, column)  seen = LessOrEqual(places, asking)
    flags = Unsqueeze(attention_mask, middle)  kept = Cast<to = 9>(flags)  both = And(seen, kept)
    mask = Where(both, nothing, lowest)
"""


def test_integer_attention_takes_a_mask_that_differs_by_query(tmp_path):
    model = encoder(CAUSAL_MASK, start=0, step=1, column=[1], nothing=0.0)
    calibrated, feed = Calibrated(model, encoder_feeds(16), tmp_path), encoder_feeds(1, seed=1)[0]
    file = calibrated.build(ORT, calibrated.plan(ORT, recipe_of(ORT, "qoperator")))
    assert "QAttention" in ops(onnx.load(file))
    assert error_energy(run(model, feed), run(file, feed)) < 2e-3

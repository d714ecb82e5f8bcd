"""The rewrites that follow quantizing: a sliced query, ONNX's own Attention, GELU as SiLU, and scales apart."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest

from narrowcast.backends.onnx.passes.attention import fuse_attention
from narrowcast.backends.onnx.passes.slices import slice_queries
from narrowcast.quantization.recipe import SCALES_APART
from narrowcast.runtimes.ort.standard_attention import standardize_attention
from narrowcast.runtimes.registry import TARGETS

from building import ORT, Calibrated, recipe_of, recipes_of
from graphs import (
    ATTENTION,
    ATTENTION_CONSTANTS,
    assert_same,
    dense,
    error_energy,
    mlp,
    mlp_feeds,
    normal,
    ops,
    parse,
    rewritten,
    run,
)

FIRST = "y = Gather<axis = 1>(context, first)"
LOWEST = np.finfo(np.float32).min


def attention(after=FIRST, body=ATTENTION, queries="length", outputs="float[?, ?] y", length="length", **constants):
    return parse(
        f"""graph (float[batch, {length}, 64] x, float[batch, 1, {queries}, {length}] mask)
            => ({outputs}) {{ {body} {after} }}""",
        **{**ATTENTION_CONSTANTS, "first": 0, "last": -1, "at1": [1], "at3": [3], **constants},
    )


def feeds(queries=7):
    return {"x": normal(2, 7, 64), "mask": normal(2, 1, queries, 7)}


def query_rows(model, feed):
    """How many rows the query's projection computes."""
    model = onnx.load_from_string(model.SerializeToString())
    projection = next(node for node in model.graph.node if node.name == "q0_node")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(projection.output[0]))
    return run(model, feed)[-1].shape[1]


@pytest.mark.parametrize(
    ("model", "mask_rows", "rows"),
    [
        (attention(), 7, 1),
        (attention(FIRST.replace("first", "last")), 7, 1),
        (attention(queries=1), 1, 1),
        (attention("y = Slice(context, at1, at3, at1)", outputs="float[?, ?, ?] y"), 7, 2),
        (attention(queries=7, length=7, by_head=[-1, 7, 4, 16], joined=[-1, 7, 64]), 7, 1),
    ],
    ids=["first", "last", "one mask for all queries", "two rows", "fixed length"],
)
def test_only_the_queries_that_are_read_are_computed(model, mask_rows, rows):
    sliced = rewritten(model, slice_queries)
    assert_same(model, sliced, feeds(mask_rows))
    assert query_rows(sliced, feeds(mask_rows)) == rows


@pytest.mark.parametrize(
    "model",
    [
        attention(body=ATTENTION.replace("axis = -1", "axis = 2")),
        attention(outputs="float[?, ?] y, float[?, ?, ?, ?] chances"),
        attention(outputs="float[?, ?] y, float[?, ?, ?] context"),
        attention(
            body=ATTENTION.replace("back = Transpose<perm = [0, 2, 1, 3]>", "back = Identity"), joined=[0, -1, 64]
        ),
        attention(queries="either"),
    ],
    ids=[
        "softmax over queries",
        "the probabilities are an output",
        "every row is an output",
        "rows and heads are mixed",
        "the mask may have one row or many",
    ],
)
def test_queries_stay_where_other_rows_matter(model):
    sliced = rewritten(model, slice_queries)
    assert_same(model, sliced, feeds())
    assert query_rows(sliced, feeds()) == 7


@pytest.mark.parametrize("masked", [-1e4, LOWEST])
@pytest.mark.parametrize("queries", [1, 7])
def test_standard_attention_equals_the_original_even_for_a_row_of_padding(queries, masked):
    model, feed = attention("y = Identity(context)", queries="queries", outputs="float[?, ?, ?] y"), feeds(queries)
    feed["mask"][0, ..., 4:] = masked
    feed["mask"][1] = LOWEST
    fused = rewritten(model, fuse_attention, standardize_attention)
    onnx.checker.check_model(fused)
    assert (ops(fused)["Attention"], ops(fused)["Softmax"]) == (1, 0)
    assert_same(model, fused, feed)


def test_a_negative_scale_keeps_the_runtimes_own_attention():
    model = attention(four=-4.0)
    fused = rewritten(model, fuse_attention, standardize_attention)
    assert (ops(fused)["MultiHeadAttention"], fused.opset_import[0].version) == (1, 20)
    assert_same(model, fused, feeds())


def classifier(heads=4):
    """Two layers, of which the first has an FFN. With fewer than four heads, they are narrower than the rows."""
    width = 16 * heads
    earlier = renamed(ATTENTION, "_a").replace("x_a", "rows").replace("mask_a", "mask")
    projections = {f"w{part}": dense(64, width, seed) for seed, part in enumerate("qkv")}
    biases = {f"b{part}": normal(width, seed=seed, scale=0.2) for seed, part in enumerate("qkv")}
    shared = {**projections, **biases, "by_head": [0, 0, heads, 16], "joined": [0, 0, width], "four": 4.0}
    return parse(
        f"""graph (float[batch, length, 64] rows, int64[batch, length] kept) => (float[batch, 64] y) {{
            flags = Unsqueeze(kept, middle)  seen = Cast<to = 9>(flags)  mask = Where(seen, nothing, lowest)
            {earlier}  up = MatMul(context_a, w_up)  bent = Gelu(up)  down = MatMul(bent, w_down)  x = Add(down, rows)
            {ATTENTION}  out = MatMul(context, w_out)  y = Gather<axis = 1>(out, first) }}""",
        **shared,
        **{f"{name}_a": value for name, value in shared.items()},
        w_up=dense(width, 128, 4) * 4,
        w_down=dense(128, 64, 5),
        w_out=dense(width, 64, 6),
        middle=[1, 2],
        nothing=0.0,
        lowest=LOWEST,
        first=0,
    )


def renamed(text, suffix):
    """`text` with `suffix` on the name of every tensor."""
    return re.sub(r"\b(?!perm|axis)([a-z]\w*)", rf"\1{suffix}", text)


def classifier_feeds(count, seed=0):
    random, calls = np.random.default_rng(seed), []
    for length in random.integers(6, 24, count):
        kept = np.ones((2, length), np.int64)
        kept[1, length // 2 :] = 0
        calls.append({"rows": random.normal(size=(2, length, 64)).astype(np.float32), "kept": kept})
    return calls


@pytest.mark.parametrize("heads", [4, 3])
@pytest.mark.parametrize(
    ("family", "wanted"),
    [("qoperator", {"MatMulIntegerToFloat": 6}), ("dynamic", {"DynamicQuantizeMatMul": 6})],
)
def test_a_classifiers_last_layer_stays_fused_and_in_integers(family, wanted, heads, tmp_path):
    model, feed = classifier(heads), classifier_feeds(1, seed=1)[0]
    calibrated = Calibrated(model, classifier_feeds(16), tmp_path)
    plan = calibrated.plan(ORT, recipe_of(ORT, family))
    fast, plain = calibrated.build(ORT, plan), calibrated.build(ORT, replace(plan, form="qdq", rewrites=()))
    left = ops(onnx.load(fast))
    assert {"QAttention": 1, "Attention": 1, **wanted}.items() <= left.items()
    assert not left["MatMul"]
    assert error_energy(run(plain, feed), run(fast, feed)) < error_energy(run(model, feed), run(plain, feed)) / 10


def test_queries_are_sliced_through_int8_attention(tmp_path):
    target, feed = TARGETS["openvino-cpu"], classifier_feeds(1, seed=1)[0]
    calibrated = Calibrated(classifier(), classifier_feeds(16), tmp_path)
    plan = calibrated.plan(target, next(recipe for recipe in recipes_of(target) if recipe.attention))
    plain, sliced = (calibrated.build(target, replace(plan, rewrites=names)) for names in ((), ("slice_queries",)))
    assert query_rows(onnx.load(sliced), feed) == 1
    assert error_energy(run(plain, feed), run(sliced, feed)) < 1e-6


def ffn(activation, outputs=""):
    return parse(
        f"""graph (float[batch, 64] x) => (float[batch, 64] y {outputs}) {{
            product = MatMul(x, w_up)  up = Add(product, b)  {activation}  y = MatMul(bent, w_down) }}""",
        w_up=dense(64, 128, 0) * np.where(np.arange(128) < 4, 8, 1),
        w_down=dense(128, 64, 1) / np.where(np.arange(128) < 4, 8, 1)[:, None],
        b=normal(128),
        slope=1.78,
    )


def built_with_and_without(model, folder, family="qoperator", **methods):
    calibrated = Calibrated(model, [{"x": normal(64, 64, seed=seed)} for seed in range(8)], folder)
    plan = calibrated.plan(ORT, recipe_of(ORT, family), **methods)
    return [calibrated.build(ORT, replace(plan, rewrites=names)) for names in (("approximate_gelu",), ())]


@pytest.mark.parametrize("smooth", ["on", "off"])
@pytest.mark.parametrize("centre", ["on", "off"])
def test_gelu_as_silu_adds_no_op_and_errs_only_by_its_curve(smooth, centre, tmp_path):
    quick, exact = built_with_and_without(ffn("bent = Gelu(up)"), tmp_path, smooth=smooth, centre=centre)
    assert ops(onnx.load(quick)) - ops(onnx.load(exact)) == {"QuickGelu": 1}
    feed = {"x": normal(64, 64, seed=9)}
    curve = ffn("steep = Mul(up, slope)  gate = Sigmoid(steep)  bent = Mul(up, gate)")
    rounding = error_energy(run(ffn("bent = Gelu(up)"), feed), run(exact, feed))
    assert error_energy(run(curve, feed), run(quick, feed)) < 1.2 * rounding


@pytest.mark.parametrize(
    ("outputs", "family"),
    [(", float[?, ?] bent", "qoperator"), (", float[?, ?] up", "qoperator"), ("", "dynamic")],
    ids=["its result is an output", "its input is an output", "no fixed scale follows"],
)
def test_gelu_stays_exact_where_its_factors_cannot_fold(outputs, family, tmp_path):
    quick, exact = built_with_and_without(ffn("bent = Gelu(up)", outputs), tmp_path, family)
    assert quick.read_bytes() == exact.read_bytes()


def test_the_first_recipe_keeps_gelu_exact():
    assert "approximate_gelu" not in recipes_of(ORT)[0].rewrites


def test_scales_leave_the_kernel_and_the_results_stay(tmp_path):
    calibrated = Calibrated(mlp(), feeds := mlp_feeds(32), tmp_path)
    plan = calibrated.plan(ORT, recipe_of(ORT, "dynamic"))
    inside, apart = (calibrated.build(ORT, replace(plan, rewrites=rewrites)) for rewrites in ((), (SCALES_APART,)))
    graph = onnx.load(apart).graph
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    assert [shapes[node.input[2]] for node in graph.node if node.op_type == "DynamicQuantizeMatMul"] == [[]] * 3
    for feed in feeds[:4]:
        np.testing.assert_allclose(run(apart, feed)[0], run(inside, feed)[0], rtol=1e-4, atol=1e-5)

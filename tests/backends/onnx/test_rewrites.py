"""Each exact rewrite: equal to the original where it applies, and declining where it would be wrong."""

import numpy as np
import onnx
import pytest

from narrowcast.backends.onnx.passes.activations import fuse_gelu, fuse_layer_norm
from narrowcast.backends.onnx.passes.attention import fuse_attention, scale_values_early, transpose_keys_late
from narrowcast.backends.onnx.passes.cleanup import upgrade_opset
from narrowcast.backends.onnx.passes.constants import fold_constants
from narrowcast.backends.onnx.passes.opset import OPSET
from narrowcast.backends.onnx.passes.projections import merge_projections
from narrowcast.backends.onnx.passes.reshapes import fix_reshapes, fold_shapes, split_gemms, unflatten_matmuls
from narrowcast.backends.onnx.passes.scales import fold_scales, repeat_norms
from narrowcast.backends.onnx.passes.sdpa import drop_nan_guards, join_transposes, scale_scores_once
from narrowcast.backends.onnx.passes.slices import slice_early
from narrowcast.backends.onnx.writers.kernel_shapes import quantize_before_pools
from narrowcast.errors import TrialError

from graphs import ATTENTION, ATTENTION_CONSTANTS, assert_same, dense, normal, ops, parse, rewritten, run

ROWS = [{"x": normal(2, 5, 8)}, {"x": normal(1, 3, 8)}]
CONSTANTS = {
    "w": dense(8, 8, 0), "w2": dense(8, 8, 1), "b": normal(8, seed=2), "g": normal(8, seed=3),
    "positive": np.exp(normal(8, seed=4)), "zero": 0, "minus_one": -1, "at0": [0], "at1": [1], "at2": [2], "at3": [3],
    "one": 1.0, "two": 2.0, "three": 3.0, "half": 0.5, "root_two": 2**0.5, "epsilon": 1e-3,
}  # fmt: skip


def on_rows(body, outputs="float[?, ?, ?] y", **constants):
    return parse(f"graph (float[batch, length, 8] x) => ({outputs}) {{ {body} }}", **{**CONSTANTS, **constants})


def applied(model, *rewrites, feeds=ROWS):
    result = rewritten(model, *rewrites)
    assert_same(model, result, *feeds)
    return result


def assert_declines(model, *rewrites, feeds=ROWS):
    def wiring(model):
        return sorted((node.op_type, *node.input) for node in model.graph.node)

    assert wiring(applied(model, *rewrites, feeds=feeds)) == wiring(rewritten(model))


def rows_into_first_matmul(model):
    matmul = next(node for node in model.graph.node if node.op_type == "MatMul")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(matmul.input[0]))
    return run(model, ROWS[0])[-1].shape[1]


ROW_WISE = "m = MatMul(x, w) a = Add(m, b) r = Relu(a) s = Add(r, x) h = LayerNormalization(s, g, b)"


@pytest.mark.parametrize(
    ("cut", "output", "rows"),
    [
        ("y = Gather<axis = 1>(h, zero)", "float[?, ?] y", 1),
        ("y = Gather<axis = -2>(h, minus_one)", "float[?, ?] y", 1),
        ("y = Gather<axis = 1>(h, at2)", "float[?, ?, ?] y", 1),
        ("y = Slice(h, at1, at3, at1)", "float[?, ?, ?] y", 2),
    ],
)
def test_a_slice_moves_above_row_wise_ops(cut, output, rows):
    assert rows_into_first_matmul(applied(on_rows(f"{ROW_WISE} {cut}", output), slice_early)) == rows


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("m = MatMul(x, w) h = Softmax<axis = 1>(m) r = Relu(h) y = Gather<axis = 1>(r, zero)", "float[?, ?] y"),
        (f"{ROW_WISE} y = Gather<axis = 2>(h, zero)", "float[?, ?] y"),
        (f"{ROW_WISE} y = Gather<axis = 1>(h, zero)", "float[?, ?] y, float[?, ?, ?] h"),
        ("m = MatMul(x, w) h = LayerNormalization<axis = 1>(m, g) y = Gather<axis = 1>(h, zero)", "float[?, ?] y"),
    ],
    ids=["rows are mixed", "a column is cut", "all rows are an output", "the norm spans rows"],
)
def test_a_slice_stays(body, outputs):
    assert_declines(on_rows(body, outputs), slice_early, feeds=[{"x": normal(2, 1, 8)}])


def test_projections_of_one_tensor_merge():
    body = "q0 = MatMul(x, w) q = Add(q0, b) k = MatMul(x, narrow) v0 = MatMul(x, w2) v = Add(g, v0)"
    model = on_rows(body, "float[?, ?, 8] q, float[?, ?, 4] k, float[?, ?, 8] v", narrow=dense(8, 4, 5))
    assert ops(applied(model, merge_projections)) == {"MatMul": 1, "Add": 1, "Split": 1}


@pytest.mark.parametrize(
    "second", ["r = Relu(x) k = MatMul(r, w2)", "k = MatMul(w5, x)"], ids=["another input", "weights on the left"]
)
def test_projections_stay_apart(second):
    model = on_rows(f"q = MatMul(x, w) {second} y = Add(q, k)", w5=dense(5, 5, 0))
    assert_declines(model, merge_projections, feeds=ROWS[:1])


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("m = MatMul(x, w) a = Add(m, b) s = Mul(a, g) y = Sub(s, b)", {"MatMul": 1, "Add": 1}),
        ("m = MatMul(x, w) r = Relu(m) y = Div(r, positive)", {"MatMul": 1, "Relu": 1}),
        ("n = LayerNormalization(x, g) s = Mul(positive, n) y = Add(s, b)", {"LayerNormalization": 1}),
    ],
)
def test_scales_fold(body, left):
    assert ops(applied(on_rows(body), fold_scales)) == left


def test_a_batch_norm_folds_into_its_convolution():
    model = parse(
        """graph (float[1, 4, 6, 6] x) => (float[1, 8, 4, 4] y) {
            c = Conv<group = 2>(x, filters)  y = BatchNormalization<epsilon = 0.01>(c, g, b, mean, positive) }""",
        filters=normal(8, 2, 3, 3),
        mean=normal(8, seed=9),
        **CONSTANTS,
    )
    assert ops(applied(model, fold_scales, feeds=[{"x": normal(1, 4, 6, 6)}])) == {"Conv": 1}


@pytest.mark.parametrize(
    "body",
    [
        "m = MatMul(x, w) r = Relu(m) y = Mul(r, g)",
        "m = MatMul(x, w) r = Relu(m) y = Add(r, b)",
        "m = MatMul(x, w) s = Mul(m, g) y = Add(s, m)",
        "m = MatMul(x, w) y = Mul(m, by_row)",
        "m = MatMul(x, w) y = Sub(b, m)",
    ],
    ids=["negative after Relu", "shift after Relu", "a second reader", "a scale by row", "subtracted from"],
)
def test_scales_stay(body):
    assert_declines(on_rows(body, by_row=normal(8, 1)), fold_scales, feeds=[{"x": normal(2, 8, 8)}])


def test_a_shared_norm_is_repeated_so_that_its_scale_folds():
    model = on_rows("n = LayerNormalization(x, g, b) s = Mul(n, positive) m = MatMul(s, w) y = Add(m, n)")
    assert ops(applied(model, repeat_norms, fold_scales)) == {"LayerNormalization": 2, "MatMul": 1, "Add": 1}


def test_a_norm_is_not_repeated_for_a_computed_scale():
    assert_declines(on_rows("n = LayerNormalization(x, g, b) s = Mul(n, x) y = Add(s, n)"), repeat_norms)


GELU = "d = Div(x, root_two) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"
TANH_GELU = """p = Pow(x, three) c = Mul(p, cubic) s = Add(x, c) i = Mul(s, slope) t = Tanh(i) a = Add(one, t)
    h = Mul(half, x) y = Mul(h, a)"""


@pytest.mark.parametrize("body", [GELU, TANH_GELU])
def test_gelu_fuses(body):
    model = on_rows(body, cubic=0.044715, slope=(2 / np.pi) ** 0.5)
    assert ops(applied(model, fuse_gelu)) == {"Gelu": 1}


@pytest.mark.parametrize(
    "model",
    [on_rows(GELU, root_two=1.41), on_rows(GELU.replace("m = Mul(x, a)", "r = Relu(x) m = Mul(r, a)"))],
    ids=["another constant", "another gate"],
)
def test_what_only_looks_like_gelu_stays(model):
    assert_declines(model, fuse_gelu)


NORM = """mean = ReduceMean(x, at2) c = Sub(x, mean) p = Pow(c, two) v = ReduceMean(p, at2) e = Add(v, epsilon)
    r = Sqrt(e) n = Div(c, r) s = Mul(n, g) y = Add(s, b)"""


@pytest.mark.parametrize("epsilon", [1e-12, 0.1])
def test_layer_norm_fuses_and_keeps_its_epsilon(epsilon):
    feeds = [*ROWS, {"x": normal(1, 2, 8, scale=1e-4)}]
    result = applied(on_rows(NORM, epsilon=epsilon), fuse_layer_norm, fold_scales, feeds=feeds)
    assert ops(result) == {"LayerNormalization": 1}


@pytest.mark.parametrize(
    "body", [NORM.replace("at2", "at1"), NORM.replace("Pow(c,", "Pow(x,")], ids=["over rows", "uncentred variance"]
)
def test_another_norm_stays(body):
    assert_declines(on_rows(body), fuse_layer_norm)


def attention(body=ATTENTION, after="y = Identity(context)", outputs="", **constants):
    return parse(
        f"""graph (float[batch, length, 64] x, float[batch, 1, queries, length] mask)
            => (float[batch, length, 64] y {outputs}) {{ {body} {after} }}""",
        **{**ATTENTION_CONSTANTS, **constants},
    )


MASKED = [{"x": normal(2, 7, 64), "mask": normal(2, 1, 7, 7)}, {"x": normal(1, 4, 64), "mask": normal(1, 1, 1, 4)}]


def test_attention_fuses():
    left = ops(applied(attention(), fuse_attention, feeds=MASKED))
    assert (left["MultiHeadAttention"], left["Softmax"], left["MatMul"]) == (1, 0, 3)


@pytest.mark.parametrize(
    "model",
    [
        attention(ATTENTION.replace("axis = -1", "axis = 2")),
        attention(outputs=", float[?, ?, ?, ?] chances"),
        attention(ATTENTION.replace("back = Transpose<perm = [0, 2, 1, 3]>", "back = Transpose<perm = [0, 2, 3, 1]>")),
    ],
    ids=["softmax over queries", "the probabilities are an output", "heads are interleaved"],
)
def test_other_attention_stays(model):
    assert_declines(model, fuse_attention, feeds=MASKED)


def test_a_scale_after_attention_folds_into_the_values():
    model = attention(after="s = Mul(context, g) y = Add(s, b)", g=normal(64, seed=1), b=normal(64, seed=2))
    left = ops(applied(model, scale_values_early, fold_scales, feeds=MASKED))
    assert (left["Mul"], left["Add"]) == (0, 4)


def test_attention_still_fuses_once_its_scale_has_moved():
    model = attention(after="y = Mul(context, g)", g=normal(64, seed=1))
    left = ops(applied(model, scale_values_early, fold_scales, fuse_attention, feeds=MASKED))
    assert (left["MultiHeadAttention"], left["Mul"]) == (1, 0)


def test_a_scale_stays_after_attention_whose_values_are_cached():
    model = attention(after="y = Mul(context, g)", outputs=", float[?, ?, ?, ?] v", g=normal(64, seed=1))
    assert_declines(model, scale_values_early, feeds=MASKED)


def test_attention_stays_where_one_set_of_queries_serves_the_whole_batch():
    model = parse(
        f"""graph (float[batch, length, 64] x, float[1, 3, 64] asked, float[batch, 1, 1, length] mask)
            => (float[batch, 3, 64] context) {{ {ATTENTION.replace("MatMul(x, wq)", "MatMul(asked, wq)")} }}""",
        **ATTENTION_CONSTANTS,
    )
    feed = {"x": normal(2, 7, 64), "asked": normal(1, 3, 64), "mask": normal(2, 1, 1, 7)}
    assert_declines(model, fuse_attention, feeds=[feed])


def test_a_scale_by_position_stays_after_attention():
    model = attention(after="y = Mul(context, g)", g=normal(7, 1))
    assert_declines(model, scale_values_early, feeds=MASKED[:1])


GUARDED = ATTENTION.replace(
    "mixed = MatMul(chances,", "bad = IsNaN(chances)  safe = Where(bad, nothing, chances)  mixed = MatMul(safe,"
)


def guarded(masked, heads=1):
    return parse(
        f"""graph (float[batch, length, 64] x, bool[batch, {heads}, length, length] keep)
            => (float[batch, length, 64] context) {{ mask = Where(keep, nothing, masked_score)  {GUARDED} }}""",
        **ATTENTION_CONSTANTS,
        nothing=0.0,
        masked_score=masked,
    )


def with_empty_rows(heads):
    keep = normal(2, heads, 5, 5) > 0
    keep[1, 0, 2] = False
    return [{"x": normal(2, 5, 64), "keep": keep}]


@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
def test_attention_fuses_once_its_nan_guard_is_dropped(masked):
    left = ops(applied(guarded(masked), drop_nan_guards, fuse_attention, feeds=with_empty_rows(1)))
    assert (left["IsNaN"], left["MultiHeadAttention"]) == (0, 1)


def test_a_nan_guard_stays_for_a_mask_by_head_or_of_unknown_values():
    assert_declines(guarded(-np.inf, heads=4), drop_nan_guards, feeds=with_empty_rows(4))
    assert_declines(attention(GUARDED, nothing=0.0), drop_nan_guards, feeds=MASKED)


SCALED = ATTENTION.replace("scores = MatMul(q, k)", "qs = Mul(q, by)  ks = Mul(k, by)  scores = MatMul(qs, ks)")


def test_queries_and_keys_share_one_scale_unless_it_is_by_channel():
    assert ops(applied(attention(SCALED, by=0.7), scale_scores_once, feeds=MASKED))["Mul"] == 1
    assert_declines(attention(SCALED, by=normal(4, 1, 1)), scale_scores_once, feeds=MASKED)


@pytest.mark.parametrize(
    ("flat", "left"), [([-1, 4, 5], {"Transpose": 1}), ([-1, 5, 4], {"Transpose": 2, "Reshape": 2})]
)
def test_transposes_join_across_reshapes_that_keep_the_last_two_axes(flat, left):
    model = parse(
        """g (float[n, 4, 3, 5] x) => (float[n, 3, 5, 4] y) {
            t = Transpose<perm = [0, 2, 1, 3]>(x)  f = Reshape(t, flat)
            s = Transpose<perm = [0, 2, 1]>(f)  size = Shape<end = 1>(x)  whole = Concat<axis = 0>(size, rest)
            y = Reshape(s, whole) }""",
        flat=flat,
        rest=[3, 5, 4],
    )
    found = ops(applied(model, join_transposes, feeds=[{"x": normal(2, 4, 3, 5)}]))
    assert {op: found[op] for op in ("Transpose", "Reshape") if found[op]} == left


def with_rounded_keys(step):
    rounding = "codes = QuantizeLinear<axis = 2>(k, step)  keys = DequantizeLinear<axis = 2>(codes, step)"
    return attention(ATTENTION.replace("scores = MatMul(q, k)", f"{rounding}  scores = MatMul(q, keys)"), step=step)


def test_keys_are_transposed_after_their_rounding_unless_it_is_by_channel():
    result = applied(with_rounded_keys(0.02), transpose_keys_late, feeds=MASKED)
    assert ops(result)["Transpose"] == 5
    assert_declines(with_rounded_keys(np.linspace(0.01, 0.02, 16)), transpose_keys_late, feeds=MASKED)


def rounded_pool(pool):
    return parse(
        f"""g (float[1, 2, 4, 4] x) => (float[1, 2, 3, 3] y) {{
            p = {pool}<kernel_shape = [2, 2]>(x)  q = QuantizeLinear(p, step, zero)
            y = DequantizeLinear(q, step, zero) }}""",
        step=0.1,
        zero=np.uint8(9),
    )


def test_rounding_is_repeated_before_a_max_pool_but_not_before_an_average():
    feeds = [{"x": normal(1, 2, 4, 4)}]
    assert ops(applied(rounded_pool("MaxPool"), quantize_before_pools, feeds=feeds))["QuantizeLinear"] == 2
    assert_declines(rounded_pool("AveragePool"), quantize_before_pools, feeds=feeds)


SIZES = "s = Shape(x) batch = Slice(s, at0, at1) length = Slice(s, at1, at2)"


def test_a_computed_reshape_becomes_constant_and_stays_dynamic():
    body = f"{SIZES} t = Concat<axis = 0>(batch, length, heads) y = Reshape(x, t)"
    assert ops(applied(on_rows(body, "float[?, ?, 2, 4] y", heads=[2, 4]), fix_reshapes)) == {"Reshape": 1}


@pytest.mark.parametrize(
    ("label", "join", "left"), [("length", "Add(x, m)", 0), ("other", "Add(x, m)", 1), ("length", "Relu(x)", 1)]
)
def test_a_shared_name_counts_only_where_the_graph_broadcasts_the_two(label, join, left):
    model = parse(
        f"""g (float[1, length, 8] x, float[1, {label}, 1] m) => (float[1, ?, ?, 4] y) {{
            n = Shape<start = 1, end = 2>(m)  places = Slice(table, at0, n, at1)  joined = {join}
            rows = Add(joined, places)  t = Concat<axis = 0>(at1, n, heads)  y = Reshape(rows, t) }}""",
        **{**CONSTANTS, "heads": [-1, 4], "table": normal(1, 9, 8)},
    )
    feeds = [{"x": normal(1, length, 8), "m": normal(1, length, 1)} for length in (1, 5)]
    assert ops(applied(model, fix_reshapes, feeds=feeds))["Concat"] == left


@pytest.mark.parametrize(("axis", "left"), [("at2", 0), ("at1", 1)])
def test_only_a_fixed_size_becomes_a_constant(axis, left):
    body = f"s = Shape(x) n = Gather(s, {axis}) h = Div(n, at2) f = Cast<to = 1>(h) y = Mul(x, f)"
    assert ops(applied(on_rows(body), fold_shapes))["Shape"] == left


def test_a_reshape_that_swaps_dynamic_sizes_stays():
    assert_declines(on_rows(f"{SIZES} t = Concat<axis = 0>(length, batch, n) y = Reshape(x, t)", n=[8]), fix_reshapes)


@pytest.mark.parametrize(("order", "reshapes"), [("batch, length", 0), ("length, batch", 2)])
def test_a_flattened_matmul_is_unflattened_only_if_its_shape_comes_back(order, reshapes):
    body = f"{SIZES} f = Reshape(x, flat) m = MatMul(f, w) t = Concat<axis = 0>({order}, n) y = Reshape(m, t)"
    assert ops(applied(on_rows(body, flat=[-1, 8], n=[8]), unflatten_matmuls))["Reshape"] == reshapes


@pytest.mark.parametrize(
    ("gemm", "left"),
    [
        ("Gemm<alpha = 0.5, beta = 2.0, transB = 1>(x, w, b)", 0),
        ("Gemm<transA = 1>(x, w)", 0),
        ("Gemm(x, w, x)", 0),
        ("Gemm<beta = 2.0>(x, w, x)", 1),
        ("Gemm(x, x)", 1),
    ],
)
def test_a_gemm_with_constant_weights_becomes_a_matmul(gemm, left):
    model = parse(f"graph (float[8, 8] x) => (float[8, 8] y) {{ y = {gemm} }}", **CONSTANTS)
    assert ops(applied(model, split_gemms, feeds=[{"x": normal(8, 8)}]))["Gemm"] == left


def test_weight_arithmetic_folds_whatever_its_size():
    model = on_rows("t = Transpose(big) s = Mul(t, half) y = MatMul(x, s)", big=normal(40_000, 8))
    assert ops(applied(model, fold_constants)) == {"MatMul": 1}


def test_a_head_tied_to_its_table_becomes_a_constant():
    model = parse(
        "g (int64[n] ids) => (float[n, 40000] y) { e = Gather(table, ids) t = Transpose(table) y = MatMul(e, t) }",
        table=normal(40_000, 8),
    )
    assert ops(applied(model, fold_constants, feeds=[{"ids": np.array([1, 7])}])) == {"Gather": 1, "MatMul": 1}


def test_an_opset_upgrade_keeps_the_old_meaning_of_softmax():
    model = parse("graph (float[batch, length, 8] x) => (float[batch, length, 8] y) { y = Softmax<axis = 1>(x) }", 11)
    assert applied(model, upgrade_opset).opset_import[0].version == OPSET


def test_a_failing_pass_is_named():
    def broken(model):
        raise KeyError("gone")

    with pytest.raises(TrialError, match=r"pass broken failed.*gone"):
        rewritten(on_rows("y = Relu(x)"), broken)

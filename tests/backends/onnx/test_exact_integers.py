"""Ids and indices stay exact, in floats and in integers, or else that way of running the model is ruled out."""

import numpy as np
import onnx_ir as ir
import pytest

import narrowcast
from narrowcast.backends.onnx.analysis.integers import large_integer_use
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.errors import InputError
from narrowcast.formats.format import BF16
from narrowcast.quantization.plan import Plan
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.registry import TARGETS

from converting import F32, converter, result_types, run_narrow, weight_types
from graphs import encoder, normal, parse, run, saved

converted = pytest.fixture(converter)
OPENVINO = TARGETS["openvino-cpu"]
needs_openvino = pytest.mark.skipif(bool(OPENVINO.runtime.absence()), reason="OpenVINO is not installed")
IDS = np.arange(5001, 5900, 7, dtype=np.float32)
COLUMNS = {"x": np.column_stack([IDS, normal(len(IDS), 31)])}
CONSTANTS = {
    "first": 0, "base": 5000.0, "rows": 1000, "off_on": [0.0, 1.0], "yes": True, "two": 2, "zero": 0.0,
    "table": normal(1000, 32), "w": normal(32, 32), "known": IDS[:, None], "one_axis": [1], "half": 0.5,
    "remap": np.arange(6000, dtype=np.float32)[::-1] % 999, "pick": np.eye(32, dtype=np.float32),
    "items": np.column_stack([np.arange(6000) % 999, normal(6000, 7)]), "at": 32, "depth": 1000.0,
}  # fmt: skip
COLUMN = "id = Gather<axis = 1>(x, first) "
# Each makes `i`, which must not change.
FLOAT_IDS = {
    "sub": COLUMN + "s = Sub(id, base) i = Cast<to = 7>(s)",
    "rounded": COLUMN + "s = Sub(id, base) h = Add(s, half) f = Floor(h) i = Cast<to = 7>(f)",
    "one hot": COLUMN + "s = Sub(id, base) o = OneHot(s, depth, off_on) i = ArgMax<axis = 1, keepdims = 0>(o)",
    "compared": COLUMN + "a = Abs(id) e = Equal(a, known) c = Cast<to = 7>(e) i = ArgMax<keepdims = 0>(c)",
    "table": COLUMN + "j = Cast<to = 7>(id) r = Gather(remap, j) i = Cast<to = 7>(r)",
    "table's column": COLUMN + "j = Cast<to = 7>(id) r = Gather(items, j) c = Gather<axis = 1>(r, first) "
    "i = Cast<to = 7>(c)",
    "picked": "p = MatMul(x, pick) id = Gather<axis = 1>(p, first) s = Sub(id, base) i = Cast<to = 7>(s)",
    "joined": "p = MatMul(x, w) j = Concat<axis = 1>(p, x) id = Gather<axis = 1>(j, at) s = Sub(id, base) "
    "i = Cast<to = 7>(s)",
    "loop": COLUMN + """s = Loop(two, yes, id) <body = b (int64 t, bool c, float[n] v) => (bool d, float[n] u) {
        d = Identity(c) k = Mul(base, half) u = Sub(v, k) }> i = Cast<to = 7>(s)""",
}  # fmt: skip


def with_constants(text, constants):
    return parse(text, **{name: array for name, array in constants.items() if f" {name}" in text.replace("(", " ")})


def lookup(case):
    body = f"{FLOAT_IDS[case]} g = Gather(table, i) y = MatMul(g, w)"
    return with_constants(f"m (float[n, 32] x) => (int64[n] i, float[n, 32] y) {{ {body} }}", CONSTANTS)


@pytest.mark.parametrize("case", FLOAT_IDS)
@pytest.mark.parametrize(("dt", "data"), [("f16", None), ("f16", [COLUMNS]), ("bf16", None)])
def test_ids_in_floats_stay_exact_and_the_layers_after_them_are_converted(converted, case, dt, data):
    result = converted(lookup(case), dt, data)
    np.testing.assert_array_equal(run_narrow(result, COLUMNS)[0], run(lookup(case), COLUMNS)[0])
    assert weight_types(result)["table"] != F32


@pytest.mark.parametrize("case", ["table's column", "picked"])
def test_a_layer_that_passes_ids_on_is_not_quantized(converted, case):
    result = converted(lookup(case), "int8", [COLUMNS])
    np.testing.assert_array_equal(run(result, COLUMNS)[0], run(lookup(case), COLUMNS)[0])


def test_an_input_with_ids_keeps_its_type(converted):
    result = converted(lookup("sub"), "f16", convert_io=True)
    assert converted.report["converted_io"] == {"y": "f16"}
    np.testing.assert_array_equal(run_narrow(result, COLUMNS)[0], IDS - 5000)


def test_a_layer_whose_result_is_thresholded_is_still_converted(converted):
    text = "m (float[n, 32] x) => (bool[n, 32] y) { p = MatMul(x, w) s = Sigmoid(p) y = Greater(s, half) }"
    assert result_types(converted(with_constants(text, CONSTANTS), "f16"))["p_node"] != F32


@needs_openvino
def test_openvinos_bf16_hint_is_ruled_out_only_where_floats_feed_an_index(tmp_path):
    plan = Plan("float", options=tuple(OPENVINO.capabilities.options_for(BF16).items()))
    (tmp_path / "ids").mkdir()
    network = OnnxNetwork(saved(lookup("sub"), tmp_path / "ids.onnx"), tmp_path / "ids")
    assert "every op in bf16, and 'id' feeds an index" in network.refusal(plan, OPENVINO.capabilities)
    assert network.options_on(OPENVINO.capabilities, BF16, False) == OPENVINO.capabilities.float_options
    network = OnnxNetwork(saved(encoder(), tmp_path / "encoder.onnx"), tmp_path)
    assert network.refusal(plan, OPENVINO.capabilities) is None
    assert network.options_on(OPENVINO.capabilities, BF16, False) == dict(plan.options)


INTEGERS = {
    "rows": 1000, "prime": 1_000_003, "zero": 0, "one": 1, "offset": 2**33, "table": normal(1000, 8), "axis": [1],
    "end": [2**63 - 1], "start": [0], "keys": np.arange(1000) + 2**40,
}  # fmt: skip


def of_ids(body):
    inputs = "int64[n, t] a, int64[n, t] b, int64[n, t] attention_mask, int64[n, 1] lengths"
    return with_constants(f"m ({inputs}) => (float[n, ?, 8] y) {{ {body} y = Gather(table, i) }}", INTEGERS)


@pytest.mark.parametrize(
    ("body", "large"),
    [
        ("i = Mod(a, rows)", True),
        ("s = Slice(a, start, end, axis) i = Div(s, rows)", True),
        ("q = Div(a, rows) m = Mul(q, rows) i = Sub(a, m)", True),
        ("i = Sub(a, offset)", True),
        ("i = Sub(a, b)", True),
        ("c = Less(a, rows) i = Where(c, a, zero)", True),
        ("i = Clip(a, zero, rows)", True),
        ("e = Gather(table, a) h = Mul(a, prime) i = Mod(h, rows)", True),
        ("k = Gather(keys, a) i = Mod(k, rows)", True),
        ("i = Identity(a)", False),
        ("e = Gather(table, a) i = Mod(a, rows)", False),
        ("m = Mul(a, rows) i = Add(m, b)", False),
        ("c = CumSum(b, one) p = Sub(c, one) e = Equal(b, zero) k = Max(p, zero) i = Where(e, one, k)", False),
        ("p = Max(attention_mask, zero) d = Div(lengths, rows) i = Add(p, d)", False),
        ("s = Shape(a) d = Div(s, rows) k = Min(d, end) i = Slice(a, start, k, axis)", False),
    ],
)
def test_arithmetic_on_ids_is_told_from_that_on_tokens_masks_and_sizes(body, large):
    assert bool(large_integer_use(ir.serde.deserialize_model(of_ids(body)), 2**24)) == large


def hashed(lookup="i = Mod(id, rows)"):
    text = f"m (int64[n] id) => (float[n, 8] y) {{ {lookup} g = Gather(table, i) y = MatMul(g, w) }}"
    return with_constants(text, INTEGERS | {"w": normal(8, 8)})


@needs_openvino
def test_a_search_rules_openvino_out_although_no_sample_is_large(stopwatch, tmp_path):
    stopwatch.milliseconds = lambda trial: 1 if trial.target == "openvino-cpu" else 10
    samples = [{"id": np.arange(seed, 9000, 100)} for seed in range(20)]
    result = narrowcast.optimize(hashed(), samples, threads=1)
    notes = [trial["note"] for trial in result.report["trials"] if trial["target"] == "openvino-cpu"]
    assert notes
    assert all("exact only for integers up to 2^24, and the Mod 'i_node'" in note for note in notes)
    result.save(tmp_path / "out")
    large = {"id": np.array([2**24 + 1, 2**40 + 3])}
    np.testing.assert_allclose(narrowcast.load(tmp_path / "out")(large)[0], run(hashed(), large)[0], rtol=1e-5)
    with pytest.raises(InputError, match="Use ort-cpu"):
        narrowcast.optimize(hashed(), samples, targets="openvino-cpu")
    with pytest.raises(InputError, match="Use ort-cpu"):
        narrowcast.convert(hashed(), "f16", tmp_path / "half.onnx", target="openvino-cpu")


@needs_openvino
@pytest.mark.parametrize(
    ("lookup", "good", "bad", "reason"),
    [
        ("i = Mod(id, rows)", [2**24 - 1, 7], [7, 2**24 + 1], "holds 16777217, .* exact only up to"),
        ("i = Identity(id)", [-1000, 999], [1000], "holds 1000, .* has 1000 rows"),
        ("i = Identity(id)", [0], [2**32 + 5], "has 1000 rows"),
    ],
)
def test_a_file_that_is_on_openvino_all_the_same_refuses_what_it_would_get_wrong(lookup, good, bad, reason, tmp_path):
    file, feeds = saved(hashed(lookup), tmp_path / "model.onnx"), {"id": np.array(good)}
    for runner in (
        OPENVINO.runtime.open(file, {}, 1),
        OPENVINO.runtime.open_cached(file, {}, 1, EngineCache(tmp_path)),
    ):
        with pytest.raises(ValueError, match=reason):
            runner({"id": np.array(bad)})
        np.testing.assert_allclose(runner(feeds)[0], run(file, feeds)[0], rtol=1e-5, atol=1e-6)


def test_a_large_integer_that_is_only_made_a_float_is_right(target, tmp_path):
    file = saved(parse("m (int64[n] t) => (float[n] y) { f = Cast<to = 1>(t) y = Sqrt(f) }"), tmp_path / "model.onnx")
    np.testing.assert_allclose(target.runtime.open(file, {}, 1)({"t": np.array([2**40])})[0], 2**20, rtol=1e-6)

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from narrowcast.formats.format import Format
from narrowcast.runtimes.registry import TARGETS

from converting import BF16, F16, F32, chained_casts, converter, nodes_of, result_types, run_narrow, weight_types
from float_types import TYPES, assert_same_bits, probes
from graphs import convnet, convnet_feeds, encoder, encoder_feeds, error_energy, normal, parse, run
from random_graphs import SEEDED, assert_within, float_noise, random_graphs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
converted = pytest.fixture(converter)
NARROW = [("f16", F16), ("bf16", BF16)]
LOWEST = float(np.finfo(np.float32).min)


def two_layers():
    text = "m (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w1)  b = Tanh(a)  y = MatMul(b, w2) }"
    return parse(text, w1=normal(64, 64, seed=1, scale=0.1), w2=normal(64, 64, seed=2, scale=0.1))


X = {"x": normal(5, 64)}


@pytest.mark.parametrize(("dt", "dtype"), NARROW)
def test_the_whole_graph_is_retyped_and_half_the_size(converted, dt, dtype):
    model, result = two_layers(), converted(two_layers(), dt)
    assert weight_types(result) == {"w1": dtype, "w2": dtype}
    assert [node.op_type for node in result.graph.node] == ["Cast", "MatMul", "Tanh", "MatMul", "Cast"]
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert converted.report["size_bytes"] < 0.52 * converted.report["source_bytes"]
    assert {entry.key: entry.value for entry in result.metadata_props} == {"narrowcast.formats": dt}
    assert 0 < error_energy(run(model, X), run_narrow(result, X)) < 1e-4


@pytest.mark.parametrize("dt", ["f16", "bf16"])
@pytest.mark.parametrize(("model", "feeds"), [(convnet, convnet_feeds), (encoder, encoder_feeds)])
def test_a_targets_file_runs_there(converted, target, dt, model, feeds):
    result, feed = converted(model(), dt, target=target.name), feeds(1)[0]
    options = converted.report["runtimes"][target.name]["runtime_options"]
    assert error_energy(run(model(), feed), target.runtime.open(converted.file, options, 1)(feed)) < 2e-3
    large = [weight for weight in result.graph.initializer if np.prod(weight.dims) >= 256]
    assert large and {weight.data_type for weight in large} == {F16 if dt == "f16" else BF16}


def test_the_account_says_which_runtime_loads_bf16(converted):
    converted(two_layers(), "bf16")
    assert not converted.report["runtimes"]["ort-cpu"]["loads"]
    converted(two_layers(), "bf16", target="ort-cpu")
    assert converted.report["ops"]["a_node"] == {
        "format": "f32", "reason": "ort-cpu has no bf16 kernel for it", "stored": "bf16"
    }  # fmt: skip


@pytest.mark.parametrize(("dt", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_converted_inputs_and_outputs(converted, dt, dtype):
    result = converted(two_layers(), dt, convert_io=True)
    assert [node.op_type for node in result.graph.node] == ["MatMul", "Tanh", "MatMul"]
    (got,) = run_narrow(result, {"x": X["x"].astype(dtype)})
    assert got.dtype == dtype
    assert error_energy(run(two_layers(), X), [got.astype(np.float32)]) < 1e-4


def test_outputs_that_are_inputs_constants_or_read_again(converted):
    text = """m (float[4] x) => (float[4] a, float[4] b, float[4] c, float[4] x) {
        a = Neg(x)  b = Exp(a)  c = Identity(k) }"""
    model, feeds = parse(text, k=normal(4)), {"x": normal(4, seed=1)}
    for convert_io in (False, True):
        result = converted(model, "f16", convert_io=convert_io)
        assert [value.name for value in result.graph.output] == ["a", "b", "c", "x"]
        for got, wanted in zip(
            run(result, {"x": feeds["x"].astype("f2" if convert_io else "f4")}), run(model, feeds), strict=True
        ):
            np.testing.assert_allclose(got, wanted, rtol=2e-3)


def test_ops_limits_the_pass(converted):
    types = result_types(converted(two_layers(), "f16", ops="MatMul,Conv"))
    assert (types["a_node"], types["b_node"], types["y_node"]) == (F16, F32, F16)


@pytest.mark.parametrize("size", [8, 100])
def test_constants_are_folded_before_they_are_rounded(converted, size):
    text = f"m (float[n, {size}] x) => (float[n, {size}] y) {{ w = Sub(a, b)  y = MatMul(x, w) }}"
    a = 1000 + normal(size, size)
    (weight,) = converted(parse(text, a=a, b=1000.0), "bf16").graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weight), (a - 1000).astype(ml_dtypes.bfloat16))


def test_a_tied_weight_stays_one_tensor(converted):
    text = "m (int64[n] i) => (float[n, 200] y) { e = Gather(w, i)  t = Transpose(w)  y = MatMul(e, t) }"
    assert weight_types(converted(parse(text, w=normal(200, 64)), "f16")) == {"w": F16}


def test_a_weight_shared_with_an_f32_op_keeps_its_bits_there(converted):
    text = "m (float[n, 64] x) => (float[n, 64] a, float[n, 64] b) { a = MatMul(x, w)  r = Relu(x)  b = MatMul(r, w) }"
    model = parse(text, w=normal(64, 64))
    got, wanted = run_narrow(converted(model, "bf16", keep_f32="a_node"), X), run_narrow(model, X)
    np.testing.assert_array_equal(got[0], wanted[0])
    assert 0 < error_energy(wanted[1:], got[1:]) < 1e-4


NORM = """m (float[n, 64] x) => (float[n, 64] y) {
    h = Relu(x)  p = SQUARE  s = ReduceSum(p, last)  r = Sqrt(s)  d = Div(h, r)  y = Tanh(d) }"""


@pytest.mark.parametrize("square", ["Pow(h, two)", "Mul(h, h)"])
@pytest.mark.parametrize("with_data", [False, True])
def test_a_spelled_out_normalization_stays_f32(converted, square, with_data):
    model, feeds = parse(NORM.replace("SQUARE", square), two=2.0, last=[-1]), {"x": 300 + normal(3, 64)}
    result = converted(model, "f16", [feeds] if with_data else None)
    types = result_types(result)
    assert [types[f"{name}_node"] for name in "hpsrdy"] == [F16, F32, F32, F32, F32, F16]
    np.testing.assert_allclose(run_narrow(result, feeds)[0], run(model, feeds)[0], rtol=3e-3)


@pytest.mark.parametrize(
    "mean", ["ReduceMean(h, axes)", "GlobalAveragePool(h)", "AveragePool<kernel_shape = [512, 512]>(h)"]
)
@pytest.mark.parametrize(("fill", "dtype"), [(None, F32), (1.0, F32), (0.01, F16)])
def test_a_large_mean_stays_f32_unless_the_samples_show_that_it_fits(converted, mean, fill, dtype):
    model = parse(f"m (float[1, 1, 512, 512] x) => (float[1, 1, 1, 1] y) {{ h = Relu(x)  y = {mean} }}", axes=[2, 3])
    data = fill and [np.full((1, 1, 512, 512), fill, np.float32)]
    assert result_types(converted(model, "f16", data))["y_node"] == dtype


def test_ops_that_overflow_on_any_sample_stay_f32(converted):
    model = parse("m (float[n] x) => (float[n] y) { h = Relu(x)  e = Exp(h)  l = Log(e)  y = Neg(l) }")
    data = [{"x": np.full(3, 20 if number == 7 else 1, np.float32)} for number in range(12)]
    assert np.isinf(run_narrow(converted(model, "f16", data[:7]), data[7])[0]).all()
    result = converted(model, "f16", data)
    assert [result_types(result)[f"{name}_node"] for name in "hely"] == [F16, F32, F32, F16]
    np.testing.assert_allclose(run_narrow(result, data[7])[0], -20)
    assert result_types(converted(model, "e:f16", data))["e_node"] == F16
    assert "overflow" in converted.report["warnings"][0]


def test_an_output_that_would_overflow_is_not_converted(converted):
    result = converted(
        parse("m (float[n] x) => (float[n] y) { y = Exp(x) }"), "f16", [np.float32([20])], convert_io=True
    )
    assert [value.type.tensor_type.elem_type for value in (*result.graph.input, *result.graph.output)] == [F16, F32]
    assert "y stays f32" in converted.report["warnings"][0]


def test_an_epsilon_that_would_vanish_is_kept(converted):
    text = "m (float[n] x) => (float[n] y) { a = Abs(x)  s = Add(a, eps)  r = Sqrt(s)  y = Div(x, r) }"
    (got,) = run_narrow(converted(parse(text, eps=1e-12), "f16"), {"x": np.float32([0, 4])})
    assert got.tolist() == [0, 2]


@pytest.mark.parametrize("dt", ["f16", "bf16", "e5m2", "e4m3"])
@pytest.mark.parametrize("low", [LOWEST, -1e9, -np.inf])
@pytest.mark.parametrize(
    "masking",
    [
        "m = Where(keep, zero, low)  t = Add(s, m)",
        "t = Where(keep, s, low)",
        "z = Shape(s)  f = ConstantOfShape<value = float[1] {LOW}>(z)  t = Where(keep, s, f)",
    ],
)
def test_a_mask_makes_no_new_nan(converted, dt, low, masking):
    text = f"""m (float[3, 4] x, bool[3, 4] keep) => (float[3, 4] y) {{
        s = Mul(x, gain)  {masking}  p = Softmax(t)  y = Relu(p) }}"""
    model = parse(text.replace("LOW", repr(low)), zero=0.0, low=low, gain=-20.0)
    feeds = {"x": np.full((3, 4), 2, np.float32), "keep": np.array([[1, 1, 0, 0], [1] * 4, [0] * 4], bool)}
    result = converted(model, dt)
    np.testing.assert_array_equal(run_narrow(result, feeds)[0], run_narrow(model, feeds)[0])
    assert converted.report["ops"]["s_node"]["format"] == dt


@pytest.mark.parametrize("dt", ["f16", "bf16"])
@pytest.mark.parametrize("convert_io", [False, True])
def test_a_mask_that_is_an_input_stays_f32(converted, dt, convert_io):
    text = """m (float[2, 4] x, float[8] mask) => (float[2, 4] y) {
        s = Relu(x)  m = Reshape(mask, shape)  t = Add(s, m)  y = Softmax(t) }"""
    result = converted(parse(text, shape=[2, 4]), dt, convert_io=convert_io)
    x = np.ones((2, 4), onnx.helper.tensor_dtype_to_np_dtype(result.graph.input[0].type.tensor_type.elem_type))
    (got,) = run_narrow(result, {"x": x, "mask": np.float32([0, 0, *[LOWEST] * 6])})
    assert got.tolist() == [[0.5, 0.5, 0, 0], [0.25] * 4]
    assert result.graph.input[1].type.tensor_type.elem_type == F32


@pytest.mark.parametrize("options", [{"keep_f32": "*"}, {"pins": {"?_node": "f32"}}, {"ops": "Tanh", "keep_f32": "b"}])
@pytest.mark.parametrize("dt", ["f16", "bf16", "e5m6", "int8"])
def test_with_every_op_excluded_nothing_changes(converted, dt, options):
    result = converted(two_layers(), dt, [X], **options)
    assert result.SerializeToString() == two_layers().SerializeToString()
    assert converted.report["warnings"] == ["Nothing was quantized."]


@pytest.mark.parametrize(("dt", "dtype"), NARROW)
def test_casts_and_fills_take_the_new_type(converted, dt, dtype):
    text = """m (int64[n] i) => (float[n] y, double[n] j, float[n] f) {
        c = Cast<to = 1>(i)  k = Constant<value = float {0.5}>()  h = Mul(c, k)  same = Cast<to = 1>(h)
        z = Shape(same)  ones = ConstantOfShape<value = float[1] {1}>(z)  zeros = ConstantOfShape(z)
        like = CastLike(i, h)  y = Sum(same, ones, zeros, like)  j = Cast<to = 11>(y)  f = Cast<to = 1>(i) }"""
    result, feeds = converted(parse(text), dt), {"i": np.arange(5)}
    assert {result_types(result)[f"{name}_node"] for name in ("c", "h", "ones", "zeros", "y")} == {dtype}
    assert not chained_casts(result)
    for got, wanted in zip(run_narrow(result, feeds), run(parse(text), feeds), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("(float[4] x) => (float16[4] y) { a = Neg(x)  h = Cast<to = 10>(a)  y = Add(h, h) }", {}),
        ("(float16[4] x) => (float[4] y) { f = Cast<to = 1>(x)  a = Neg(f)  y = Add(a, a) }", {}),
        ("(float16[4] x) => (float[4] y) { f = Cast<to = 1>(x)  a = Neg(f)  y = Add(a, a) }", {"ops": "Cast,Add"}),
        ("(float16[4] x) => (float[4] y) { h = Neg(x)  a = Add(h, h)  y = Cast<to = 1>(a) }", {"ops": "Cast"}),
    ],
)
def test_a_models_own_halves_meet_the_new_ones(converted, text, options):
    model = parse(f"m {text}")
    result = converted(model, "f16", **options)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    feeds = {"x": np.arange(4, dtype=np.float16 if text.startswith("(float16") else np.float32)}
    np.testing.assert_array_equal(run_narrow(result, feeds)[0], run(model, feeds)[0], strict=True)
    assert options or [node.op_type for node in result.graph.node].count("Cast") == 1


@pytest.mark.parametrize(("dt", "dtype"), NARROW)
@pytest.mark.parametrize("opset", [11, 20])
def test_operands_that_must_be_f32_stay_so(converted, dt, dtype, opset):
    text = "m (float[1, 1, 4, 4] x) => (float[1, 1, 8, 8] y) { y = Resize(x, roi, scales) }"
    result = converted(parse(text, opset, roi=np.zeros(0), scales=[1.0, 1, 2, 2]), dt)
    assert (weight_types(result)["scales"], result_types(result)["y_node"]) == (F32, dtype)


def test_sizes_and_positions_keep_their_precision(converted):
    text = """m (float[n] x, int64[1] at) => (float[k] y, float[1] turned) {
        size = Shape(x)  real = Cast<to = 1>(size)  half = Mul(real, share)  end = Cast<to = 7>(half)
        h = Relu(x)  y = Slice(h, start, end)
        position = Cast<to = 1>(at)  angle = Mul(position, share)  turned = Cos(angle) }"""
    feeds = {"x": np.ones(1030, np.float32), "at": np.array([1030])}
    y, turned = run_narrow(converted(parse(text, share=0.5, start=[0]), "bf16"), feeds)
    assert (len(y), turned[0]) == (515, pytest.approx(np.cos(515)))


BODIES = {
    "If": """y = If(go) <then_branch = a () => (float[2, 64] p) { INNER },
        else_branch = b () => (float[2, 64] q) { q = Neg(h) }>""",
    "Loop": """y = Loop(turns, go, h) <body = a (int64 i, bool on, float[2, 64] s) => (bool more, float[2, 64] p)
        { more = Identity(on)  INNER }>""",
    "Scan": """y = Scan(h) <num_scan_inputs = 1, body = a (float[64] s) => (float[64] p) { INNER }>""",
}


@pytest.mark.parametrize("op", BODIES)
def test_bodies_are_quantized_and_watched_for_overflow(converted, op):
    inner = f"u = MatMul({'h' if op == 'If' else 's'}, w)  "
    inner += "v = Tanh(u)  g = Mul(v, gain)  e = Exp(g)  l = Log(e)  p = Tanh(l)"
    text = f"m (float[2, 64] x, bool go) => (float[2, 64] y) {{ h = Relu(x)  {BODIES[op].replace('INNER', inner)} }}"
    model = parse(text, w=normal(64, 64, scale=0.1), gain=14.0, turns=1)
    data = [{"x": normal(2, 64), "go": np.array(go)} for go in (True, False)]
    result = converted(model, "f16", data)
    assert weight_types(result)["w"] == F16
    assert [result_types(result)[name] for name in ("MatMul:u", "Exp:e")] == [F16, F32]
    for feeds in data:
        assert error_energy(run(model, feeds), run(result, feeds)) < 1e-4


def test_an_unknown_op_keeps_its_types(converted):
    text = "m (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w)  b = mine.Odd(a, k)  y = MatMul(b, w) }"
    model = parse(text, w=normal(64, 64), k=normal(300))
    model.opset_import.append(onnx.helper.make_opsetid("mine", 1))
    result = converted(model, "f16")
    assert weight_types(result) == {"w": F16, "k": F32}
    assert [node.op_type for node in nodes_of(result)] == ["Cast", "MatMul", "Cast", "Odd", "Cast", "MatMul", "Cast"]
    assert "No runtime here can load" in converted.report["warnings"][0]


@pytest.mark.parametrize(
    "text",
    [
        "e5m6",
        "tf32",
        *(f"{name}/{how}" for name in ("bf16", "e4m3", "e5m2fnuz", "e2m1") for how in ("rtz", "sr5", "sat")),
        "e4m3",
        "e4m3fnuz",
        "f16/rtz/sat",
    ],
)
def test_simulation_is_bit_exact(converted, text):
    format, name = Format.parse(text), text.partition("/")[0]
    values = np.append(probes(TYPES.get(name, np.float16 if name == "e5m6" else ml_dtypes.bfloat16)), np.float32("nan"))
    values = np.stack([values, values * np.float32(1 + 2**-11)])
    converted(parse("m (float[2, n] x) => (float[2, n] y) { y = Neg(x) }"), str(format))
    wanted = format.float_type.rounded(-format.float_type.rounded(values))
    assert_same_bits(TARGETS["ort-cpu"].runtime.open(converted.file, {}, 1)({"x": values})[0], wanted)


def test_a_simulated_model_rounds_weights_and_results_and_says_so(converted):
    model, rounded = two_layers(), Format.parse("e5m6").float_type.rounded
    result, (w1, w2) = converted(model, "e5m6"), map(onnx.numpy_helper.to_array, model.graph.initializer)
    wanted = rounded(rounded(np.tanh(rounded(rounded(X["x"]) @ rounded(w1)))) @ rounded(w2))
    assert np.mean(run(result, X)[0] == wanted) > 0.95  # a sum in another order can fall across a tie
    assert {e.key: e.value for e in result.metadata_props} == {
        "narrowcast.formats": "e5m6",
        "narrowcast.simulated": "e5m6",
    }
    assert converted.report["simulated"] == ["e5m6"]


@SEEDED
@given(graph=random_graphs(), in_a_branch=st.booleans(), dt=st.sampled_from(["f16", "e6m5"]))
def test_a_random_graph_is_as_close_as_its_rounding_allows(converted, graph, in_a_branch, dt):
    feed = {"x": normal(*graph.shape)}
    result = converted(graph.model(in_a_branch), dt, [feed], target="ort-cpu")
    assert converted.report["formats"] == [dt]
    assert_within(lambda feed: run(result, feed), graph, feed, float_noise(Format.parse(dt).float_type.mantissa_bits))

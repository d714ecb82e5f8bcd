"""ONNX Runtime's own kernels are the independent answer."""

import re

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.backends.onnx.passes.fused import expand_fused_ops
from narrowcast.backends.onnx.passes.stored_weights import dequantize_weights

from graphs import assert_same, dense, error_energy, normal, ops, parse, rewritten, run

X = {"x": normal(2, 5, 16)}
IDS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0]], np.int32)
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], np.int32)
WEIGHTS = {
    "qkv": dense(16, 48, 1), "qkv_bias": normal(48), "uneven": dense(16, 24, 2), "uneven_bias": normal(24),
    "w": dense(16, 16, 3), "b": normal(16), "gain": normal(16, seed=4), "filters": normal(5, 5, 3, scale=0.3),
    "words": normal(10, 16), "places": normal(8, 16), "segments": normal(2, 16), "batched": normal(2, 7, 16),
}  # fmt: skip


def fused(body, feeds, outputs="y"):
    """Every size of the inputs is free, but the last."""

    def declared(name, array):
        sizes = [f"{name}{axis}" for axis in range(array.ndim)]
        if array.dtype == np.int32:
            return f"int32[{', '.join(sizes)}] {name}"
        return f"float[{', '.join([*sizes[:-1], str(array.shape[-1])])}] {name}"

    inputs = ", ".join(declared(*item) for item in feeds.items())
    results = ", ".join(f"{'int32' if name == 'lengths' else 'float'}[] {name}" for name in outputs.split())
    used = {name: array for name, array in WEIGHTS.items() if name in re.findall(r"\w+", body)}
    model = parse(f"g ({inputs}) => ({results}) {{ {body.replace('ms.', 'com.microsoft.')} }}", **used)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def attention(settings="", rest="", outputs="y", **feeds):
    return (
        f"{outputs.replace(' ', ', ')} = ms.Attention<num_heads = 2{settings}>(x, qkv, qkv_bias{rest})",
        X | feeds,
        outputs,
    )


CASES = [
    attention(),
    attention(", scale = 0.7", ", m", m=MASK),
    attention(rest=", m", m=np.array([5, 2], np.int32)),
    attention(", mask_filter_value = -2.0", ", m", m=np.array([5, 3, 1, 0], np.int32)),
    attention(rest=", m", m=(normal(2, 5, 5) > -0.5).astype(np.int32)),
    attention(", unidirectional = 1", ", m", m=MASK),
    attention(rest=', "", "", extra', extra=normal(1, 2, 5, 5)),
    attention(", unidirectional = 1", ", m, past", "y present", m=np.tile(MASK, 2), past=normal(2, 2, 2, 5, 8)),
    ("y = ms.Attention<num_heads = 2, qkv_hidden_sizes = [4, 4, 16]>(x, uneven, uneven_bias)", X),
    ("y = ms.MultiHeadAttention<num_heads = 4>(q, x, x, qkv_bias, m)", X | {"q": normal(2, 3, 16), "m": MASK}),
    ("y = ms.MultiHeadAttention<num_heads = 4, unidirectional = 1>(x, x, x)", X),
    (
        "y, lengths = ms.EmbedLayerNormalization(ids, m, words, places, segments, gain, b, m)",
        {"ids": IDS, "m": MASK},
        "y lengths",
    ),
    (
        'y, lengths, total = ms.EmbedLayerNormalization<epsilon = 0.1>(ids, "", words, places, "", gain, b, "", at)',
        {"ids": IDS, "at": IDS[:1]},
        "y lengths total",
    ),
    ('y, "", "", total = ms.SkipLayerNormalization(x, s, gain, b, b)', X | {"s": normal(2, 5, 16, seed=1)}, "y total"),
    ("g = ms.BiasGelu(x, b)  h = ms.FastGelu(g, b)  y = ms.Gelu(h)", X),
    ("y = ms.FusedMatMul<transB = 1, alpha = 0.5>(x, w)", X),
    ("y = ms.FusedMatMul<transB = 1>(w, x)", X),
    ("y = ms.FusedMatMul<transBatchA = 1, transB = 1>(x, batched)", {"x": normal(5, 2, 16)}),
    ('y = ms.FusedGemm<transB = 1, activation = "LeakyRelu", activation_alpha = 0.3>(x, w, b)', {"x": normal(3, 16)}),
    ('y = ms.FusedConv<pads = [1, 1], activation = "Relu">(x, filters, "", x)', X),
    ('y = ms.FusedConv<activation = "Clip", activation_params = [-0.5, 1.0]>(x, filters)', X),
    ('y = ms.FusedConv<activation = "HardSigmoid", activation_params = [0.3, 0.4]>(x, filters)', X),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0][:70])
def test_a_fused_op_is_expanded_exactly(case):
    model = fused(*case)
    expanded = rewritten(model, expand_fused_ops)
    assert not any(node.domain for node in expanded.graph.node)
    for wanted, got in zip(run(model, case[1]), run(expanded, case[1]), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize(
    "case",
    [
        attention(", do_rotary = 1"),
        ("y, k, v = ms.MultiHeadAttention<num_heads = 4>(x, x, x)", X, "y k v"),
        ("y, mean = ms.SkipLayerNormalization(x, x, gain, b)", X, "y mean"),
        ('y = ms.FusedGemm<activation = "ScaledTanh">(x, w, b)', {"x": normal(3, 16)}),
    ],
)
def test_a_fused_op_with_settings_that_are_not_followed_stays(case):
    model = fused(*case)
    assert ops(rewritten(model, expand_fused_ops)) == ops(model)


def test_the_weights_of_a_fused_encoder_are_quantized(stopwatch, tmp_path):
    feeds = {"ids": IDS, "m": MASK}
    model = fused(
        """x, lengths = ms.EmbedLayerNormalization(ids, m, words, places, segments, gain, b, m)
        a = ms.Attention<num_heads = 2>(x, qkv, qkv_bias, lengths)  p = ms.FusedMatMul<transB = 1>(a, w)
        y = ms.SkipLayerNormalization(p, x, gain, b, b)""",
        feeds,
    )
    data = [feeds | {"ids": np.random.default_rng(i).integers(0, 10, IDS.shape, np.int32)} for i in range(24)]
    narrowcast.optimize(model, data, targets="ort-cpu", recipes="qoperator", budget="5%", threads=1).save(tmp_path)
    saved = onnx.load(tmp_path / "model.onnx")
    assert ops(saved)["QAttention"] == 1
    assert not any(list(t.dims) in ([16, 16], [16, 48]) and t.data_type == t.FLOAT for t in saved.graph.initializer)
    assert error_energy(run(model, feeds), run(saved, feeds)) < 5e-3


STORED = {
    "q": (40 * normal(16, 5, 3)).clip(-127, 127).astype(np.int8), "s": np.linspace(0.004, 0.008, 16), "one": 0.01,
    "u": np.random.default_rng(0).integers(0, 256, (8, 16), np.uint8), "zero": np.uint8(120), "f": normal(8, 16),
    "bias": np.arange(16, dtype=np.int32),
}  # fmt: skip


def stored(body):
    return parse(f"g (float[n, 5, 16] x) => (float[a, b, c] y) {{ {body} }}", **STORED)


INT8_CONV = "w = DequantizeLinear<axis = 0>(q, s)  b = DequantizeLinear(bias, one)  y = Conv(x, w, b)"


@pytest.mark.parametrize(
    "body",
    [
        INT8_CONV,
        "w = DequantizeLinear(u, one, zero)  t = Transpose(w)  y = MatMul(x, t)",
        "r = QuantizeLinear(f, one, zero)  w = DequantizeLinear(r, one, zero)  t = Transpose(w)  y = MatMul(x, t)",
    ],
)
def test_int8_weights_with_a_float_input_become_floats(body):
    widened = rewritten(stored(body), dequantize_weights)
    assert "DequantizeLinear" not in ops(widened)
    assert_same(stored(body), widened, X)


def test_a_layer_whose_input_is_quantized_too_is_left_alone():
    model = stored(f"r = QuantizeLinear(x, one)  d = DequantizeLinear(r, one)  {INT8_CONV.replace('(x,', '(d,')}")
    assert ops(rewritten(model, dequantize_weights)) == ops(model)


def test_int8_weights_get_an_integer_kernel(stopwatch, tmp_path):
    data = [{"x": normal(2, 5, 16, seed=i)} for i in range(24)]
    narrowcast.optimize(stored(INT8_CONV), data, targets="ort-cpu", recipes="qoperator", threads=1).save(tmp_path)
    assert ops(onnx.load(tmp_path / "model.onnx"))["QLinearConv"] == 1
    assert error_energy(run(stored(INT8_CONV), X), run(tmp_path / "model.onnx", X)) < 2e-3

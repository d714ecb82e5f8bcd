"""The measure behind verify, and the tolerance that a model's formats give it."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from narrowcast.backends.onnx.analysis.precision import formats_in
from narrowcast.formats.format import Format
from narrowcast.tools.verify.agreement import Agreement, Tolerance

from graphs import normal, parse

LOWEST = np.finfo(np.float32).min


def summary(*pairs, narrowest="f32", **limits):
    agreement = Agreement(Tolerance([Format.parse(narrowest)], **limits))
    for reference, other in pairs:
        agreement.add(np.asarray(reference), np.asarray(other))
    return agreement.summary()


def agrees(*pairs, **settings):
    return not summary(*pairs, **settings)["problems"]


def changed(array, where, value):
    array = array.copy()
    array[where] = value
    return array


def test_the_figures_match_worked_values():
    found = summary(([3.0, 0.0], [3.3, 0.0]), ([-4.0, 0.0], [-4.0, 0.4]))
    assert found["max_absolute_error"] == pytest.approx(0.4)
    assert found["max_relative_error"] == pytest.approx(0.1)
    assert (found["sqnr_db"], found["normalized_error"]) == pytest.approx((20, 0.1))


@pytest.mark.parametrize(
    ("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16), ("e4m3", ml_dtypes.float8_e4m3fn)]
)
def test_rounding_passes_at_its_own_format_only(name, dtype):
    x = normal(4, 64)
    assert agrees((x, x.astype(dtype)), narrowest=name)
    assert not agrees((x, x.astype(dtype)), given=1e-5)
    assert not agrees((x, (1.1 * x).astype(dtype)), narrowest=name)


def test_int8_passes_noise_but_not_a_scale_of_the_same_size():
    x = normal(8, 64)
    assert agrees((x, x + normal(8, 64, seed=1, scale=0.1)), narrowest="int8")
    assert not agrees((x, 1.1 * x), narrowest="int8")


def test_one_wrong_element_fails_in_f32():
    x = normal(500, 1000)
    assert agrees((x, x + normal(500, 1000, seed=1, scale=1e-6)))
    assert not agrees((x, changed(x, (7, 9), x[7, 9] + 0.01)))


@pytest.mark.parametrize("part", [np.s_[..., 4:], np.s_[:, 0], np.s_[1]])
@pytest.mark.parametrize("size", [1e-2, 1e-9])
def test_a_small_part_is_judged_by_its_own_size(part, size):
    x = normal(3, 20, 6)
    x[part] *= size
    assert agrees((x, x * (1 + normal(3, 20, 6, seed=1, scale=0.05))), narrowest="int8")
    assert "smaller" in summary((x, changed(x, part, 0)), narrowest="int8")["problems"][0]


@pytest.mark.parametrize(("size", "passes"), [(1e-8, True), (1e-5, False)])
def test_only_a_part_below_the_formats_range_may_vanish(size, passes):
    x = normal(20, 6)
    x[:, 0] *= size
    assert agrees((x, changed(x, np.s_[:, 0], 0)), narrowest="f16") == passes


def test_a_small_sample_is_judged_by_its_own_size():
    x = normal(1, 16)
    assert not agrees((1000 * x, 1000 * x), (x, -x), narrowest="bf16")


@pytest.mark.parametrize(
    ("mask", "narrowed"),
    [
        (LOWEST, -np.inf),
        (LOWEST, -65504),
        (-np.inf, LOWEST),
        (-np.inf, -1e4),
        (-1e9, -np.inf),
        (-1e9, -1.001e9),
        (-1e4, -9984),
    ],
)
def test_masks_neither_fake_nor_hide_errors(mask, narrowed):
    x, hidden = normal(8, 8), normal(8, 8, seed=1) > 0
    reference = changed(x, hidden, mask)
    assert agrees((reference, changed(x, hidden, narrowed)), narrowest="bf16")
    assert not agrees((reference, changed(1.5 * x, hidden, narrowed)), narrowest="bf16")
    assert not agrees((reference, x), narrowest="bf16")
    assert not agrees((x, reference), narrowest="bf16")


def test_large_negative_values_are_not_taken_for_masks():
    assert not agrees(([-2e5, 3.0], [-4e5, 3.0]))
    assert summary(([-2e5, -5e4], [-np.inf, -5e4]), narrowest="f16")["new_nan_or_inf"] == 1


def test_nan_and_inf_count_only_where_they_are_new():
    x = np.array([1, np.nan, np.inf, 2, 3])
    assert agrees((x, x))
    found = summary((x, [1, np.nan, np.inf, np.nan, np.inf]), atol=1e9)
    assert (found["new_nan_or_inf"], len(found["problems"])) == (2, 1)
    assert not agrees((x, [1, 0, np.inf, 2, 3]))
    assert "nothing was compared" in summary(([np.nan], [np.nan]))["problems"][0]


def test_atol_and_rtol_are_numpys():
    random = np.random.default_rng(0)
    verdicts = set()
    for _ in range(100):
        x, atol, rtol = random.normal(size=4), *random.uniform(0, 0.2, 2)
        y = x + random.normal(size=4, scale=0.1)
        verdicts.add(close := np.allclose(y, x, rtol, atol))
        assert agrees((x, y), atol=atol, rtol=rtol) == close
    assert verdicts == {True, False}


def test_integers_bools_and_text_are_counted():
    ids = np.arange(100_000)
    assert not agrees((ids, changed(ids, 5, 6)))
    assert agrees((ids, changed(ids, 5, 6)), narrowest="bf16")
    assert agrees((ids, ids + 1), atol=1)
    assert not agrees((ids, ids + 1), narrowest="int8")
    assert not agrees(([2**60], [2**60 + 1]), atol=0)
    assert summary(([True, False], [True, True]))["problems"] == ["1 of 2 values differ"]
    assert agrees((np.array(["a", "b"], object), ["a", "b"]))
    assert not agrees((["a", "b"], ["a", "c"]), atol=5)


def test_shapes_and_kinds_must_match_and_zeros_are_exact():
    assert summary((np.ones((1, 2)), np.ones(2)))["problems"] == ["it is float64[2], but should be float64[1, 2]"]
    assert not agrees(([1.0], [1]))
    assert agrees((np.zeros(3), np.zeros(3)), (np.zeros((0, 3)), np.zeros((0, 3))), (0.0, 0.0))
    assert not agrees((np.zeros(3), np.full(3, 1e-9)))


@pytest.mark.parametrize(
    ("body", "stated", "tolerance"),
    [
        ("y = Relu(x)", "", 2**-12),
        ("h = Cast<to = 10>(x) y = Cast<to = 1>(h)", "", 2**-5.5),
        ("y = If(c) <then_branch = t () => (a) { h = Cast<to = 16>(x) a = Cast<to = 1>(h) }>", "", 2**-4),
        ("q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", "", 2**-2),
        ("q = QuantizeLinear(x, s, z16) y = DequantizeLinear(q, s, z16)", "", 2**-6),
        ("q = Gather(table, x) y = Cast<to = 1>(q)", "", 2**-2),
        ("y = com.microsoft.MatMulNBits<bits = 4>(x)", "", 2**-1.5),
        ("y = com.microsoft.DynamicQuantizeMatMul(x)", "", 2**-2),
        ("y = Relu(x)", "f16,e5m6,from-the-future", 2**-3.5),
    ],
)
def test_the_default_follows_the_narrowest_format(body, stated, tolerance):
    constants = {"s": 0.1, "z16": np.int16(0), "table": np.ones((2, 2), np.int8), "unused": np.float16(1)}
    model = parse(f"g (float[2] x, bool c) => (float[2] y) {{ {body} }}", **constants)
    onnx.helper.set_model_props(model, {"narrowcast.formats": stated})
    assert Tolerance(formats_in(ir.from_proto(model))).limit == pytest.approx(tolerance)

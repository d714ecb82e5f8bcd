import numpy as np
import pytest

from narrowcast import InputError
from narrowcast.formats.format import INT7_WEIGHTS, INT8_WEIGHTS, UINT8, Format
from narrowcast.formats.integer import QParams
from narrowcast.quantization.methods.gptq import ErrorFeedback

from graphs import normal, parse, run


@pytest.mark.parametrize(
    "text",
    ["bf16", "int8", "int4/g32", "fp8_e4m3", "e5m6", "uint8/dynamic", "int8/channel/7bit", "f16/rtz", "e4m3/sr7/sat"],
)
def test_a_format_is_written_as_it_is_read(text):
    assert str(Format.parse(text)) == text


@pytest.mark.parametrize(
    ("alias", "name", "bits"),
    [
        ("s8", "int8", 8),
        ("U4", "uint4", 4),
        ("fp16", "f16", 16),
        ("f8_e4m3", "fp8_e4m3", 8),
        ("e8m10", "tf32", 19),
        ("e8m7", "bf16", 16),
        ("fp6_e3m2", "e3m2", 6),
    ],
)
def test_aliases(alias, name, bits):
    assert Format.parse(alias) == Format.parse(name)
    assert Format.parse(alias).bits == bits


@pytest.mark.parametrize(
    "text", ["int9", "int8/g0", "int8/8bit", "bf16/7bit", "", "e9m2", "e1m3", "e5m0", "int8/rtz", "f16/sr-1"]
)
def test_an_unknown_format_is_refused(text):
    with pytest.raises(InputError, match="format"):
        Format.parse(text)


def test_worked_grids():
    qparams = QParams.covering(UINT8, -1.0, 4.1)
    assert (qparams.scale, qparams.zero_point) == (np.float32(0.02), 50)
    assert QParams.covering(INT8_WEIGHTS, -2.54, 1.0).scale == np.float32(0.02)
    assert QParams.covering(INT7_WEIGHTS, -1, 1).quantize(np.array([-5.0, 0, 1])).tolist() == [-63, 0, 63]
    assert QParams.covering(UINT8, 0, 0).rounded(np.zeros(1)) == 0


@pytest.mark.parametrize("seed", range(5))
def test_rounding_is_the_runtimes(seed):
    values = normal(500, seed=seed, scale=10.0**seed) + seed
    qparams = QParams.covering(UINT8, 0.8 * values.min(), 0.8 * values.max())
    model = parse(
        "q (float[n] x) => (uint8[n] y) { y = QuantizeLinear(x, s, z) }", s=qparams.scale, z=qparams.zero_point
    )
    np.testing.assert_array_equal(qparams.quantize(values), run(model, {"x": values})[0])


def test_error_feedback_is_gptq_with_a_full_hessian():
    factors, own = normal(70, 3).astype(np.float64), np.linspace(2, 0.5, 70)
    variance, steps = own + np.sum(factors**2, axis=1), normal(70, 40, scale=20)
    order = np.argsort(-variance)
    hessian = factors @ factors.T + np.diag(own + 0.01 * (variance + variance.mean()))
    upper = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(order, order)])).T
    wanted = steps[order].astype(np.float64)
    for row in range(70):
        error = wanted[row] - np.rint(wanted[row])
        wanted[row:] -= np.outer(upper[row, row:] / upper[row, row], error)
    got = ErrorFeedback(variance, factors).round(steps, lambda _, wanted: np.rint(wanted).clip(-127, 127))
    np.testing.assert_array_equal(got[order], np.rint(wanted))
    assert (got != np.rint(steps)).any()

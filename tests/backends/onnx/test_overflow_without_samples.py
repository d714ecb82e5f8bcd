"""Squares and exponentials stay in f32 where no samples show how large they get."""

import numpy as np
import pytest

from converting import converter, run_narrow
from graphs import error_energy, normal, parse, run

converted = pytest.fixture(converter)
ANGLES = np.outer(np.arange(64), np.arange(32)) * 2 * np.pi / 64
CONSTANTS = {
    "cosines": np.cos(ANGLES), "sines": np.sin(ANGLES), "mel": np.abs(normal(32, 32)), "two": 2.0, "floor": 0.01,
    "w": normal(32, 32, scale=0.1), "third": 0.3, "last": [-1],
}  # fmt: skip
SPECTRUM = "re = MatMul(x, cosines) im = MatMul(x, sines) "
POWER = SPECTRUM + "a = Mul(re, re) b = Pow(im, two) p = Add(a, b) "
FRONT_ENDS = {
    "log mel": POWER + "m = MatMul(p, mel) e = Add(m, floor) f = Log(e)",
    "clamped": POWER + "m = MatMul(p, mel) r = Relu(m) e = Max(r, floor) f = Log(e)",
    "magnitudes": POWER + "s = Sqrt(p) m = MatMul(s, mel) f = Log(m)",
    "no squares": SPECTRUM + "a = Abs(re) m = MatMul(a, mel) f = Log(m)",
    "power law": POWER + "m = MatMul(p, mel) f = Pow(m, third)",
    "shares": POWER + "s = ReduceSum(p, last) f = Div(p, s)",
    "deep squares": "t = Tanh(x) h = MatMul(t, cosines) a = Mul(h, h) b = Mul(a, a) e = Add(b, floor) f = Log(e)",
    "softmax": "t = Tanh(x) h = MatMul(t, cosines) e = Exp(h) s = ReduceSum(e, last) f = Div(e, s)",
}
AUDIO = (30000 * np.cos(ANGLES[:, 3:9].T) + normal(6, 64, scale=500)).astype(np.int16)


@pytest.mark.parametrize("case", FRONT_ENDS)
@pytest.mark.parametrize("given", ["float", "int16"])
def test_a_front_end_survives_16_bit_audio(converted, case, given):
    body = f"x = Cast<to = 1>(pcm) {FRONT_ENDS[case]} n = Softsign(f) y = MatMul(n, w)"
    model = parse(f"m ({given}[n, 64] pcm) => (float[n, 32] y) {{ {body} }}", **CONSTANTS)
    feeds, result = {"pcm": AUDIO.astype(np.float32) if given == "float" else AUDIO}, converted(model, "f16")
    assert error_energy(run(model, feeds), run_narrow(result, feeds)) < 1e-3
    assert converted.report["ops"]["y_node"]["format"] == "f16"

import json

import pytest

import narrowcast

from graphs import dense, normal, parse

DURATIONS = "whole = Ceil(size)  total = ReduceSum<keepdims = 0>(whole)  count = Cast<to = 7>(total)"
OVER_A_THRESHOLD = """whole = Ceil(size)  over = Greater(whole, half)  flags = Cast<to = 7>(over)
    count = ReduceSum<keepdims = 0>(flags)"""


@pytest.mark.parametrize(("counting", "format"), [(DURATIONS, "f32"), (OVER_A_THRESHOLD, "uint8")])
def test_layers_that_estimate_durations_stay_in_float(counting, format, stopwatch, tmp_path):
    model = parse(
        f"""g (float[n, 64] x) => (float[n, 64] y, int64[frames] times) {{
            hidden = MatMul(x, w)  y = MatMul(hidden, w)  estimate = MatMul(hidden, few)  size = Exp(estimate)
            {counting}  times = Range(zero, count, one) }}""",
        w=dense(64, 64, 0), few=dense(64, 2, 1), zero=0, one=1, half=0.5,
    )  # fmt: skip
    data = [{"x": normal(8, 64, seed=i)} for i in range(24)]
    narrowcast.optimize(model, data, targets="ort-cpu", recipes="qdq", threads=1).save(tmp_path)
    layers = json.loads((tmp_path / "plan.json").read_text())["layers"]
    inputs = [layers[f"{name}_node"]["input"]["format"] for name in ("hidden", "estimate", "y")]
    assert inputs == [format, format, "uint8"]

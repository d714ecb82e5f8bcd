import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.runtimes.registry import TARGETS
from narrowcast.runtimes.same_noise import open_repeatable
from narrowcast.runtimes.workers.remote import Launch

from graphs import all_nodes, normal, parse, run, saved
from in_process import run_workers_here

X = np.full((64, 64), 0.25, np.float32)
LOOP = """y = Loop(turns, "", x) <body = b (int64 i, bool go, float[64, 64] s) => (bool on, float[64, 64] t) {
    on = Identity(go)  n = RandomNormalLike(s)  t = Add(s, n) }>"""
SCAN = """y = Scan(x, steps) <num_scan_inputs = 1, body = b (float[64, 64] s, float step) => (float[64, 64] t) {
    n = RandomNormalLike(s)  t = Add(s, n) }>"""
IF = """top = ReduceMax<keepdims = 0>(x)  c = Less(top, nine)  y = If(c) <
    then_branch = a () => (float[64, 64] p) { p = RandomUniformLike(x) },
    else_branch = b () => (float[64, 64] q) { q = Neg(x) }>"""


def repeatable(model, target, folder):
    folder.mkdir()
    network = OnnxNetwork(saved(model, folder / "model.onnx"), folder)
    return open_repeatable(network, Launch(target, network.runnable, target.capabilities.float_options, 1), Launch.open)


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = RandomNormalLike<mean = 2.0, scale = 3.0>(x)", 2, 3),
        ("a = RandomNormal<shape = [64, 64]>()  b = RandomNormalLike<seed = 1.0>(x)  y = Sub(a, b)", 0, 2**0.5),
        ("u = RandomUniform<shape = [64, 64], low = 1.0, high = 4.0>()  y = Add(x, u)", 2.75, 3 / 12**0.5),
        ("y = Bernoulli(x)", 0.25, 0.1875**0.5),
        ("l = Mul(x, logits)  m = Multinomial<sample_size = 64>(l)  y = Cast<to = 1>(m)", 0.75, 0.1875**0.5),
        ("y, kept = Dropout(x, half, training)", 0.25, 0.25),
        (LOOP, 0.25, 2),
        (SCAN, 0.25, 2),
        (IF, 0.5, 12**-0.5),
    ],
    ids=lambda value: str(value)[:24],
)
def test_fixed_noise_keeps_its_distribution_and_is_the_same_on_each_runtime(body, mean, deviation, target, tmp_path):
    logits = 4 * np.log([1, 3, *[1e-9] * 62])
    constants = {"logits": logits, "half": 0.5, "training": True, "turns": 4, "steps": np.zeros(4), "nine": 9.0}
    model = parse(f"g (float[64, 64] x) => (float[64, 64] y) {{ {body} }}", **constants)
    runner, other = repeatable(model, target, tmp_path / "a"), repeatable(model, TARGETS["ort-cpu"], tmp_path / "b")
    [another_sample], [y] = runner({"x": X + 1e-6}), runner({"x": X})
    assert abs(y.mean() - mean) < 0.06 * deviation and y.std() == pytest.approx(deviation, rel=0.05)
    np.testing.assert_allclose(y, other({"x": X})[0], atol=1e-5)
    assert np.abs(y - another_sample).mean() > deviation / 2


def test_state_that_is_fed_back_does_not_pick_the_noise(tmp_path):
    text = "g (float[4] s) => (float[4] t, float[4] n) { n = RandomNormalLike(s)  t = Mul(s, by) }"
    runners = [repeatable(parse(text, by=by), TARGETS["ort-cpu"], tmp_path / str(by)) for by in (1.0, 1.001)]
    first, second = (runner({"s": runner({"s": X[0, :4]})[0]})[1] for runner in runners)
    np.testing.assert_array_equal(first, second)


def voice(opset=20, scale=1.0):
    return parse(
        f"""g (float[1, 16, t] x) => (float[1, 16, t] y) {{
            h = Conv<pads = [1, 1]>(x, w)  n = RandomNormalLike<scale = {scale}>(h)  z = Add(h, n)
            y = Conv<pads = [1, 1]>(z, w) }}""",
        opset,
        w=normal(16, 16, 3, scale=0.15),
    )


FEEDS = [{"x": normal(1, 16, 40, seed=i)} for i in range(24)]


def test_noise_is_no_loss_and_the_saved_file_stays_random(stopwatch, target, tmp_path):
    model, folder = saved(voice(opset=11), tmp_path / "voice.onnx"), tmp_path / "fast"
    result = narrowcast.optimize(model, FEEDS, targets=target.name, recipes="qdq", threads=1)
    result.save(folder)
    assert result.report["verdict"].startswith("Chose int8")
    runner = narrowcast.load(folder, threads=1)
    assert np.std(runner(FEEDS[0])[0] - runner(FEEDS[0])[0]) > 0.5
    assert narrowcast.verify(model, folder, FEEDS[:2])
    assert narrowcast.check(folder, FEEDS, model=model)
    replayed = narrowcast.optimize(model, FEEDS, plan=folder / "plan.json", threads=1)
    assert replayed.report["quality"]["loss"]["value"] == pytest.approx(
        result.report["quality"]["loss"]["value"], rel=1e-3
    )


def test_verify_pairs_renamed_ops_and_still_sees_other_noise(monkeypatch):
    run_workers_here(monkeypatch)
    (renamed := voice()).graph.node[1].name = "another"
    assert narrowcast.verify(voice(), renamed, FEEDS[:2], per_op=True)
    assert not narrowcast.verify(voice(), voice(scale=1.1), FEEDS[:2])


def test_noise_from_constants_is_not_folded(tmp_path):
    text = "g (float[64] x) => (float[64] y) { b = Bernoulli(p)  d = Dropout(p, half, on)  y = Sum(x, b, d) }"
    model = saved(parse(text, p=np.full(64, 0.5), half=0.5, on=True), tmp_path / "model.onnx")
    prepared = OnnxNetwork(model, tmp_path).write([])
    assert {"Bernoulli", "Dropout"} <= {node.op_type for node in all_nodes(onnx.load(prepared).graph)}
    assert run(prepared, {"x": X[0]})[0].std() > 0.3

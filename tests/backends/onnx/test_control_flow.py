"""Layers inside If, Loop, Scan and local functions, and recurrent layers."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from narrowcast.formats.format import F32, INT7_WEIGHTS
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.network import SWITCH

from building import ORT, Calibrated, recipe_of
from graphs import all_nodes, dense, error_energy, normal, parse, run

W, V = dense(32, 32, 1), dense(32, 32, 2)


def branches():
    """Both read an outer weight, and both call their values by the same names."""
    model = parse(
        """g (float[n, 32] x, bool flag) => (float[n, 32] y) {
            y = If(flag) <
                then_branch = a () => (float[n, 32] out) {
                    h = Gemm<transB = 1>(x, w)  r = Relu(h)  out = MatMul(r, v) },
                else_branch = b () => (float[n, 32] out) { h = MatMul(x, w)  r = Mul(h, far)  out = MatMul(r, v) }
            > }""",
        w=W,
        v=V,
        far=100.0,
    )
    return model, 4, [{"x": normal(16, 32, seed=seed), "flag": np.array(seed % 4 < 2)} for seed in range(16)]


def loop():
    """A carried state and a stacked result, which a later layer reads."""
    model = parse(
        """g (float[n, 32] x, int64 turns) => (float[n, 32] y, float[?, n, 32] z) {
            y, stacked = Loop(turns, go, x) <body = b (int64 i, bool going, float[n, 32] state)
                => (bool still, float[n, 32] next, float[n, 32] seen) {
                still = Identity(going)  h = MatMul(state, w)  next = Tanh(h)  seen = Neg(h) }>
            z = MatMul(stacked, v) }""",
        w=W,
        v=V,
        go=True,
    )
    return model, 2, [{"x": normal(16, 32, seed=seed), "turns": np.array(1 + seed % 3)} for seed in range(16)]


def scan():
    model = parse(
        """g (float[4, 32] first, float[t, 4, 32] x) => (float[4, 32] y, float[t, 4, 32] z) {
            y, z = Scan(first, x) <num_scan_inputs = 1, body = b (float[4, 32] state, float[4, 32] row)
                => (float[4, 32] next, float[4, 32] seen) {
                p = MatMul(row, w)  q = MatMul(state, v)  seen = Add(p, q)  next = Tanh(seen) }> }""",
        w=W,
        v=V,
    )
    return model, 2, [{"first": normal(4, 32, seed=i), "x": normal(3 + i % 2, 4, 32, seed=i)} for i in range(16)]


def branch_in_a_loop():
    model = parse(
        """g (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y) {
            y = Loop(three, go, x) <body = b (int64 i, bool going, float[1, 8, 6, 6] state)
                => (bool still, float[1, 8, 6, 6] next) {
                still = Identity(going)  late = Greater(i, zero)
                next = If(late) <
                    then_branch = a () => (float[1, 8, 6, 6] out) {
                        c = Conv<pads = [1, 1, 1, 1]>(state, w)  out = Tanh(c) },
                    else_branch = e () => (float[1, 8, 6, 6] same) { same = Neg(state) }
                > }> }""",
        w=normal(8, 8, 3, 3, scale=0.1),
        three=3,
        zero=0,
        go=True,
    )
    return model, 1, [{"x": normal(1, 8, 6, 6, seed=seed)} for seed in range(16)]


def local_function():
    model = parse(
        """g (float[n, 32] x) => (float[n, 32] y) { h = mine.Dense(x, w)  y = mine.Dense(h, v) }
        <domain: "mine", opset_import: ["" : 20]> Dense (a, b) => (c) { p = MatMul(a, b)  c = Relu(p) }""",
        w=W,
        v=V,
    )
    model.opset_import.add(domain="mine", version=1)
    return model, 2, [{"x": normal(16, 32, seed=seed)} for seed in range(16)]


CASES = [branches, loop, scan, branch_in_a_loop, local_function]


def int8_matrices(file):
    model = onnx.load(file)
    graphs = [model.graph, *(a.g for node in all_nodes(model.graph) for a in node.attribute)]
    return sum(t.data_type == onnx.TensorProto.INT8 and np.prod(t.dims) > 256 for g in graphs for t in g.initializer)


@pytest.mark.parametrize("case", CASES)
def test_weights_are_quantized_inside_and_the_result_is_right(case, target, tmp_path):
    model, weights, feeds = case()
    calibrated = Calibrated(model, feeds, tmp_path)
    for family in {recipe.family for recipe in target.capabilities.recipes(target.runtime.features)} & {
        "qdq",
        "qoperator",
    }:
        file = calibrated.build(target, calibrated.plan(target, recipe_of(target, family)))
        onnx.checker.check_model(file, full_check=True)
        assert int8_matrices(file) == weights
        runner = target.runtime.open(file, {}, 1)
        for feed in feeds[:4]:
            assert 0 < error_energy(run(model, feed), runner(feed)) < 3e-3


def test_statistics_cover_every_turn_of_a_loop(tmp_path):
    model, _, feeds = loop()
    feeds.append({"x": normal(16, 32, scale=50), "turns": np.array(0)})
    states = []
    for feed in feeds:
        state = feed["x"]
        for _ in range(feed["turns"]):
            states.append(state)
            state = np.tanh(state @ W)
    seen, states = Calibrated(model, feeds, tmp_path).statistics["state"], np.concatenate(states)
    wanted = [states.min(axis=0), states.max(axis=0), states.mean(axis=0)]
    np.testing.assert_allclose([seen.low, seen.high, seen.mean], wanted, atol=1e-5)
    assert seen.deviation.mean() == pytest.approx(states.std(axis=0).mean(), rel=0.06)


def test_a_branch_that_no_sample_took_stays_exact(tmp_path):
    model, _, feeds = branches()
    calibrated = Calibrated(model, [feed for feed in feeds if feed["flag"]], tmp_path)
    plan = calibrated.plan(ORT, recipe_of(ORT, "qdq"))
    assert len(plan.integer_layers) == 2
    assert sum("never reached" in choice.reason for _, choice in plan.choices) == 4
    np.testing.assert_allclose(run(calibrated.build(ORT, plan), feeds[2]), run(model, feeds[2]), rtol=1e-4, atol=1e-4)


def recurrent(op="LSTM", length="t", settings="", directions=1, state=True, batch="n", lengths='""'):
    """The gates' weights differ in size, so that a scale on the wrong gate shows."""
    gates = 4 if op == "LSTM" else 3
    sizes = np.repeat(np.geomspace(0.05, 0.2, gates), 32)[:, None]
    direction = "bidirectional" if directions == 2 else "forward"
    model = parse(
        f"""g (float[{length}, {batch}, 16] x, float[{directions}, {batch}, 32] h)
            => (float[{length}, {directions}, {batch}, 32] y, float[{directions}, {batch}, 32] last) {{
            y, last = {op}<hidden_size = 32, direction = "{direction}" {settings}>(
                x, w, r, b {f", {lengths}, h" * state}) }}""",
        w=normal(directions, gates * 32, 16) * sizes,
        r=normal(directions, gates * 32, 32) * sizes,
        b=normal(directions, gates * 64, scale=0.1),
        lengths=np.array([9, 5], np.int32),
    )
    feeds = [{"x": normal(9, 2, 16, seed=i), "h": np.tanh(normal(directions, 2, 32, seed=i))} for i in range(16)]
    return model, 2, feeds


RECURRENT = {
    "LSTM": ({}, {"ort-cpu", "openvino-cpu"}),
    "both ways, no state": ({"directions": 2, "state": False}, {"ort-cpu", "openvino-cpu"}),
    "fixed length": ({"length": 9, "batch": 2}, {"ort-cpu"}),
    "fixed batch, no state": ({"batch": 2, "state": False}, {"ort-cpu"}),
    "with lengths": ({"lengths": "lengths"}, {"ort-cpu"}),
    "clipped": ({"settings": ", clip = 0.5"}, {"ort-cpu"}),
    "GRU": ({"op": "GRU"}, {"openvino-cpu"}),
    "PyTorch's GRU": ({"op": "GRU", "settings": ", linear_before_reset = 1"}, set()),
}


@pytest.mark.parametrize("case", RECURRENT)
def test_a_recurrent_layer_is_quantized_where_the_target_has_a_kernel(case, target, tmp_path):
    settings, able = RECURRENT[case]
    model, _, feeds = recurrent(**settings)
    calibrated = Calibrated(model, feeds, tmp_path)
    plan = calibrated.plan(target, target.capabilities.recipes(frozenset())[0])
    if target.name not in able:
        assert "no int8 kernel" in plan.at("y_node", "weight").reason
        assert not plan.integer_layers
        return
    file = calibrated.build(target, plan)
    onnx.checker.check_model(file, full_check=True)
    # A state of about 0.2, on the grid of an input that spans ±4, has the error energy (8 / 255)² / 12 / 0.2².
    assert 0 < error_energy(run(model, feeds[0]), target.runtime.open(file, {}, 1)(feeds[0])) < 2 * 2e-3
    assert {
        k.integer for k in target.runtime.profile(file, {}, 1, feeds[0]) if k.multiplies and k.op != "Subgraph"
    } == {True}


def test_for_size_a_layer_without_a_kernel_still_stores_int8(tmp_path):
    model, _, feeds = recurrent("GRU")
    calibrated = Calibrated(model, feeds, tmp_path)
    planner = calibrated.planner(for_size=True)
    file = calibrated.build(ORT, planner.plan(recipe_of(ORT, "qoperator"), INT7_WEIGHTS))
    assert int8_matrices(file) == 2
    assert 0 < error_energy(run(model, feeds[0]), run(file, feeds[0])) < 1e-3


@pytest.mark.parametrize("case", [branches, loop, recurrent])
def test_layers_inside_can_be_ranked_one_by_one(case, tmp_path):
    model, _, feeds = case()
    calibrated = Calibrated(model, feeds, tmp_path)
    plan = replace(calibrated.plan(ORT, recipe_of(ORT, "qoperator")), form="qdq")
    layers = sorted(plan.integer_layers)
    switched = calibrated.network.build_switched(
        CalibratedPlan(plan, calibrated.statistics), [[layer] for layer in layers]
    )
    for index, layer in enumerate(layers):
        alone = calibrated.build(ORT, plan.widen(dict.fromkeys(set(layers) - {layer}, ""), F32))
        for feed in feeds[1:3]:
            assert error_energy(run(alone, feed), run(switched, {**feed, SWITCH: np.array(index)})) < 1e-6

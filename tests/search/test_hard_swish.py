"""Hard-swish in SiLU's place: its fit, where its coefficients go, and the search that uses it."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from scipy.optimize import curve_fit

import narrowcast
from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.layers.registry import find_layers
from narrowcast.backends.onnx.passes.hard_swish import add_switched_hard_swishes, find_silus, harden_silus
from narrowcast.quantization.hard_swish import HardSwish, Silu
from narrowcast.quantization.statistics import Observation

from graphs import error_energy, normal, ops, parse, rewritten, run, saved

FLOAT = {"targets": "ort-cpu", "recipes": "f32", "threads": 1}
STORED = Path(__file__).parents[1] / "stored" / "format-2" / "hard-swish"
FEEDS = [{"x": normal(1, 4, 8, 8, seed=seed)} for seed in range(130)]


def silu(name):
    return f"{name}_gate = Sigmoid({name}_in)  {name} = Mul({name}_in, {name}_gate)"


def hard_swish(x, scale, shift, gain, offset):
    moved = scale * x + shift
    return gain * moved * np.clip(moved / 6 + 0.5, 0, 1) + offset


def branching():
    """Its SiLUs are read by a padded depthwise convolution, through pools and Concats, by a sum, and excited."""
    return parse(
        f"""g (float[1, 4, 8, 8] x) => (float[1, 8, 8, 8] y) {{
            a_in = Conv(x, wa, bias)  {silu("a")}
            b_in = Conv <group = 8, pads = [1, 1, 1, 1]> (a, wb)  {silu("b")}
            c_in = Conv <strides = [2, 2]> (b, wc, bias)  {silu("c")}
            pooled = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (b)
            grown = Resize <mode = "nearest"> (c, , scales)
            joined = Concat <axis = 1> (x, pooled, grown, b, x)
            d_in = Conv <group = 2> (joined, wd, bias)  {silu("d")}
            summed = Add(d, other)
            e_in = Conv(summed, wc)  {silu("e")}
            squeezed = GlobalAveragePool(e)
            mixed = Conv(squeezed, wc)
            shares = Sigmoid(mixed)
            excited = Mul(shares, e)
            y = Conv(excited, wc, bias)
        }}""",
        wa=normal(8, 4, 1, 1, scale=0.5),
        wb=normal(8, 1, 3, 3, scale=0.3),
        wc=normal(8, 8, 1, 1, scale=0.4),
        wd=normal(8, 16, 1, 1, scale=0.3),
        bias=normal(8, scale=0.2),
        scales=[1.0, 1.0, 2.0, 2.0],
        other=normal(8, 1, 1),
    )


def silus_of(model):
    infer_shapes(graph := ir.from_proto(model))
    return [found.silu for found in find_silus(graph.graph, find_layers(graph.graph)).values()]


def test_only_what_the_readers_can_take_in_is_fitted():
    assert {silu.name[0]: silu.foldable for silu in silus_of(branching())} == {"a": 3, "b": 4, "c": 4, "d": 2, "e": 3}


@pytest.mark.parametrize("index", range(5))
def test_the_folded_weights_compute_what_the_spelled_out_curve_does(index):
    model, fits = branching(), []
    for silu in silus_of(model):
        coefficients = HardSwish.plain(silu).coefficients
        coefficients[: silu.foldable] += normal(silu.foldable, silu.channels, scale=0.2)
        fits.append(HardSwish(silu.name, coefficients))
    folded = rewritten(model, lambda graph: harden_silus(graph, [fits[index]]))
    switched = rewritten(model, lambda graph: add_switched_hard_swishes(graph, fits, "which"))
    wanted, plain = (run(switched, FEEDS[0] | {"which": np.array(which)})[0] for which in (index, -1))
    np.testing.assert_allclose(plain, run(model, FEEDS[0])[0], atol=1e-5)
    np.testing.assert_allclose(run(folded, FEEDS[0])[0], wanted, atol=1e-5)
    assert np.abs(wanted - plain).max() > 0.01


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (-2, 0.5), (1, 4), (0, 30), (3, 0)])
def test_the_fit_is_about_as_close_as_scipys(mean, deviation):
    x = (mean + deviation * normal(1024)).astype(float)
    wanted, seen = x * np.exp(-np.logaddexp(0, -x)), Observation(None, x[:, None], x[:2, None], 1, 1)
    ours = HardSwish.fit(Silu("a", 1, 4), seen).coefficients[:, 0]
    best = curve_fit(hard_swish, x, wanted, [1, 0, 1, 0])[0] if deviation else [0, 0, 1, wanted[0]]
    error, least = (np.mean((hard_swish(x, *found) - wanted) ** 2) for found in (ours, best))
    assert error < 1.3 * least + 1e-5


def steep():
    """The first SiLU's error hardly reaches the output, and the second's is most of it."""
    return parse(
        f"""g (float[1, 4, 8, 8] x) => (float[1, 8, 8, 8] y) {{
            mild_in = Conv(x, w1)  {silu("mild")}
            harsh_in = Conv(x, w2, low)  {silu("harsh")}
            both = Concat <axis = 1> (mild, harsh)
            y = Conv(both, w3)
        }}""",
        w1=normal(8, 4, 1, 1, scale=0.3),
        w2=normal(8, 4, 1, 1, scale=0.5),
        low=np.full(8, -3.0),
        w3=normal(8, 16, 1, 1) * np.repeat([0.1, 3], 8)[:, None, None],
    )


@pytest.fixture
def hard_is_faster(stopwatch):
    stopwatch.milliseconds = lambda trial: 10 - len(trial.plan.hard_swishes)


def test_the_silus_that_the_budget_affords_are_replaced_and_the_plan_replays(hard_is_faster, tmp_path):
    model = saved(steep(), tmp_path / "m.onnx")
    result = narrowcast.optimize(model, FEEDS[:100], **FLOAT)
    result.save(folder := tmp_path / "out")
    file = onnx.load(folder / "model.onnx")
    assert result.report["less_work"]["hard_swishes"] == ["mild_gate_node"]
    assert "1 of 2 SiLUs" in result.report["verdict"]
    assert (ops(file)["HardSwish"], ops(file)["Sigmoid"], ops(file)["Mul"]) == (1, 1, 1)
    assert 0 < error_energy(*([run(one, feed)[0] for feed in FEEDS[100:]] for one in (steep(), file))) < 0.01
    narrowcast.optimize(model, plan=folder).save(tmp_path / "again")
    assert (tmp_path / "again" / "model.onnx").read_bytes() == (folder / "model.onnx").read_bytes()
    assert narrowcast.check(folder, FEEDS[100:])


@pytest.mark.parametrize("settings", [{"methods": {"hard_swish": "off"}}, {"keep_f32": ["mild_node"]}])
def test_it_can_be_turned_off_and_spares_pinned_layers(hard_is_faster, settings):
    assert narrowcast.optimize(steep(), FEEDS[:100], **FLOAT, **settings).report["less_work"] is None


def test_nothing_is_fitted_for_a_runtime_that_would_not_gain(stopwatch, monkeypatch):
    monkeypatch.setattr(HardSwish, "fit", None)
    report = narrowcast.optimize(steep(), FEEDS[:100], methods={"hard_swish": "on"}, **FLOAT).report
    assert any("hard_swish=on had no effect" in warning for warning in report["warnings"])


def test_a_stored_plan_builds_a_model_that_is_as_close(tmp_path):
    narrowcast.optimize(steep(), plan=STORED).save(tmp_path / "out")
    file = onnx.load(tmp_path / "out" / "model.onnx")
    assert ops(file)["HardSwish"] == 1
    assert error_energy(*([run(one, feed)[0] for feed in FEEDS[100:]] for one in (steep(), file))) < 0.01


@pytest.mark.parametrize(
    ("name", "text", "cause"), [("y", None, "not a SiLU"), ("mild_gate_node", "abcd", "hard-swish of 'mild.*damaged")]
)
def test_a_bad_edit_of_it_is_refused(tmp_path, name, text, cause):
    plan = json.loads((STORED / "plan.json").read_text())
    plan["hard_swishes"] = {name: text or plan["hard_swishes"]["mild_gate_node"]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    with pytest.raises(narrowcast.InputError, match=cause):
        narrowcast.optimize(steep(), plan=tmp_path)


def test_where_the_original_wins_the_fastest_float_model_is_the_start(stopwatch):
    def milliseconds(trial):
        return (10 if trial.plan.form == "original" else {"ort-cpu": 10.1}.get(trial.target, 14)) - len(
            trial.plan.hard_swishes
        )

    stopwatch.milliseconds = milliseconds
    report = narrowcast.optimize(steep(), FEEDS[:100], recipes="f32", threads=1).report
    assert (report["target"], report["less_work"]["hard_swishes"]) == ("ort-cpu", ["mild_gate_node"])

"""report.html for each kind of result, and the figures behind it. No browser is needed."""

import inspect
import json
import os
import shlex
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from decoders import export
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import narrowcast
from narrowcast.api.result import Interrupted
from narrowcast.errors import TrialError
from narrowcast.measure.profile import time_by_layer
from narrowcast.progress import Clock
from narrowcast.report.plot import lay_out, pareto_front
from narrowcast.report.repeat import describe_call
from narrowcast.runtimes.registry import TARGETS
from narrowcast.runtimes.runtime import KernelRun
from narrowcast.store.report import TrialRecord

from graphs import convnet, convnet_feeds, dense, error_energy, mlp, mlp_feeds, normal, parse, run, saved
from places import SAMPLES

STORED = SAMPLES / "format-1"


@pytest.fixture(autouse=True)
def here(monkeypatch, stopwatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    saved(mlp(), tmp_path / "model.onnx")
    np.savez("data.npz", x=normal(30, 64))


def optimize(model="model.onnx", data="data.npz", **settings):
    return narrowcast.optimize(model, data, **{"targets": "ort-cpu", "recipes": "qdq", "threads": 1} | settings)


class Page(HTMLParser):
    """The text of each `div`, `dd` and `section` that has an id, and each listing."""

    def __init__(self, result, folder="out"):
        super().__init__()
        result.save(folder)
        self.report, self.text, self.listings, self._open = result.report, {}, [], []
        self.feed(Path(folder, "report.html").read_text("utf-8"))
        self.text = {name: " ".join(text.split()) for name, text in self.text.items()}

    def handle_starttag(self, tag, attributes):
        name = dict(attributes).get("id")
        if tag == "pre":
            self.listings.append("")
        if tag in ("div", "section", "pre") or (tag == "dd" and name):
            self._open.append((tag, name))

    def handle_endtag(self, tag):
        if self._open and self._open[-1][0] == tag:
            self._open.pop()

    def handle_data(self, data):
        for tag, name in self._open:
            self.text[name] = self.text.get(name, "") + data
            if tag == "pre":
                self.listings[-1] += data


def layers(report):
    return {layer["name"]: layer for layer in report["layers"]}


def test_an_ordinary_run_fills_every_column_and_its_code_runs(target, monkeypatch):
    page = Page(optimize(targets=target.name, budget="5%", keep_f32="y_node"))
    report, plan = page.report, json.loads(Path("out/plan.json").read_text())["layers"]
    assert not any("fell back" in trial["name"] for trial in report["trials"])
    assert report["not_measured"] == {}
    assert {layer["format"] for layer in report["layers"]} == {"int8", "f32"}
    for layer in report["layers"]:
        assert layer["formats"] == {role: site["format"] for role, site in plan[layer["name"]].items()}
        assert (layer["float_reason"] is None) == (layer["format"] == "int8") == (layer["sensitivity"] is not None)
    assert any("--keep-f32" in (layer["float_reason"] or "") for layer in report["layers"])
    assert all(layer["time"] for layer in report["layers"] if layer["format"] == "int8")
    in_layers = sum(layer["time"]["share"] for layer in report["layers"] if layer["time"])
    assert in_layers + sum(report["time_outside_layers"].values()) == pytest.approx(1)
    assert f"{report['speedup']['value']:.2f}\u00d7" in page.text["speedup"]
    assert "95% interval" in page.text["loss"]
    monkeypatch.chdir("out")
    for code in page.listings[:2]:
        exec(code, names := {})
        assert 0 < error_energy(run(mlp(), names["feeds"]), names["outputs"]) < 0.05


def twins():
    """Two layers alike, of which the second counts for a hundred times as much energy in the output."""
    return parse(
        """twins (float[batch, 64] x) => (float[batch, 64] y) {
            negated = Neg(x)  faint = MatMul(x, w1)  loud = MatMul(negated, w2)  y = Add(faint, loud)
        }""",
        w1=dense(64, 64, 1),
        w2=10 * dense(64, 64, 2),
    )


def test_sensitivity_is_what_quantizing_that_layer_alone_does():
    found = layers(optimize(twins()).report)
    assert found["loud_node"]["sensitivity"]["share"] == pytest.approx(100 / 101, abs=0.005)
    optimize(twins(), keep_f32="faint_node").save("out")
    feeds = {"x": normal(30, 64)}
    alone = error_energy(run(twins(), feeds), run("out/model.onnx", feeds))
    assert found["loud_node"]["sensitivity"]["drift"] == pytest.approx(alone, rel=0.25)


@pytest.mark.parametrize(("model", "feeds"), [(mlp, mlp_feeds), (convnet, convnet_feeds)])
def test_full_range_weights_do_not_saturate_while_they_are_ranked(model, feeds):
    def drift(**settings):
        found = optimize(model(), feeds(12), budget="20%", calibration="minmax", **settings).report["layers"]
        return sum(layer["sensitivity"]["drift"] for layer in found if layer["sensitivity"])

    assert 0 < drift(targets="ort-tensorrt", cross=True) < 4 * drift(portable=True)


def test_a_repair_gives_its_reason_and_its_ranking_is_not_measured_twice():
    report = optimize(budget="0.02%", workdir="work").report
    widened = [layer for layer in report["layers"] if layer["float_reason"]]
    assert widened
    for layer in widened:
        assert f"fell back for the budget: {layer['sensitivity']['share']:.1%} of the error" in layer["float_reason"]
    assert next(Path("work").glob("*/journal.jsonl")).read_text().count('"kind": "harms"') == 1


def test_a_kept_original_still_has_its_layers_figures(stopwatch):
    stopwatch.milliseconds = lambda trial: 20 if trial.quantized else 10
    page = Page(optimize())
    assert "Every lower precision was slower" in page.text["verdict"]
    for layer in page.report["layers"]:
        assert (layer["format"], layer["float_reason"]) == ("f32", "the original model is kept")
        assert layer["sensitivity"]["drift"] > 0
        assert layer["time"]["share"] > 0


def test_a_replayed_plan_says_what_was_not_measured():
    optimize().save("first")
    measured, built = Page(optimize(plan="first")), Page(optimize(data=None, plan="first"))
    assert measured.report["not_measured"] == {}
    assert "not measured" in built.text["speedup"]
    assert "not measured" in built.text["loss"]
    assert built.text["sensitivity"] == built.text["time"] == "Not measured: no data was given."
    assert [layer["format"] for layer in built.report["layers"]] == ["int8"] * 3


def test_a_cross_build_has_no_times():
    page = Page(optimize(targets="ort-cuda", recipes="f16", cross=True))
    assert "not measured" in page.text["speedup"]
    assert page.text["time"] == "Not measured: a cross build times nothing."
    assert "Latency in ms" not in page.text["trials"]
    assert {layer["format"] for layer in page.report["layers"]} == {"f16"}
    assert "CUDAExecutionProvider" in page.listings[1]


@pytest.mark.parametrize("during", ["search.testbed.time_interleaved", "search.sensitivity.measure_switched"])
def test_an_interrupted_search_has_a_page(during, monkeypatch):
    def interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    monkeypatch.setattr(f"narrowcast.{during}", interrupt)
    with pytest.raises(Interrupted) as stop:
        optimize()
    page = Page(stop.value.result)
    assert "interrupted" in page.text["verdict"]
    assert page.text["sensitivity"] == "Not measured: the search was interrupted."


def test_sensitivity_gives_way_to_the_time_limit_and_its_failure_costs_nothing_else(monkeypatch):
    def refuse(*arguments):
        raise TrialError("no such op")

    monkeypatch.setattr("narrowcast.search.sensitivity.measure_switched", refuse)
    report = optimize().report
    assert report["not_measured"] == {"sensitivity": "the run for it failed: no such op"}
    assert report["verdict"].startswith("Chose int8 weights and inputs on ort-cpu.")
    monkeypatch.setattr(Clock, "remaining", property(lambda clock: min(clock.limit, 1.0)))
    assert optimize(time_limit=1000).report["not_measured"] == {"sensitivity": "the time limit came first"}


def test_a_slow_model_under_a_limit_has_its_layers_measured_in_fewer_groups(monkeypatch):
    monkeypatch.setattr("narrowcast.search.candidates._pace", lambda *_: 20.0)
    report = optimize(time_limit=1000).report
    assert [layer["sensitivity"]["layers"] for layer in report["layers"]] == [2, 2, 1]
    assert report["sensitivity"]["samples"] == 1


def test_the_size_objective_is_plotted_against_size_too():
    text = Page(optimize(objective="size")).text["trials"]
    assert 0 < text.index("Size in KiB") < text.index("Latency in ms")


def test_a_decoder_shows_its_tokens_per_second(tmp_path):
    (tmp_path / "decoder").mkdir()
    tokens = {"input_ids": [np.arange(2, 12) + shift for shift in range(6)]}
    page = Page(optimize(export(tmp_path / "decoder"), tokens, budget="5%"))
    assert f"{page.report['decoder']['tokens_per_second']:.1f} tokens/s" in page.text["speedup"]


def test_a_torch_result_invents_no_share_of_time(monkeypatch):
    from narrowcast.runtimes.torch import engines as torch_engines

    from modules import perceptron, tensors

    monkeypatch.setattr(torch_engines, "compiled", torch_engines.eager)
    page = Page(optimize(perceptron(), tensors(12, 2, 32), targets="torch-cpu", budget="5%"))
    assert page.text["time"] == "Not measured: the profile of torch-cpu does not name the layers."
    assert all(layer["sensitivity"] and not layer["time"] for layer in page.report["layers"])
    assert page.report["repeat"]["command"] is None
    assert "    model=model,\n    data=data,\n" in page.listings[-1]


def test_time_goes_to_the_layers_that_a_kernel_names():
    owners = {"q": "q", "k": "k", "conv": "conv", "relu_out": "conv", "conv_1": None}
    kernels = {"q+k_merged": 4, "relu_out_nchwc": 2, "conv/reorder": 1, "conv_1": 2, "unknown": 1}
    times, rest = time_by_layer([KernelRun((name,), name, True, False, ms) for name, ms in kernels.items()], owners)
    assert {name: time.share for name, time in times.items()} == pytest.approx({"q": 0.2, "k": 0.2, "conv": 0.3})
    assert (times["q"].layers, times["conv"].kernel) == (2, "relu_out_nchwc")
    assert rest == pytest.approx({"conv_1": 0.2, "unknown": 0.1})


def test_a_loop_is_not_counted_beside_the_nodes_inside_it():
    model = parse(
        """looped (float[1, 64] x) => (float[1, 64] y) {
            y = Loop(turns, always, x) <body = step (int64 i, bool go, float[1, 64] a) => (bool on, float[1, 64] b) {
                on = Identity(go)  b = MatMul(a, w)
            }>
        }""",
        turns=3,
        always=True,
        w=dense(64, 64, 1),
    )
    ops = {
        run.op for run in TARGETS["ort-cpu"].runtime.profile(saved(model, Path("loop.onnx")), {}, 1, mlp_feeds(1)[0])
    }
    assert "MatMul" in ops
    assert "Loop" not in ops


@pytest.mark.skipif(os.name == "nt", reason="the command is quoted for another shell there")
def test_the_command_and_the_call_repeat_the_run(cli):
    model, data = shutil.copy("model.onnx", "-it's $a model.onnx"), shutil.copy("data.npz", 'my "data";.npz')
    asked = {
        "budget": np.float64(0.02),
        "time_limit": 900,
        "portable": True,
        "methods": {"smooth": 0.7, "gptq": False},
        "keep_f32": ["first*"],
        "pins": {"y_node": "int8"},
        "input_dims": {"x": (4, 64)},
        "output_kinds": {"y": "values"},
        "mean": (0.5, 0.4, 0.3),
        "resize": (8, 6),
    }
    page = Page(optimize(model, Path(data), workdir="work", **asked))
    command, call = page.listings[2:]
    for repeat in (lambda: cli(*shlex.split(command)[1:]), lambda: exec(call, {})):
        repeat()
        again = json.loads(Path("repeated/report.json").read_text())
        assert Path("repeated/model.onnx").read_bytes() == Path("out/model.onnx").read_bytes()
        for key in ("budget", "portable", "timed_shapes", "threads", "warnings"):
            assert again[key] == page.report[key]
        assert again["repeat"]["data_sha256"] == page.report["repeat"]["data_sha256"]
        assert again["repeat"]["settings"]["time_limit"] == 900
        shutil.rmtree("repeated")
    assert optimize(data=mlp_feeds(30)).report["repeat"]["data_sha256"] != again["repeat"]["data_sha256"]


def repeated(**changes):
    parameters = inspect.signature(narrowcast.optimize).parameters
    arguments = {name: parameter.default for name, parameter in parameters.items()}
    given = arguments | {"model": "m.onnx", "data_options": {}} | changes
    return describe_call(narrowcast.optimize, given, "", None).model_dump()


def test_every_argument_that_a_command_spells_is_a_flag(cli):
    flags = cli("optimize", "--help")[1].split()
    for name in set(inspect.signature(narrowcast.optimize).parameters) - {"model", "data_options"}:
        words = (repeated(**{name: "text"})["command"] or "").split()
        assert {word for word in words if word.startswith("--")} <= set(flags), name


def test_what_no_command_can_spell_is_left_to_the_call():
    odd = repeated(model="a\n\udcff.onnx")
    assert odd["command"] is None
    assert r"    model='a\n\udcff.onnx'," in odd["call"]
    own = repeated(data=[[1.0, 2.0]], evaluate=repeated, time_limit=float("inf"))
    assert (own["command"], own["objects"]) == (None, {"data": "list", "evaluate": "repeated"})
    assert own["settings"]["time_limit"] is None


def test_a_users_own_page_is_never_overwritten():
    result, old = optimize(), shutil.copytree(STORED / "result", Path("old"))
    for folder in (old, Path("empty")):
        folder.mkdir(exist_ok=True)
        (folder / "report.html").write_text("mine")
        before = {file: file.read_bytes() for file in folder.iterdir()}
        with pytest.raises(narrowcast.InputError, match=r"report\.html exists and is not part of an earlier result"):
            result.save(folder)
        assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_stored_result_with_a_page_opens_and_is_replaced():
    folder, arrays = shutil.copytree(STORED / "result-with-page", "out"), np.load(STORED / "arrays.npz")
    np.testing.assert_allclose(narrowcast.load(folder)({"x": arrays["x"]})[0], arrays["y"], atol=1e-5)
    assert "first_node" in Page(optimize(), folder).text["layers"]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=12))
def test_the_front_is_the_points_that_none_beats(points):
    def is_beaten(point):
        return any(other != point and other[0] <= point[0] and other[1] <= point[1] for other in points)

    assert set(pareto_front(dict(enumerate(points)))) == {n for n, point in enumerate(points) if not is_beaten(point)}


def estimates(values):
    return st.none() | values.map(lambda value: {"value": value, "low": value and value - abs(value), "high": None})


TRIALS = st.fixed_dictionaries(
    {
        "name": st.just("int8 qdq"),
        "status": st.sampled_from(["chosen", "failed", "over budget"]),
        "size_bytes": st.none() | st.integers(1, 2**34),
        "latency_ms": estimates(st.floats(1e-4, 1e6)),
        "loss": estimates(st.sampled_from([None, 0.0, 1e-300, 1e300]) | st.floats(-2, 2, allow_subnormal=False)),
    }
)


@settings(derandomize=True, max_examples=200, deadline=None, phases=[Phase.generate])
@given(st.lists(TRIALS, min_size=1, max_size=6), st.sampled_from([0, 1e-6, 0.01, 50]), st.booleans())
def test_every_trial_is_drawn_once_and_only_a_measured_loss_has_a_height(trials, budget, by_size):
    blank = {"target": "", "note": "", "form": "", "runtime_options": {}, "integer_layers": 0, "score": None}
    plot = lay_out([TrialRecord(**blank | trial) for trial in trials], budget, True, by_size)
    others = [mark for lane in (*plot.lanes.values(), plot.unplaced) for mark in lane]
    assert sorted(mark.number for mark in [*plot.marks, *others]) == list(range(1, len(trials) + 1))
    for mark in plot.marks:
        loss = mark.trial.loss.value
        assert 0 < mark.x < 100
        assert 0 < mark.y < 100
        assert mark.y <= plot.budget if loss > budget else mark.y >= plot.budget

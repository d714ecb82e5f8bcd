"""Building a saved plan, as it is or after its user's edits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.quantization.quantizer import Quantizer
from narrowcast.quantization.validation import complete_plan
from narrowcast.runtimes.registry import TARGETS
from narrowcast.search.replay import Replay
from narrowcast.store.plan_file import PlanFile

from building import ORT, Calibrated
from graphs import (
    convnet,
    convnet_feeds,
    encoder,
    encoder_feeds,
    error_energy,
    mlp,
    mlp_feeds,
    normal,
    parse,
    run,
    saved,
)
from in_process import run_workers_here
from places import SAMPLES

STORED = SAMPLES / "format-1"
REPLAY = ("optimize", STORED / "source.onnx", "--plan", "plan.json", "-o", "out")


@pytest.fixture(autouse=True)
def opened(monkeypatch, stopwatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return run_workers_here(monkeypatch)


@pytest.fixture
def plan():
    return json.loads((STORED / "result/plan.json").read_text())


def write(plan, encoding="utf-8"):
    Path("plan.json").write_text(json.dumps(plan), encoding)
    return "plan.json"


def test_a_replay_is_byte_identical_in_another_process(tmp_path):
    saved(encoder(), tmp_path / "source.onnx")
    narrowcast.optimize("source.onnx", encoder_feeds(30), targets="ort-cpu", recipes="qoperator").save("found")
    command = [sys.executable, "-m", "narrowcast", "optimize", "source.onnx", "--plan", "found", "-o", "out"]
    done = subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "7"}, capture_output=True, text=True, check=True)
    assert "neither its speed nor its loss was measured" in done.stdout
    assert b"QAttention" in Path("out/model.onnx").read_bytes()
    for name in ("model.onnx", "plan.json"):
        assert Path("out", name).read_bytes() == Path("found", name).read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["found", "out", "source.onnx"]
    assert narrowcast.load("out")(encoder_feeds(1)[0])
    with pytest.raises(narrowcast.InputError, match="made for another model"):
        narrowcast.optimize(mlp(), plan="found")


def test_a_result_that_kept_the_original_replays_too(stopwatch):
    stopwatch.milliseconds = lambda trial: 1 + trial.quantized
    narrowcast.optimize(mlp(), mlp_feeds(9), targets="ort-cpu", recipes="qdq").save("found")
    for data in (None, mlp_feeds(9)):
        narrowcast.optimize(mlp(), data, plan="found/plan.json").save("out")
        assert Path("out/model.onnx").read_bytes() == mlp().SerializeToString()


def test_with_data_a_plan_is_measured_and_saved_even_over_budget(cli, plan):
    write(plan, "utf-8-sig")
    np.savez("data.npz", x=(rows := normal(60, 32)))
    status, out, _ = cli(*REPLAY, "--data=data.npz", "--json")
    held_out = {"x": rows[np.random.default_rng(0).permutation(60)[:20]]}
    wanted = error_energy(run(STORED / "source.onnx", held_out), narrowcast.load("out")(held_out))
    assert (status, json.loads(out)["quality"]["loss"]["value"]) == (0, pytest.approx(wanted, rel=1e-3))
    status, out, _ = cli(*REPLAY, "--data=data.npz", "--budget=0", "-o", "over")
    assert (status, Path("over/model.onnx").read_bytes()) == (1, Path("out/model.onnx").read_bytes())
    assert "It is over budget." in out


@pytest.mark.parametrize(
    "edit",
    [
        lambda layers: layers["h_node"]["weight"].update(format="f32"),
        lambda layers: layers.update(h_node={"input": {"format": "f32"}, "weight": "fp32"}),
        lambda layers: layers["h_node"].pop("weight"),
        lambda layers: layers.pop("h_node"),
    ],
)
def test_each_natural_way_to_keep_a_layer_in_float_gives_the_right_model(plan, edit):
    plan["layers"]["h_node"]["input"]["methods"] = ["smooth=0.9", "centre"]
    edit(plan["layers"])
    narrowcast.optimize(STORED / "source.onnx", plan=write(plan)).save("out")
    weights = map(onnx.numpy_helper.to_array, onnx.load("out/model.onnx").graph.initializer)
    assert [array.dtype for array in weights if array.shape == (32, 64)] == [np.float32]
    feed = {"x": normal(50, 32)}
    assert 0 < error_energy(run(STORED / "source.onnx", feed), narrowcast.load("out")(feed)) < 1e-3


def test_a_float_input_keeps_the_weights_in_int8_and_unsmoothed(plan):
    plan["layers"]["h_node"]["input"].update(format="f32", methods=["smooth=0.9", "centre", "unheard_of"])
    narrowcast.optimize(STORED / "source.onnx", plan=write(plan)).save("out")
    weights = map(onnx.numpy_helper.to_array, onnx.load("out/model.onnx").graph.initializer)
    assert [array.dtype for array in weights if array.shape == (32, 64)] == [np.int8]
    feed = {"x": normal(50, 32)}
    assert error_energy(run(STORED / "source.onnx", feed), narrowcast.load("out")(feed)) < 1e-3


def recurrent_and_transposed():
    return parse(
        """g (float[t, n, 32] x) => (float[a, b, c, d] y) {
            states = LSTM<hidden_size = 16>(x, w, r)  y = ConvTranspose<strides = [2, 2]>(states, filters) }""",
        w=normal(1, 64, 32, scale=0.2),
        r=normal(1, 64, 16, scale=0.2),
        filters=normal(1, 4, 3, 3),
    )


MODELS = {
    "encoder": (encoder, encoder_feeds),
    "convnet": (convnet, convnet_feeds),
    "recurrent": (recurrent_and_transposed, lambda count: [{"x": normal(6, 2, 32, seed=n)} for n in range(count)]),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_plan_of_the_search_is_valid_and_stays_right_with_sites_in_float(target, name, tmp_path):
    build, feeds = MODELS[name]
    calibrated, feed = Calibrated(build(), feeds(16), tmp_path), feeds(1)[0]
    network, random, wanted = calibrated.network, np.random.default_rng(0), run(build(), feed)
    for recipe in target.capabilities.recipes(
        target.runtime.features - {"bf16"}
    ):  # under that option, no site can be f32
        whole = calibrated.plan(target, recipe)
        assert complete_plan(whole, network.layers()) == (whole, [])
        if not whole.integer_layers:
            continue
        stored = PlanFile.of(target.name, whole, calibrated.statistics, network.sha256).model_dump()
        for roles in stored["layers"].values():
            for role in roles:
                if random.random() < 0.3:
                    roles[role]["format"] = "f32"
        gates = stored["layers"].get("states_node")
        if gates and not recipe.expands_weights and gates["input"]["format"] == "f32" != gates["weight"]["format"]:
            with pytest.raises(narrowcast.InputError, match="The input of 'states_node' must be uint8"):
                Replay.read(PlanFile.parse(stored, Path("plan.json")), Path("plan.json"), Quantizer(network), target)
            gates["weight"]["format"] = "f32"
        edited = Replay.read(
            PlanFile.parse(stored, Path("plan.json")), Path("plan.json"), Quantizer(network), target
        ).plan
        runner = target.runtime.open(calibrated.build(target, edited), dict(edited.options), 1)
        assert error_energy(wanted, runner(feed)) < 0.01


def site(role, **changes):
    return lambda plan: plan["layers"]["h_node"][role].update(changes)


BAD_EDITS = {
    "unknown key 'layer'": lambda plan: plan.update(layer={}),
    "made for another model": lambda plan: plan.update(model_sha256=None),
    "A rewrite is 1": lambda plan: plan.update(rewrites=[1]),
    "has no 'form'": lambda plan: plan.pop("form"),
    "Upgrade narrowcast": lambda plan: plan.update(format=99),
    "Unknown target 'tpu'": lambda plan: plan.update(target="tpu"),
    "Unknown form 'int8'": lambda plan: plan.update(form="int8"),
    "but the form is float": lambda plan: plan.update(form="float"),
    "Unknown rewrite for ort-cpu 'magic'": lambda plan: plan["rewrites"].append("magic"),
    "The option 'a' is 1. Write a string": lambda plan: plan["options"].update(a=1),
    "'layers' is []": lambda plan: plan.update(layers=[]),
    "no layer 'h'": lambda plan: plan["layers"].update(h={"weight": "f32"}),
    "no role 'bias'. Choose from: input, weight": lambda plan: plan["layers"]["h_node"].update(bias="f32"),
    "The weight of 'h_node' has the unknown key 'fromat'": site("weight", fromat="f32"),
    "The weight of 'h_node': Unknown number format": site("weight", format="int9"),
    "cannot be int4. Choose from: f32, int8/channel, int8/channel/7bit": site("weight", format="int4"),
    "bf16 is an option of the runtime": site("weight", format="bf16"),
    "cannot take the method 'gptq'. Choose from: row_scale, smooth, centre, clip": site("input", methods=["gptq"]),
    "an exponent from 0 to 1": site("input", methods=["smooth"]),
    "as in clip=0.8:1": site("input", methods=["clip=nan:1"]),
    "'smooth=much' cannot be read": site("input", methods=["smooth=much"]),
    "the method centre twice": site("input", methods=["centre", "centre"]),
    "needs the statistics of 'x'": lambda plan: plan.pop("statistics"),
    "statistics of 'x' are damaged": lambda plan: plan["statistics"]["x"].update(low="k05VTVBZAQB2"),
    "their lengths differ": lambda plan: plan["statistics"]["x"].update(low=plan["statistics"]["r"]["low"]),
    "has 32 channels, and its statistics have 64": lambda plan: plan["statistics"].update(x=plan["statistics"]["r"]),
}
BAD_FLAGS = {
    "--recipe=dynamic": "follows the recipe qdq",
    "--method=gptq=off": "already holds its methods",
    "--calibration=mse": "already holds its methods",
    "--metric=mae": "Without data nothing is measured",
    "--portable": "relies on the CPU feature vnni",
}


def assert_refused(answer, cause):
    status, out, err = answer
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert [path.name for path in Path().iterdir()] == ["plan.json"]


@pytest.mark.parametrize("cause", BAD_EDITS)
def test_a_bad_edit_gets_one_message(cli, plan, cause):
    BAD_EDITS[cause](plan)
    write(plan)
    assert_refused(cli(*REPLAY, "--quiet"), cause)


@pytest.mark.parametrize("flag", BAD_FLAGS)
def test_a_flag_that_contradicts_the_plan_is_refused(cli, plan, flag):
    site("weight", format="int8/channel")(plan)
    write(plan)
    assert_refused(cli(*REPLAY, "--quiet", flag), BAD_FLAGS[flag])


def test_a_key_written_twice_is_refused(cli, plan):
    Path("plan.json").write_text(json.dumps(plan).replace('"y_node"', '"h_node"'))
    assert_refused(cli(*REPLAY), "'h_node' is there twice")


def test_a_plan_that_needs_vnni_is_measured_on_the_exact_kernel(plan, monkeypatch, opened):
    monkeypatch.setattr(ORT.runtime, "features", frozenset())
    site("weight", format="int8/channel")(plan)
    report = narrowcast.optimize(STORED / "source.onnx", [{"x": normal(8, 32)}], plan=write(plan)).report
    assert report["runtime_options"]["session.x64quantprecision"] == "1"
    assert opened[-2].options == report["runtime_options"]  # the last is for the layers' sensitivity
    assert report["cpu_features"] == ["vnni"]
    assert "slower path" in report["warnings"][0]


@pytest.mark.skipif(bool(TARGETS["openvino-cpu"].runtime.absence()), reason="OpenVINO has no wheel here")
def test_with_no_exact_kernel_such_a_plan_is_built_with_a_warning_and_never_measured(plan, monkeypatch):
    monkeypatch.setattr(TARGETS["openvino-cpu"].runtime, "features", frozenset())
    site("weight", format="int8/channel")(plan)
    write(plan | {"target": "openvino-cpu", "rewrites": [], "options": {}})
    report = narrowcast.optimize(STORED / "source.onnx", plan="plan.json").report
    assert report["runtime_options"] == {"INFERENCE_PRECISION_HINT": "f32"}
    assert "results on this machine are wrong" in report["warnings"][0]
    with pytest.raises(narrowcast.InputError, match="results would be wrong"):
        narrowcast.optimize(STORED / "source.onnx", [{"x": normal(8, 32)}], plan="plan.json", targets="openvino-cpu")
    with pytest.raises(narrowcast.InputError, match="not among the targets"):
        narrowcast.optimize(STORED / "source.onnx", plan="plan.json", targets="ort-cpu")

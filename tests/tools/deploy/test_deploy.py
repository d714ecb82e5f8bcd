"""What `compile` makes of a graph. The stages run in this process."""

import itertools
import json
import os
import shutil
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import narrowcast
from narrowcast import InputError
from narrowcast.errors import WorkerLost
from narrowcast.measure.cores import usable_cpus
from narrowcast.models.artifact import open_artifact
from narrowcast.quantization.passes import Pass
from narrowcast.runtimes.registry import TARGETS
from narrowcast.tools.deploy.deployment import read_deployment, write_deployment
from narrowcast.tools.deploy.devices import Device

from deploying import assert_equal, assert_runs_as, compiled, hurry, stages_of
from graphs import (
    convnet,
    dense,
    encoder,
    encoder_feeds,
    error_energy,
    mlp,
    mlp_feeds,
    normal,
    ops,
    parse,
    run,
    saved,
)
from places import SAMPLES

STORED = SAMPLES / "deploy-format-1"


@pytest.fixture(autouse=True)
def opened(monkeypatch):
    return hurry(monkeypatch)


def tokens(rows, length=9):
    mask = np.arange(length) < np.random.default_rng(rows).integers(2, length + 1, (rows, 1))
    return {"input_ids": np.arange(rows * length).reshape(rows, -1) % 97, "attention_mask": mask.astype(np.int64)}


def chain(*widths):
    names = ["x", *(f"h{number}" for number in range(len(widths) - 2)), "y"]
    text = " ".join(f"{names[n + 1]} = MatMul({names[n]}, w{n})" for n in range(len(widths) - 1))
    weights = {f"w{n}": dense(widths[n], widths[n + 1], n) for n in range(len(widths) - 1)}
    return parse(f"g (float[n, {widths[0]}] x) => (float[n, {widths[-1]}] y) {{ {text} }}", **weights)


@pytest.mark.parametrize(
    "strategy", ["num_devices = 3", "num_devices = 2\nreplicas = 2\npipelining = true\nmicro_batch_size = 3"]
)
def test_every_strategy_gives_the_outputs_of_a_plain_run(strategy, target, tmp_path):
    folder, _ = compiled(tmp_path, encoder(), strategy, target=target.name, input_dims={"input_ids": [1, 8]})
    assert_runs_as(encoder(), folder, tokens(1), tokens(7, 5), tokens(12, 14))
    folder, _ = compiled(tmp_path, convnet(), strategy, target=target.name, input_dims={"image": [1, 3, 8, 8]})
    assert_runs_as(convnet(), folder, {"image": normal(4, 3, 12, 16)})


def test_skips_shared_weights_late_inputs_and_the_order_of_outputs(target, tmp_path):
    model = parse(
        """g (float[n, 8] x, float gain, float[n, 8] late, float[n] unused)
            => (float[n, 8] y, float[n, 8] a, int64[n] best, float[8, n] turned) {
            a = MatMul(x, w)  b = MatMul(a, v)  c = MatMul(b, w)  d = MatMul(c, w)
            skipped = Add(d, a)  scaled = Mul(late, gain)  y = Add(skipped, scaled)
            best = ArgMax<axis = 1, keepdims = 0>(b)  turned = Transpose(c) }""",
        w=dense(8, 8, 0),
        v=dense(8, 8, 1),
    )
    folder, _ = compiled(
        tmp_path, model, "num_devices = 4\nmicro_batch_size = 2\npipelining = true", target=target.name
    )
    feeds = {"x": normal(5, 8), "gain": np.array(3, np.float32), "late": normal(5, 8, seed=1), "unused": normal(5)}
    assert_runs_as(model, folder, feeds)
    assert [[spec.name for spec in side] for side in open_artifact(folder).signature()] == [
        list(feeds),
        ["y", "a", "best", "turned"],
    ]
    stages = json.loads((folder / "deployment.json").read_text())["stages"]
    assert [set(stage["inputs"]) for stage in stages] == [{"x"}, {"a"}, {"b"}, {"a", "c", "late", "gain"}]
    assert [set(stage["releases"]) for stage in stages] == [{"x"}, set(), {"b"}, {"c", "late", "gain"}]


def test_control_flow_sequences_and_graphs_without_weights(tmp_path):
    model = parse(
        """g (float[n, 4] x, bool flag) => (float[n, 4] y, float[n, 4] x, float[2] kept) {
            a = Sin(x)  parts = SequenceConstruct(a, x)  b = SequenceAt(parts, zero)  c = Cos(b)
            y = If(flag) <then_branch = t () => (float[n, 4] p) { p = Add(a, c) },
                          else_branch = e () => (float[n, 4] q) { q = Sub(c, x) }> }""",
        zero=0,
        kept=[1.0, 2.0],
    )
    folder, _ = compiled(tmp_path, model, "num_devices = 3")
    assert_runs_as(model, folder, *({"x": normal(3, 4), "flag": np.array(flag)} for flag in (True, False)))
    with pytest.raises(InputError, match="num_devices is 8, but the model can be cut into at most 3"):
        compiled(tmp_path, model, "num_devices = 8")


@pytest.mark.parametrize(
    ("costs", "widths", "cut"),
    [
        ([9, 3, 3, 3], [8] * 5, 1),
        ([3, 3, 3, 9], [8] * 5, 3),
        ([50, 0.1, 0.1, 50], [8, 64, 64, 4, 8], 3),  # a tie, which the narrowest tensor wins
        ([50, 0.1, 0.1, 50], [8, 4, 64, 64, 8], 1),
    ],
)
def test_the_cut_follows_the_measured_cost_and_then_the_bytes(costs, widths, cut, tmp_path, monkeypatch):
    monkeypatch.setattr("narrowcast.tools.deploy.sharding.Sharding._time_blocks", lambda *_: costs)
    monkeypatch.setattr("narrowcast.tools.deploy.partition.Costs.correct", lambda costs, *_: costs)
    _, report = compiled(tmp_path, chain(*widths), "num_devices = 2\nmicro_batch_size = 2")
    first, second = report["stages"]
    assert (first["ops"], second["ops"]) == ({"MatMul": cut}, {"MatMul": 4 - cut})
    assert first["sent_bytes"] == second["received_bytes"] == 2 * 4 * widths[cut]
    assert first["weight_bytes"] == 4 * sum(np.multiply(widths[:cut], widths[1 : cut + 1]))


def test_memory_moves_the_cut_or_refuses(tmp_path):
    model = chain(256, 256, 256, 4, 4, 4)  # two weights of 256 KiB, and three small ones
    _, report = compiled(tmp_path, model, "num_devices = 2\ndevice_memory = '1 MiB'\navailable_memory_proportion = 0.3")
    assert [stage["ops"]["MatMul"] for stage in report["stages"]] == [1, 4]
    assert report["stages"][0]["working_bytes"] >= 2 * 1024
    with pytest.raises(InputError, match=r"allows 307,200\. num_devices = 2 would fit"):
        compiled(tmp_path, model, "device_memory = '300 KiB'")
    with pytest.raises(InputError, match="No number of stages would fit"):
        compiled(tmp_path, model, "num_devices = 2\ndevice_memory = '300 KiB'\nmicro_batch_size = 64")


@pytest.mark.parametrize(
    ("batch", "body"),
    [
        ("n", "m = ReduceMean(x, zero)  y = Sub(x, m)"),
        ("n", "y = Softmax<axis = 0>(x)"),
        ("n", "t = Transpose(x)  s = MatMul(x, t)  y = MatMul(s, x)"),
        ("n", "s = Shape<end = 1>(x)  f = Cast<to = 1>(s)  y = Div(x, f)"),
        ("n", "y = Slice(x, minus, least, zero, minus)"),
        ("n", "t = Transpose(x)  y = MatMul(x, t)"),
        ("n", "y = Concat<axis = 0>(x, x)"),
        ("n", "s = Sign(x)  a = Abs(s)  m = ReduceMax(a)  y = Mul(x, m)"),  # no sample shows it
        ("2", "y = CumSum(x, axis)"),
        ("2", "y = Add(x, by_row)"),
    ],
)
def test_a_model_that_mixes_rows_is_refused_only_if_it_would_be_split(batch, body, tmp_path):
    constants = {"zero": [0], "axis": 0, "minus": [-1], "least": [-(2**62)], "by_row": normal(2, 4)}
    model = parse(f"g (float[{batch}, 4] x) => (float[a, b] y) {{ {body} }}", **constants)
    with pytest.raises(InputError, match="mixes rows"):
        compiled(tmp_path, model, "micro_batch_size = 2")
    assert_runs_as(model, compiled(tmp_path, model, "replicas = 2")[0], {"x": normal(2, 4)})


def test_a_fixed_batch_comes_to_take_any_and_a_state_keeps_its_axis(tmp_path):
    fixed = parse("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=dense(4, 4, 0))
    with narrowcast.load(compiled(tmp_path, fixed, "micro_batch_size = 2")[0]) as runner:
        assert_equal(runner({"x": normal(5, 4)}), [normal(5, 4) @ dense(4, 4, 0)])
    with pytest.raises(InputError, match="is 3, but the batch of 'x' is fixed at 2"):
        compiled(tmp_path, fixed, "micro_batch_size = 3")
    state = parse("g (float[3, batch, 4] h, float[batch, 4] x) => (float[3, batch, 4] y) { y = Add(h, x) }")
    unnamed = parse("g (float[3, ?, 4] h, float[?, 4] x) => (float[3, ?, 4] y) { y = Add(h, x) }")
    assert_runs_as(
        state, compiled(tmp_path, unnamed, "micro_batch_size = 2")[0], {"h": normal(3, 5, 4), "x": normal(5, 4)}
    )
    folder, _ = compiled(tmp_path, state, "micro_batch_size = 2")
    assert_runs_as(state, folder, {"h": normal(3, 5, 4), "x": normal(5, 4)})
    with narrowcast.load(folder) as runner:
        for feeds, message in (
            ({"h": normal(3, 5, 4), "x": normal(4, 4)}, "same number of rows"),
            ({"h": normal(3, 0, 4), "x": normal(0, 4)}, "at least one"),
            ({"x": normal(4, 4)}, "lacks the model's input h"),
            ({"h": normal(3, 1, 4), "x": normal(1, 4), "z": normal(1)}, "'z', which is no input"),
        ):
            with pytest.raises(InputError, match=message):
                runner(feeds)


def test_training_ops_are_dropped(tmp_path):
    model = parse(
        """g (float[n, 4] x, float rate) => (float[4] stepped, float[n, 4] y) {
            dropped = Dropout(x, half, training)
            y, mean, variance = BatchNormalization<training_mode = 1>(dropped, one, none, one, four)
            stepped, h = ai.onnx.preview.training.Adagrad(rate, step, one, mean, none)  dead = Exp(x) }""",
        half=0.5,
        training=True,
        step=0,
        one=np.ones(4),
        none=np.zeros(4),
        four=np.full(4, 4.0),
    )
    model.opset_import.add(domain="ai.onnx.preview.training", version=1)
    folder, report = compiled(tmp_path, model, "micro_batch_size = 2")
    with narrowcast.load(folder) as runner:
        assert_equal(runner({"x": normal(3, 4)}), [(normal(3, 4) - 1) / 2])
    assert ["Dropout" in report["warnings"][0], "'rate', 'stepped'" in report["warnings"][2]] == [True, True]


def test_patterns_are_switched(tmp_path):
    def made(patterns):
        folder, _ = compiled(tmp_path, encoder(), f"patterns = {{{patterns}}}")
        assert_runs_as(encoder(), folder, tokens(2))
        found = ops(stages_of(folder)[0])
        return found["Gelu"], found["MultiHeadAttention"], found["MatMul"]

    assert made("") == (1, 1, 6)
    assert made("fuse_gelu = false, fuse_attention = false") == (0, 0, 8)


def test_a_rewrite_that_changes_the_outputs_is_caught(tmp_path, monkeypatch):
    def fuse_attention(model):
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"

    monkeypatch.setattr("narrowcast.runtimes.ort.passes.CPU_PASSES", [Pass("fuse_attention", fuse_attention)])
    with pytest.raises(InputError, match="The stages do not give the model's 'y'"):
        compiled(tmp_path, mlp())
    assert {file.suffix for file in tmp_path.iterdir()} == {".toml", ".onnx"}


def test_custom_ops_are_mapped_to_a_library(tmp_path):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    model = parse(
        "g (float[n, 8] x) => (float[n, 8] y) { p = MatMul(x, w)  minus, plus = mine.Signs(p)  y = MatMul(plus, w) }",
        w=dense(8, 8, 0),
    )
    model.opset_import.add(domain="mine", version=3)
    mapping = "num_devices = 2\nmicro_batch_size = 2\ncustom_ops = [['Signs', 'NegPos', 'ai.onnx.contrib', 1]]"
    with pytest.raises(InputError, match="op_library"):
        compiled(tmp_path, model, mapping)
    folder, _ = compiled(tmp_path, model, f"{mapping}\nop_library = {json.dumps(library)}")
    with pytest.raises(InputError, match=Path(library).name):
        narrowcast.load(folder)
    with narrowcast.load(folder, op_libraries=library) as runner:
        assert_equal(runner({"x": normal(3, 8)}), [np.maximum(normal(3, 8) @ dense(8, 8, 0), 0) @ dense(8, 8, 0)])


def products(launch, feeds):
    runs = launch.target.runtime.profile(launch.file, launch.options, 1, feeds)
    return Counter((run.op, run.integer) for run in runs if run.multiplies)


@pytest.mark.parametrize("precision", ["int8", "f16", "int4/g32"])
def test_a_precision_is_what_convert_makes_with_the_same_kernels(precision, target, tmp_path, monkeypatch):
    model, feeds = (convnet(), {"image": normal(8, 3, 8, 8)}) if precision == "int8" else (mlp(), {"x": normal(8, 64)})
    np.savez(data := tmp_path / "data.npz", **feeds)
    strategy = f"num_devices = 3\nprecision = '{precision}'"
    folder, _ = compiled(tmp_path, model, strategy, target=target.name, data=str(data))
    narrowcast.convert(model, precision, whole := tmp_path / "whole.onnx", data, target.name)
    launch = open_artifact(folder).launch(1)
    uncut = type(launch)(target, whole, launch.options, 1)
    with launch.open() as runner:
        assert error_energy(uncut.open()(feeds), runner(feeds)) < (1e-6 if precision == "f16" else 1e-10)
        assert 1e-10 < error_energy(run(model, feeds), runner(feeds)) < 0.05
    assert products(launch, feeds) == products(uncut, feeds)


@pytest.mark.skipif(bool(TARGETS["openvino-cpu"].runtime.absence()), reason="needs OpenVINO")
def test_a_stage_that_quantizes_nothing_keeps_its_integer_kernel(tmp_path, monkeypatch):
    target, feeds = TARGETS["openvino-cpu"], {"image": normal(8, 3, 8, 8)}
    np.savez(data := tmp_path / "data.npz", **feeds)
    narrowcast.convert(convnet(), "int8", whole := tmp_path / "whole.onnx", data, target.name)
    folder, _ = compiled(tmp_path, whole, "num_devices = 5", target=target.name, data=str(data))  # at every cut

    def multiplied_types(model):
        nodes = model.get_runtime_model().get_ordered_ops()
        kernels = [node for node in nodes if node.get_rt_info()["layerType"].astype(str) == "FullyConnected"]
        return [node.get_input_element_type(0).get_type_name() for node in kernels]

    uncut = target.runtime.open(whole, {}, 1)
    with narrowcast.load(folder) as runner:
        assert multiplied_types(runner.model[-1]) == multiplied_types(uncut.model) == ["u8"]
        assert error_energy(uncut(feeds), runner(feeds)) < 1e-10


@pytest.mark.parametrize(
    ("name", "recipe"), [("ort-cpu", "qoperator"), ("ort-cpu", "dynamic"), ("openvino-cpu", "qdq")]
)
def test_a_result_of_optimize_keeps_its_numbers_and_its_kernels(name, recipe, stopwatch, tmp_path):
    if TARGETS[name].runtime.absence():
        pytest.skip(f"{name} is not here")
    # Portable, so without bf16, in which a cut changes the numbers. test_deploy_verdict.py has that case.
    result = narrowcast.optimize(
        encoder(), encoder_feeds(12), budget="50%", targets=name, recipes=[recipe], portable=True
    )
    result.save(source := tmp_path / "result")
    folder, report = compiled(tmp_path, source, "num_devices = 4", input_dims={"input_ids": [1, 8]})
    whole, cut, feeds = open_artifact(source).launch(1), open_artifact(folder).launch(1), tokens(3)
    with cut.open() as runner:
        assert_equal(runner(feeds), whole.open()(feeds))
    assert products(cut, feeds) == products(whole, feeds)
    assert any(integer for _, integer in products(cut, feeds))
    assert report["result_verdict"]["status"] == "unchanged"
    assert all(report[key] == result.report[key] for key in ("target", "runtime_options", "cpu_features"))
    with pytest.raises(InputError, match="chose the precision"):
        compiled(tmp_path, source, "precision = 'f16'")


def test_gpus_get_their_numbers_and_half_partials(opened, tmp_path, monkeypatch):
    """The provider is a mock: this shows what the runtime is asked for, and no more."""
    asked = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers, **rest):
            super().__init__(path, options, providers=providers[-1:], **rest)
            asked.append(providers[0])
            self.get_providers = lambda: [entry if isinstance(entry, str) else entry[0] for entry in providers]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr("narrowcast.runtimes.device.DeviceRuntime.absence", lambda _: None)
    monkeypatch.setenv("ORT_CUDA_GEMM_OPTIONS", "0")
    strategy = "devices = [5, 2]\nnum_devices = 2\nprecision = 'f16'\nhalf_partials = true\ncores_per_device = 2"
    folder, report = compiled(tmp_path, mlp(), strategy, target="ort-cuda")
    asked.clear()
    with narrowcast.load(folder) as runner:
        assert error_energy(run(mlp(), mlp_feeds(1)[0]), runner(mlp_feeds(1)[0])) < 1e-4
    assert sorted(options["device_id"] for _, options in asked[:2]) == ["2", "5"]
    assert os.environ["ORT_CUDA_GEMM_OPTIONS"] == "1"
    assert [word in " ".join(report["warnings"]) for word in ("cores_per", "not run on", "half_")] == [
        True,
        True,
        False,
    ]


def test_the_cache_is_filled_by_the_strategy_or_by_the_environment(tmp_path, monkeypatch):
    def entries(name):
        return len(list((tmp_path / name).glob("*/*.engine")))

    monkeypatch.setenv("NARROWCAST_CACHE_PATH", str(tmp_path / "shared"))
    for strategy in ("num_devices = 2\ncache_dir = 'own'", "num_devices = 3"):
        assert_runs_as(mlp(), compiled(tmp_path, mlp(), strategy)[0], *mlp_feeds(1))
    assert (entries("own"), entries("shared")) == (2, 3)


def test_explain_predicts_for_more_devices_than_are_here(cli, tmp_path):
    saved(chain(8, 8, 8, 8), tmp_path / "model.onnx")
    replicas = len(usable_cpus())
    Path("s.toml").write_text(f"num_devices = 2\nreplicas = {replicas}\npipelining = true\nmicro_batch_size = 4")
    command = ("compile", "model.onnx", "--strategy", "s.toml")
    status, _, err = cli(*command, "-o", "out")
    assert (status, f"needs {2 * replicas} devices" in err, Path("out").exists()) == (2, True, False)
    status, out, _ = cli(*command, "--explain", "--trace")
    assert (status, "A prediction, not a measurement" in out, "more than are here" in out) == (0, True, True)
    passes = "extract_forward check_rows fuse_gelu shard plan_buffers build_engines wrap_runner"
    assert (places := list(map(out.index, passes.split()))) == sorted(places)
    report = json.loads(cli(*command, "--explain", "--json", "-o", "out")[1])
    slowest = max(stage["milliseconds"] for stage in report["stages"])
    assert report["prediction"]["samples_per_second"] == pytest.approx(replicas * 4000 / slowest)
    assert report["prediction"]["by_devices"][-1]["as_stages"] is None
    assert not report["prediction"]["rehearsed"]
    with pytest.raises(InputError, match=f"needs {2 * replicas} devices"):
        narrowcast.load("out")


def test_explain_predicts_from_a_rehearsal_where_the_devices_are_here(tmp_path, monkeypatch):
    # By this clock every wait takes 1 ms, so four replicas together are no quicker than one.
    clock = SimpleNamespace(perf_counter=partial(next, itertools.count(0, 0.001)))
    monkeypatch.setattr("narrowcast.runtimes.runner.time", clock)
    strategy = "replicas = 4\nmicro_batch_size = 3"
    alone, rehearsed = (compiled(tmp_path, mlp(), strategy, explain=on)[1]["prediction"] for on in (False, True))
    assert (alone["samples_per_second"], alone["rehearsed"]) == (pytest.approx(12000), False)
    assert (rehearsed["samples_per_second"], rehearsed["rehearsed"]) == (pytest.approx(3000), True)
    by_replicas = {row["devices"]: row["as_replicas"] for row in rehearsed["by_devices"]}
    assert [by_replicas[count] for count in (2, 4, 8)] == pytest.approx([3000, 3000, 6000])


def test_a_rehearsal_that_fails_costs_only_itself(tmp_path, monkeypatch):
    def no_room(*place):
        raise WorkerLost("no memory")

    with monkeypatch.context() as patch:
        patch.setattr("narrowcast.tools.deploy.devices.LocalSite.open", no_room)
        folder, report = compiled(tmp_path, mlp(), "replicas = 2", explain=True)
    assert report["warnings"][-1] == "The whole deployment could not be run here: no memory"
    assert not report["prediction"]["rehearsed"]
    assert_runs_as(mlp(), folder, *mlp_feeds(1))


def test_a_folder_replaces_only_an_earlier_deployment(cli, tmp_path):
    saved(mlp(), tmp_path / "model.onnx")

    def compile_to(folder, stages=1, model="model.onnx"):
        Path("s.toml").write_text(f"devices = 3\nnum_devices = {stages}")
        return cli("compile", model, "--strategy", "s.toml", "-o", folder)

    assert compile_to("out", 3)[0] == 0
    Path("out/mine.txt").write_text("mine")
    assert compile_to("out")[0] == 0
    assert {file.name for file in Path("out").iterdir()} == {
        "deployment.json",
        "mine.txt",
        "report.json",
        "stage-1.onnx",
    }
    assert "would overwrite the input" in compile_to("out", model="out/stage-1.onnx")[2]
    assert "compiled already" in compile_to("other", model="out")[2]
    assert "did not write it" in compile_to(shutil.copytree(STORED.with_name("format-1") / "result", "result"))[2]
    assert "holds a compiled model" in cli("optimize", "model.onnx", "--data", "random", "-o", "out")[2]
    assert "not a folder" in compile_to("model.onnx")[2]


def test_an_interrupted_replacement_leaves_the_old_deployment(tmp_path, monkeypatch):
    folder, _ = compiled(tmp_path, mlp(), "num_devices = 2")
    before, rename = {file.name: file.read_bytes() for file in folder.iterdir()}, Path.rename
    deployment = read_deployment(folder / "deployment.json")
    for stop in range(10):  # three files are staged, four go, and three come

        def interrupted(source, destination, turns=itertools.count(-stop)):  # noqa: B008
            rename(source, destination)
            if not next(turns):
                raise KeyboardInterrupt

        (built := tmp_path / f"built{stop}").mkdir()
        (built / "stage-1.onnx").write_text("new")
        monkeypatch.setattr(Path, "rename", interrupted)
        with pytest.raises(KeyboardInterrupt):
            write_deployment(folder, built, deployment, deployment, {})
        assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


def test_the_stored_sample_opens_and_a_damaged_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("narrowcast.tools.deploy.artifact.devices_here", lambda *_: [Device()] * 2)
    folder, x = shutil.copytree(STORED / "compiled", tmp_path / "copy"), normal(5, 4)
    assert_runs_as(STORED / "source.onnx", folder, {"x": x})
    assert_runs_as(
        STORED / "source.onnx",
        compiled(tmp_path, STORED / "source.onnx", (STORED / "strategy.toml").read_text())[0],
        {"x": x},
    )
    text = (folder / "deployment.json").read_text()
    for old, new, message in (
        ('"format": 1', '"format": 2', "Upgrade narrowcast"),
        ("stage-2", "../stage-2", "damaged"),
        ("stage-2", "stage-3", "stage-3.onnx is missing"),
        ('"name": "y"', '"name": "z"', "no stage gives the output 'z'"),
        ("float32", "float33", "is no type"),
    ):
        (folder / "deployment.json").write_text(text.replace(old, new))
        with pytest.raises(InputError, match=message):
            narrowcast.load(folder)

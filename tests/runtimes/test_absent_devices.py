"""Devices that are absent, that a runtime only pretends to have, and that a mock provides."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import narrowcast
from narrowcast import InputError
from narrowcast.runtimes.devices import OPENVINO_DEVICES, ORT_DEVICES
from narrowcast.runtimes.probe import start_failure
from narrowcast.runtimes.registry import TARGETS, find_targets

from faulty import unprobed
from graphs import convnet, error_energy, mlp, mlp_feeds, normal, run, saved
from in_process import run_workers_here

needs_openvino = pytest.mark.skipif(
    bool(TARGETS["openvino-cpu"].runtime.absence()), reason="OpenVINO has no wheel here"
)
CPU = "CPUExecutionProvider"


@pytest.fixture(autouse=True)
def no_devices(monkeypatch):
    """Whatever this machine has."""
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    for row in (*ORT_DEVICES, *OPENVINO_DEVICES):
        monkeypatch.setitem(TARGETS, row.name, fresh := unprobed(TARGETS[row.name]))
        fresh.runtime._core = SimpleNamespace(available_devices=["CPU"])


@pytest.fixture
def sessions(monkeypatch, stopwatch):
    """Every provider is here, and really the CPU's. Lists what each session was given."""
    asked = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers, **rest):
            super().__init__(path, options, providers=[CPU], **rest)
            asked.append(SimpleNamespace(options=options, providers=providers, outputs=len(self.get_outputs())))
            self.get_providers = lambda: [entry if isinstance(entry, str) else entry[0] for entry in providers]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    for row in ORT_DEVICES:
        TARGETS[row.name].runtime._absence = None
    run_workers_here(monkeypatch)
    return asked


@pytest.mark.parametrize("row", [*ORT_DEVICES, *OPENVINO_DEVICES], ids=lambda row: row.name)
def test_every_command_refuses_an_absent_device_and_says_what_to_install(row, cli, tmp_path):
    model = saved(mlp(), tmp_path / "model.onnx")
    for command in (
        ("optimize", model, "--data", "random", "-o", "out"),
        ("convert", model, "--dt", "f16", "-o", "half.onnx"),
        ("verify", model, model),
    ):
        status, _, error = cli(*command, "--target", row.name)
        assert status == 2
        assert f"{row.name} cannot run here" in error
        assert row.setup in " ".join(error.split())


def test_targets_lists_each_absence_with_its_fix(cli):
    listed, (_, text, _) = json.loads(cli("targets", "--json")[1])["targets"], cli("targets")
    assert set(listed) == set(TARGETS)
    for row in (*ORT_DEVICES, *OPENVINO_DEVICES):
        assert not listed[row.name]["available"]
        assert row.setup in listed[row.name]["reason"]
        assert f"{row.name} is unavailable: {listed[row.name]['reason']}." in text


def test_a_cross_build_does_not_load_or_replay_here(stopwatch, tmp_path):
    narrowcast.optimize(mlp(), mlp_feeds(12), targets="ort-dml", cross=True).save(tmp_path / "out")
    with pytest.raises(InputError, match=r"ort-dml cannot run here: .*no DmlExecutionProvider.*onnxruntime-directml"):
        narrowcast.load(tmp_path / "out")
    with pytest.raises(InputError, match=r"ort-dml cannot run here.*--cross"):
        narrowcast.optimize(mlp(), plan=tmp_path / "out")


def test_a_provider_that_is_listed_but_falls_back_is_absent(monkeypatch, tmp_path):
    (tmp_path / "onnxruntime.py").write_text(
        "class SessionOptions: pass\n"
        "class InferenceSession:\n"
        "    def __init__(self, *arguments, providers): pass\n"
        f"    def get_providers(self): return [{CPU!r}]\n"
        "    def run(self, names, feeds): return []\n"
    )
    monkeypatch.syspath_prepend(tmp_path)  # only the probe's new process imports it
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["MIGraphXExecutionProvider", CPU])
    with pytest.raises(InputError, match=r"could not start MIGraphXExecutionProvider, and fell back \(.*ROCm"):
        find_targets("ort-migraphx")


def test_a_session_that_falls_back_is_not_handed_out(monkeypatch, tmp_path):
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda path, *_, **__: real(path, providers=[CPU]))
    with pytest.raises(RuntimeError, match=f"could not start DmlExecutionProvider, and fell back to {CPU}"):
        TARGETS["ort-dml"].runtime.open(saved(mlp(), tmp_path / "model.onnx"), {}, 1)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("assert feeds['x'].shape == (1, 8)", None),
        (
            "raise SystemExit('error: libcublas.so.13: cannot open shared object file')",
            "the library libcublas.so.13 was not found",
        ),
        ("import os; os._exit(139)", "the runtime crashed as it started (exit status 139)"),
    ],
)
def test_the_probe_says_why_a_device_does_not_start(code, reason):
    assert start_failure(lambda path: [code]) == reason


def test_a_device_that_is_here_is_used_only_when_asked_for(sessions):
    assert {target.name for target in find_targets(None)} <= {"ort-cpu", "openvino-cpu"}
    with pytest.raises(InputError, match="Give it alone"):
        narrowcast.optimize(mlp(), mlp_feeds(6), targets=["ort-cpu", "ort-dml"])


def build_with_directml(monkeypatch, knows_npus):
    """As dml_provider_factory.cc has it: only some builds take the filter "npu"."""

    def start_failure(code_for):
        return "Invalid Filter provided" if "'npu'" in "".join(code_for("m.onnx")) and not knows_npus else None

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["DmlExecutionProvider", CPU])
    monkeypatch.setattr("narrowcast.runtimes.probe.start_failure", start_failure)


def test_a_stock_build_of_directml_takes_the_gpu(sessions, monkeypatch, tmp_path):
    build_with_directml(monkeypatch, knows_npus=False)
    target = TARGETS["ort-dml"]
    assert target.runtime._problem() is None
    assert {recipe.options for recipe in target.capabilities.recipes(target.runtime.features)} == {()}
    target.runtime.open(saved(mlp(), tmp_path / "model.onnx"), {}, 1)
    assert sessions[-1].providers == ["DmlExecutionProvider", CPU]


def test_tensorrt_is_told_of_f16_only_beside_int8():
    """With neither flag its network is strongly typed, and follows the file."""
    flags = {
        (recipe.family, str(recipe.floats)): {key.rpartition(".")[2] for key, _ in recipe.options if "trt_" in key}
        for recipe in TARGETS["ort-tensorrt"].capabilities.recipes(frozenset())
    }
    assert flags == {
        ("qdq", "f16"): {"trt_int8_enable", "trt_fp16_enable"},
        ("qdq", "f32"): {"trt_int8_enable"},
        ("f16", "f16"): set(),
        ("f32", "f32"): set(),
    }


def test_an_npu_is_calibrated_on_the_cpu_then_timed_and_loaded_on_the_npu(sessions, monkeypatch, tmp_path):
    build_with_directml(monkeypatch, knows_npus=True)
    result = narrowcast.optimize(mlp(), mlp_feeds(40), targets="ort-dml", recipes="qdq", budget="5%", threads=1)
    result.save(tmp_path / "out")
    npu = [("DmlExecutionProvider", {"device_filter": "npu"}), CPU]
    assert [observed.providers for observed in sessions if observed.outputs > 2] == [[CPU]]
    assert result.report["speedup"]["value"] > 1
    assert (result.report["cross"], result.report["cpu_features"]) == (None, [])
    feed = mlp_feeds(1, seed=1)[0]
    names = {"feeds": feed}
    loaded = narrowcast.load(tmp_path / "out")(feed)
    code = TARGETS["ort-dml"].runtime.plain_code(str(tmp_path / "out/model.onnx"), result.report["runtime_options"], 1)
    exec("\n".join(code), names)
    np.testing.assert_array_equal(names["outputs"], loaded)
    assert [(each.options.enable_mem_pattern, each.providers) for each in sessions[-2:]] == [(False, npu)] * 2


def test_convert_and_verify_follow_the_row(sessions, tmp_path):
    feeds, file = [{"image": normal(1, 3, 12, 16, seed=seed)} for seed in range(40)], tmp_path / "out.onnx"
    for name, codes, batch in (("ort-dml", {"uint8", "int8", "int32"}, 1), ("ort-tensorrt", {"int8"}, 0)):
        report = narrowcast.convert(convnet(), "int8", file, feeds, name)
        graph = onnx.load(file).graph
        held = {onnx.numpy_helper.to_array(tensor).dtype.name for tensor in graph.initializer}
        assert held - {"float32", "int64"} == codes
        assert graph.input[0].type.tensor_type.shape.dim[0].dim_value == batch
        assert error_energy(run(convnet(), feeds[0]), run(file, feeds[0])) < 3e-3
    assert report["runtimes"][name]["runtime_options"]["ep.tensorrtexecutionprovider.trt_int8_enable"] == "True"
    narrowcast.verify(convnet(), file, feeds[:2], other_target=name)
    assert sessions[-1].providers[0] == ("TensorrtExecutionProvider", {"trt_int8_enable": "True"})
    for name, dt in (("ort-tensorrt", "uint8"), ("ort-cuda", "bf16"), ("ort-dml", "f16"), ("ort-dml", "int4/g32")):
        with pytest.raises(InputError, match=f"{name} (takes|does not take)"):
            narrowcast.convert(convnet(), dt, file, feeds, name)


@needs_openvino
def test_openvino_is_given_the_device_and_no_threads(tmp_path):
    gpu, asked = TARGETS["openvino-gpu"], []

    core = TARGETS["openvino-cpu"].runtime._core

    def compile_model(model, device, config):
        asked.append((device, config))
        return core.compile_model(model, "CPU")

    gpu.runtime._core = SimpleNamespace(
        available_devices=["CPU", "GPU.0", "GPU.1"],
        read_model=core.read_model,
        compile_model=compile_model,
        add_extension=None,
    )
    assert gpu.runtime.absence() is None
    gpu.runtime.open(saved(mlp(), tmp_path / "model.onnx"), {"INFERENCE_PRECISION_HINT": "f16"}, 2)
    assert asked == [("GPU", {"INFERENCE_PRECISION_HINT": "f16"})]
    assert "model = core.compile_model('m.onnx', 'GPU', config)" in gpu.runtime.plain_code("m.onnx", {}, 2)

"""Saving a result, and opening it on another CPU or in a later release."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.runtimes.registry import TARGETS
from narrowcast.store.folder import read_stored
from narrowcast.store.plan_file import PlanFile

from graphs import encoder, encoder_feeds, error_energy, mlp, mlp_feeds, run, saved
from places import SAMPLES

STORED = SAMPLES


@pytest.fixture
def result(stopwatch, tmp_path):
    source = saved(mlp(), tmp_path / "model.onnx")
    return narrowcast.optimize(source, mlp_feeds(60), targets="ort-cpu", recipes="qdq", threads=1)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "format-1/result", tmp_path / "result")


def edit_report(folder, **changes):
    report = json.loads((folder / "report.json").read_text())
    (folder / "report.json").write_text(json.dumps(report | changes))


def rebuild(source, folder, scratch):
    stored = read_stored(PlanFile, folder / "plan.json")
    assert stored.plan.integer_layers
    passes = TARGETS[stored.target].capabilities.passes()
    return OnnxNetwork(source, scratch).build(CalibratedPlan(stored.plan, stored.statistics), passes)


def test_a_format_1_folder_opens_and_its_plan_rebuilds_it(tmp_path):
    sample, arrays = STORED / "format-1", np.load(STORED / "format-1/arrays.npz")
    feed = {"x": arrays["x"]}
    np.testing.assert_allclose(narrowcast.load(sample / "result")(feed)[0], arrays["y"], atol=1e-5)
    rebuilt = rebuild(sample / "source.onnx", sample / "result", tmp_path)
    assert error_energy([arrays["y"]], run(rebuilt, feed)) < 1e-5


def test_the_plan_and_its_statistics_determine_the_file(stopwatch, tmp_path):
    source = saved(encoder(), tmp_path / "source.onnx")
    narrowcast.optimize(source, encoder_feeds(30), targets="ort-cpu", recipes="qoperator").save(tmp_path / "out")
    rebuilt = rebuild(source, tmp_path / "out", tmp_path)
    assert rebuilt.read_bytes() == (tmp_path / "out/model.onnx").read_bytes()


@pytest.mark.parametrize("portable", [False, True])
def test_no_default_file_needs_vnni_even_where_it_was_built_with_it(stopwatch, target, portable, tmp_path, monkeypatch):
    monkeypatch.setattr(target.runtime, "features", target.runtime.features | {"vnni"})
    result = narrowcast.optimize(mlp(), mlp_feeds(60), targets=target.name, recipes="qdq", portable=portable)
    result.save(tmp_path)
    tensors = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "model.onnx").graph.initializer)
    matrices = [array.astype(int) for array in tensors if array.dtype == np.int8 and array.ndim == 2]
    assert max(np.abs(matrix).max() for matrix in matrices) == (63 if portable else 127)
    assert max(np.abs(matrix[::2] + matrix[1::2]).max() for matrix in matrices) <= 128
    assert set(result.report["cpu_features"]) - {"bf16"} == (set() if portable else {"int8_pairs"})
    assert not (portable and result.report["cpu_features"])


def test_a_cpu_that_pairs_other_weights_gets_seven_bits(stopwatch, target, monkeypatch):
    monkeypatch.setattr(target.runtime, "features", frozenset())
    assert narrowcast.optimize(mlp(), mlp_feeds(60), targets=target.name, recipes="qdq").report["cpu_features"] == []


@pytest.mark.parametrize("feature", ["vnni", "int8_pairs"])
def test_without_the_feature_onnx_runtime_takes_its_exact_kernel(folder, monkeypatch, feature):
    monkeypatch.setattr(TARGETS["ort-cpu"].runtime, "features", frozenset())
    edit_report(folder, cpu_features=[feature])
    with pytest.warns(UserWarning, match=f"relies on the CPU feature {feature}"):
        session = narrowcast.load(folder).model
    assert session.get_session_options().get_session_config_entry("session.x64quantprecision") == "1"


@pytest.mark.skipif(bool(TARGETS["openvino-cpu"].runtime.absence()), reason="OpenVINO has no wheel here")
def test_openvino_refuses_without_vnni_and_runs_f32_without_bf16(folder, monkeypatch):
    monkeypatch.setattr(TARGETS["openvino-cpu"].runtime, "features", frozenset())
    bf16 = {"INFERENCE_PRECISION_HINT": "bf16"}
    edit_report(folder, target="openvino-cpu", runtime_options=bf16, cpu_features=["bf16", "vnni"])
    with pytest.raises(narrowcast.InputError, match=r"vnni.*--portable"), pytest.warns(UserWarning, match="bf16"):
        narrowcast.load(folder)
    edit_report(folder, cpu_features=["bf16"])
    with pytest.warns(UserWarning, match="bf16"):
        assert narrowcast.load(folder).model.get_property("INFERENCE_PRECISION_HINT").get_type_name() == "f32"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_report(folder, format=99), "Upgrade narrowcast"),
        (lambda folder: edit_report(folder, target=None), "damaged"),
        (lambda folder: (folder / "report.json").write_text("{"), "Cannot read"),
        (lambda folder: (folder / "model.onnx").unlink(), "missing"),
        (lambda folder: (folder / "model.onnx").write_bytes(b"cut"), "cannot open"),
    ],
)
def test_a_damaged_folder_is_refused(folder, damage, cause):
    damage(folder)
    with pytest.raises(narrowcast.InputError, match=cause):
        narrowcast.load(folder)


def test_saving_replaces_an_earlier_result_and_nothing_else(result, folder, tmp_path):
    (folder / "notes.txt").write_text("mine")
    result.save(folder)
    assert json.loads((folder / "report.json").read_text()) == result.report
    assert (folder / "notes.txt").read_text() == "mine"
    with pytest.raises(narrowcast.InputError, match="overwrite the input model"):
        result.save(tmp_path)
    (folder / "report.json").unlink()
    with pytest.raises(narrowcast.InputError, match="not part of an earlier result"):
        result.save(folder)
    assert (tmp_path / "model.onnx").read_bytes() == mlp().SerializeToString()


def test_a_save_that_fails_leaves_things_as_they_were(result, folder, tmp_path, monkeypatch):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def disk_full(*arguments, **keywords):
        raise OSError("No space left on device")

    before = files()
    monkeypatch.setattr(Path, "write_bytes", disk_full)
    for destination in (folder, tmp_path / "new"):
        with pytest.raises(narrowcast.InputError, match="No space left"):
            result.save(destination)
    assert files() == before


def test_saving_never_overwrites_the_input_models_weights(stopwatch, folder):
    onnx.save(mlp(), folder / "float.onnx", save_as_external_data=True, location="model.onnx.data")
    weights = (folder / "model.onnx.data").read_bytes()
    result = narrowcast.optimize(folder / "float.onnx", mlp_feeds(9), targets="ort-cpu", recipes="f32")
    with pytest.raises(narrowcast.InputError, match="would overwrite the input model"):
        result.save(folder)
    assert (folder / "model.onnx.data").read_bytes() == weights

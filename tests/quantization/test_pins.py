"""--keep-f32 and --pin in a search."""

import json
from pathlib import Path

import numpy as np
import pytest

import narrowcast

from graphs import mlp, mlp_feeds, normal, saved

QUICK = {"targets": "ort-cpu", "recipes": "qdq", "threads": 1}
pytestmark = pytest.mark.usefixtures("stopwatch")


def weight_formats(folder):
    layers = json.loads(Path(folder, "plan.json").read_text())["layers"]
    return {name: sites["weight"]["format"].partition("/")[0] for name, sites in layers.items()}


def test_a_gemm_is_kept_by_its_own_name(cli, tmp_path):
    saved(mlp(), tmp_path / "model.onnx")
    np.savez("data.npz", x=normal(90, 64))
    command = ("optimize", "model.onnx", "--data", "data.npz", "--target", "ort-cpu", "--recipe", "qdq", "-o", "out")
    status, _, error = cli(*command, "--keep-f32", "y_nod")
    assert (status, Path("out").exists()) == (2, False)
    assert "matches no node or tensor" in error
    assert cli(*command, "--keep-f32", "y_node", "--pin", "sec*:int8")[0] == 0
    assert weight_formats("out") == {"first_node": "int8", "second_node": "int8", "y_node": "f32"}


def test_a_repair_never_raises_a_pinned_layer():
    result = narrowcast.optimize(mlp(), mlp_feeds(30), budget="0.000001%", pins={"*": "int8"}, **QUICK)
    trials = {(trial["integer_layers"], trial["status"]) for trial in result.report["trials"]}
    assert trials == {(0, "chosen"), (3, "over budget")}


def test_a_file_converted_on_random_data_says_so(tmp_path):
    account = narrowcast.convert(mlp(), "int8", tmp_path / "out.onnx", "random")
    assert any("good only for timing" in warning for warning in account["warnings"])

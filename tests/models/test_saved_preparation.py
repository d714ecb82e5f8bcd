"""A saved result prepares new data as its samples were prepared, wherever the folder is taken."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from graphs import parse, saved

PREPROCESSOR = {"image_processor_type": "ViTImageProcessor", "size": 4, "image_mean": [0.2] * 3, "image_std": [0.5] * 3}


@pytest.fixture
def optimize(cli, tmp_path, stopwatch):
    for folder in ("model", "images"):
        (tmp_path / folder).mkdir()
    saved(parse("g (float[n, 3, 4, 4] x) => (float[n, 3, 4, 4] y) { y = Neg(x) }"), tmp_path / "model/m.onnx")
    for name in "abc":
        Image.new("RGB", (4, 4), (255, 255, 255)).save(tmp_path / f"images/{name}.png")

    def call(*flags):
        assert cli("optimize", "model/m.onnx", "--data", "images", "--target", "ort-cpu", "-o", "out", *flags)[0] == 0
        shutil.rmtree(tmp_path / "model")

    return call


def white(cli, *flags, folder="out"):
    """What the model is given for a white pixel."""
    assert cli("run", folder, "--data", "images", "-o", "y.npz", *flags)[0] == 0
    return -np.load("y.npz")["y"].mean()


def test_the_options_are_kept_until_others_are_given(cli, optimize):
    optimize("--mean", "0.2", "--std", "0.5")
    assert white(cli) == pytest.approx(1.6)
    assert white(cli, "--std", "0.1") == pytest.approx(8)


def test_the_models_preprocessor_is_kept_and_passed_on_by_compile(cli, optimize, tmp_path):
    (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    optimize()
    assert white(cli) == pytest.approx(1.6)
    (tmp_path / "one.toml").write_text("replicas = 1")
    assert cli("compile", "out", "--strategy", "one.toml", "-o", "compiled")[0] == 0
    assert white(cli, folder="compiled") == pytest.approx(1.6)


def test_a_report_that_holds_only_its_arguments_gives_them(cli, optimize, tmp_path):
    optimize("--mean", "0.2", "--std", "0.5")
    report = json.loads((tmp_path / "out/report.json").read_text())
    del report["preparation"]
    (tmp_path / "out/report.json").write_text(json.dumps(report | {"format": 1}))
    assert white(cli) == pytest.approx(1.6)

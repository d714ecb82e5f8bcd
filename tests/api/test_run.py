"""What `narrowcast run` reads and writes."""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from narrowcast.measure.timing import Step

from places import SAMPLES

STORED = SAMPLES / "format-1"


@pytest.fixture
def result(tmp_path):
    return shutil.copytree(STORED / "result", tmp_path / "result")


@pytest.mark.parametrize(
    "output",
    [
        np.array([[0.25, 0.75]], ml_dtypes.bfloat16),
        np.array([[0.25, 0.75]], ml_dtypes.float8_e5m2),
        [{0: 0.25, 1: 0.75}],
    ],
)
def test_narrow_floats_and_lists_are_written_as_float32(cli, result, monkeypatch, output):
    monkeypatch.setattr("narrowcast.api.run.load", lambda *_, **__: Step(None, lambda: [output]))
    status, out, _ = cli("run", result, "--data", "random", "-o", "y.npz")
    assert (status, "means nothing" in out) == (0, True)
    (written,) = np.load("y.npz").values()
    np.testing.assert_array_equal(written, np.array([[0.25, 0.75]] * 24, np.float32), strict=True)


def test_outputs_are_kept_out_of_the_folder_of_samples(cli, result):
    Path("feeds").mkdir()
    Path("feeds/1.npz").write_text("mine")
    status, _, err = cli("run", result, "--data", "feeds", "-o", "feeds/1.npz")
    assert (status, "inside the data's folder" in err, Path("feeds/1.npz").read_text()) == (2, True, "mine")

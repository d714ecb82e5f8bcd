"""What pip is asked to install."""

import re
import runpy
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from narrowcast.runtimes.registry import TARGETS
from narrowcast.runtimes.runtime import OLDEST_VERSIONS

from building import ORT, Calibrated, recipe_of
from graphs import mlp, mlp_feeds

ROOT = Path(__file__).parents[1]
HOOK = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["metadata"]["hooks"]["custom"]


@pytest.mark.parametrize(
    ("installed", "wanted"),
    [
        ({}, ["onnxruntime", "onnxruntime-genai"]),
        (
            {"onnxruntime": "onnxruntime", "onnxruntime_genai": "onnxruntime_genai"},
            ["onnxruntime", "onnxruntime-genai"],
        ),
        ({"onnxruntime_gpu": "onnxruntime"}, ["onnxruntime-gpu"]),
        ({"onnxruntime": "onnxruntime", "onnxruntime-directml": "onnxruntime"}, ["onnxruntime-directml"]),
    ],
)
def test_another_build_of_onnx_runtime_is_kept(installed, wanted, monkeypatch, tmp_path):
    for name, module in installed.items():
        (record := tmp_path / f"{name.replace('-', '_')}-1.32.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\n")
        (record / "RECORD").write_text(f"{module}/__init__.py,,\n")
        (tmp_path / module).mkdir(exist_ok=True)
        (tmp_path / module / "__init__.py").touch()
    # Only pip's build environment has hatchling.
    monkeypatch.setitem(
        sys.modules, "hatchling.metadata.plugin.interface", SimpleNamespace(MetadataHookInterface=object)
    )
    chosen = runpy.run_path(str(ROOT / "hatch_build.py"))["choose_dependencies"](HOOK["dependencies"], [str(tmp_path)])
    assert re.findall(r"^(onnxruntime[\w-]*)>=", "\n".join(chosen), re.MULTILINE) == wanted
    assert {line for line in HOOK["dependencies"] if "onnxruntime" not in line} <= set(chosen)


def test_a_result_names_only_an_old_release_that_is_tested(tmp_path):
    floors = {line.partition(";")[0] for line in HOOK["dependencies"]}
    assert {f"onnxruntime>={OLDEST_VERSIONS['ort-cpu']}", f"openvino>={OLDEST_VERSIONS['openvino-cpu']}"} <= floors
    assert f"onnxruntime-web@{OLDEST_VERSIONS['ort-web']}" in (ROOT / "Makefile").read_text()
    calibrated = Calibrated(mlp(), mlp_feeds(4), tmp_path)
    int8, fp8 = (calibrated.plan(ORT, recipe_of(ORT, family)) for family in ("qdq", "fp8"))
    assert ORT.runtime.oldest_version(int8) == OLDEST_VERSIONS["ort-cpu"]
    assert ORT.runtime.oldest_version(fp8) is None
    assert TARGETS["ort-cuda"].runtime.oldest_version(int8) is None

"""Hashes of every file that the test graphs give, for every recipe. Run it before and after a change, and compare."""

# ruff: noqa: E501

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import narrowcast  # isort: skip
import numpy as np
import pytest
import test_control_flow as flow

from narrowcast.measure.timing import Timings

import graphs
import modules
from in_process import run_workers_here


def time_interleaved(openers, *_):
    times = {t: 10 * 0.9 ** len(t.plan.integer_layers) * 1.04**n for n, t in enumerate(openers)}
    return Timings({trial: np.full(8, time) for trial, time in times.items()}, {})


def digest(content):
    return hashlib.sha256(content).hexdigest()[:8]


def opened_file(launch):
    files.append(digest(launch.file.read_bytes()) if launch.file.suffix == ".onnx" else "")
    return launch.open()


def show(label, call):
    files.clear()
    try:
        found = call()
    except narrowcast.InputError:
        found = "refused"
    print(label, found, digest(repr(sorted(set(files))).encode()), flush=True)


def searched(model, feeds, **options):
    result = narrowcast.optimize(model, feeds, threads=1, **options)
    result.save(out := folder / "result")
    layers = json.loads((out / "plan.json").read_text())["layers"].items()
    plan = {n: {role: (c["format"], sorted(c["methods"])) for role, c in roles.items()} for n, roles in layers}
    trials = [
        (t["status"], t["integer_layers"], t["loss"] and round(t["loss"]["value"], 9)) for t in result.report["trials"]
    ]
    narrowcast.optimize(model, None if isinstance(model, Path) else feeds, plan=out, cross=options.get("cross", False))
    return len(trials), digest(repr(plan).encode()), digest(repr(trials).encode())


def converted(model, dt, feeds, **options):
    ops = narrowcast.convert(model, dt, folder / "out.onnx", feeds, **options)["ops"]
    return digest((folder / "out.onnx").read_bytes()), digest(repr([op["format"] for op in ops.values()]).encode())


patch, files, folder = pytest.MonkeyPatch(), [], Path(tempfile.mkdtemp())
run_workers_here(patch, opened_file)
patch.setattr("narrowcast.search.testbed.time_interleaved", time_interleaved)
patch.setattr("narrowcast.search.candidates._pace", lambda *_: 0.001)
patch.setattr("narrowcast.runtimes.runner._MOST_IDLE_WAITS", 0)
heavy = [{"x": np.exp(feed["x"])} for feed in graphs.mlp_feeds(30)]
CASES = {
    "mlp": (graphs.mlp(), heavy),
    "convnet": (graphs.convnet(), graphs.convnet_feeds(12)),
    "encoder": (graphs.encoder(), graphs.encoder_feeds(12)),
    **{name: getattr(flow, name)()[::2] for name in ("branches", "loop")},
    "lstm": (flow.recurrent()[0], flow.recurrent()[-1]),
}
for name, (proto, feeds) in list(CASES.items())[int(sys.argv[1]) :: 2]:
    model = graphs.saved(proto, folder / "source.onnx")
    for options in (
        {"budget": "0.003%"},
        {"budget": "0.05%", "recipes": ["w4", "w8", "mxfp4", "fp8", "int16"], "objective": "size"},
        {"targets": "ort-tensorrt", "cross": True, "budget": "0.01%"},
        {"targets": "ort-dml", "cross": True, "calibration": "mse"},
    ):
        show(f"{name} {options}", lambda: searched(model, feeds, **options))  # noqa: B023
    for dt, options in (
        *((dt, {}) for dt in ("int8", "uint4/g16", "mxfp8/dynamic", "fp8_e4m3", "int16", "f16", "e4m3")),
        *((dt, {"target": target}) for dt in ("int8", "int4/g32", "bf16") for target in ("ort-cpu", "openvino-cpu")),
        ("int8", {"ops": "MatMul", "methods": {"smooth": 0.5, "centre": "on", "clip": 0.9, "gptq": "off"}}),
        ("int8/g16", {"methods": {"awq": "on", "clip": "on", "correct_bias": "off"}}),
        ("f16", {"ops": "MatMul,Conv", "convert_io": True}),
    ):
        show(f"{name} {dt} {options}", lambda: converted(model, dt, feeds, **options))  # noqa: B023
    show(f"{name} without data", lambda: converted(model, "int4/g32", None))  # noqa: B023
if sys.argv[1] == "1":
    from narrowcast.runtimes.torch import engines as torch_engines

    patch.setattr(torch_engines, "compiled", torch_engines.eager)
    show(
        "torch", lambda: searched(modules.seeded(modules.Residual), modules.tensors(8, 1, 3, 8, 8), targets="torch-cpu")
    )

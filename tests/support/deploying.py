"""Compiling small models, on devices that any machine has."""

import itertools

import numpy as np
import onnx

import narrowcast
from narrowcast.measure.cores import usable_cpus
from narrowcast.tools.deploy.job import compile

from graphs import run, saved
from in_process import run_workers_here

_NUMBERS = itertools.count()


def hurry(monkeypatch, workers=False):
    """Cuts the timing short and, without `workers`, runs the stages in this process. Returns what was opened."""
    monkeypatch.setattr("narrowcast.runtimes.runner._MOST_IDLE_WAITS", 0)
    monkeypatch.setattr("narrowcast.measure.timing._RUN_SECONDS", 0.0)
    monkeypatch.setattr("narrowcast.tools.deploy.sharding._MOST_TIMED_SECONDS", 0.0)
    monkeypatch.setattr("narrowcast.tools.deploy.rehearsal._MOST_SECONDS", 0.0)
    return [] if workers else run_workers_here(monkeypatch)


def compiled(folder, model, strategy="", **settings):
    """The new folder and its report. Unless the strategy names devices, there are eight, all on one core."""
    name = folder / f"compiled{next(_NUMBERS)}"
    if not any(line.startswith(("devices", "ipu_")) for line in strategy.splitlines()):
        strategy = f"devices = {usable_cpus()[:1] * 8}\n{strategy}"
    name.with_suffix(".toml").write_text(strategy, encoding="utf-8")
    source = saved(model, name.with_suffix(".onnx")) if isinstance(model, onnx.ModelProto) else model
    return name, compile(str(source), name.with_suffix(".toml"), name, **settings)


def assert_equal(got, wanted):
    assert len(got) == len(wanted)
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, strict=True)


def assert_runs_as(model, folder, *feeds):
    with narrowcast.load(folder) as runner:
        for feed in feeds:
            assert_equal(runner(feed), run(model, feed))


def stages_of(folder):
    return [onnx.load(file) for file in sorted(folder.glob("stage-*.onnx"))]

"""`benchmark.fit`, and the instances under it."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from narrowcast import InputError
from narrowcast.compat import benchmark
from narrowcast.compat.config import BenchmarkConfig
from narrowcast.measure import cores
from narrowcast.runtimes.ort.runtime import OrtRuntime
from narrowcast.runtimes.registry import TARGETS
from narrowcast.runtimes.runner import Runner

from faulty import on_ort
from graphs import mlp, normal, saved

USABLE = psutil.Process().cpu_affinity() if cores.CAN_PIN else []
needs_two_cpus = pytest.mark.skipif(len(USABLE) < 2, reason="needs two CPUs and a system that pins")


class Sleeper(Runner):
    """Takes 20 ms, and notes each call in a file that is named after its CPUs and threads."""

    model = None

    def __init__(self, threads):
        self.threads = threads

    def __call__(self, feeds):
        with Path(f"{psutil.Process().cpu_affinity()} {self.threads}.calls").open("a") as log:
            print(time.time(), feeds["x"][0, 0], file=log)
        time.sleep(0.02)


class Sleeps(OrtRuntime):
    def open(self, path, options, threads):
        return Sleeper(threads)


def batches(count, rows=4):
    return [(np.full((rows, 64), number, np.float32), None) for number in range(count)]


def figure(name, text):
    return float(re.search(rf"{name}: ([\d.]+)", text)[1])


@needs_two_cpus
def test_instances_run_at_once_on_their_own_cores(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(TARGETS, "ort-cpu", on_ort(Sleeps))
    conf = BenchmarkConfig(warmup=2, iteration=25, cores_per_instance=1, num_of_instance=2)
    benchmark.fit(mlp(), config=conf, b_dataloader=batches(5))
    logs = {file.stem: np.loadtxt(file) for file in tmp_path.glob("*.calls")}
    assert len(logs) == 2
    assert set(logs) <= {f"[{cpu}] 1" for cpu in USABLE}
    assert [log[:, 1].tolist() for log in logs.values()] == [[0, 1, *[0, 1, 2, 3, 4] * 5]] * 2
    assert max(log[2, 0] for log in logs.values()) < min(log[-1, 0] for log in logs.values())
    seconds, printed = [np.diff(log[2:, 0]).mean() for log in logs.values()], capsys.readouterr().out
    assert figure("Latency", printed) == pytest.approx(1000 * np.mean(seconds) / 4, rel=0.25)
    assert figure("Throughput", printed) == pytest.approx(sum(4 / each for each in seconds), rel=0.25)


def test_a_script_without_a_main_guard_runs_once(tmp_path):
    saved(mlp(), tmp_path / "model.onnx")
    (tmp_path / "script.py").write_text(
        "import numpy\n"
        "from narrowcast.compat.benchmark import fit\n"
        "from narrowcast.compat.config import BenchmarkConfig\n"
        "print('started', file=open('starts', 'a'))\n"
        "fit('model.onnx', BenchmarkConfig(), ((numpy.ones((3, 64)), 0) for _ in range(7)))\n"
    )
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert (tmp_path / "starts").read_text() == "started\n"
    assert "batches: 7\nBatch size = 3\n" in printed
    assert figure("Throughput", printed) > 0


@needs_two_cpus
def test_b_func_gets_the_model_on_one_instances_cores():
    conf = BenchmarkConfig(cores_per_instance=1, num_of_instance=2)
    with pytest.warns(UserWarning, match="num_of_instance has no effect"):
        seen = benchmark.fit(mlp(), conf, b_func=lambda model: (model, len(psutil.Process().cpu_affinity())))
    assert seen == (mlp(), 1)
    assert psutil.Process().cpu_affinity() == USABLE


def test_second_threads_of_cores_are_given_out_last(monkeypatch):
    monkeypatch.setattr(cores, "CAN_PIN", False)
    monkeypatch.setattr(psutil, "cpu_count", lambda: 8)
    monkeypatch.setattr(cores, "_core_of", lambda cpu: str(cpu // 2))
    assert cores.share_out(2, None) == [[0, 2], [4, 6]]
    assert cores.share_out(2, 3) == [[0, 2, 4], [6, 1, 3]]


@pytest.mark.parametrize(
    ("settings", "loader", "message"),
    [
        ({"cores_per_instance": os.cpu_count() + 1}, batches(1), "this process may use"),
        ({}, None, "Give a b_dataloader, or a b_func"),
        ({}, [(normal(1, 5), 0)], r"has the shape \[1, 5\]"),
        ({"iteration": 0}, batches(1), "iteration cannot be 0"),
    ],
)
def test_bad_arguments(settings, loader, message):
    with pytest.raises(InputError, match=message):
        benchmark.fit(mlp(), BenchmarkConfig(**settings), loader)

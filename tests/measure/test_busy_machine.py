"""Timing beside other programs."""

import itertools
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import narrowcast
from narrowcast.measure.contention import Contention
from narrowcast.measure.timing import Timings, time_interleaved
from narrowcast.runtimes.runner import Runner

from graphs import mlp, mlp_feeds


class Scripted(Runner):
    model = None

    def __init__(self, milliseconds):
        self._milliseconds = milliseconds

    def __call__(self, feeds):
        return []

    def _time(self, feeds, seconds, warm_up):
        return [self._milliseconds() / 1000]


def raced(monkeypatch, busy_rounds, patience):
    """The other program slows the float model alone."""
    rounds, now = iter(busy_rounds), {}

    def was_busy(self):
        ended, now["busy"] = now["busy"], next(rounds)
        return ended

    now["busy"] = next(rounds)
    monkeypatch.setattr(Contention, "was_busy", was_busy)
    openers = {"float": lambda: Scripted(lambda: 7.5 if now["busy"] else 2.9), "int8": lambda: Scripted(lambda: 1.0)}
    return time_interleaved(openers, {}, 1.0, patience=patience)


def test_rounds_beside_a_program_that_comes_and_goes_are_run_again(monkeypatch):
    result = raced(monkeypatch, itertools.cycle([True, True, False]), patience=10)
    assert not result.busy
    assert result.speedup("int8", over="float").value == pytest.approx(2.9)


def test_a_race_that_is_never_quiet_says_so(monkeypatch):
    assert raced(monkeypatch, itertools.repeat(True), patience=0.01).busy


@pytest.mark.contention
def test_the_cores_that_a_stranger_takes_are_noticed_and_those_of_our_workers_are_not(monkeypatch):
    worker = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    seconds = {"now": 0.0, "machine": 0.0, "worker": 0.0}
    cpu = psutil.cpu_times()._replace(user=0.0, system=0.0, **({"nice": 0.0} if sys.platform != "win32" else {}))
    monkeypatch.setattr(time, "monotonic", lambda: seconds["now"])
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [cpu._replace(user=seconds["machine"])] * 4096)
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda self: (seconds["worker"] * (self.pid == worker.pid), 0.0))
    monkeypatch.setattr("narrowcast.measure.contention.usable_cpus", lambda: [0, 1])
    contention = Contention()
    seconds |= {"now": 1.0, "machine": 1.0, "worker": 2.0}
    ours = contention.was_busy()
    seconds |= {"now": 2.0, "machine": 2.0, "worker": 3.0}
    assert (ours, contention.was_busy()) == (False, True)
    monkeypatch.undo()
    worker.communicate(b"\n")


def searched(monkeypatch, busy_races, **options):
    """While the machine is busy, int8 looks slower than float."""
    busy = iter(busy_races)

    def scripted(openers, *_):
        is_busy = next(busy)
        int8 = 20 if is_busy else 4
        return Timings({t: np.full(8, int8 if t.plan.integer_layers else 10.0) for t in openers}, {}, is_busy)

    monkeypatch.setattr("narrowcast.search.testbed.time_interleaved", scripted)
    return narrowcast.optimize(mlp(), mlp_feeds(60), targets="ort-cpu", recipes="qdq", **options)


def test_a_choice_made_on_a_busy_machine_is_made_again_once_it_is_quiet(stopwatch, monkeypatch):
    report = searched(monkeypatch, itertools.chain([True], itertools.repeat(False))).report
    assert not report["busy"]
    assert report["speedup"]["value"] == pytest.approx(2.5)


def test_a_search_that_got_no_quiet_run_says_so_and_keeps_no_time(stopwatch, monkeypatch, tmp_path):
    result = searched(monkeypatch, itertools.repeat(True), workdir=tmp_path)
    assert result.report["busy"]
    assert "busy" in str(result)
    assert searched(monkeypatch, itertools.repeat(False), workdir=tmp_path).report["speedup"]["value"] == 2.5

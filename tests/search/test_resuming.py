"""Stopping a search in every way, and starting it again."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import narrowcast
from narrowcast.api.result import Interrupted
from narrowcast.errors import TrialError
from narrowcast.runtimes.ort.runtime import OrtRuntime
from narrowcast.runtimes.workers.remote import KILLED
from narrowcast.store.journal import Journal

from graphs import error_energy, mlp, mlp_feeds, normal, run, saved
from in_process import run_workers_here
from places import SAMPLES

STORED = SAMPLES / "format-1/trials"
COMMAND = ("optimize", "model.onnx", "--data", "data.npz", "-o", "out", "--target", "ort-cpu", "--threads", "1")
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture(autouse=True)
def opened(monkeypatch, stopwatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    saved(mlp(), tmp_path / "model.onnx")
    np.savez("data.npz", x=normal(30, 64), label=np.arange(30) % 16)
    return run_workers_here(monkeypatch)


def optimize(model="model.onnx", data="data.npz", **settings):
    usual = {"targets": "ort-cpu", "recipes": "qdq", "threads": 1, "workdir": "work", "budget": "10%"}
    return narrowcast.optimize(model, data, **usual | settings)


def files(folder):
    return sorted(path.name for path in Path(folder).rglob("*") if path.is_file())


def journal(folder="work"):
    return next(Path(folder).glob("*/journal.jsonl"))


class Evaluator:
    def __init__(self, offset=1.0, stop_at=None, stop=KeyboardInterrupt):
        self.offset, self.stop_at, self.stop, self.calls = offset, stop_at, stop, 0

    def __call__(self, runner):
        self.calls += 1
        if self.calls == self.stop_at:
            raise self.stop
        return self.offset - error_energy(run(mlp(), feed := {"x": normal(20, 64)}), runner(feed))


def chosen_name(report):
    return next(trial["name"] for trial in report["trials"] if trial["status"] == "chosen")


def test_a_finished_search_repeats_nothing_and_keeps_nothing_large(stopwatch, opened):
    first = optimize(budget="0.02%").report
    assert any("fell back" in trial["name"] for trial in first["trials"])
    stopwatch.groups.clear()
    opened.clear()
    second = optimize(budget="0.02%")
    assert second.report["trials"] == first["trials"]
    assert stopwatch.groups == []
    assert len(opened) == 2  # the float model, and its calibration
    assert second.report["measurements"] == {"new": 1, "reused": first["measurements"]["new"] - 1}
    assert "Reused" in str(second)
    del second
    assert {name.partition("-")[0] for name in files("work")} <= {"journal.jsonl", "lock", "readings"}


@pytest.mark.parametrize("time_limit", [None, 600])
def test_ctrl_c_gives_the_best_so_far_and_the_rest_is_done_later(stopwatch, time_limit):
    stopwatch.milliseconds = lambda trial: {"int8 qoperator": 2, "int8 qdq": 3}.get(trial.name, 10)
    stopwatch.at_length = lambda trial: {"int8 qoperator": 5, "int8 qdq": 4}.get(trial.name, 10)
    settings = {"recipes": ["qoperator", "qdq"], "time_limit": time_limit}
    with pytest.raises(KeyboardInterrupt) as stop:  # at the second candidate's final check
        optimize(evaluate=Evaluator(stop_at=5), **settings)
    stop.value.result.save("out")
    report = json.loads(Path("out/report.json").read_text())
    assert report["verdict"].startswith("The search was interrupted. The best so far is int8 weights and inputs")
    assert chosen_name(report) == "int8 qoperator"
    assert [trial["status"] for trial in report["trials"] if trial["name"] == "int8 qdq"] == ["not scored"]
    assert b"MatMulIntegerToFloat" in Path("out/model.onnx").read_bytes()
    stopwatch.groups.clear()
    report = optimize(evaluate=(evaluate := Evaluator()), **settings).report
    assert chosen_name(report) == "int8 qdq" and not report["interrupted"]
    assert (evaluate.calls, stopwatch.groups, report["measurements"]["new"]) == (2, [], 2)  # and sensitivity


def test_a_changed_evaluator_is_noticed_and_only_its_scores_are_taken_again(stopwatch):
    optimize(evaluate=Evaluator())
    stopwatch.groups.clear()
    report = optimize(evaluate=(evaluate := Evaluator(offset=2.0))).report
    assert (evaluate.calls, stopwatch.groups) == (3, [])
    assert report["quality"]["score"] == pytest.approx(2, abs=0.01)
    assert any("earlier scores were not reused" in warning for warning in report["warnings"])


def test_another_budget_judges_the_same_measurements_afresh():
    assert optimize().report["verdict"].startswith("Chose")
    strict = optimize(budget=0).report
    assert strict["measurements"]["reused"] > 2
    assert strict["trials"] == optimize(budget=0, workdir=None).report["trials"]


def test_nothing_stale_is_reused(monkeypatch):
    def is_fresh(**settings):
        return optimize(**{"recipes": "f32", **settings}).report["measurements"]["reused"] == 0

    def rewrite(file, offset):
        content = bytearray(Path(file).read_bytes())
        content[offset] ^= 1
        Path(file).write_bytes(content)

    onnx.save(mlp(), "model.onnx", save_as_external_data=True, location="weights")
    assert is_fresh()
    assert not is_fresh(data=shutil.copy("data.npz", "moved.npz"), time_limit=500)
    rewrite("weights", 0)
    assert is_fresh()
    np.savez("data.npz", x=normal(30, 64), label=np.arange(30) % 15)
    assert is_fresh()
    np.savez("data.npz", x=normal(30, 64, seed=1), label=np.arange(30) % 15)
    assert is_fresh()
    for settings in ({"metric": "top5"}, {"output_kinds": {"y": "classes"}}, {"batch": 2}, {"threads": 2}):
        assert is_fresh(**settings)
    Path("ops.so").write_bytes(b"one")
    assert is_fresh(op_libraries="ops.so")
    rewrite("ops.so", 0)
    assert is_fresh(op_libraries="ops.so")
    for where, name, value in (
        (OrtRuntime, "version", lambda self: "99"),
        (sys.modules["narrowcast.report.summary"], "__version__", "99"),
        (sys.modules["archspec.cpu"], "brand_string", lambda: "Another CPU"),
    ):
        monkeypatch.setattr(where, name, value)
        assert is_fresh()


def test_a_full_disk_is_one_message_and_no_candidates_failure(cli, monkeypatch):
    def full(*arguments, **keywords):
        raise FULL

    with monkeypatch.context() as patch:
        patch.setattr("narrowcast.backends.onnx.writers.standard.opset_for", full)
        status, _, err = cli(*COMMAND, "--recipe=qdq", "--quiet")
    assert (status, err.count("\n")) == (2, 1)
    assert "No space is left" in err
    assert not Path("out").exists()
    assert "model.onnx" not in files("out.trials")
    report = json.loads(cli(*COMMAND, "--recipe=qdq", "--json", "--budget=10%")[1])
    assert chosen_name(report) == "int8 qdq"
    assert report["measurements"]["reused"] == 2
    with pytest.raises(narrowcast.InputError, match="No space is left"):
        optimize(evaluate=Evaluator(stop_at=2, stop=FULL))


def test_two_runs_in_one_workdir_do_not_harm_each_other():
    mine = Path("work/.narrowcast-scratch-mine/model.onnx")
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    others = []

    def evaluate(runner):
        if not others:
            with pytest.raises(narrowcast.InputError, match="Another run is working"):
                optimize()
            others.append(optimize(data=mlp_feeds(9)))
        return 1.0

    for result in (optimize(evaluate=evaluate), *others):
        result.save("out")
    assert mine.read_text() == "mine"


def test_an_interruption_does_not_replace_a_result_with_the_original(cli, stopwatch):
    def interrupt(trial):
        raise KeyboardInterrupt

    optimize().save("out")
    before = Path("out/model.onnx").read_bytes()
    stopwatch.milliseconds = interrupt
    status, _, err = cli(*COMMAND, "--recipe=qdq", "--quiet")
    assert (status, Path("out/model.onnx").read_bytes()) == (130, before)
    assert "out is left as it was" in err
    with pytest.raises(Interrupted):
        optimize(workdir=None)


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_a_real_process_is_stopped_and_resumed(cli, stop):
    script = (
        "import signal, faulty, narrowcast.cli.app, narrowcast.runtimes.registry as registry\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "registry.TARGETS['ort-cpu'] = faulty.on_ort(faulty.HangsHoldingTheLock)\n"
        "narrowcast.cli.app.main()"
    )
    command = [sys.executable, "-c", script, *COMMAND, "--recipe=qoperator", "--quiet"]
    paths = os.pathsep.join(filter(None, sys.path))
    with subprocess.Popen(
        command, env=os.environ | {"PYTHONPATH": paths}, stderr=subprocess.PIPE, text=True
    ) as process:
        while not Path("hanging.pid").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        workers = psutil.Process(process.pid).children()
        process.send_signal(getattr(signal, stop))
        err = process.stderr.read()

    def alive(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert int(Path("hanging.pid").read_text()) in [worker.pid for worker in workers]
    deadline = time.monotonic() + 60
    while (left := list(filter(alive, workers))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for worker in left:
        worker.kill()
    assert not left
    if stop == "SIGINT":
        assert (process.returncode, err.count("\n")) == (130, 1)
        assert "Run the same command again" in err
        assert Path("out/model.onnx").read_bytes() == Path("model.onnx").read_bytes()
        assert json.loads(Path("out/report.json").read_text())["interrupted"]
    else:
        assert not Path("out").exists()
        assert "model.onnx" in files("out.trials")
        with journal("out.trials").open("a") as stream:
            stream.write('{"kind": "race", "key": "0')
    status, out, _ = cli(*COMMAND, "--recipe=qoperator", "--json")
    assert (status, json.loads(out)["measurements"]["reused"]) == (0, 2)  # the float model's pace, and calibration
    assert "model.onnx" not in files("out.trials")
    assert files("out") == ["model.onnx", "plan.json", "report.html", "report.json"]
    assert all(map(json.loads, journal("out.trials").read_text().splitlines()))


def never():
    raise AssertionError("this was measured before")


def refuse(reason):
    raise TrialError(reason)


def test_a_journal_cut_at_any_byte_keeps_its_whole_records(tmp_path):
    store = Journal(tmp_path)
    for number in range(2):
        store.recall("score", number, lambda: 0.5)
    whole = (tmp_path / "journal.jsonl").read_bytes()
    for length in range(0, len(whole) + 1, 3):
        (tmp_path / "journal.jsonl").write_bytes(whole[:length])
        kept, store = max(whole[:length].count(b"\n") - 1, 0), Journal(tmp_path)
        wanted = [0.5] * kept + [0.25] * (2 - kept)
        assert [store.recall("score", number, lambda: 0.25) for number in range(2)] == wanted
        assert [Journal(tmp_path).recall("score", number, never) for number in range(2)] == wanted


def test_a_candidates_own_failure_is_kept_and_the_machines_is_not(tmp_path):
    for reason in ("no kernel", KILLED, "std::bad_alloc"):
        with pytest.raises(TrialError):
            Journal(tmp_path).recall("score", reason, lambda reason=reason: refuse(reason))
    with pytest.raises(TrialError, match="no kernel"):
        Journal(tmp_path).recall("score", "no kernel", never)
    assert [Journal(tmp_path).recall("score", key, lambda: 1) for key in (KILLED, "std::bad_alloc")] == [1, 1]


def test_a_format_1_journal_opens_and_damage_costs_one_measurement(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "trials")
    store, file = Journal(folder), folder / "journal.jsonl"
    assert store.recall("score", ["trial", 1], never) == 0.75
    assert store.recall_arrays("readings", ["trial", 2], never)["terms"].tolist() == [1.0, 2.0]
    file.write_text(file.read_text().replace("0.75", "0.95"))
    arrays = next(folder.glob("*.npz"))
    arrays.write_bytes(arrays.read_bytes()[:100])
    assert Journal(folder).recall("score", ["trial", 1], lambda: 0.5) == 0.5
    assert Journal(folder).recall_arrays("readings", ["trial", 2], lambda: {"terms": np.ones(1)})["terms"] == 1
    file.write_text('{"format": 99}\n')
    with pytest.raises(narrowcast.InputError, match="Upgrade narrowcast"):
        Journal(folder)

"""A search whose accuracy trials run on real dask workers."""

import json
import os
import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import narrowcast
from narrowcast.errors import InputError, TrialError, WorkerLost
from narrowcast.progress import NO_LIMIT
from narrowcast.quantization.plan import VNNI
from narrowcast.runtimes.registry import TARGETS
from narrowcast.runtimes.workers.pool import Pool

from clusters import LoopbackCluster, eventually
from faulty import Logged, on_ort
from graphs import error_energy, mlp, mlp_feeds, normal, run, saved


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with LoopbackCluster(tmp_path_factory.mktemp("cluster")) as started:
        started.workers = started.add_workers(2, CALL_LOG=str(started.folder / "calls"), CALL_SECONDS="0.03")
        yield started


@pytest.fixture(autouse=True)
def calls(monkeypatch, stopwatch, servers, tmp_path):
    """Gives each call so far, as `Logged` wrote it down."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(TARGETS, "ort-cpu", on_ort(Logged))
    monkeypatch.setenv("CALL_LOG", str(log := servers.folder / "calls"))
    log.write_text("")
    saved(mlp(), tmp_path / "model.onnx")
    np.savez("data.npz", x=normal(72, 64))
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


def optimize(**settings):
    usual = {"targets": "ort-cpu", "recipes": "qdq", "threads": 1, "budget": "10%"}
    return narrowcast.optimize("model.onnx", "data.npz", **usual | settings).report


def losses(report):
    return [(trial["name"], trial["status"], trial["loss"]) for trial in report["trials"]]


def test_trials_are_shared_out_and_give_what_one_machine_gives(servers, calls, cli):
    command = "optimize model.onnx --data data.npz -o out --target ort-cpu --recipe qdq --threads 1 --budget 10%"
    status, text, _ = cli(*command.split(), "--cluster", servers.address)
    report = json.loads(Path("out/report.json").read_text())
    assert status == 0 and "2 workers" in text
    assert list(report["cluster"]["calls"]) == sorted(servers.workers) and report["cluster"]["calls_here"] == 0
    afar = [call for call in calls() if call["pid"] != os.getpid()]
    assert len(afar) == sum(report["cluster"]["calls"].values()) == 40 + 48  # the float model's first 8 stay here
    assert any(a["parent"] != b["parent"] and a["from"] < b["from"] < a["to"] for a in afar for b in afar)
    held_out = normal(72, 64)[np.random.default_rng(0).permutation(72)[:24]]
    assert not {call["first"] for call in afar} & set(held_out[:, 0].tolist())
    assert eventually(lambda: not servers.shipped() and not any(map(servers.runtimes, servers.workers)))

    readings = set(Path("out.trials").glob("*/readings-*"))
    alone, resumed = optimize(), optimize(workdir="out.trials")
    assert losses(report) == losses(alone) == losses(resumed) and report["quality"] == alone["quality"]
    assert set(Path("out.trials").glob("*/readings-*")) == readings and alone["cluster"] is None


def test_the_final_check_never_takes_a_workers_reading(servers, calls):
    np.savez("data.npz", x=normal(1, 64))  # so none is held out, and the check reads the search's own sample
    optimize(cluster=servers.address, workdir="work")
    assert len(list(Path("work").glob("*/readings-*"))) == 2


def test_an_unlike_worker_scores_nothing_and_a_killed_one_loses_nothing(servers, calls, monkeypatch):
    monkeypatch.setitem(vars(TARGETS["ort-cpu"].runtime), "features", frozenset({VNNI}))
    (alike,) = servers.add_workers(FEATURES=VNNI)
    feeds, pid, evaluated = mlp_feeds(6, seed=1), servers.processes[alike].pid, []

    def evaluate(runner):
        found = []
        for feed in feeds:
            if evaluated == [True] and len(found) == 3:  # in the middle of the first candidate
                servers.kill(alike)
            found += runner(feed)
        evaluated.append(True)
        return 1 - error_energy([run(mlp(), feed)[0] for feed in feeds], found)

    full_range = {"evaluate": evaluate, "budget": "90%", "pins": {"*": "int8/channel"}}
    report = optimize(cluster=servers.address, **full_range)
    assert {call["parent"] for call in calls() if call["lowered"] and call["pid"] != os.getpid()} == {pid}
    assert report["cluster"]["calls_here"] >= 3 and report["cpu_features"] == [VNNI]
    assert losses(report) == losses(optimize(**full_range))
    for worker, trouble in [(alike, "was lost"), *((worker, "differs .* vnni") for worker in servers.workers)]:
        assert any(re.search(f"{worker} {trouble}", warning) for warning in report["warnings"])


def test_what_cannot_be_done_is_refused_at_the_start(servers, calls, monkeypatch):
    with pytest.raises(InputError, match="Leave out --cluster"):
        optimize(cluster=servers.address, plan="plan.json")
    monkeypatch.setattr(Logged, "version", lambda self: "0.9")
    with pytest.raises(InputError, match="Install the same version"):
        optimize(cluster=servers.address)
    assert not calls()


class Doubler(narrowcast.Runner):
    model = None

    def __init__(self, error=None):
        self.error = error

    def __call__(self, feeds):
        if self.error or feeds["x"] < 0:
            raise self.error or TrialError("negative")
        return [2 * feeds["x"]]


@pytest.mark.parametrize("error", [WorkerLost("gone"), TrialError("out of memory")])
def test_only_a_failure_on_this_machine_counts_against_a_model(error):
    def never(clock):
        eventually(clock.check)

    def refuse(clock):
        raise error

    listener = Mock()
    openers = {"bad": lambda clock: Doubler(error), "refuses": refuse, "slow": never, "good": lambda clock: Doubler()}
    for names in (openers, ["bad", "refuses"], []):
        with Pool({name: openers[name] for name in names}, Doubler, NO_LIMIT, listener) as pool:
            assert list(pool._map(lambda x: pool({"x": x})[0], range(50))) == list(range(0, 100, 2))
            with pytest.raises(TrialError, match="negative"):
                pool({"x": -1})
    assert {call.args[0] for call in listener.failed.mock_calls} == {"bad", "refuses"}

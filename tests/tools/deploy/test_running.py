"""A compiled folder at work: overlap, queues, errors, and workers that die, here and on a cluster."""

import gc
import json
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import psutil
import pytest

import narrowcast
from narrowcast import InputError
from narrowcast.errors import TrialError, WorkerLost
from narrowcast.measure.cores import CAN_PIN, usable_cpus
from narrowcast.runtimes.registry import TARGETS
from narrowcast.runtimes.runner import Runner
from narrowcast.tools.deploy.deployment import read_deployment
from narrowcast.tools.deploy.runner import DeployedRunner

from clusters import LoopbackCluster, eventually
from deploying import assert_equal, compiled, hurry
from graphs import dense, normal, parse, run

MODEL = parse(
    """g (float[n, 8] x, int64[n] index) => (float[n, 8] y) {
        a = MatMul(x, w)  b = MatMul(a, w)  row = Gather(table, index)  y = Add(b, row) }""",
    w=dense(8, 8, 0),
    table=normal(10, 8),
)
PIPELINE = "num_devices = 2\npipelining = true\nmicro_batch_size = 2\nqueued = true"
PATIENCE = 60


def feed(rows, seed=0):
    return {"x": normal(rows, 8, seed=seed), "index": np.arange(rows) % 10}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        hurry(monkeypatch)
        # The lookup, which can fail, is to be in the second stage.
        monkeypatch.setattr("narrowcast.tools.deploy.sharding.Sharding._time_blocks", lambda *_: [9, 1, 1])
        monkeypatch.setattr("narrowcast.tools.deploy.partition.Costs.correct", lambda costs, *_: costs)
        return compiled(tmp_path_factory.mktemp("deploy"), MODEL, PIPELINE)[0]


class Watched:
    """Devices in this process, which call `before(stage, replica)` ahead of each micro-batch."""

    def __init__(self, folder, before, **changes):
        self.folder, self.before, self.opens = folder, before, 0
        self.runner = DeployedRunner(read_deployment(folder / "deployment.json").model_copy(update=changes), self)

    def open(self, stage, replica):
        self.opens += 1
        session, before = TARGETS["ort-cpu"].runtime.open(self.folder / f"stage-{stage + 1}.onnx", {}, 1), self.before

        class Device(Runner):
            model = None

            def __call__(self, feeds):
                before(stage, replica)
                return session(feeds)

        return Device()

    def close(self):
        pass


@pytest.mark.parametrize(("in_flight", "replicas"), [(1, 1), (3, 1), (2, 2)])
def test_as_many_micro_batches_are_in_flight_as_the_strategy_says(folder, in_flight, replicas):
    entered, gate = [], threading.Event()

    def before(stage, replica):
        entered.append((stage, replica))
        assert stage == 0 or gate.wait(PATIENCE)

    with Watched(folder, before, in_flight=in_flight, replicas=replicas).runner as runner:
        answer = runner.submit(feed(21))
        assert eventually(lambda: len(entered) == (in_flight + 1) * replicas)
        assert not eventually(lambda: len(entered) > (in_flight + 1) * replicas, seconds=0.1)
        assert {replica for stage, replica in entered if stage} == set(range(replicas))
        gate.set()
        assert_equal(answer.result(PATIENCE), run(MODEL, feed(21)))
    assert len(entered) == 2 * 11


def test_the_queue_is_bounded_and_keeps_its_own_copy_of_a_feed(folder):
    gate, answers, reused = threading.Event(), [], feed(1)
    with Watched(folder, lambda *_: gate.wait(PATIENCE)).runner as runner, ThreadPoolExecutor(1) as pool:

        def submit_all():
            for seed in range(20):
                reused["x"][:] = feed(1, seed)["x"]
                answers.append(runner.submit(reused))

        submitting = pool.submit(submit_all)
        assert eventually(lambda: len(answers) == 16)
        assert not eventually(lambda: len(answers) > 16, seconds=0.1)
        assert answers[9].cancel()
        assert wait([answers[9]], 0).done
        assert eventually(lambda: len(answers) == 17)
        gate.set()
        submitting.result(PATIENCE)
        for seed in set(range(20)) - {9}:
            assert_equal(answers[seed].result(PATIENCE), run(MODEL, feed(1, seed)))
    with Watched(folder, lambda *_: None, queued=False).runner as runner, pytest.raises(InputError, match="queued"):
        runner.submit(reused)


def attached(runner, gate, callback):
    """A future of what `callback` gives as a done-callback. The devices wait at `gate` until it is attached."""
    returned = Future()
    runner.submit(feed(1)).add_done_callback(lambda _: returned.set_result(callback()))
    gate.set()
    return returned


def test_a_callback_may_submit_past_the_bound_call_wait_and_close(folder):
    gate = threading.Event()
    runner = Watched(folder, lambda *_: gate.wait(PATIENCE)).runner

    def callback():
        answers = [runner.submit(feed(1, seed)) for seed in range(40)]
        outputs = [*(answer.result() for answer in answers), runner(feed(1, 40))]
        runner.close()
        return outputs

    for seed, outputs in enumerate(attached(runner, gate, callback).result(PATIENCE)):
        assert_equal(outputs, run(MODEL, feed(1, seed)))


def test_callbacks_hold_up_no_call_and_all_run_in_order_before_close_returns(folder, caplog):
    gate, release, seen = threading.Event(), threading.Event(), []
    with Watched(folder, lambda *_: gate.wait(PATIENCE)).runner as runner:
        runner.submit(feed(1)).add_done_callback(lambda _: release.wait(PATIENCE) and sys.exit())
        for seed in range(10):
            runner.submit(feed(1, seed)).add_done_callback(lambda _, seed=seed: seen.append(seed))
        gate.set()
        runner.submit(feed(3)).result(PATIENCE / 2)
        release.set()
    assert (seen, "A done-callback raised" in caplog.text) == (list(range(10)), True)


def test_a_micro_batch_that_always_kills_its_worker_fails_alone(folder):
    deadly = [True]

    def before(stage, replica):
        if stage and deadly:
            raise WorkerLost("it crashed")

    with Watched(folder, before).runner as runner:
        with pytest.raises(TrialError, match="Stage 2 of 2 lost its worker on every try: it crashed"):
            runner(feed(9))
        deadly.clear()
        assert_equal(runner(feed(9)), run(MODEL, feed(9)))


@pytest.mark.filterwarnings("ignore:Stage 2 of 2 lost its worker")
def test_a_device_that_cannot_be_replaced_leaves_its_work_to_a_replica_or_ends_the_runner(folder):
    lost = {(1, 0)}

    def before(*place):
        if place in lost:
            raise WorkerLost("it crashed")

    def refuse(*place):
        raise TrialError("no memory")

    site = Watched(folder, before, replicas=2)
    site.open = refuse
    with site.runner as runner:
        assert_equal(runner(feed(40)), run(MODEL, feed(40)))
        lost.add((1, 1))
        for _ in range(2):
            with pytest.raises(WorkerLost, match="no other could take its place: no memory"):
                runner(feed(40))


def test_small_feeds_of_a_stream_share_micro_batches(folder):
    entered, feeds = [], [feed(rows, seed) for seed, rows in enumerate([1, 1, 1, 3, 1, 1, 1])]
    with Watched(folder, lambda stage, _: entered.append(stage)).runner as runner:
        for outputs, given in zip(runner.stream(feeds), feeds, strict=True):
            assert_equal(outputs, run(MODEL, given))
    assert entered.count(0) == 5


def workers():
    found = []
    for child in psutil.Process().children():
        if child.status() != psutil.STATUS_ZOMBIE and "narrowcast.runtimes.workers.serve" in child.cmdline():
            found.append(child)
    return found


def test_real_workers_serve_many_threads_survive_a_kill_report_errors_and_end(folder):
    others = set(workers())
    with ThreadPoolExecutor(4) as pool:
        runner = pool.submit(narrowcast.load, folder).result()
        mine = set(workers()) - others
        assert len(mine) == 2
        assert not CAN_PIN or all(worker.cpu_affinity() == usable_cpus()[:1] for worker in mine)
        for worker in mine:  # so that no call can end before the kill
            worker.suspend()
        answers = [pool.submit(runner, feed(7 + seed, seed)) for seed in range(12)]
        for worker in mine:
            worker.kill()
        for seed, answer in enumerate(answers):
            assert_equal(answer.result(PATIENCE), run(MODEL, feed(7 + seed, seed)))
    with pytest.raises(TrialError, match=r"Stage 2 of 2 failed: .*out of data bounds"):
        runner(feed(5) | {"index": np.array([0, 1, 2, 99, 4])})
    assert_equal(runner(feed(3)), run(MODEL, feed(3)))
    for worker in set(workers()) - others:
        worker.suspend()
    unanswered = runner.submit(feed(3))
    runner.close()
    assert (set(workers()) - others, str(unanswered.exception(0))) == (set(), "The Runner is closed.")
    with pytest.raises(TrialError, match="closed"):
        runner(feed(1))


def test_workers_end_with_a_runner_that_is_dropped_and_with_a_program_that_is_killed(folder):
    others = set(workers())
    assert_equal(narrowcast.load(folder).submit(feed(3)).result(PATIENCE), run(MODEL, feed(3)))
    assert eventually(lambda: gc.collect() is None or not set(workers()) - others)
    code = "import narrowcast, sys; runner = narrowcast.load(sys.argv[1]); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        theirs = psutil.Process(user.pid).children()
        user.kill()
    assert len(theirs) == 2
    assert eventually(lambda: all(map(has_ended, theirs)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_run_names_the_sample_that_fails_and_verify_takes_the_folder(folder, cli, monkeypatch):
    hurry(monkeypatch)
    np.savez("good.npz", **feed(31))
    assert cli("run", folder, "--data", "good.npz", "-o", "y.npz")[0] == 0
    assert_equal([np.load("y.npz")["y"]], run(MODEL, feed(31)))
    np.savez("bad.npz", **feed(31) | {"index": np.where(np.arange(31) == 13, 99, 0)})
    status, _, err = cli("run", folder, "--data", "bad.npz", "-o", "z.npz")
    assert (status, "sample 14 of bad.npz" in err) == (2, True)
    status, out, _ = cli("verify", folder.with_suffix(".onnx"), folder, "--per-op", "--json")
    assert (status, json.loads(out)["samples"], "no single graph" in out) == (0, 8, True)


@pytest.mark.filterwarnings("ignore:On a cluster")
def test_a_cluster_runs_the_stages_and_loses_no_batch_with_a_worker(folder, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("narrowcast.tools.deploy.cluster_site._JOINING_SECONDS", 0.0)
    monkeypatch.setattr("narrowcast.tools.deploy.cluster_site._RETURNING_SECONDS", 0.5)
    np.savez("data.npz", **feed(9))
    with LoopbackCluster(tmp_path) as servers:
        first, second = servers.add_workers(2)
        command = ("run", folder, "--data", "data.npz", "-o", "y.npz", "--cluster", servers.address)
        assert cli(*command)[0] == 0
        assert_equal([np.load("y.npz")["y"]], run(MODEL, feed(9)))
        assert eventually(lambda: not servers.runtimes(first) and not servers.runtimes(second))
        with narrowcast.load(folder, cluster=servers.address) as runner:
            (runtime,), (_,) = servers.runtimes(first), servers.runtimes(second)
            runtime.suspend()
            answer = runner.submit(feed(41))
            servers.kill(first)
            assert_equal(answer.result(PATIENCE), run(MODEL, feed(41)))
            assert len(servers.runtimes(second)) == 2
            assert "needs 2 workers" in cli(*command)[2]
            servers.kill(second)
            assert "no other could take its place" in str(runner.submit(feed(3)).exception(PATIENCE))

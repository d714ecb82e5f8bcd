"""Programs that pin themselves keep off each other's CPUs."""

import os
import subprocess
import sys

import psutil
import pytest
from filelock import FileLock, Timeout

import narrowcast
from narrowcast.measure import reservation
from narrowcast.measure.cores import CAN_PIN
from narrowcast.measure.reservation import moved_to_free, reserved

from deploying import compiled, hurry
from graphs import mlp
from in_process import run_workers_here

pytestmark = pytest.mark.skipif(not CAN_PIN, reason="this system cannot pin")


@pytest.fixture
def loads(monkeypatch, tmp_path):
    """Four idle CPUs, with locks of their own, as other tests hold the real ones."""

    def lock(cpu, locks):
        try:
            return bool(locks.enter_context(FileLock(tmp_path / f"cpu{cpu}", timeout=0, thread_local=False)))
        except Timeout:
            return False

    loads = [0] * 4
    monkeypatch.setattr(reservation, "_lock", lock)
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, percpu: loads)
    monkeypatch.setattr("narrowcast.measure.cores._core_of", str)
    for module in ("measure.cores", "tools.deploy.devices"):
        monkeypatch.setattr(f"narrowcast.{module}.usable_cpus", lambda: [0, 1, 2, 3])
    return loads


def test_deployments_take_free_cores_and_give_them_back(loads, monkeypatch, tmp_path):
    hurry(monkeypatch)
    counted, listed = (compiled(tmp_path, mlp(), f"devices = {d}\nreplicas = 2")[0] for d in (2, [0, 3]))

    def load(folder, *cpus):
        opened = run_workers_here(monkeypatch)
        runner = narrowcast.load(folder)
        assert (sorted(opened.cpus), {launch.threads for launch in opened}) == (list(cpus), {1})
        return runner

    with load(counted, (0,), (1,)), load(counted, (2,), (3,)), load(counted, (), ()):
        pass
    with load(listed, (0,), (3,)), load(counted, (1,), (2,)), load(listed, (0,), (3,)):
        pass


def test_timing_moves_to_free_cores_and_stays_pinned_without_any(loads):
    with reserved([1]), moved_to_free([[0, 1]]) as moved, moved_to_free([[0, 1]]) as crowded, reserved([1]) as last:
        assert (moved, crowded, last) == ([[1, 2]], [[0, 1]], [[3]])


def test_cores_that_other_software_keeps_busy_come_last(loads):
    loads[:2] = 100, 90
    with reserved([1, 2]) as shares:
        assert shares == [[2], [3, 0]]


def test_another_program_sees_a_reservation_whatever_its_temporary_folder(tmp_path):
    code = (
        "from narrowcast.measure.reservation import reserved\n"
        "with reserved([1]) as (share,): print(*share, flush=True); input()"
    )
    env = {**os.environ, "TMPDIR": str(tmp_path)} if sys.platform == "linux" else None
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
    ) as other:
        theirs = set(map(int, other.stdout.readline().split()))
        with reserved([1] * psutil.cpu_count()) as shares:
            other.kill()
    if not theirs:
        pytest.skip("other tests hold every CPU")
    assert theirs.isdisjoint(cpu for share in shares for cpu in share)

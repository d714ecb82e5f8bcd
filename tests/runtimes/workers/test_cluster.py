"""Runners on real dask workers."""

import importlib.util
import os
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

from narrowcast.errors import InputError, TrialError, WorkerLost
from narrowcast.progress import NO_LIMIT
from narrowcast.runtimes.engine_cache import EngineCache
from narrowcast.runtimes.ort.runtime import OrtRuntime
from narrowcast.runtimes.registry import find_target
from narrowcast.runtimes.workers.cluster import Cluster
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner

from clusters import LoopbackCluster, eventually
from faulty import Misbehaves, on_ort
from graphs import dense, mlp, mlp_feeds, normal, parse, run, saved

ORT, (FEED,) = on_ort(OrtRuntime), mlp_feeds(1)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with LoopbackCluster(tmp_path_factory.mktemp("cluster")) as started:
        (started.worker,) = started.add_workers()
        yield started


@pytest.fixture
def cluster(servers):
    with Cluster(servers.address) as connected:
        yield connected


@pytest.fixture
def launch(tmp_path):
    return Launch(on_ort(Misbehaves), saved(mlp(), tmp_path / "model.onnx"), {}, 1)


def assert_right(runner, feeds=FEED):
    np.testing.assert_allclose(runner(feeds)[0], run(mlp(), feeds)[0], rtol=1e-4, atol=1e-5)


def test_files_travel_once_by_content_and_go_with_their_client(servers, tmp_path):
    for copy in ("first", "second"):
        (tmp_path / copy / "weights").mkdir(parents=True)
        file = tmp_path / copy / "model.onnx"
        onnx.save(mlp(), file, save_as_external_data=True, size_threshold=0, location="weights/all")
    feeds = mlp_feeds(40)
    with Cluster(servers.address) as cluster:
        assert cluster.workers() == [servers.worker]
        first = cluster.open(Launch(ORT, tmp_path / "first/model.onnx", {}, None), servers.worker)
        stamps = [(file.name, file.stat().st_mtime_ns) for file in servers.shipped()]
        assert [name for name, _ in stamps] == ["model.onnx", "all"]
        cached = Launch(ORT, file, {}, 1, EngineCache(tmp_path / "cache"))
        second = cluster.open(cached, servers.worker)
        assert [(file.name, file.stat().st_mtime_ns) for file in servers.shipped()] == stamps
        assert len(list(tmp_path.glob("cache/*/*.engine"))) == 1
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(assert_right, [first, second] * 20, feeds))
        assert len(first._time_calls(feeds, 1, 7, 0.0)) == 7
    assert eventually(lambda: not servers.shipped() and not servers.runtimes(servers.worker))
    with pytest.raises(WorkerLost):
        first(FEED)


def test_an_op_library_travels_too(servers, cluster, tmp_path):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    text = "g (float[n, 8] x) => (float[n, 8] y) { p = MatMul(x, w)  minus, y = ai.onnx.contrib.NegPos(p) }"
    (model := parse(text, w=dense(8, 8, 0))).opset_import.add(domain="ai.onnx.contrib", version=1)
    launch = Launch(find_target("ort-cpu", library), saved(model, tmp_path / "model.onnx"), {}, 1)
    (found,) = cluster.open(launch, servers.worker)({"x": (rows := normal(3, 8))})
    np.testing.assert_allclose(found, np.maximum(rows @ dense(8, 8, 0), 0), atol=1e-5)
    assert os.path.getsize(library) in [file.stat().st_size for file in servers.shipped()]  # noqa: PTH202


@pytest.mark.parametrize("where", ["cluster", "here"])
def test_a_models_error_is_told_from_a_crash(where, servers, cluster, launch):
    def opened():
        return cluster.open(launch, servers.worker) if where == "cluster" else RemoteRunner(launch, NO_LIMIT)

    with ThreadPoolExecutor(1) as pool:  # a Runner outlives the thread that opened it
        runner = pool.submit(opened).result()
    with runner:
        with pytest.raises(TrialError, match="invalid dimensions") as refusal:
            runner({"x": normal(1, 5)})
        assert not isinstance(refusal.value, WorkerLost)
        assert_right(runner)
        with pytest.raises(WorkerLost, match="crashed"):
            runner({"crash": np.ones(1)})
    assert cluster.workers() == [servers.worker]


@pytest.mark.parametrize("fate", ["killed", "frozen"])
def test_a_worker_that_dies_in_a_call_hangs_nothing(fate, servers, cluster, launch, tmp_path, monkeypatch):
    (worker,) = servers.add_workers()
    runner = cluster.open(launch, worker)
    (runtime,) = servers.runtimes(worker)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(runner, {"hang": np.array(str(tmp_path / "hanging"))})
        assert eventually((tmp_path / "hanging").exists)
        if fate == "frozen":
            monkeypatch.setattr("narrowcast.runtimes.workers.link.SILENT_SECONDS", 0.5)
            assert_right(cluster.open(launch, worker))  # by now it asks with the shorter patience
            psutil.Process(servers.processes[worker].pid).suspend()
        else:
            servers.kill(worker)
        with pytest.raises(WorkerLost, match=f"the worker {worker} was lost"):
            call.result(timeout=300)
    with pytest.raises(WorkerLost):
        cluster.open(launch, worker)
    assert eventually(lambda: cluster.workers() == [servers.worker])
    if fate == "frozen":
        servers.kill(worker)
    assert eventually(lambda: not runtime.is_running() or runtime.status() == psutil.STATUS_ZOMBIE)
    with Cluster(servers.address) as later, pytest.raises(WorkerLost):
        later.open(launch, worker)


_CLIENT = """
import pickle, sys
import numpy as np
from narrowcast.runtimes.workers.cluster import Cluster

def refuse_outsiders(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.bind", "socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0] if "get" in event else arguments[1][0]
        print(event, host, flush=True)
        assert host == "127.0.0.1"

sys.addaudithook(refuse_outsiders)
address, worker, launch, file = pickle.load(sys.stdin.buffer)
Cluster(address).open(launch, worker)({"hang": np.array(file)})
"""


def test_a_client_talks_only_to_the_cluster_and_leaves_nothing_when_killed(servers, launch, tmp_path):
    before = set(servers.shipped())  # of workers that were killed
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _CLIENT], env=environment, **pipes) as client:
        client.stdin.write(pickle.dumps((servers.address, servers.worker, launch, str(tmp_path / "hanging"))))
        client.stdin.flush()
        hanging, shipped = eventually((tmp_path / "hanging").exists), set(servers.shipped()) - before
        client.kill()
        assert hanging and shipped
        assert {line.split()[1] for line in client.stdout} == {b"127.0.0.1"}
    assert eventually(lambda: set(servers.shipped()) <= before and not servers.runtimes(servers.worker))


def test_a_worker_with_other_software_is_named(servers, cluster, launch, monkeypatch):
    monkeypatch.setattr(OrtRuntime, "version", lambda self: "0.9")
    with pytest.raises(InputError, match=f"{servers.worker} has onnxruntime 1.*this machine has 0.9"):
        cluster.open(launch, servers.worker)
    monkeypatch.setattr("narrowcast.runtimes.workers.link.__version__", "99")
    with Cluster(servers.address) as newer, pytest.raises(InputError, match=r"has narrowcast 0.*narrowcast 99 there"):
        newer.open(launch, servers.worker)
    (bare,) = servers.add_workers(prelude="import sys; sys.modules['narrowcast'] = None")
    with pytest.raises(InputError, match=f"{bare} cannot import narrowcast"):
        cluster.open(launch, bare)
    servers.kill(bare)


@pytest.mark.parametrize("listener", ["none", "silent", "another program"])
def test_an_address_without_a_scheduler_gets_one_message(listener, monkeypatch):
    monkeypatch.setattr("narrowcast.runtimes.workers.cluster._SCHEDULER_SECONDS", 0.5)

    def answer():
        with server.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        if listener == "none":
            server.close()
        elif listener == "another program":
            threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(InputError, match=f"No dask scheduler answers at {address}"):
            Cluster(address)


def test_what_else_is_missing_gets_one_message(launch, tmp_path, monkeypatch):
    monkeypatch.setattr("narrowcast.runtimes.workers.cluster._FIRST_WORKER_SECONDS", 0.25)
    with LoopbackCluster(tmp_path) as empty:
        with pytest.raises(InputError, match="has no workers"):
            Cluster(empty.address)
        (worker,) = empty.add_workers()
        monkeypatch.undo()
        with Cluster(empty.address) as cluster:
            empty.kill(empty.address)
            assert eventually(lambda: cluster.workers() == [])
            with pytest.raises(WorkerLost):
                cluster.open(launch, worker)
    for address in ("", None, "127.0.0.1", "http://127.0.0.1:1"):
        with pytest.raises(InputError, match="Write it as tcp://HOST:PORT"):
            Cluster(address)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="cluster extra"):
        Cluster(empty.address)

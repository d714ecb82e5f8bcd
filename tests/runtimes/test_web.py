"""What ort-web does beyond the contract in test_targets.py."""

import json
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import narrowcast
from narrowcast.errors import InputError, WorkerLost
from narrowcast.formats.format import Format
from narrowcast.progress import Clock, OutOfTime
from narrowcast.runtimes.registry import TARGETS, find_target, find_targets
from narrowcast.runtimes.web.node import Node
from narrowcast.runtimes.web.passes import expand_groups_on_load
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner

from building import ORT, Calibrated, recipe_of
from graphs import error_energy, mlp, mlp_feeds, normal, parse, rewritten, run, saved

WEB = TARGETS["ort-web"]
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="Node is not installed")
needs_web = pytest.mark.skipif(bool(WEB.runtime.absence()), reason="onnxruntime-web is not installed")


def write_package(folder, version, entry="."):
    (folder / "dist").mkdir(parents=True)
    (folder / "dist/index.js").touch()
    (folder / "package.json").write_text(json.dumps({"version": version, "exports": {entry: "./dist/index.js"}}))


def test_without_node_it_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"ort-web cannot run here: Node is not installed.*npm install"):
        find_target("ort-web")


@needs_node
def test_the_package_is_found_from_the_current_folder_and_joins_no_default_search(monkeypatch, tmp_path):
    monkeypatch.delenv("NODE_PATH", raising=False)
    (tmp_path / "app").mkdir()
    monkeypatch.chdir(tmp_path / "app")
    with pytest.raises(InputError, match=r"finds no onnxruntime-web.*npm install --ignore-scripts onnxruntime-web"):
        find_target("ort-web")
    write_package(library := tmp_path / "node_modules/@huggingface/transformers", "4.0.0")
    write_package(library / "node_modules/onnxruntime-web", "1.2.0-dev.1", "./webgpu")
    assert find_target("ort-web").runtime.version() == "1.2.0"
    write_package(tmp_path / "node_modules/onnxruntime-web", "1.3.0", "./webgpu")
    assert WEB.runtime.version() == "1.3.0"
    assert "ort-web" not in [target.name for target in find_targets(None)]


@needs_node
def test_a_node_that_dies_is_reported():
    before, node = set(psutil.Process().children()), Node()
    (process,) = set(psutil.Process().children()) - before
    process.kill()
    with pytest.raises(WorkerLost, match="Node ended"):
        node.call("find")
    node.close()


@needs_web
@pytest.mark.parametrize(
    ("kind", "array"),
    [
        ("int64", np.array([[2**62 + 1, -3]])),
        ("bool", np.array([[True], [False]])),
        ("float16", np.array([[0.1, np.inf]], np.float16)),
        ("float", normal(3, 2).T),
        ("float", normal(0, 2)),
    ],
)
def test_arrays_cross_unchanged(kind, array, tmp_path):
    model = parse(f"g ({kind}[n, m] x) => ({kind}[n, m] y) {{ y = Identity(x) }}")
    with WEB.runtime.open(saved(model, tmp_path / "model.onnx"), {}, 1) as runner:
        np.testing.assert_array_equal(runner({"x": array})[0], array, strict=True)


@needs_web
def test_the_time_limit_ends_a_call_that_hangs_and_other_models_live_on(tmp_path):
    endless = parse("""g (float[1] x) => (float[1] y) <bool yes = {1}> { y = Loop("", yes, x) <body =
        body (int64 step, bool going, float[1] old) => (bool on, float[1] new) {
            on = Identity(going)  new = Neg(old) }> }""")
    feed, clock = mlp_feeds(1)[0], Clock()
    with WEB.runtime.open(saved(mlp(), tmp_path / "model.onnx"), {}, 1) as other:
        hanging = WEB.runtime.open_isolated(saved(endless, tmp_path / "endless.onnx"), {}, 1, clock)
        clock.limit = clock.elapsed + 0.2
        with hanging, pytest.raises(OutOfTime):
            hanging({"x": normal(1)})
        assert error_energy(run(mlp(), feed), other(feed)) < 1e-10


@needs_web
def test_node_ends_with_its_worker(tmp_path):
    feed = mlp_feeds(1)[0]
    with RemoteRunner(Launch(WEB, saved(mlp(), tmp_path / "model.onnx"), {}, 1), Clock()) as runner:
        assert error_energy(run(mlp(), feed), runner(feed)) < 1e-10
        (node,) = psutil.Process(runner.pid).children()
    with suppress(psutil.NoSuchProcess):
        for _ in range(1000):
            if node.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.01)
        pytest.fail("Node outlived its worker")


@needs_web
@pytest.mark.usefixtures("cold_web")
def test_the_timer_gives_nodes_own_times(monkeypatch, tmp_path):
    with WEB.runtime.open(saved(mlp(), tmp_path / "model.onnx"), {}, 1) as runner:
        feeds, real = mlp_feeds(2), runner.run_timed
        monkeypatch.setattr(runner, "run_timed", lambda feed: (real(feed)[0], 7.0 if feed is feeds[0] else 9.0))
        assert runner._time_calls(feeds, 3, 3, 0.0) == [7.0, 9.0, 7.0]


@needs_web
def test_the_printed_code_runs_a_file_with_weights_beside_it(tmp_path):
    file, feed = tmp_path / 'a "quoted" model.onnx', mlp_feeds(1)[0]
    onnx.save(mlp(), file, save_as_external_data=True, location="weights")
    with WEB.runtime.open(file, {}, 1) as runner:
        assert error_energy(run(mlp(), feed), runner(feed)) < 1e-10
    (tmp_path / "node_modules").symlink_to(Path(WEB.runtime.package()["folder"]).parent)
    first, *rest = WEB.runtime.plain_code(str(file), {"session.disable_prepacking": "1"}, 1)
    feeds = f"const feeds = {{x: new ort.Tensor('float32', {feed['x'].ravel().tolist()}, {list(feed['x'].shape)})}};"
    script = "\n".join([first, feeds, *rest, "console.log(JSON.stringify([...outputs.y.data]));"])
    command = ["node", "--liftoff-only", "--input-type=module", "--eval", script]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    np.testing.assert_allclose(json.loads(printed), run(mlp(), feed)[0].ravel(), atol=1e-5)


@needs_web
@pytest.mark.usefixtures("cold_web")
@pytest.mark.parametrize("format", ["int4/g32", "uint4/g32", "int8/gall", "uint8/g32"])
def test_weights_in_groups_stay_small_and_are_expanded_as_they_load(format, tmp_path):
    model = parse("g (float[n, 200] x) => (float[n, 513] y) { y = MatMul(x, w) }", w=normal(200, 513) + 1)
    feed = {"x": normal(3, 200)}
    calibrated = Calibrated(model, [feed], tmp_path)
    plan = calibrated.plan(WEB, recipe_of(WEB, "w8").in_format(Format.parse(format)))
    file = calibrated.build(WEB, plan)
    standard = calibrated.build(TARGETS["ort-cuda"], plan)
    assert file.stat().st_size < 200 * 513 * (Format.parse(format).bits + 2.5) / 8  # with scales and zero points
    with WEB.runtime.open(file, {}, 1) as runner:
        assert error_energy(run(standard, feed), runner(feed)) < 1e-10
    assert {kernel.op for kernel in WEB.runtime.profile(file, {}, 1, feed)} <= {"MatMul", "Gemm", "Mul"}


def test_a_models_own_weights_in_groups_are_left_alone():
    model = parse(
        """g (float[n, 32] x) => (float[n, 4] y) {
            w = DequantizeLinear<axis = 0, block_size = 16>(values, scale)  y = MatMul(x, w) }""",
        opset=21,
        values=np.ones((32, 4), np.int8),
        scale=normal(2, 4),
    )
    assert "DequantizeLinear" in [node.op_type for node in rewritten(model, expand_groups_on_load).graph.node]


@needs_web
@pytest.mark.usefixtures("cold_web")
def test_a_search_saves_a_result_that_loads_and_is_safe_on_a_cpu(stopwatch, tmp_path):
    result = narrowcast.optimize(mlp(), mlp_feeds(24), budget="5%", targets="ort-web", recipes="qoperator")
    result.save(tmp_path / "out")
    assert (result.report["target"], result.report["runtime_options"]) == ("ort-web", {})
    assert result.report["oldest_runtime"] == "1.22.0"
    assert "vnni" not in result.report["cpu_features"]
    assert result.report["kernels"]["not_on_integer_kernels"] == []
    feed = mlp_feeds(1, seed=1)[0]
    with narrowcast.load(tmp_path / "out") as runner:
        assert error_energy(run(mlp(), feed), runner(feed)) < 3e-3
        assert error_energy(ORT.runtime.open(tmp_path / "out/model.onnx", {}, 1)(feed), runner(feed)) < 1e-6
        with pytest.raises(InputError, match="JavaScript"):
            runner.model  # noqa: B018

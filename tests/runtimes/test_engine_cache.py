"""The cache of compiled engines."""

import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.errors import TrialError
from narrowcast.progress import NO_LIMIT
from narrowcast.runtimes import contents, engine_cache
from narrowcast.runtimes.contents import no_weights
from narrowcast.runtimes.engine_cache import CacheWarning, EngineCache
from narrowcast.runtimes.registry import TARGETS, find_target
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner

from graphs import convnet, dense, mlp, mlp_feeds, normal, parse, saved
from places import SAMPLES

pytestmark = pytest.mark.filterwarnings("error::narrowcast.runtimes.engine_cache.CacheWarning")
WEIGHTS, ROWS = dense(640, 512, 0), normal(3, 640)  # past the size at which ONNX Runtime keeps weights apart


def product(weights=WEIGHTS):
    return parse("g (float[n, 640] x) => (float[n, 512] y) { y = MatMul(x, w) }", w=weights)


def entries(cache):
    return {entry: entry.stat().st_ino for entry in cache.folder.glob("*/*.engine")}


def assert_multiplies(runner, weights=WEIGHTS):
    with runner:
        np.testing.assert_allclose(runner({"x": ROWS})[0], ROWS @ weights, atol=1e-4)


@pytest.fixture
def cache(tmp_path):
    return EngineCache(tmp_path / "cache")


@pytest.fixture
def launch(target, cache, tmp_path):
    return Launch(target, saved(product(), tmp_path / "model.onnx"), target.capabilities.float_options, 1, cache)


@pytest.fixture
def builds(monkeypatch):
    """A list that gains an item for each engine that is compiled."""
    built, engine = [], EngineCache.engine

    def counted(self, sources, settings, build, load):
        return engine(self, sources, settings, lambda folder: built.append(build(folder)), load)

    monkeypatch.setattr(EngineCache, "engine", counted)
    return built


@pytest.mark.parametrize("dt", ["f32", "f16", "int8", "int4/g32"])
def test_a_cached_engine_gives_the_very_outputs_of_a_fresh_one(dt, target, cache, builds, tmp_path):
    model = mlp() if dt == "int4/g32" else convnet()
    (port,) = model.graph.input
    shape = [size.dim_value or 8 for size in port.type.tensor_type.shape.dim]
    feeds = [{port.name: normal(*shape, seed=seed)} for seed in range(4)]
    file = tmp_path / "lowered.onnx"
    if dt == "f32":
        saved(model, file)
    else:
        narrowcast.convert(model, dt, file, data=feeds if dt == "int8" else None)
    fresh = Launch(target, file, target.capabilities.float_options, 1)
    for _ in range(2):
        found = replace(fresh, cache=cache).open()(feeds[0])
        np.testing.assert_array_equal(found[0], fresh.open()(feeds[0])[0], strict=True)
    assert len(builds) == 1


def test_the_key_is_the_content_and_all_that_shapes_an_engine(launch, builds, tmp_path, monkeypatch):
    assert_multiplies(launch.open())
    assert_multiplies(replace(launch, file=Path(shutil.copy(launch.file, tmp_path / "copy.onnx"))).open())
    assert len(builds) == 1
    option = {"ort-cpu": "session.disable_quant_qdq", "openvino-cpu": "DYNAMIC_QUANTIZATION_GROUP_SIZE"}
    replace(launch, options={**launch.options, option[launch.target.name]: "0"}).open()
    replace(launch, cache=replace(launch.cache, key="another strategy")).open()
    for name, other in (("__version__", "99"), ("_processor", lambda: ["another"])):
        monkeypatch.setattr(engine_cache, name, other)
        launch.open()
    monkeypatch.setattr(f"{launch.target.runtime.module}.__version__", "99")
    launch.open()
    assert len(builds) == len(entries(launch.cache)) == 6


@pytest.mark.parametrize("external", [False, True])
def test_a_model_is_hashed_once_and_again_when_it_changes(external, launch, tmp_path, monkeypatch):
    def save(weights):
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(product(weights), launch.file, save_as_external_data=external, location="weights")
        time.sleep(0.02)

    monkeypatch.setattr(contents, "_COARSEST_FILE_CLOCK_NS", 10**7)
    save(WEIGHTS)
    assert_multiplies(launch.open())
    with monkeypatch.context() as patch:
        patch.setattr(contents.Contents, "of", None)
        assert_multiplies(launch.open())
    holder = tmp_path / "weights" if external else launch.file
    before = holder.stat()
    holder.write_bytes(holder.read_bytes().replace(WEIGHTS.tobytes(), (-WEIGHTS).tobytes()))
    if os.name != "nt":  # where nothing else would show the change
        os.utime(holder, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_multiplies(launch.open(), -WEIGHTS)


@pytest.mark.parametrize("damage", ["cut", "flipped", "emptied", "removed"])
def test_a_damaged_entry_is_rebuilt(damage, launch, builds, tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_COARSEST_FILE_CLOCK_NS", 0)
    launch.open()
    names = [file.relative_to(launch.cache.folder) for file in launch.cache.folder.rglob("*") if file.is_file()]
    for number, name in enumerate(name for name in names if name.suffix != ".lock"):
        copy = EngineCache(shutil.copytree(launch.cache.folder, tmp_path / str(number)))
        whole = bytearray((file := copy.folder / name).read_bytes())
        if damage == "flipped":
            whole[len(whole) // 2] ^= 1
        file.write_bytes({"cut": whole[:-1], "emptied": b""}.get(damage, whole))
        if damage == "removed":
            file.unlink()
        builds.clear()
        for _ in range(2):
            assert_multiplies(replace(launch, cache=copy).open())
        assert len(builds) == (name.suffix != ".contents") and len(entries(copy)) == 1


def test_processes_that_fill_it_at_once_share_one_entry(launch):
    with ThreadPoolExecutor(3) as pool:
        for runner in list(pool.map(lambda _: RemoteRunner(launch, NO_LIMIT), range(3))):
            assert_multiplies(runner)
    assert len(entries(launch.cache)) == 1 and not list(launch.cache.folder.glob("*/*.partial"))


def test_past_its_size_it_forgets_the_least_used_and_only_its_own(cache, tmp_path, monkeypatch):
    def use(name):
        (tmp_path / "source").write_text(name)
        time.sleep(0.02)
        write = lambda folder: (folder / name).write_bytes(bytes(100))  # noqa: E731
        assert cache.engine({tmp_path / "source": no_weights}, None, write, os.listdir) == [name]

    monkeypatch.setattr(engine_cache, "_MOST_BYTES", 350)
    monkeypatch.setattr(engine_cache, "_ALWAYS_KEPT", 1)
    use("a")
    (root,) = cache.folder.iterdir()
    theirs = [cache.folder / "notes", root / "notes.engine/model", root / ("0" * 32) / "model", tmp_path / "far/model"]
    abandoned = root / f"{'1' * 32}.{'1' * 32}.partial/half"
    for file in (*theirs, abandoned):
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(bytes(1000))
    (root / f"{'2' * 32}.{'0' * 8}.engine").symlink_to(tmp_path / "far")
    for name in "bcade":
        use(name)
    assert sorted(file.name for file in root.glob("*.engine/?")) == ["a", "d", "e"]
    assert all(file.exists() for file in theirs) and not abandoned.parent.exists()
    assert len(list(root.glob("*.lock"))) <= 3


def test_where_it_cannot_serve_it_says_so(launch, tmp_path):
    blocked = replace(launch, cache=EngineCache(launch.file / "cache"))
    for opener in (blocked.open, lambda: RemoteRunner(blocked, NO_LIMIT)):
        with pytest.warns(CacheWarning, match="was not used"):
            assert_multiplies(opener())
    with pytest.warns(CacheWarning, match="cannot keep the engines of ort-cuda"):
        assert_multiplies(replace(launch, target=find_target("ort-cuda", cross=True)).open())
    assert all(TARGETS[name].runtime.cache_refusal({}) for name in ("ort-tensorrt", "openvino-gpu", "torch-cpu"))


def test_a_broken_model_gets_the_runtimes_own_error(launch):
    saved(parse("g (float[1] x) => (float[1] y) { y = Unheard(x) }"), launch.file)
    with pytest.raises(TrialError, match="Unheard"):
        RemoteRunner(launch, NO_LIMIT)
    assert not entries(launch.cache)


def test_load_uses_the_folder_that_the_variable_names(cache, builds, stopwatch, tmp_path, monkeypatch):
    monkeypatch.setenv("NARROWCAST_CACHE_PATH", str(cache.folder))
    narrowcast.optimize(mlp(), (feeds := mlp_feeds(60)), recipes="qdq", targets="ort-cpu").save(tmp_path / "out")
    assert not cache.folder.exists()  # candidates are not worth keeping
    found = [narrowcast.load(tmp_path / "out")(feeds[0]) for _ in range(2)]
    monkeypatch.delenv("NARROWCAST_CACHE_PATH")
    np.testing.assert_array_equal(found, [narrowcast.load(tmp_path / "out")(feeds[0])] * 2)
    assert len(builds) == len(entries(cache)) == 1


def test_a_torch_program_goes_in_the_named_cache_or_beside_inductors_own(cache, tmp_path, monkeypatch):
    """Compiling takes too long here, so the cache is only asked. test_torch_targets.py fills and reads one."""
    asked = []
    monkeypatch.setattr(EngineCache, "engine", lambda self, *arguments: asked.append(self.folder))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    file = SAMPLES / "torch-format-1/model.pt2"
    for named in (cache, None):
        Launch(TARGETS["torch-cpu"], file, {"compiler": "inductor"}, 1, named).open()
    assert asked == [cache.folder, tmp_path / "narrowcast"]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no modes")
@pytest.mark.parametrize("has_home", [True, False])
def test_by_default_a_torch_program_goes_where_only_its_user_can_reach(has_home, tmp_path, monkeypatch):
    from torch._inductor import codecache
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    used = []

    def engine(self, sources, settings, build, load):
        used.append(self.folder)
        build(tmp_path)

    if not has_home:
        (tmp_path / "home").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())  # as torch leaves it
    for name in ("_HEADER_DIR", "_HEADER_LOCK_DIR"):
        monkeypatch.setattr(codecache, name, getattr(codecache, name))
    monkeypatch.setattr(EngineCache, "engine", engine)
    monkeypatch.setattr(
        "torch._inductor.aot_compile", lambda *_, **__: used.extend([cache_dir(), codecache._HEADER_DIR])
    )
    for _ in range(2):
        TARGETS["torch-cpu"].runtime.open(SAMPLES / "torch-format-1/model.pt2", {"compiler": "inductor"}, 1)
    own = used[0]
    assert (own == tmp_path / "home/narrowcast") == has_home
    assert own.stat().st_mode & 0o777 == 0o700
    assert list(map(Path, used)) == [own, own / "inductor", own / "inductor/precompiled_headers"] * 2

"""No command destroys a user's file or leaves half a result, and a shortage is called by its name."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import narrowcast

from graphs import mlp, mlp_feeds, normal, saved
from places import SAMPLES

STORED = SAMPLES / "format-1"
OPTIMIZE = ("optimize", "source.onnx", "--data", "rows.npz", "--target", "ort-cpu", "--recipe", "qdq", "-o", "new")
posix = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's signals and limits")


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    saved(mlp(), tmp_path / "source.onnx")
    np.savez(tmp_path / "rows.npz", x=normal(30, 64))
    np.savez(tmp_path / "feeds.npz", x=np.load(STORED / "arrays.npz")["x"])
    return shutil.copytree(STORED / "result", tmp_path / "result")


@pytest.fixture
def result(stopwatch):
    return narrowcast.optimize(mlp(), mlp_feeds(30), targets="ort-cpu", recipes="qdq")


@pytest.mark.parametrize("name", ["model.pt2", "model.onnx.data", "report.html"])
def test_a_users_file_with_a_results_name_is_kept(result, folder, name):
    (folder / name).write_text("mine")
    before = contents(folder)
    with pytest.raises(narrowcast.InputError, match=f"{name} exists and is not part of an earlier result"):
        result.save(folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "command",
    [
        "run result --data feeds.npz -o source.onnx",
        "run result --data feeds.npz -o rows.npz",
        "run result --data feeds.npz -o result/plan.json",
        "convert source.onnx --dt f16 -o result/model.onnx",
        "convert source.onnx --dt f16 -o result/Report.json",
        "convert source.onnx --dt f16 -o rows.npz",
        "convert source.onnx --dt f16 -o link.onnx",
        "bench source.onnx --json result/report.json",
    ],
)
def test_an_output_never_replaces_a_file_of_another_kind(cli, folder, tmp_path, command):
    (tmp_path / "link.onnx").symlink_to(folder / "model.onnx")
    before = contents(tmp_path)
    status, _, error = cli(*command.split())
    assert status == 2
    assert Path(command.split()[-1]).name in error
    assert contents(tmp_path) == before


def test_an_output_replaces_an_earlier_one(cli, folder):
    for dt in ("f16", "f32"):
        assert cli("convert", "source.onnx", "--dt", dt, "-o", "out.onnx")[0] == 0
        assert cli("run", "result", "--data", "feeds.npz", "-o", "out.npz")[0] == 0
    assert onnx.load("out.onnx") == mlp()


def test_ctrl_c_at_any_rename_leaves_the_old_result_or_the_new(result, folder, tmp_path, monkeypatch):
    result.save(tmp_path / "whole")
    old, new, rename, seen = contents(folder), contents(tmp_path / "whole"), Path.rename, []
    for stop in itertools.count():

        def interrupted(source, destination, turns=itertools.count(-stop)):  # noqa: B008
            rename(source, destination)
            if not next(turns):
                raise KeyboardInterrupt

        monkeypatch.setattr(Path, "rename", interrupted)
        with pytest.raises(KeyboardInterrupt):
            result.save(folder)
        seen.append(contents(folder))
        if seen[-1] != old:
            break
    assert len(seen) > 7
    assert seen[-1] == new


KILLED_WHILE_SAVING = """
import itertools, os, pathlib, sys
from narrowcast.store.folder import write_folder
rename, turns = pathlib.Path.rename, itertools.count(-int(sys.argv[1]))
pathlib.Path.rename = lambda *paths: rename(*paths) if next(turns) else os._exit(9)
texts = dict.fromkeys(["plan.json", "report.json", "report.html"], b"{}")
write_folder(pathlib.Path("result"), {"model.onnx": pathlib.Path("model.onnx"), **texts})
"""


@pytest.mark.parametrize("renames", [5, 8])
def test_a_save_that_was_killed_is_undone_by_the_next_reader(folder, tmp_path, renames):
    before, arrays = contents(folder), np.load(STORED / "arrays.npz")
    saved(mlp(), tmp_path / "model.onnx")
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, str(renames)], cwd=tmp_path).returncode == 9
    assert not (folder / "report.json").exists()
    np.testing.assert_allclose(narrowcast.load(folder)({"x": arrays["x"]})[0], arrays["y"], atol=1e-5)
    assert contents(folder) == before


TERMINATED_WHILE_TIMING = """
import os, signal
import narrowcast.search.testbed
from narrowcast.cli.app import main
narrowcast.search.testbed.time_interleaved = lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)
try:
    main()
finally:
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
"""


@posix
def test_sigterm_saves_the_best_so_far_as_ctrl_c_does(folder, tmp_path):
    """In a process of its own, where no library that another test loaded hears the signal."""
    assert subprocess.run([sys.executable, "-c", TERMINATED_WHILE_TIMING, *OPTIMIZE], cwd=tmp_path).returncode == 130
    assert json.loads((tmp_path / "new/report.json").read_text())["interrupted"]


@posix
def test_a_search_outlives_the_reader_of_its_output(folder, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "narrowcast", *OPTIMIZE, "--time-limit", "5"]
    status = subprocess.run(command, cwd=tmp_path, stdout=writing, stderr=writing).returncode
    os.close(writing)
    assert status == 0
    assert narrowcast.load(tmp_path / "new")({"x": normal(1, 64)})[0].shape == (1, 16)


@posix
def test_a_batch_that_memory_cannot_hold_is_named(folder, tmp_path):
    capped = ["sh", "-c", 'ulimit -v 3500000 && exec "$@"', "sh", sys.executable, "-m", "narrowcast"]
    ended = subprocess.run([*capped, *OPTIMIZE, "--batch", "16000000"], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 2
    assert "Out of memory" in ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_full_temporary_folder_is_blamed_and_not_the_workdir(cli, folder, stopwatch, tmp_path, monkeypatch):
    def full(trial):
        raise OSError(28, os.strerror(28), str(tmp_path / "temporary/profile.json"))

    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    stopwatch.milliseconds = full
    status, _, error = cli(*OPTIMIZE)
    assert status == 2
    assert "set TMPDIR" in error
    assert "new.trials" not in error

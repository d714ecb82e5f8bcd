import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import narrowcast

from graphs import dense, encoder, error_energy, mlp, normal, parse, run, saved
from words import write_tokenizer

OPTIMIZE = ("optimize", "model.onnx", "--data", "data.npz", "-o", "out")
QUICK = ("--target", "ort-cpu", "--recipe", "qdq")


@pytest.fixture(autouse=True)
def files(tmp_path):
    saved(mlp(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=normal(90, 64))


def test_optimize_then_run_with_real_timing(cli):
    status, out, err = cli(*OPTIMIZE, "--json")
    assert (status, err) == (0, "")
    report = json.loads(out)
    assert report == json.loads(Path("out/report.json").read_text())
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "model.onnx",
        "plan.json",
        "report.html",
        "report.json",
    ]
    assert all(trial["latency_ms"]["value"] > 0 for trial in report["trials"])
    assert cli("run", "out", "--data", "data.npz", "-o", "y.npz", "--quiet") == (0, "", "")
    assert error_energy(run(mlp(), {"x": normal(90, 64)}), [np.load("y.npz")["y"]]) < 0.01


def test_text_through_the_tokenizer_beside_the_model(cli, stopwatch, tmp_path):
    saved(encoder(), tmp_path / "model.onnx")
    write_tokenizer(tmp_path)
    random = np.random.default_rng(0)
    lines = [" ".join(f"w{n}" for n in random.integers(100, size=5 + number % 9)) for number in range(60)]
    Path("lines.txt").write_text("\n".join(lines))
    status, out, err = cli("optimize", "model.onnx", "--data", "lines.txt", "-o", "out", *QUICK)
    assert status == 0
    assert "Calibrating" in err
    for part in (
        "Chose int8 weights and inputs on ort-cpu",
        "Speed-up",
        "95% interval",
        "y as values",
        "narrowcast.load('out')",
    ):
        assert part in out
    assert cli("run", "out", "--data", "lines.txt", "-o", "y.npz")[0] == 0
    assert np.load("y.npz")["y/1"].shape == (1, 6, 64)


def test_quiet_prints_nothing(cli, stopwatch):
    assert cli(*OPTIMIZE, *QUICK, "--quiet") == (0, "", "")


def test_the_trace_shows_and_saves_each_pass(cli, stopwatch):
    _, out, _ = cli(*OPTIMIZE, *QUICK, "--trace-dir", "passes")
    assert "Gemm -1, MatMul +1" in next(line for line in out.splitlines() if "split_gemms" in line)
    graphs = sorted(Path("passes").iterdir())
    assert all(graph.stem.partition("-")[2] in out for graph in graphs)
    feed = {"x": normal(4, 64)}
    np.testing.assert_allclose(run(graphs[0], feed), run(mlp(), feed), atol=1e-5)
    np.testing.assert_array_equal(run(graphs[-1], feed), run("out/model.onnx", feed))


def test_inspect(cli):
    contents = json.loads(cli("inspect", "model.onnx", "--json")[1])
    assert contents["inputs"] == [{"name": "x", "type": "float32", "shape": ["batch", 64]}]
    assert [layer["weights"] for layer in contents["layers"]] == [64 * 128, 128 * 128, 128 * 16]


def test_names_stay_text(cli, tmp_path):
    model = parse("g (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=dense(8, 8, 0))
    model.graph.node[0].name = "[red]layer[/red]\x1b[2J"
    assert "[red]layer[/red]\\x1b[2J" in cli("inspect", saved(model, tmp_path / "odd.onnx"))[1]


def test_targets(cli, target):
    assert json.loads(cli("targets", "--json")[1])["targets"][target.name]["features"] == sorted(
        target.runtime.features
    )
    assert target.name in cli("targets")[1]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "narrowcast", "optimize", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--budget" in done.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "openvino", "huggingface_hub"}


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import narrowcast\nprint('once')\n"
        "narrowcast.optimize('model.onnx', 'data.npz', targets='ort-cpu', recipes='f32')"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "once\n", "")


def cut(name):
    Path(name).write_bytes(Path(name).read_bytes()[:5000])


def with_unknown_op():
    model = mlp()
    model.graph.node[2].op_type = "Mystery"
    onnx.save(model, "model.onnx")


def without_its_weights():
    onnx.save(mlp(), "model.onnx", save_as_external_data=True, location="weights.bin")
    Path("weights.bin").unlink()


BAD_FILES = {
    "model.onnx does not exist": lambda: Path("model.onnx").unlink(),
    "cut off or in another format": lambda: cut("model.onnx"),
    "cannot be read as ONNX": lambda: Path("model.onnx").write_text("<html>Not found</html>"),
    "not a whole ONNX model": lambda: Path("model.onnx").write_bytes(b""),
    "Mystery": with_unknown_op,
    "weights.bin": without_its_weights,
    "data.npz does not exist": lambda: Path("data.npz").unlink(),
    "not a whole .npz": lambda: cut("data.npz"),
    "lacks the model's input x float32[batch, 64]. It has 'arr_0'": lambda: np.savez("data.npz", normal(3, 64)),
    "has the shape [1, 63]": lambda: np.savez("data.npz", x=normal(3, 63)),
    "has the type int64": lambda: np.savez("data.npz", x=np.ones((3, 64), np.int64)),
    "no samples": lambda: np.savez("data.npz", x=normal(0, 64)),
    "never unpickled": lambda: np.savez("data.npz", x=np.array([{}], object)),
    "differ in length": lambda: np.savez("data.npz", x=normal(3, 64), label=[1, 2]),
    "all NaN": lambda: np.savez("data.npz", x=np.nan * normal(3, 64)),
    "not a folder": lambda: Path("out").write_text("mine"),
}
BAD_FLAGS = {
    "--budget=-1%": "makes no sense",
    "--budget=150%": "makes no sense",
    "--budget=nan": "makes no sense",
    "--budget=small": "makes no sense",
    "--budget=5": "Did you mean 5%?",
    "--trace-dir=data.npz": "Cannot save the trace",
    "--batch=100000000": "Give a smaller one",
    "--target=tpu": "Choose from: ort-cpu, openvino-cpu",
    "--objective=joy": "Unknown objective",
    "--metric=accuracy": "have no 'label'",
    "--recipe=int3": "Unknown recipe",
    "--calibration=magic": "Unknown calibration",
    "--method=smooth=2": "from 0 to 1",
    "--method=smooth": "NAME=VALUE",
    "--output-kind=z=values": "Unknown output 'z'",
    "--input-dim=x=1x65": "the model takes x float32[batch, 64]",
    "--batch=0": "batch size",
    "--time-limit=0": "time limit",
    "--output=.": "overwrite the input model",
    "--workdir=out/trials": "inside the result folder",
    "--workdir=data.npz": "Cannot work in",
    "--plan=data.npz": "Cannot read data.npz",
}


def assert_refused(answer, cause):
    status, out, err = answer
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("Error: ")
    assert cause in err
    assert not Path("out").is_dir()
    assert not Path("out.trials").exists()


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_message(cli, cause):
    BAD_FILES[cause]()
    assert_refused(cli(*OPTIMIZE, "--quiet"), cause)


@pytest.mark.parametrize("flag", BAD_FLAGS)
def test_a_bad_flag_gets_one_message(cli, flag):
    assert_refused(cli(*OPTIMIZE, "--quiet", flag), BAD_FLAGS[flag])


def test_a_nan_label_is_named(cli):
    np.savez("data.npz", x=normal(9, 64), label=np.where(np.arange(9)[:, None] == 3, np.nan, normal(9, 16)))
    assert_refused(cli(*OPTIMIZE, *QUICK, "--quiet", "--metric=mae"), "Sample 4 has NaN or inf in its label")


def test_a_trace_never_overwrites_the_input(cli):
    Path("model.onnx").rename("03-fold_constants.onnx")
    answer = cli("optimize", "03-fold_constants.onnx", *OPTIMIZE[2:], "--quiet", "--trace-dir=.")
    assert_refused(answer, "could overwrite the input model")


def test_the_version(cli):
    assert cli("--version") == (0, f"{narrowcast.__version__}\n", "")

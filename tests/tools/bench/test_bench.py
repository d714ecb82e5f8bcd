"""`narrowcast bench`. No test rests on how fast the machine is."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from narrowcast.errors import InputError
from narrowcast.measure.cores import CAN_PIN
from narrowcast.runtimes.registry import TARGETS
from narrowcast.runtimes.runner import Runner
from narrowcast.tools.bench import loads
from narrowcast.tools.bench.bench_file import LoadRecord
from narrowcast.tools.bench.instances import Instances
from narrowcast.tools.bench.suite import gather_cases

from faulty import CrashesOnIntegerOps, Hangs, on_ort
from graphs import mlp, normal, parse, saved
from in_process import run_workers_here
from places import SAMPLES

STORED = SAMPLES / "format-1"
QUICK = ("--loads", 1, "--iterations", 2, "--warmup", 1)
two_cpus = pytest.mark.skipif(
    not CAN_PIN or len(psutil.Process().cpu_affinity()) < 2, reason="needs two CPUs to pin to"
)
needs_openvino = pytest.mark.skipif(bool(TARGETS["openvino-cpu"].runtime.absence()), reason="OpenVINO is not installed")


@pytest.fixture
def bench(cli, tmp_path):
    """Returns the exit status, the cases that were stored by name, and all that was printed."""
    saved(mlp(), tmp_path / "mlp.onnx")

    def call(*arguments):
        status, out, err = cli("bench", *arguments, "--json", "out.json")
        stored = json.loads(Path("out.json").read_text())["cases"] if status != 2 else []
        return status, {case["name"]: case for case in stored}, out + err

    return call


@pytest.fixture
def here(monkeypatch):
    """Models run in this process, and the timer records its calls and gives each of a run 1, 2, 3, ... ms."""
    run_workers_here(monkeypatch)
    calls = []

    def time_calls(runner, batches, warmup, count, seconds):
        runner(batches[0])
        if "x0" in batches[0]:  # the control
            return [0.005] * count
        calls.append((warmup, count, {name: array.shape for name, array in batches[0].items()}))
        return [0.001 * (1 + number) for number in range(count)]

    monkeypatch.setattr(Runner, "_time_calls", time_calls)
    return calls


def test_the_figures_are_those_of_the_timed_calls(bench, here):
    status, cases, out = bench("mlp.onnx", "--batch", 4, "--loads", 2, "--iterations", 72, "--warmup", 3)
    speed = cases["mlp"]["speed"]
    # Each of 12 runs in a load takes 1, 2 and 3 ms for three calls of four samples.
    assert (status, speed["calls"], len(speed["loads"])) == (0, 72, 2)
    assert speed["rate"]["value"] == pytest.approx(2000)
    assert speed["latency_ms"] == pytest.approx({"p50": 2, "p90": 3, "p99": 3})
    assert speed["loads"][0]["control_rate"] == pytest.approx(200)
    assert here[-1][2] == {"x": (4, 64)}
    assert "2,000" in out


@pytest.mark.parametrize(("iterations", "loads"), [(1, 1), (5, 5), (100, 6)])
def test_exactly_as_many_calls_are_timed_as_were_asked_for(bench, here, iterations, loads):
    speed = bench("mlp.onnx", "--iterations", iterations, "--warmup", 0)[1]["mlp"]["speed"]
    assert (speed["calls"], len(speed["loads"])) == (iterations, loads)
    assert {warmup for warmup, *_ in here[1:]} == {0}


@pytest.mark.parametrize(("spread", "seconds", "wanted"), [(0.01, 1, 6), (0.027, 1, 9), (0.2, 1, 16), (0.2, 6, 8)])
def test_loads_go_on_until_the_rate_settles_or_time_is_up(spread, seconds, wanted):
    sampling = loads.Sampling(None, [[0]], {}, loads.Schedule(), None)
    while not sampling.done:
        machine = 1 + len(sampling.loads)  # which the control takes out
        rate = np.exp(spread * (-1) ** len(sampling.loads))
        sampling.loads.append(LoadRecord.model_construct(rate=rate * machine, control_rate=machine))
        sampling.seconds += seconds
    assert len(sampling.loads) == wanted


def test_a_suite_converts_checks_and_profiles(bench, here, tmp_path):
    (tmp_path / "suite").mkdir()
    np.savez(tmp_path / "suite/samples.npz", x=normal(24, 64))
    Path("suite/cases.toml").write_text("""
        model = "../mlp.onnx"
        [[case]]
        name = "half"
        dt = "fp16"
        input_dims = { x = "3x64" }
        [[case]]
        name = "codes"
        dt = "int8"
        data = "samples.npz"
        batch = 2
    """)
    status, cases, out = bench("suite/cases.toml", "--verify", "--profile", "--batch", 3, *QUICK)
    assert status == 0
    assert [(case["batch"], case["shapes"]) for case in cases.values()] == [(3, {"x": [3, 64]}), (2, {"x": [2, 64]})]
    half, codes = (case["accuracy"] for case in cases.values())
    assert half["result"] == codes["result"] == "passed"
    assert 0 < half["error"] < 0.002 < codes["error"]
    assert sum(line["kernels"] for line in cases["codes"]["profile"] if line["precision"] == "int8") == 3
    assert "int8" not in {line["precision"] for line in cases["half"]["profile"]}
    assert "codes at batch 2: The suite's batch overrules the flag." in out


@needs_openvino
def test_bf16_runs_with_its_hint_and_a_float_model_is_checked_on_the_other_runtime(bench, here):
    Path("s.toml").write_text('model = "mlp.onnx"\ntarget = "OpenVINO-CPU"\n[case.plain]\n[case.narrow]\ndt = "bf16"')
    status, cases, _ = bench("s.toml", "--verify", "--profile", *QUICK)
    assert status == 0
    assert [case["runtime_options"]["INFERENCE_PRECISION_HINT"] for case in cases.values()] == ["f32", "bf16"]
    assert cases["plain"]["accuracy"]["detail"].endswith("mlp.onnx on ort-cpu.")
    assert {line["precision"] for line in cases["plain"]["profile"]} == {"f32"}


def test_a_wrong_model_fails_its_check_and_is_still_timed(bench, here):
    wrong = mlp()
    wrong.graph.node[2].op_type = "Abs"
    saved(wrong, Path("wrong.onnx"))
    status, cases, out = bench("wrong.onnx", "mlp.onnx", "--verify", "--reference", "mlp.onnx", *QUICK)
    assert (status, [case["accuracy"]["result"] for case in cases.values()]) == (1, ["failed", "passed"])
    assert cases["wrong"]["speed"]
    assert "wrong: accuracy failed. Output 'y'" in out


def test_the_timed_batch_is_checked_with_rows_that_differ(bench, here):
    signature = "f (float[n, 8] x) => (float[n, 8] y) "
    saved(parse(signature + "{ y = Identity(x) }"), Path("same.onnx"))
    saved(parse(signature + "{ most = ReduceMax(x, rows)  y = Max(x, most) }", rows=[0]), Path("mixed.onnx"))
    for batch, result in ((1, "passed"), (4, "failed")):
        cases = bench("mixed.onnx", "--batch", batch, "--verify", "--reference", "same.onnx", *QUICK)[1]
        assert cases["mixed"]["accuracy"]["result"] == result


@pytest.mark.parametrize(
    ("inputs", "batch"), [("float[64] x", 1), ("float[64] g, float[n, 64] x", 1), ("float[64] g, float[8, 64] x", 8)]
)
def test_a_vector_is_not_taken_for_a_batch(bench, here, inputs, batch):
    saved(parse(f"f ({inputs}) => (float[] y) {{ y = Relu(x) }}"), Path("m.onnx"))
    assert bench("m.onnx", *QUICK)[1]["m"]["batch"] == batch


def test_a_case_that_needs_too_many_cores_is_a_row(bench, here):
    Path("s.toml").write_text('model = "mlp.onnx"\n[case.wide]\ninstances = 5000\n[case.plain]')
    status, cases, _ = bench("s.toml", *QUICK)
    assert (status, bool(cases["plain"]["speed"])) == (1, True)
    assert "5000 instances" in cases["wide"]["failure"]


def test_a_check_without_a_float_model_says_so(bench, here):
    shutil.copytree(STORED / "result", "fast")
    status, cases, out = bench("fast", "fast/model.onnx", "--verify", *QUICK)
    assert (status, [case["accuracy"]["result"] for case in cases.values()]) == (0, ["not checked"] * 2)
    assert "source.onnx, is not here" in out
    assert "The file is quantized" in out
    shutil.copy(STORED / "source.onnx", ".")
    assert bench("fast", "--verify", *QUICK)[1]["fast"]["accuracy"]["result"] == "passed"
    assert bench("fast", "--verify", "--reference", "gone.onnx", *QUICK)[1]["fast"]["accuracy"]["result"] == "failed"


def test_a_folder_is_checked_only_against_the_model_that_it_was_made_from(bench, here):
    shutil.copytree(STORED / "result-with-page", "fast")
    shutil.copy("mlp.onnx", "source.onnx")
    assert "not checked. source.onnx is not the model that it was made from" in bench("fast", "--verify", *QUICK)[2]
    shutil.copy(STORED / "source.onnx", ".")
    assert bench("fast", "--verify", *QUICK)[1]["fast"]["accuracy"]["result"] == "passed"


def test_cases_that_fail_become_rows(bench, here):
    Path("torn.onnx").write_bytes(Path("mlp.onnx").read_bytes()[:999])
    saved(parse("f (float[n] x) => (float[3] y) { y = Reshape(x, s) }", s=[3]), Path("shaped.onnx"))
    status, cases, out = bench("torn.onnx", "gone.onnx", "shaped.onnx", "mlp.onnx", "--target", "ort-cpu", *QUICK)
    assert (status, [bool(case["speed"]) for case in cases.values()]) == (1, [False, False, False, True])
    assert "does not exist" in cases["gone"]["failure"]
    assert "--input-dim" in cases["shaped"]["failure"]
    assert "torn failed: " in out


@pytest.mark.parametrize(("faulty", "words"), [(CrashesOnIntegerOps, "crashed"), (Hangs, "still running after 8 s")])
def test_a_runtime_that_crashes_or_hangs_costs_one_case(bench, monkeypatch, faulty, words):
    model = mlp()
    model.doc_string = "MatMulIntegerToFloat"  # which is what sets these targets off
    saved(model, Path("bad.onnx"))
    monkeypatch.setitem(TARGETS, "ort-cpu", on_ort(faulty))
    status, cases, _ = bench("bad.onnx", "mlp.onnx", "--target", "ort-cpu", "--timeout", 8, *QUICK)
    assert status == 1
    assert words in cases["bad"]["failure"]
    assert cases["mlp"]["speed"]["calls"] == 2


@two_cpus
def test_instances_are_pinned_apart_and_their_memory_is_counted(bench, monkeypatch):
    weights = np.ones((4096, 4096), np.float32)
    saved(parse("f (float[1, 4096] x) => (float[1, 4096] y) { y = MatMul(x, w) }", w=weights), Path("big.onnx"))
    seen, time = [], Instances.time

    def watched(self, *arguments):
        workers = [psutil.Process(runner.pid) for runner in self.runners]
        seen.append(([w.cpu_affinity() for w in workers], sum(w.memory_info().rss for w in workers)))
        return time(self, *arguments)

    monkeypatch.setattr(Instances, "time", watched)
    speed = bench("big.onnx", "--instances", 2, *QUICK)[1]["big"]["speed"]
    (first, second), held = seen[0]
    assert len(first) == len(second) == 1
    assert first != second
    assert speed["calls"] == 4
    assert 2 * weights.nbytes < held <= 1.02 * speed["peak_bytes"] < held + 6 * weights.nbytes
    assert speed["load_seconds"] > 0


@two_cpus
def test_a_compiled_folder_runs_on_its_own_devices(bench):
    shutil.copytree(STORED.with_name("deploy-format-1"), ".", dirs_exist_ok=True)
    status, cases, out = bench("compiled", "--batch", 3, "--verify", "--profile", *QUICK)
    case = cases["compiled"]
    assert (status, case["cores_per_instance"], case["accuracy"]["result"]) == (0, None, "passed")
    assert case["profile"]
    assert "Try --batch 32" in out


def test_names_stay_text(bench, here):
    Path("s.toml").write_text('[[case]]\nname = "[red]\\u001b[2J"\nmodel = "mlp.onnx"')
    out = bench("s.toml", *QUICK)[2]
    assert r"[red]\x1b[2J" in out
    assert "\x1b" not in out


def test_the_host_and_the_versions_are_stored(bench, here):
    import onnxruntime

    bench("mlp.onnx", *QUICK)
    stored = json.loads(Path("out.json").read_text())
    assert (stored["format"], stored["host"]["targets"]["ort-cpu"]["version"]) == (1, onnxruntime.__version__)
    assert stored["host"]["cores"] == psutil.cpu_count(logical=False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["gone.onnx"], "does not exist"),
        (["gone.toml"], "Cannot read the suite"),
        (["mlp.onnx", "mlp.onnx"], "there twice"),
        (["mlp.onnx", "other.onnx", "--name", "a"], "names one model"),
        (["mlp.onnx", "--instances", 5000], "5000 instances"),
        (["mlp.onnx", "--reference", "mlp.onnx"], "are for --verify"),
        (["mlp.onnx", "--target", "abacus"], "Unknown target"),
        (["mlp.onnx", "--loads", 4, "--iterations", 1], "Give at least 4"),
        (["mlp.onnx", "--timeout", 0], "--timeout"),
    ],
)
def test_bad_input(bench, arguments, words):
    status, _, out = bench(*arguments)
    assert status == 2
    assert words in out


def test_only_earlier_results_are_overwritten(cli):
    saved(mlp(), Path("mlp.onnx"))
    assert cli("bench", "mlp.onnx", "--json", "mlp.onnx")[0] == 2
    assert onnx.load("mlp.onnx") == mlp()


def test_lone_files_are_named_by_as_much_of_their_path_as_tells_them_apart():
    sources = ["a/x/model.onnx", "b/x/model.onnx", "b/y/model.ONNX", "v1.2.onnx", "fast/", "hf://owner/name"]
    assert [case.name for case in gather_cases(sources, {})] == [
        "a/x/model",
        "b/x/model",
        "y/model",
        "v1.2",
        "fast",
        "name",
    ]


CLEAN = '[[case]]\nname = "a"\nmodel = "m.onnx"\nbatch = [1, 8]\ninput_dims = { x = [1, 64] }\nresize = 256\n'


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff# nightly\r\n\r\n" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("[[case]]", "format = 1\n[[Cases]]")
        .replace("model", "MODEL")
        .replace("input_dims", "input-dims"),
        CLEAN.replace('[[case]]\nname = "a"', "[case.a]").replace("[1, 64]", '"1 X 64"'),
    ],
)
def test_a_suite_as_people_type_it(tmp_path, text):
    (file := tmp_path / "s.toml").write_bytes(text.encode())
    found = [(c.name, c.model, c.batch, c.input_dims, c.data_options) for c in gather_cases([str(file)], {})]
    assert found == [("a", str(tmp_path / "m.onnx"), batch, {"x": [1, 64]}, {"resize": 256}) for batch in (1, 8)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no cases"),
        ('[case]\nmodel = "m.onnx"', "has no cases"),
        ("[[case]]\nmodel = m.onnx", "line 2"),
        ('[[case]]\nname = "a"', "case 1 has no model"),
        (CLEAN + "bacth = 2", "case 1 has the unknown key 'bacth'"),
        (CLEAN + "Batch = 2", "two spellings"),
        (CLEAN.replace("[1, 8]", "0"), "batch cannot be 0"),
        (CLEAN.replace("[1, 8]", "true"), "batch cannot be True"),
        (CLEAN.replace("[1, 64]", '"wide"'), "Write a shape such as 1x128"),
        (CLEAN + CLEAN, "'a' is there twice"),
        ("format = 2\n" + CLEAN, "Upgrade narrowcast"),
        (CLEAN.replace("[1, 8]", str(list(range(1, 1002)))), "over 1000 cases"),
    ],
)
def test_a_bad_suite_names_the_cause(tmp_path, text, words):
    (file := tmp_path / "s.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        gather_cases([str(file)], {})


def test_a_stored_suite_opens():
    cases = gather_cases([str(STORED.with_name("bench-format-1") / "suite.toml")], {})
    assert [(case.name, case.dt, case.batch) for case in cases] == [("int8", "int8", 4), ("lost", None, None)]
    assert Path(cases[0].model).samefile(STORED / "source.onnx")

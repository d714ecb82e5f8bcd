"""Every stored sample opens whole, whatever its version."""

import json
import shutil

import onnx
import pytest

import narrowcast
from narrowcast.runtimes.generation.manifest import COMPANIONS, GENAI_CONFIG, Manifest
from narrowcast.store.folder import read_stored
from narrowcast.store.journal import Journal
from narrowcast.store.plan_file import PlanFile
from narrowcast.store.report import Report
from narrowcast.tools.bench.bench_file import BenchFile
from narrowcast.tools.deploy.deployment import CompiledReport, Deployment

from graphs import error_energy, normal, run
from places import SAMPLES

SOURCE = SAMPLES / "format-1/source.onnx"
KINDS = {"plan.json": PlanFile, "deployment.json": Deployment, "results.json": BenchFile, "report.json": Report}
KINDS |= {"generation.json": Manifest}
# A folder that generates also holds files in the formats of other libraries.
OURS = sorted(file for file in SAMPLES.rglob("*.json") if file.name not in (*COMPANIONS, GENAI_CONFIG))


def holds(new, old):
    if isinstance(old, dict):
        return all((key == "format" and isinstance(value, int)) or holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) >= len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("file", OURS, ids=lambda file: str(file.relative_to(SAMPLES)))
def test_no_value_is_lost_or_changed(file):
    kind = CompiledReport if file.parts[-2:] == ("compiled", "report.json") else KINDS[file.name]
    assert holds(json.loads(read_stored(kind, file).to_text()), json.loads(file.read_text()))


@pytest.mark.parametrize("name", ["result", "compiled"])
def test_a_format_2_folder_runs(name):
    feed = {"x": normal(4, 32)}
    with narrowcast.load(SAMPLES / "format-2" / name) as runner:
        assert 0 < error_energy(run(SOURCE, feed), runner(feed)) < 1e-3


def test_a_format_2_journal_opens(tmp_path):
    shutil.copy(SAMPLES / "format-2/trials/journal.jsonl", tmp_path)
    timings = Journal(tmp_path).values("race")
    assert {len(timing["rounds"]) for timing in timings} == {2}


@pytest.mark.parametrize(("version", "stated", "levels"), [(1, False, [4, 4]), (2, True, [4, 4]), (2, False, [])])
def test_the_plan_says_whether_matmulnbits_rounds_its_inputs(version, stated, levels, stopwatch, tmp_path):
    plan = json.loads((SAMPLES / "format-2/result/plan.json").read_text())
    if not stated:
        plan["rewrites"].remove("quantize_nbits_inputs")
    (tmp_path / "plan.json").write_text(json.dumps(plan | {"format": version}))
    narrowcast.optimize(SOURCE, plan=tmp_path / "plan.json").save(tmp_path / "out")
    nodes = [node for node in onnx.load(tmp_path / "out/model.onnx").graph.node if node.op_type == "MatMulNBits"]
    assert len(nodes) == 2
    assert [a.i for node in nodes for a in node.attribute if a.name == "accuracy_level"] == levels

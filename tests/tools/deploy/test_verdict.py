"""What becomes of a result's verdict when compiling changes its numbers."""

import json

import numpy as np
import pytest

import narrowcast
from narrowcast import InputError
from narrowcast.quantization.plan import BF16_KERNELS
from narrowcast.runtimes.registry import TARGETS

from deploying import compiled, hurry
from graphs import encoder, encoder_feeds, error_energy, mlp, normal, run

ROWS = normal(60, 64)


@pytest.fixture(autouse=True)
def quickly(monkeypatch, stopwatch):
    hurry(monkeypatch)


@pytest.fixture
def dynamic(tmp_path):
    """Its scales come from whichever rows share a call, so micro-batches change it on every CPU."""
    feeds = [{"x": row[None]} for row in ROWS]
    narrowcast.optimize(mlp(), feeds, budget="1%", targets="ort-cpu", recipes=["dynamic"]).save(tmp_path / "result")
    return tmp_path / "result"


def verdict_on(rows, source, strategy="micro_batch_size = 4"):
    data = source.with_name("data.npz")
    np.savez(data, x=rows)
    folder, report = compiled(source.parent, source, strategy, data=str(data))
    return folder, report["result_verdict"], report["warnings"]


def test_a_small_change_is_measured_and_found_in_budget(dynamic):
    assert verdict_on(ROWS, dynamic, "num_devices = 2")[1]["status"] == "unchanged"
    folder, verdict, _ = verdict_on(ROWS, dynamic)
    assert (verdict["status"], verdict["samples"], 1e-3 < verdict["normalized_error"] < 0.1) == ("in budget", 60, True)
    with narrowcast.load(folder) as runner:
        loss = error_energy(run(mlp(), {"x": ROWS}), runner({"x": ROWS}))
    assert loss < float(verdict["conclusion"].split("at most ")[1].split("%")[0]) / 100 < 0.01


def test_a_change_that_breaks_the_budget_is_refused(dynamic):
    report = json.loads((dynamic / "report.json").read_text())
    report["quality"]["loss"] |= {"value": 1e-7, "high": 1e-7}
    (dynamic / "report.json").write_text(json.dumps(report | {"budget": "0.0001%"}))
    with pytest.raises(InputError, match=r"takes the result over its budget of 0\.0001%"):
        verdict_on(ROWS, dynamic)
    assert not list(dynamic.parent.glob("compiled*/"))


def test_a_change_that_cannot_be_judged_withdraws_the_verdict(dynamic):
    def withdrawn(verdict, warnings):
        assert (verdict["status"], verdict["conclusion"] in warnings) == ("unchecked", True)
        return verdict["conclusion"]

    generated = compiled(dynamic.parent, dynamic, "micro_batch_size = 4")[1]
    assert "Give --data to check" in withdrawn(generated["result_verdict"], generated["warnings"])
    assert "too few to judge" in withdrawn(*verdict_on(ROWS[:8], dynamic)[1:])
    assert "to fill a micro-batch" in withdrawn(*verdict_on(ROWS[:1], dynamic)[1:])
    report = json.loads((dynamic / "report.json").read_text())
    no_margin = report | {"budget": f"{report['quality']['loss']['high']:.6%}"}
    by_metric = report | {"quality": report["quality"] | {"method": "metric"}}
    for changed, words in ((no_margin, "the loss may now be"), (by_metric, "as the result was scored")):
        (dynamic / "report.json").write_text(json.dumps(changed))
        assert words in withdrawn(*verdict_on(ROWS, dynamic)[1:])


def test_cuts_in_bf16_are_reported_as_what_they_do(stopwatch, tmp_path):
    """OpenVINO keeps the last ops of a file in f32, and a cut makes more ops the last."""
    target = TARGETS["openvino-cpu"]
    if target.runtime.absence() or BF16_KERNELS not in target.runtime.features:
        pytest.skip("needs OpenVINO on a CPU with bf16")
    stopwatch.milliseconds = lambda trial: 10 * 0.8 ** (len(trial.plan.integer_layers) + trial.plan.asks_for_bf16)
    result = narrowcast.optimize(encoder(), encoder_feeds(12), budget="50%", targets=target.name, recipes=["qdq"])
    assert BF16_KERNELS in result.report["cpu_features"]
    result.save(source := tmp_path / "result")
    ids = np.random.default_rng(0).integers(100, size=(24, 8))
    np.savez(data := tmp_path / "data.npz", input_ids=ids, attention_mask=np.ones_like(ids))
    folder, report = compiled(tmp_path, source, "num_devices = 6", data=str(data))
    feeds = [{"input_ids": row[None], "attention_mask": np.ones((1, 8), np.int64)} for row in ids]
    with narrowcast.load(source) as whole, narrowcast.load(folder) as cut:
        change = max(error_energy(whole(feed), cut(feed)) for feed in feeds)
    assert report["result_verdict"]["status"] == ("in budget" if change > 1e-10 else "unchanged")

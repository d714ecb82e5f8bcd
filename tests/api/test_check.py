"""Saved results on new data, against losses worked out on a plain runtime."""

import json
import shutil

import numpy as np
import pytest
from decoders import WORDS, export

import narrowcast
from narrowcast import InputError

from graphs import error_energy, mlp, mlp_feeds, normal, parse, run, saved
from places import SAMPLES

pytestmark = pytest.mark.usefixtures("stopwatch")
QUICK = {"targets": "ort-cpu", "recipes": "qdq", "threads": 1}


@pytest.fixture
def stored(tmp_path):
    """The folder of a small result of format 2, with its original beside it."""
    shutil.copy(SAMPLES / "format-1/source.onnx", tmp_path)
    np.savez(tmp_path / "new.npz", x=normal(40, 32, seed=5))
    return shutil.copytree(SAMPLES / "format-2/result", tmp_path / "result")


def edit(folder, settings=(), quality=(), **changes):
    report = json.loads((folder / "report.json").read_text())
    report["repeat"]["settings"].update(settings)
    report["quality"].update(quality)
    (folder / "report.json").write_text(json.dumps(report | changes))


def test_drifted_data_is_over_budget(cli, tmp_path):
    model = saved(mlp(), tmp_path / "m.onnx")
    narrowcast.optimize(model, mlp_feeds(90), **QUICK).save("fast")
    for scale, status, verdict in ((1, 0, "In budget."), (8, 1, "Over budget.")):
        np.savez("new.npz", x=(rows := normal(60, 64, seed=9, scale=scale)))
        code, out, _ = cli("check", "fast", "--data", "new.npz", "--json")
        report, wanted = json.loads(out), error_energy(run(model, {"x": rows}), run("fast/model.onnx", {"x": rows}))
        assert (code, report["verdict"], report["loss"]["samples"]) == (status, verdict, 60)
        assert (wanted > 0.01) == bool(status)
        assert report["loss"]["value"] >= 0.98 * wanted  # a ruined channel counts for more
    assert cli("check", "fast", "--data", "new.npz", "-q") == (1, "", "")


def test_a_budget_that_is_given_replaces_the_saved_one(cli, stored):
    assert cli("check", stored, "--data", "new.npz")[0] == 0
    status, out, _ = cli("check", stored, "--data", "new.npz", "--budget", "0.001%")
    assert (status, "the budget is 0.001%" in out, "40 samples" in out) == (1, True, True)


def test_every_sample_is_used(stored):
    assert narrowcast.check(stored, {"x": normal(1030, 32)}).report["loss"]["samples"] == 1030


def test_the_metric_is_used_where_there_are_labels(stored, tmp_path):
    edit(stored, {"labels": "truth"}, {"method": "accuracy", "output_kinds": {"y": "classes"}})
    rows = normal(60, 32, seed=3)
    own, other = (run(file, {"x": rows})[0].argmax(1) for file in (tmp_path / "source.onnx", stored / "model.onnx"))
    labels = np.where(np.arange(60) % 2, own, 0)
    report = narrowcast.check(stored, {"x": rows, "truth": labels}).report
    assert (report["method"], report["output_kinds"], report["notes"]) == ("accuracy", {"y": "classes"}, [])
    assert (report["float_score"], report["score"]) == (np.mean(own == labels), np.mean(other == labels))
    assert {part["name"]: part["samples"] for part in report["slices"]["listed"]}["class 0"] == np.sum(labels == 0)

    unlabelled = narrowcast.check(stored, {"x": rows})
    assert unlabelled.report["method"] == "distance"
    assert "The data has no labels. So the loss is the distance" in str(unlabelled)
    with pytest.raises(InputError, match="60 of 60 samples have no"):
        narrowcast.check(stored, {"x": rows}, metric="accuracy")


def test_an_absolute_budget_holds_only_for_its_own_score(stored, tmp_path):
    edit(stored, {"higher_is_better": False}, {"method": "evaluate"}, budget="2")
    with pytest.raises(InputError, match=r"budget of 2 is in the units of evaluate.*--budget"):
        narrowcast.check(stored, tmp_path / "new.npz")
    assert "No evaluate was given" in str(narrowcast.check(stored, tmp_path / "new.npz", budget="1%"))
    scores = iter([10.0, 13.0])
    checked = narrowcast.check(stored, tmp_path / "new.npz", lambda run: next(scores))
    assert (bool(checked), checked.report["loss"]["value"]) == (False, 3)


def test_the_original_must_be_there_and_be_the_same(cli, stored, tmp_path):
    command = ("check", stored, "--data", "new.npz")
    (tmp_path / "source.onnx").rename("moved.onnx")
    status, _, error = cli(*command)
    assert (status, "source.onnx, which is not there" in error, "--model" in error) == (2, True, True)
    assert cli(*command, "--model", "moved.onnx")[0] == 0
    shutil.copy(stored / "model.onnx", "source.onnx")
    status, _, error = cli(*command)
    assert (status, "is not the model that" in error, "not 4542bf2231c6" in error) == (2, True, True)


def test_a_compiled_folder_is_refused():
    with pytest.raises(InputError, match="compiled model"):
        narrowcast.check(SAMPLES / "format-2/compiled", {"x": normal(4, 32)})


@pytest.mark.parametrize("name", ["result", "result-with-page"])
def test_format_1(name):
    folder, feed = SAMPLES / "format-1" / name, {"x": normal(30, 32)}
    wanted = error_energy(run(folder.parent / "source.onnx", feed), run(folder / "model.onnx", feed))
    checked = narrowcast.check(folder, feed)
    assert checked.report["loss"]["value"] == pytest.approx(wanted, rel=0.1)
    with pytest.raises(InputError, match=r"the result itself|is not the model"):
        narrowcast.check(folder, feed, model=folder / "model.onnx")


def test_a_result_runs_on_its_own_state(stored, tmp_path):
    def step(gain):
        text = "g (float[1, 4] x, float[1, 4] a) => (float[1, 4] b) { kept = Mul(a, gain)  b = Add(kept, x) }"
        return parse(text, gain=gain)

    model, feeds = saved(step(0.999), tmp_path / "step.onnx"), {"x": 5 + normal(9, 4), "a": normal(9, 4)}
    narrowcast.optimize(model, feeds, state={"a": "b"}, **QUICK).save(folder := tmp_path / "stream")
    saved(step(0.99), folder / "model.onnx")
    checked = narrowcast.check(folder, feeds)
    assert checked.report["loss"]["value"] < 1e-4
    assert (bool(checked), "calls on its own state" in checked.report["verdict"]) == (False, True)


def test_a_decoder_takes_text_in_other_columns(tmp_path):
    texts = [" ".join(f"w{n}" for n in row) for row in np.random.default_rng(0).integers(WORDS, size=(12, 20))]
    (tmp_path / "old.csv").write_text("\n".join(["id,story", *(f"1,{text}" for text in texts[:6])]))
    (tmp_path / "new.txt").write_text("\n".join(texts[6:]))
    settings = {"text_column": "story", "max_length": 12, "budget": "5%", "batch": 2, **QUICK}
    narrowcast.optimize(export(tmp_path), tmp_path / "old.csv", **settings).save(tmp_path / "fast")
    report = narrowcast.check(tmp_path / "fast", tmp_path / "new.txt").report
    assert (report["samples"], report["output_kinds"]["present_key"]) == (6 * 20 // 12, "state")  # in windows
    assert 0 < report["loss"]["value"] < 0.05
    assert "--text-column story did not fit" in report["notes"][0]
    assert any("12 tokens" in note for note in report["notes"])


@pytest.mark.parametrize("target", ["torch-cpu", "ort-cpu"])
def test_a_module_is_passed_again(target, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from narrowcast.runtimes.torch import engines

    from modules import perceptron, seeded, tensors

    monkeypatch.setattr(engines, "compiled", engines.eager)
    model = seeded(perceptron)
    width = model[0].in_features
    narrowcast.optimize(model, tensors(30, 4, width), **QUICK | {"targets": target}).save(tmp_path / "fast")
    new = tensors(10, 3, width, seed=2)
    with pytest.raises(InputError, match="made from a Python object"):
        narrowcast.check(tmp_path / "fast", new)
    assert 0 < narrowcast.check(tmp_path / "fast", iter(new), model=model).report["loss"]["value"] < 0.01
    model[0].weight.data += 1
    with pytest.raises(InputError, match="is not the model"):
        narrowcast.check(tmp_path / "fast", new, model=model)

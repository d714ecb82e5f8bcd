"""The verdict's words, and what it tells the user to do next."""

import re

import pytest

import narrowcast
from narrowcast.formats.format import Format
from narrowcast.quantization.layer import Site
from narrowcast.quantization.plan import Choice, Plan
from narrowcast.quantization.wording import describe_plan

from graphs import mlp, mlp_feeds, run

QUICK = {"targets": "ort-cpu", "recipes": "qdq", "threads": 1}
INT8, BF16 = ("uint8", "int8/channel"), {"options": (("INFERENCE_PRECISION_HINT", "bf16"),)}


@pytest.mark.parametrize(
    ("layers", "settings", "words"),
    [
        ([INT8, INT8], {}, "int8 weights and inputs"),
        ([INT8, ("bf16", "bf16")], BF16, "int8 weights and inputs in 1 of 2 layers, the rest in bf16"),
        ([("uint8/dynamic", "int8/channel")], {}, "int8 weights and inputs (scaled at each call)"),
        ([("int16", "int8/channel")], {}, "int8 weights and int16 inputs"),
        (
            [("f32", "int4/g32"), ("f32", "int8/gall"), ("f32", "int4/g32")],
            {"rewrites": ("fuse_attention", "int8_cache")},
            "int4 weights in 2 of 3 layers and int8 weights in 1, with an int8 cache",
        ),
        ([], BF16, "bf16 in place of f32"),
        ([("f32", "f32")], {"merges": (("softmax", 8),)}, "the float model, with token merging"),
    ],
)
def test_a_plan_is_named_by_its_formats(layers, settings, words):
    choices = tuple(
        (Site(str(number), role), Choice(Format.parse(format)))
        for number, formats in enumerate(layers)
        for role, format in zip(("input", "weight"), formats, strict=True)
    )
    assert describe_plan(Plan("qdq", choices=choices, **settings)) == words


def test_the_table_explains_its_names_and_shows_the_one_speed_up(stopwatch):
    result = narrowcast.optimize(mlp(), mlp_feeds(60), budget="5%", **QUICK)
    assert result.report["advice"] == []
    result._report.speedup.value = 7.0  # the paired rounds need not give the ratio of the two latencies
    assert len(re.findall(r"7\.00x", str(result))) == 2
    assert "10 ms to 1.43 ms" in str(result)
    assert "qdq: standard ONNX" in str(result)
    assert "qoperator" not in str(result)


def test_the_score_itself_is_shown(stopwatch):
    scores = iter([0.8])
    result = narrowcast.optimize(mlp(), mlp_feeds(30), lambda run: next(scores, 0.799), budget="20%", **QUICK)
    assert re.search(r"Score +0\.8 to 0\.799", str(result))


def test_the_budget_that_is_advised_gives_a_quantized_model(stopwatch):
    settings = {**QUICK, "pins": {"*": "int8"}}
    kept = narrowcast.optimize(mlp(), mlp_feeds(60), budget="0.001%", **settings)
    assert "the original model" in kept.report["verdict"]
    advised = float(re.search(r"Next: .* --budget above ([\d.]+)%", str(kept))[1])
    again = narrowcast.optimize(mlp(), mlp_feeds(60), budget=f"{2 * advised}%", **settings)
    assert again.report["verdict"].startswith("Chose")


def test_a_model_that_is_no_faster_and_too_few_samples_get_their_own_advice(stopwatch):
    assert "narrowcast check" in narrowcast.optimize(mlp(), mlp_feeds(3), budget="20%", **QUICK).report["advice"][0]
    stopwatch.milliseconds = lambda trial: 20 if trial.quantized else 10
    assert "--objective size" in narrowcast.optimize(mlp(), mlp_feeds(30), **QUICK).report["advice"][0]


def test_labels_that_the_float_model_never_gives_are_named_as_the_cause(stopwatch):
    feeds = [feed | {"label": run(mlp(), feed)[0].argmin(axis=1)} for feed in mlp_feeds(30)]
    assert "how the labels number" in narrowcast.optimize(mlp(), feeds, metric="accuracy", **QUICK).report["advice"][0]


def test_no_larger_budget_is_advised_for_a_miss_that_is_slower(stopwatch):
    stopwatch.milliseconds = lambda trial: 20 if trial.quantized else 10
    report = narrowcast.optimize(mlp(), mlp_feeds(30), budget="0.0001%", **QUICK).report
    assert report["nearest_miss"]["status"] == "over budget"
    assert "--budget" not in " ".join(report["advice"])

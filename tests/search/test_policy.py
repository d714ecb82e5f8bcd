"""Searches under other rules than those of `optimize`."""

from dataclasses import replace

import pytest

import narrowcast
from narrowcast.formats.format import DYNAMIC_UINT8, INT8
from narrowcast.quantization.rules import Rule, Rules
from narrowcast.search.policy import Policy

from graphs import mlp, mlp_feeds

pytestmark = pytest.mark.usefixtures("stopwatch")


def search(policy, recipes="qdq", **settings):
    return narrowcast.optimize(
        mlp(), mlp_feeds(30), targets="ort-cpu", recipes=recipes, threads=1, _policy=policy, **settings
    )


def scripted(*scores):
    left = list(scores)
    return left, lambda run: left.pop(0)


def test_a_slower_model_wins_where_float_is_no_candidate(stopwatch):
    stopwatch.milliseconds = lambda trial: 1 + len(trial.plan.integer_layers)
    report = search(Policy(must_quantize=True), ["qdq", "f32"]).report
    assert {trial["name"]: trial["status"] for trial in report["trials"]} == {
        "original": "in budget",
        "int8 qdq": "chosen",
    }
    assert report["speedup"]["value"] == pytest.approx(1 / 4)


def test_at_face_value_one_score_just_inside_the_budget_is_enough():
    left, evaluate = scripted(1.0, 0.9, 0.9901, 1.0)
    report = search(Policy(takes_first=True, at_face_value=True), evaluate=evaluate).report
    assert (report["quality"]["score"], left) == (0.9901, [1.0])
    assert report["quality"]["samples"] == {"calibration": 30, "search": 30, "held_out": 0}


def test_no_more_candidates_are_scored_than_allowed():
    left, evaluate = scripted(1.0, 0.9, 0.9, 1.0)
    report = search(
        Policy(must_quantize=True, most_scored=2), ["qdq", "dynamic", "qoperator"], evaluate=evaluate
    ).report
    assert left == [1.0]
    assert "the result is the original model" in report["verdict"]


def test_any_loss_is_still_measured():
    report = search(Policy(must_quantize=True, any_loss=True), budget=0).report
    assert report["verdict"].startswith("Chose int8 weights and inputs")
    assert report["quality"]["loss"]["value"] > 0
    assert report["quality"]["in_budget"] is False


def test_a_layer_can_follow_its_own_recipe_or_stay_in_float():
    class ByPlace(Rules):
        def for_layers(self, layers, recipe):
            dynamic = Rule(INT8, recipe=replace(recipe, activations=DYNAMIC_UINT8))
            return {layers[0].name: Rule(flag="as asked"), layers[1].name: dynamic}

    inputs = [roles["input"] for roles in search(Policy(), _rules=ByPlace())._plan.layers.values()]
    assert [choice.format for choice in inputs] == ["f32", str(DYNAMIC_UINT8), "uint8"]
    assert inputs[0].reason == "as asked"

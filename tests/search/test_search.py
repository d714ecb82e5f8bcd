"""What `optimize` picks. Latencies come from the `stopwatch` rule; everything else is real."""

import json
import math

import numpy as np
import pytest

import narrowcast
from narrowcast.measure.estimate import Estimate
from narrowcast.progress import Clock, OutOfTime
from narrowcast.quantization.plan import Plan
from narrowcast.runtimes.registry import TARGETS
from narrowcast.search import testbed
from narrowcast.search.offers import Offers
from narrowcast.search.trial import Trial

from faulty import CrashesOnIntegerOps, Hangs, RefusesAll, on_ort
from graphs import dense, error_energy, mlp, mlp_feeds, normal, parse, run, saved

pytestmark = pytest.mark.usefixtures("stopwatch")
QUICK = {"targets": "ort-cpu", "recipes": "qdq", "threads": 1}


def statuses(result):
    return {trial["name"]: trial["status"] for trial in result.report["trials"]}


def chosen_name(report):
    return next(trial["name"] for trial in report["trials"] if trial["status"] == "chosen")


@pytest.mark.workers
def test_the_fastest_candidate_in_budget_wins_across_targets(stopwatch, target, tmp_path):
    stopwatch.milliseconds = lambda trial: 9 if not trial.plan.integer_layers else 1 + (trial.target != target.name)
    narrowcast.optimize(mlp(), mlp_feeds(150), recipes="qdq", threads=1).save(tmp_path / "out")
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (report["target"], report["speedup"]["value"]) == (target.name, pytest.approx(9))
    assert report["kernels"]["not_on_integer_kernels"] == []
    unseen = {"x": normal(200, 64, seed=9)}
    assert 0 < error_energy(run(mlp(), unseen), narrowcast.load(tmp_path / "out")(unseen)) < 0.01


def test_the_reported_loss_is_that_of_the_saved_file_on_the_held_out_samples(tmp_path):
    feeds = mlp_feeds(90)
    result = narrowcast.optimize(mlp(), feeds, **QUICK)
    result.save(tmp_path)
    held_out = {"x": np.concatenate([feeds[i]["x"] for i in np.random.default_rng(0).permutation(90)[:30]])}
    loss = result.report["quality"]["loss"]
    wanted = error_energy(run(mlp(), held_out), narrowcast.load(tmp_path)(held_out))
    assert (loss["value"], loss["samples"]) == (pytest.approx(wanted, rel=1e-3), 30)
    assert loss["low"] < loss["value"] < loss["high"] < 0.01
    assert result.report["quality"]["certain"]


def test_the_result_is_never_slower_than_the_input(stopwatch, tmp_path):
    stopwatch.milliseconds = lambda trial: 1 + len(trial.plan.integer_layers)
    source = saved(mlp(), tmp_path / "source.onnx")
    result = narrowcast.optimize(source, mlp_feeds(30), **QUICK)
    result.save(tmp_path / "out")
    assert (tmp_path / "out/model.onnx").read_bytes() == source.read_bytes()
    assert statuses(result) == {"original": "chosen", "int8 qdq": "no faster"}
    assert "slower than float (the fastest, int8 weights and inputs" in result.report["verdict"]
    assert "on ort-cpu, took 4.00 times as long)" in result.report["verdict"]


def test_slowness_is_the_reason_even_if_the_slow_candidate_also_loses_too_much(stopwatch):
    stopwatch.milliseconds = lambda trial: {"int8 qdq": 2, "int8 dynamic": 7}.get(trial.name, 1)
    settings = {**QUICK, "recipes": ["qdq", "dynamic"]}
    report = narrowcast.optimize(mlp(), mlp_feeds(30), budget=0, **settings).report
    assert "slower than float" in report["verdict"]
    assert [trial["note"] for trial in report["trials"] if trial["status"] == "not scored"] == [
        "slower than the original: it took 7.00 times as long"
    ]


def test_races_of_a_large_model_hold_no_more_than_fits(stopwatch, monkeypatch):
    monkeypatch.setattr("narrowcast.search.testbed._LARGE_BYTES", 0)
    stopwatch.milliseconds = lambda trial: {"int8 qoperator": 2, "int8 qdq": 2.1, "int8 dynamic": 2.2}.get(
        trial.name, 10
    )
    stopwatch.at_length = lambda trial: {"int8 qoperator": 5, "int8 qdq": 4, "int8 dynamic": 6}.get(trial.name, 10)
    monkeypatch.setattr("narrowcast.search.loop._CONTENDER", 1)
    report = narrowcast.optimize(mlp(), mlp_feeds(60), targets="ort-cpu", threads=1).report
    assert chosen_name(report) == "int8 qdq"
    assert report["speedup"]["value"] == pytest.approx(2.5)
    for group in stopwatch.groups:
        assert len(group) == 2 or (len(group) > 2 and sum(t.size for t in group) <= 1.1 * report["float_size_bytes"])


def test_random_data_says_that_its_accuracy_means_nothing():
    report = narrowcast.optimize(mlp(), "random", **QUICK).report
    assert "accuracy means nothing" in report["verdict"]
    assert "accuracy means nothing" in report["quality"]["conclusion"]
    assert not report["quality"]["certain"]
    with pytest.raises(narrowcast.InputError, match="Random data has no labels"):
        narrowcast.optimize(mlp(), "random", metric="accuracy", **QUICK)


@pytest.mark.skipif(bool(TARGETS["openvino-cpu"].runtime.absence()), reason="OpenVINO has no wheel here")
def test_a_model_that_onnx_runtime_refuses_is_calibrated_where_it_loads(monkeypatch):
    monkeypatch.setitem(TARGETS, "ort-cpu", on_ort(RefusesAll))
    report = narrowcast.optimize(mlp(), mlp_feeds(60), targets="openvino-cpu", recipes="qdq", portable=True).report
    assert report["verdict"].startswith("Chose int8 weights and inputs on openvino-cpu.")


def test_float_candidates_are_not_held_in_memory_together(stopwatch):
    stopwatch.milliseconds = lambda trial: 8 if trial.quantized else 10
    narrowcast.optimize(mlp(), mlp_feeds(60), recipes=["qdq", "f32"], threads=1)
    floats = [[trial for trial in group if not trial.quantized] for group in stopwatch.groups]
    assert len({trial for group in floats for trial in group}) >= 3
    assert max(map(len, floats)) == 1


def test_a_gain_that_the_longer_race_does_not_bear_out_is_dropped(stopwatch):
    stopwatch.at_length = lambda trial: 10.0
    result = narrowcast.optimize(mlp(), mlp_feeds(60), **QUICK)
    assert statuses(result) == {"original": "chosen", "int8 qdq": "no faster"}


def test_a_later_candidate_must_beat_the_winner_in_one_race(stopwatch):
    stopwatch.milliseconds = lambda trial: {"int8 qoperator": 2, "int8 qdq": 3}.get(trial.name, 10)
    stopwatch.at_length = lambda trial: {"int8 qoperator": 5, "int8 qdq": 6}.get(trial.name, 10)
    result = narrowcast.optimize(mlp(), mlp_feeds(60), targets="ort-cpu", recipes=["qdq", "qoperator"], threads=1)
    assert (statuses(result)["int8 qoperator"], statuses(result)["int8 qdq"]) == ("chosen", "no faster")
    assert result.report["speedup"]["value"] == pytest.approx(2)


def test_a_trial_cut_off_before_its_final_check_has_not_passed(stopwatch):
    def out_of_time(trial):
        raise OutOfTime

    stopwatch.at_length = out_of_time
    result = narrowcast.optimize(mlp(), mlp_feeds(60), **QUICK)
    assert statuses(result) == {"original": "chosen", "int8 qdq": "not scored"}
    assert "time limit" in result.report["verdict"]


def test_only_the_harmful_layer_is_raised(tmp_path):
    """A large signal is shared by all of one layer's inputs, and its weights cancel it."""
    cancelling = dense(64, 64, 2) - dense(64, 64, 2).mean(axis=0)
    model = parse(
        """g (float[n, 64] x, float[n, 1] common) => (float[n, 64] y) {
            first = MatMul(x, w1)  swamped = Add(first, common)  fragile = MatMul(swamped, w2)
            bent = Tanh(fragile)  third = MatMul(bent, w3)  lit = Relu(third)  y = MatMul(lit, w1) }""",
        w1=dense(64, 64, 1),
        w2=cancelling,
        w3=dense(64, 64, 3),
    )
    feeds = [{"x": normal(8, 64, seed=seed), "common": normal(8, 1, seed=seed, scale=100)} for seed in range(60)]
    result = narrowcast.optimize(model, feeds, methods={"clip": 1.25}, **QUICK)  # which rules out a scale for each row
    result.save(tmp_path)
    assert (statuses(result)["int8 qdq"], statuses(result)["int8 qdq, 1 fell back"]) == ("over budget", "chosen")
    layers = json.loads((tmp_path / "plan.json").read_text())["layers"]
    assert [name for name, sites in layers.items() if sites["weight"]["format"] == "f32"] == ["fragile_node"]
    assert "fell back for the budget" in layers["fragile_node"]["weight"]["reason"]


def eight_layers():
    body = "  ".join(f"m{i} = MatMul(x{i}, w{i})  x{i + 1} = Tanh(m{i})" for i in range(8))
    weights = {f"w{i}": np.linalg.qr(normal(64, 64, seed=i))[0] for i in range(8)}
    model = parse(f"g (float[n, 64] x0) => (float[n, 64] x8) {{ {body} }}", **weights)
    return model, [{"x0": normal(8, 64, seed=seed, scale=0.1)} for seed in range(60)]


def test_a_fallback_that_overshot_is_tried_halfway_back(stopwatch, monkeypatch):
    stopwatch.milliseconds = lambda trial: 5 - 0.06 * len(trial.plan.integer_layers) if trial.quantized else 10
    monkeypatch.setattr("narrowcast.search.fallback.count_to_widen", lambda ranked, widened, keep: 7)
    whole = narrowcast.optimize(*eight_layers(), calibration="minmax", **QUICK).report["quality"]["loss"]["value"]
    result = narrowcast.optimize(*eight_layers(), budget=whole, calibration="minmax", **QUICK)
    assert "int8 qdq, 7 fell back" in statuses(result)
    assert chosen_name(result.report) == "int8 qdq, 3 fell back"


def test_when_nothing_fits_the_nearest_miss_is_shown():
    result = narrowcast.optimize(mlp(), mlp_feeds(30), budget="0.000001%", **QUICK)
    losses = [trial["loss"]["value"] for trial in result.report["trials"] if trial["integer_layers"]]
    assert statuses(result)["original"] == "chosen"
    assert result.report["nearest_miss"]["loss"]["value"] == min(losses) > 1e-8
    assert "No lower precision fits the budget" in str(result)
    assert "Nearest miss" in str(result)


def test_a_failed_final_check_falls_back():
    feeds = mlp_feeds(60)
    for index in np.random.default_rng(0).permutation(60)[:20]:
        feeds[index]["x"] *= 30  # the held-out samples lie far outside the calibrated range
    result = narrowcast.optimize(mlp(), feeds, targets="ort-cpu", recipes="qdq", threads=1)
    assert statuses(result)["int8 qdq"] == "failed final check"
    assert statuses(result)["int8 qdq, row scales"] == "chosen"
    assert statuses(narrowcast.optimize(mlp(), feeds, calibration="minmax", **QUICK))["original"] == "chosen"


@pytest.mark.parametrize(("milliseconds", "is_raced"), [(5, False), (9, True)])
def test_a_clear_lead_is_timed_at_length_only_once_it_has_passed(stopwatch, milliseconds, is_raced):
    feeds, raced = mlp_feeds(60), []
    for index in np.random.default_rng(0).permutation(60)[:20]:
        feeds[index]["x"] *= 30
    stopwatch.milliseconds = lambda trial: milliseconds if trial.quantized else 10
    stopwatch.at_length = lambda trial: raced.append(trial.name) or stopwatch.milliseconds(trial)
    result = narrowcast.optimize(mlp(), feeds, calibration="minmax", **QUICK)
    assert statuses(result)["int8 qdq"] == "failed final check"
    assert ("int8 qdq" in raced) == is_raced


def test_two_forms_of_the_same_numbers_fall_back_only_once():
    options = {**QUICK, "recipes": ["qdq", "qoperator"], "calibration": "minmax"}
    names = statuses(narrowcast.optimize(*eight_layers(), budget="0.000001%", **options))
    assert {"int8 qdq", "int8 qoperator"} <= names.keys()
    assert len({name.split(",")[0] for name in names if "fell back" in name}) == 1


def test_too_few_samples_are_called_that():
    quality = narrowcast.optimize(mlp(), mlp_feeds(12), budget="20%", **QUICK).report["quality"]
    assert not quality["certain"]
    assert "Too few samples" in quality["conclusion"]


@pytest.mark.parametrize(("higher_is_better", "winner"), [(True, "int8 qdq"), (False, "original")])
def test_the_evaluator_decides_in_its_own_direction(higher_is_better, winner):
    feed = {"x": normal(50, 64)}

    def evaluate(runner):
        return 1 + 1e6 * error_energy(run(mlp(), feed), runner(feed))

    result = narrowcast.optimize(mlp(), mlp_feeds(30), evaluate, higher_is_better, **QUICK)
    assert statuses(result)[winner] == "chosen"
    assert result.report["quality"]["float_score"] == pytest.approx(1, abs=1e-4)


def test_a_blind_evaluator_does_not_pass_a_ruined_classifier():
    result = narrowcast.optimize(mlp("logits"), mlp_feeds(90), lambda run: 1.0, methods={"clip": 0.05}, **QUICK)
    assert statuses(result)["int8 qdq"] == "too close"


@pytest.mark.parametrize(
    ("evaluate", "message"),
    [
        (lambda run: 1 / 0, "evaluate raised ZeroDivisionError on the float model"),
        (lambda run: math.nan, "evaluate returned NaN for the float model"),
        (lambda run: None, "evaluate returned None"),
        (lambda run: 0, "absolute budget"),
        (lambda run: run({}), "a feed that it cannot run"),
    ],
)
@pytest.mark.workers
def test_a_broken_evaluator_is_reported_as_that(evaluate, message):
    with pytest.raises(narrowcast.EvaluatorError, match=message):
        narrowcast.optimize(mlp(), mlp_feeds(3), evaluate, **QUICK)


def test_an_evaluator_that_gives_nan_for_a_candidate_costs_that_candidate():
    scores = iter([1.0, math.nan])
    result = narrowcast.optimize(mlp(), mlp_feeds(9), lambda run: next(scores), **QUICK)
    assert statuses(result) == {"original": "chosen", "int8 qdq": "failed"}
    assert "evaluate returned NaN for int8 qdq" in str(result)


def test_labels_and_a_named_metric(tmp_path):
    rows = normal(300, 64)
    answers = run(mlp("logits", 4), {"x": rows})[0].argmax(axis=1)
    labels = np.where(np.arange(300) % 5, answers, (answers + 1) % 4)
    np.savez(tmp_path / "data.npz", x=rows, truth=labels)
    result = narrowcast.optimize(
        mlp("logits", 4), tmp_path / "data.npz", metric="accuracy", labels="truth", budget="5%", **QUICK
    )
    result.save(tmp_path / "out")
    held, quality = np.random.default_rng(0).permutation(300)[:100], result.report["quality"]
    quantized = narrowcast.load(tmp_path / "out")({"x": rows})[0].argmax(axis=1)
    assert statuses(result)["int8 qdq"] == "chosen"
    assert quality["float_score"] == np.mean(answers[held] == labels[held])
    assert quality["score"] == np.mean(quantized[held] == labels[held])


@pytest.mark.workers
def test_a_crash_or_a_refusal_costs_one_trial(monkeypatch, stopwatch):
    monkeypatch.setitem(TARGETS, "ort-cpu", on_ort(CrashesOnIntegerOps))
    stopwatch.milliseconds = lambda trial: {"qoperator": 1, "qdq": 2}.get(trial.plan.form, 9)
    result = narrowcast.optimize(mlp(), mlp_feeds(60), targets="ort-cpu", threads=1)
    notes = {trial["name"]: trial["note"] for trial in result.report["trials"] if trial["status"] == "failed"}
    assert notes == {"int8 qoperator": "the runtime crashed (exit status 139)", "int8 dynamic": "no kernel for that"}
    assert statuses(result)["int8 qdq"] == "chosen"


@pytest.mark.workers
def test_the_time_limit_ends_even_a_runtime_that_hangs(monkeypatch):
    monkeypatch.setitem(TARGETS, "ort-cpu", on_ort(Hangs))
    result = narrowcast.optimize(mlp(), mlp_feeds(9), targets="ort-cpu", recipes="qoperator", time_limit=4)
    assert statuses(result)["original"] == "chosen"
    assert "time limit" in result.report["verdict"]


def test_the_size_objective_takes_the_smallest_even_if_it_is_slower(stopwatch):
    stopwatch.milliseconds = lambda trial: 1 + len(trial.plan.integer_layers)
    report = narrowcast.optimize(mlp(), mlp_feeds(60), objective="size", **QUICK).report
    assert report["size_bytes"] < 0.35 * report["float_size_bytes"]
    assert "The smallest model in budget is slower than the original." in report["warnings"]


def test_the_throughput_objective_times_a_batch():
    report = narrowcast.optimize(mlp(), mlp_feeds(60), objective="throughput", **QUICK).report
    assert report["timed_shapes"] == {"x": [16, 64]}
    assert report["samples_per_second"] == pytest.approx(16_000 / report["latency_ms"]["value"])


def test_a_model_with_nothing_to_lower_comes_back_with_the_reason():
    model = parse("g (float[n, 64] x) => (float[n, 64] y) { y = Tanh(x) }")
    feeds = [{**feed, "spare": 0} for feed in mlp_feeds(5)]
    assert "no layer that can be quantized" in narrowcast.optimize(model, feeds, **QUICK).report["verdict"]


def test_bf16_by_option_alone_counts_as_quantized():
    plans = [Plan("float", options=(("INFERENCE_PRECISION_HINT", hint),)) for hint in ("bf16", "f32")]
    assert [Trial("hinted", "openvino-cpu", plan).quantized for plan in plans] == [True, False]


def test_short_of_time_the_likeliest_recipe_is_checked_before_another_is_built(stopwatch, monkeypatch):
    now, built = [0.0], []
    add = testbed.Testbed.add

    def slow_add(self, name, target, plan):
        now[0] += 35 * (plan.form != "original")
        built.append(name)
        return add(self, name, target, plan)

    monkeypatch.setattr(Clock, "elapsed", property(lambda self: now[0]))
    monkeypatch.setattr(testbed.Testbed, "add", slow_add)
    monkeypatch.setattr("narrowcast.search.base._TIGHT_CALLS", np.inf)
    report = narrowcast.optimize(mlp(), mlp_feeds(60), targets="ort-cpu", time_limit=60).report
    assert chosen_name(report) == "int8 qoperator"
    assert len(built) == 3, "it went on until the time was up"


def test_the_best_of_another_runtime_is_scored_as_a_second_choice(stopwatch):
    stopwatch.milliseconds = lambda trial: (2 if trial.target == "ort-cpu" else 6) if trial.plan.integer_layers else 10
    report = narrowcast.optimize(mlp(), mlp_feeds(60), recipes="qdq", budget="5%").report
    others = [trial for trial in report["trials"] if trial["target"] == "openvino-cpu"]
    assert report["target"] == "ort-cpu"
    assert report["second_choice"] in others
    assert report["second_choice"]["loss"]["value"] < 0.05


def test_recipes_that_cannot_win_wait_until_the_leader_has_failed():
    target, [first, second, *_] = TARGETS["ort-cpu"], TARGETS["ort-cpu"].capabilities.recipes(frozenset())
    offers = Offers([(target, first), (target, second)])
    assert offers.take_firsts() == [(target, first)]
    offers.note_built((target, first), Trial("first", target.name, Plan("qdq"), latency=Estimate(10.0)))
    assert offers.take_hopeful(to_beat=5) == []
    assert offers.take_hopeful(to_beat=9) == [(target, second)]

"""Searches that prune, merge and skip padding."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.data.scrambling import HEAVILY, scramble
from narrowcast.measure.fed_rows import row_digests
from narrowcast.measure.quality import Fit
from narrowcast.quantization.pruning.allocation import Allocation
from narrowcast.quantization.pruning.fitting import Fitter
from narrowcast.runtimes.workers.remote import profile
from narrowcast.search import less_work, pruning
from narrowcast.search.climb import Climb
from narrowcast.search.ladder import Ladder

from encoders import encoder
from graphs import error_energy, mlp, mlp_feeds, normal, parse, run, saved
from prunable import Layer, layer_feeds
from vits import Vit

QUICK = {"targets": "ort-cpu", "recipes": "qoperator"}
ON = {"prune": "on"}


@pytest.fixture(autouse=True)
def less_is_faster(stopwatch, monkeypatch):
    def milliseconds(trial):
        plan = trial.plan
        saved = sum(len(cut.removed) for cut in plan.cuts) + sum(count for _, count in plan.merges)
        return 10 * 0.9 ** len(plan.integer_layers) * 0.97**saved

    stopwatch.milliseconds = milliseconds
    monkeypatch.setattr(less_work, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(pruning, "profile", lambda *_: [])  # so that blocks are priced by their work, not by the clock


def loss_of(folder, model, feeds):
    with narrowcast.load(folder) as result:
        return error_energy([run(model, feed)[0] for feed in feeds], [result(feed)[0] for feed in feeds])


def first_output_only(feeds):
    """A score that reads too little to see what pruning does."""
    return lambda runner: 1 + 1e-6 * float(np.mean([runner(feed)[0][0, 0, 0] for feed in feeds]))


def test_by_default_what_is_not_needed_is_pruned_and_the_plan_replays(tmp_path):
    model = saved(Layer().with_twins().model(), tmp_path / "m.onnx")
    result = narrowcast.optimize(model, layer_feeds(150), **QUICK)
    result.save(folder := tmp_path / "out")
    left_out = result.report["less_work"]
    assert left_out["pruned"]
    assert all(block["before"] > block["after"] for block in left_out["pruned"])
    assert loss_of(folder, model, layer_feeds(50, seed=1)) < 0.01
    assert "fitted to the samples" in result.report["verdict"]
    assert left_out["unfitted"]["description"] in result.report["verdict"]
    assert left_out["unfitted"]["latency_ms"]["value"] > result.report["latency_ms"]["value"]
    assert left_out["pruned"][0]["layer"] in (folder / "report.html").read_text()
    narrowcast.optimize(model, plan=folder).save(tmp_path / "again")
    assert (tmp_path / "again" / "model.onnx").read_bytes() == (folder / "model.onnx").read_bytes()
    assert narrowcast.check(folder, layer_feeds(30, seed=2))


@pytest.mark.parametrize("settings", [{"methods": {"prune": "off"}}, {"keep_f32": ["q0_node", "u_node"]}])
def test_pruning_can_be_turned_off_and_spares_pinned_layers(settings):
    report = narrowcast.optimize(Layer().with_twins().model(), layer_feeds(150), **QUICK, **settings).report
    assert report["less_work"] is None


def test_blocks_are_priced_by_the_runtimes_own_kernels(monkeypatch):
    def only_the_closing_layers_take_time(*arguments):
        times = {"o_node": 3.0, "d_node": 1.0}
        return [replace(run, milliseconds=times.get(run.nodes[0], 0.0)) for run in profile(*arguments)]

    costs, allocate = {}, Allocation.of
    monkeypatch.setattr(pruning, "profile", only_the_closing_layers_take_time)
    monkeypatch.setattr(Allocation, "of", lambda *given: costs.update(given[2]) or allocate(*given))
    narrowcast.optimize(Layer().model(), layer_feeds(30), methods=ON, **QUICK)
    assert costs == pytest.approx({"o_node": 0.75 / 4, "d_node": 0.25 / 64})


def test_a_stored_plan_with_cuts_builds_a_smaller_model_that_is_as_close(tmp_path):
    model = Layer().with_twins().model()
    result = narrowcast.optimize(model, plan=Path(__file__).parents[1] / "stored" / "format-2" / "pruned")
    result.save(tmp_path / "out")
    assert {block["kind"] for block in result.report["less_work"]["pruned"]} == {"heads", "channels"}
    assert loss_of(tmp_path / "out", model, layer_feeds(50, seed=1)) < 0.01


def test_few_samples_are_not_fitted_to_unasked():
    assert narrowcast.optimize(Layer().with_twins().model(), layer_feeds(60), **QUICK).report["less_work"] is None


def test_a_blind_score_cannot_excuse_a_moved_output_unless_the_user_says_so(tmp_path):
    model, feeds, losses = Layer().model(), layer_feeds(150), {}
    for name, methods in (("default", {}), ("on", ON)):
        evaluate = first_output_only(feeds[:50])
        narrowcast.optimize(model, feeds, evaluate, methods=methods, **QUICK).save(tmp_path / name)
        losses[name] = loss_of(tmp_path / name, model, layer_feeds(50, seed=1))
    assert losses["default"] < 0.01 < 0.03 < losses["on"]


def test_the_rows_that_evaluate_feeds_are_kept_out_of_the_fit(monkeypatch):
    feeds, fitted, init = layer_feeds(150), [], Fitter.__init__

    def watched(self, stages, given, *rest):
        fitted.extend(given)
        init(self, stages, fitted, *rest)

    monkeypatch.setattr(Fitter, "__init__", watched)
    batch = {"x": np.concatenate([feed["x"] for feed in feeds[:110]])}
    narrowcast.optimize(Layer().model(), feeds, first_output_only([batch]), methods=ON, **QUICK)
    assert len(fitted) > 30
    assert all(any(np.array_equal(feed["x"], own["x"]) for own in feeds[110:]) for feed, _ in fitted)


def test_a_score_on_every_sample_cannot_be_the_only_judge(tmp_path):
    model, feeds = Layer().model(), layer_feeds(100)
    result = narrowcast.optimize(model, feeds, first_output_only(feeds), methods=ON, **QUICK)
    result.save(tmp_path / "out")
    assert any("evaluate feeds nearly all of the samples" in warning for warning in result.report["warnings"])
    assert loss_of(tmp_path / "out", model, layer_feeds(50, seed=1)) < 0.01


def test_a_resumed_search_fits_nothing_again(tmp_path, monkeypatch):
    model, feeds = Layer().with_twins().model(), layer_feeds(100)
    first = narrowcast.optimize(model, feeds, workdir=tmp_path, **QUICK).report
    monkeypatch.setattr(Fitter, "__init__", None)
    second = narrowcast.optimize(model, feeds, workdir=tmp_path, **QUICK).report
    assert first["less_work"]["pruned"]
    assert second["less_work"] == first["less_work"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan, cut: cut["removed"].append(999), "Remove each at most once"),
        (lambda plan, cut: cut["removed"].pop(), "made for another number"),
        (lambda plan, cut: cut["refit"].update(bias="AAAA"), "refit is damaged"),
        (lambda plan, cut: plan["cuts"].update(nowhere=cut), "'nowhere' does not close"),
        (lambda plan, cut: plan.update(merges={"p_node": 2}), "cannot be built"),
        (lambda plan, cut: plan.update(merges={"p_node": "two"}), "a whole number"),
        (lambda plan, cut: plan.update(unpadding={"mask": "m"}), "no input 'm'"),
    ],
)
def test_a_bad_edit_of_a_plan_is_named(edit, message, tmp_path):
    model = Layer().with_twins().model()
    narrowcast.optimize(model, layer_feeds(40), methods=ON, **QUICK).save(tmp_path / "out")
    plan = json.loads((file := tmp_path / "out" / "plan.json").read_text())
    edit(plan, next(cut for cut in plan["cuts"].values() if cut["removed"]))
    file.write_text(json.dumps(plan))
    with pytest.raises(narrowcast.InputError, match=message):
        narrowcast.optimize(model, plan=file)


@pytest.mark.parametrize("method", ["merge", "unpad"])
def test_a_method_that_was_asked_for_and_does_not_fit_says_so(method):
    report = narrowcast.optimize(mlp(), mlp_feeds(30), methods={method: "on"}, **QUICK).report
    assert any(warning.startswith(f"{method}=on had no effect") for warning in report["warnings"])


def test_tokens_that_are_alike_are_merged(tmp_path):
    def images(first, count):
        quarters = (normal(1, 3, 2, 2, seed=seed) for seed in range(first, first + count))
        return [{"image": image.repeat(4, axis=2).repeat(4, axis=3)} for image in quarters]

    model = saved(Vit(positions=0.0).model(), tmp_path / "m.onnx")
    result = narrowcast.optimize(model, images(0, 100), methods={"prune": "off"}, **QUICK)
    result.save(folder := tmp_path / "out")
    assert sum(result.report["less_work"]["merges"].values()) >= 8
    assert loss_of(folder, model, images(1000, 30)) < 0.01
    narrowcast.optimize(model, plan=folder).save(tmp_path / "again")
    assert (tmp_path / "again" / "model.onnx").read_bytes() == (folder / "model.onnx").read_bytes()


def padded(count, seed=0):
    random = np.random.default_rng(seed)
    masks = (np.arange(8) < random.integers(2, 9, (3, 1)) for _ in range(count))
    return [{"ids": random.integers(20, size=(3, 8)), "mask": mask.astype(np.int64)} for mask in masks]


def mean_size(feeds, by_mask):
    def evaluate(runner):
        outputs = (runner(feed)[0][feed["mask"] != 0 if by_mask else ...] for feed in feeds)
        return float(np.mean([np.abs(output).mean() for output in outputs]))

    return evaluate


@pytest.mark.parametrize(
    ("head", "settings", "skips"),
    [
        ("mean", {}, True),
        ("mean", {"methods": {"unpad": "off"}}, False),
        ("hidden", {}, False),
        ("hidden", {"methods": {"unpad": "on"}}, True),
        ("hidden", {"evaluate": mean_size(padded(5), by_mask=True)}, True),
        ("hidden", {"evaluate": mean_size(padded(5), by_mask=False)}, False),
    ],
)
def test_padding_is_skipped_only_where_nobody_reads_it(head, settings, skips, tmp_path):
    model = saved(encoder(head=head), tmp_path / "m.onnx")
    result = narrowcast.optimize(model, padded(40), budget="3%", **QUICK, **settings)
    result.save(folder := tmp_path / "out")
    assert bool(result.report["less_work"]) == skips
    assert any("--method unpad=on" in text for text in result.report["warnings"]) == (head == "hidden" and not skips)
    [feed] = padded(1, seed=1)
    wanted = run(model, feed)[0] * (feed["mask"][..., None] if skips and head == "hidden" else 1)
    assert error_energy([wanted], narrowcast.load(folder)(feed)) < 0.03
    assert narrowcast.check(folder, padded(20, seed=2))
    assert narrowcast.optimize(model, padded(20, seed=2), plan=folder, budget="3%").report["quality"]["in_budget"]


class Square(Ladder):
    shares = np.linspace(0.01, 0.8, 80)
    losses = shares**2

    def plan(self, share):
        raise NotImplementedError


@pytest.mark.parametrize("first", [0.1, 0.3, 0.8])
@pytest.mark.parametrize("power", [1.5, 2, 3])
def test_a_climb_ends_near_the_limit_though_its_estimate_has_another_shape(first, power):
    climb = Climb(Square(), Fit(frozenset(), False), 0.2, first)
    while (share := climb.next_share()) is not None:
        climb.excesses[share] = 0.2 + 0.8 * (share / 0.3) ** power
    assert len(climb.excesses) <= 4
    assert 0.23 <= max(share for share, excess in climb.excesses.items() if excess <= 1) <= 0.3


def test_scrambling_keeps_separators_and_padding():
    mask = (np.arange(12) < 9)[None].astype(np.int64)
    words = np.random.default_rng(0).integers(10, 500, (40, 1, 7))
    texts = [{"input_ids": np.hstack([[[1]], row, [[2, 0, 0, 0]]]), "attention_mask": mask} for row in words]
    made = np.concatenate([feeds["input_ids"] for feeds in scramble(texts, 40, HEAVILY)])
    assert (made[:, [0, 8, 9, 10, 11]] == [1, 2, 0, 0, 0]).all()
    assert 0.7 < np.mean(made[:, 1:8] != words[:, 0]) < 0.9
    assert words.min() <= made[:, 1:8].min() <= made.max() <= words.max()


def test_a_row_is_known_again_in_any_batch_and_padding():
    names = ["input_ids", "input_mask"]
    alone = row_digests({"input_ids": np.int32([[5, 6]]), "input_mask": np.int32([[1, 1]])}, names)
    batch = row_digests({"input_ids": [[7, 8, 9], [0, 5, 6]], "input_mask": [[1, 1, 1], [0, 1, 1]]}, names)
    assert alone < batch


def test_a_small_error_rate_does_not_widen_the_label_free_budget(tmp_path):
    model, feeds = Layer().model(), layer_feeds(150)
    score = first_output_only(feeds[:50])
    narrowcast.optimize(model, feeds, lambda run: 0.02 * score(run), False, 0.005, **QUICK).save(tmp_path / "out")
    assert loss_of(tmp_path / "out", model, layer_feeds(50, seed=1)) < 0.005


def test_check_and_replay_see_drift_that_the_score_does_not(tmp_path):
    def narrow(feeds):
        return [{"x": np.tile(feed["x"][..., :16], 2)} for feed in feeds]

    # Half of the heads repeat the others only while the input's halves are equal.
    layer, apart = Layer().with_twins(), normal(16, 16, scale=0.2)
    layer.w["wv"][:, 16:] += np.vstack([apart, -apart])
    model, feeds, drifted = saved(layer.model(), tmp_path / "m.onnx"), narrow(layer_feeds(150)), layer_feeds(40, 1)
    narrowcast.optimize(model, feeds, first_output_only(feeds[:20]), **QUICK).save(folder := tmp_path / "out")
    evaluate = first_output_only(drifted)
    assert narrowcast.check(folder, narrow(drifted), evaluate)
    assert not narrowcast.check(folder, drifted, evaluate)
    replayed = narrowcast.optimize(model, drifted, evaluate, plan=folder).report["quality"]
    assert replayed["conclusion"] == "The loss is over the budget by the label-free loss."
    narrowcast.optimize(model, plan=folder).save(tmp_path / "rebuilt")
    assert not narrowcast.check(tmp_path / "rebuilt", drifted, evaluate)


def test_a_step_whose_score_fails_is_followed_by_a_safer_one():
    model, feeds = Layer().model(), layer_feeds(150)
    wanted = run(model, feeds[0])

    def evaluate(runner):
        return 1.0 if error_energy(wanted, runner(feeds[0])) < 0.05 else np.nan

    report = narrowcast.optimize(model, feeds, evaluate, methods=ON, **QUICK).report
    assert any(trial["status"] == "failed" for trial in report["trials"])
    assert report["less_work"]["pruned"]


def test_categories_that_cannot_be_scrambled_do_not_stop_a_search():
    model = Layer().with_twins().model()
    lookup = parse(
        """lookup (int64[batch, 6] ids) => (float[batch, 6, 32] x) {
            place = Add(ids, starts)  x = Gather(categories, place)
        }""",
        starts=[0, 50, 100, 150, 200, 250],
        categories=normal(252, 32),
    )
    random = np.random.default_rng(0)
    feeds = [{"ids": random.integers([50] * 5 + [2])[None]} for _ in range(150)]
    report = narrowcast.optimize(onnx.compose.merge_models(lookup, model, [("x", "x")]), feeds, **QUICK).report
    assert report["less_work"]["pruned"]


def test_convert_refuses_what_needs_a_search(tmp_path):
    with pytest.raises(narrowcast.InputError, match="prune needs a search"):
        narrowcast.convert(mlp(), "bf16", tmp_path / "out.onnx", methods=ON)

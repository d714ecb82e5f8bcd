"""In budget holds for what will be served, and not only for the samples. A plain runtime is the judge."""

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.data.probes import _longest_that_fits
from narrowcast.measure.readings import Readings
from narrowcast.quantization.tails import _tail_index

from graphs import dense, encoder, encoder_feeds, error_energy, mlp, mlp_feeds, normal, ops, parse, run, saved

pytestmark = pytest.mark.usefixtures("stopwatch")


def optimized(tmp_path, model, data, **options):
    """The saved file, and the report."""
    result = narrowcast.optimize(model, data, **{"targets": "ort-cpu", **options})
    result.save(tmp_path / "out")
    return onnx.load(tmp_path / "out/model.onnx"), result.report


def integer_layers(report):
    return next(trial["integer_layers"] for trial in report["trials"] if trial["status"] == "chosen")


def loss(model, other, feeds):
    return error_energy(run(model, feeds), run(other, feeds))


def log_normal(count, seed):
    return np.exp(1.5 * normal(count, 64, seed=seed))


@pytest.mark.parametrize("index", [0.15, 0.5])
def test_the_tail_index_of_pareto_draws(index):
    assert _tail_index(np.random.default_rng(0).random(4000) ** -index) == pytest.approx(index, rel=0.1)


@pytest.mark.parametrize("recipe", ["qdq", "qoperator"])
def test_heavy_tails_stay_in_budget_and_in_int8_on_fresh_rows(tmp_path, recipe):
    feeds = [{"x": row[None]} for row in log_normal(200, 1)]
    file, report = optimized(tmp_path, mlp(), feeds, budget="0.5%", batch=64, recipes=recipe)
    assert integer_layers(report) == 3
    assert loss(mlp(), file, {"x": log_normal(50_000, 2)}) < 0.005


def test_a_scale_for_each_row_serves_rows_of_any_size(tmp_path, target):
    feeds = [{"x": row[None]} for row in log_normal(200, 1)]
    file, report = optimized(tmp_path, mlp(), feeds, targets=target.name, recipes="qdq", portable=True)
    assert integer_layers(report) == 3
    assert ops(file)["ReduceMax"]
    served = narrowcast.load(tmp_path / "out")
    for size in (1, 1000):
        rows = size * log_normal(64, 3) * (np.arange(64) > 0)[:, None]  # the first is all zeros
        assert error_energy(run(mlp(), {"x": rows}), served({"x": rows})) < 0.01


def test_headroom_ends_at_a_clip_so_that_it_folds_into_the_kernel(tmp_path):
    model = parse(
        """g (float[1, 16, 2, 2] x) => (float[1, 16, 2, 2] y) {
            wide = Conv(x, w)  lit = Clip(wide, zero, top)  y = Conv(lit, w) }""",
        w=dense(16, 16, 1)[:, :, None, None],
        zero=0.0,
        top=3.5,
    )
    file, _ = optimized(tmp_path, model, [{"x": normal(1, 16, 2, 2, seed=n)} for n in range(9)], recipes="qoperator")
    assert (ops(file)["QLinearConv"], ops(file)["Clip"]) == (2, 0)


def test_normal_rows_keep_static_ranges(tmp_path):
    file, report = optimized(tmp_path, mlp(), mlp_feeds(200), recipes="qdq")
    assert integer_layers(report) == 3
    assert not ops(file)["ReduceMax"]


@pytest.mark.parametrize("seed", range(4))
def test_few_samples_do_not_pass_a_plan_that_is_just_over(tmp_path, seed):
    fresh, feeds = {"x": normal(20_000, 64, seed=99)}, mlp_feeds(20, seed)
    budget = 0.9 * loss(mlp(), optimized(tmp_path, mlp(), feeds, budget="50%", recipes="qdq")[0], fresh)
    file, report = optimized(tmp_path, mlp(), feeds, budget=budget, recipes="qdq")
    assert loss(mlp(), file, fresh) <= budget
    assert not (integer_layers(report) and report["quality"]["certain"])


def running_sum():
    """Its second layer's input grows with the length."""
    return parse(
        """sums (float[batch, length, 64] x) => (float[batch, length, 16] y) {
            mixed = MatMul(x, w1)  lit = Relu(mixed)  total = CumSum(lit, one)  y = MatMul(total, w2)
        }""",
        w1=dense(64, 64, 1),
        w2=dense(64, 16, 2),
        one=1,
    )


SEQUENCES = [{"x": normal(1, 8 + number % 5, 64, seed=number)} for number in range(60)]


@pytest.mark.parametrize(("options", "length"), [({}, 48), ({"max_length": 150}, 150)])
def test_a_free_length_is_covered_past_the_samples(tmp_path, options, length):
    file, report = optimized(tmp_path, running_sum(), SEQUENCES, recipes="qdq", **options)
    assert integer_layers(report)
    assert report["coverage"]["shapes"]["x"]["to"] == [1, length, 64]
    assert f"to 1x{length}x64" in report["coverage"]["text"]
    assert "mean of 6 calls, with x from 1x8x64 to 1x12x64" in report["coverage"]["text"]
    for served in (10, length):
        assert loss(running_sum(), file, {"x": normal(20, served, 64, seed=7)}) < 0.01


@pytest.mark.parametrize("harmed", [48, 2])
def test_a_limit_on_the_length_is_advised_only_where_long_inputs_lose(tmp_path, monkeypatch, harmed):
    def loss_at_length(self, quality, usual, probed, margin):
        return float(probed[0].traits[1] == harmed)

    monkeypatch.setattr("narrowcast.measure.risks.RiskFinder._probed_loss", loss_at_length)
    _, report = optimized(tmp_path, running_sum(), SEQUENCES, recipes="qdq")
    assert report["nearest_miss"]["note"].endswith(f" {harmed}")
    assert ("--max-length" in report["advice"][0]) == (harmed == 48)


def test_a_candidate_that_has_failed_is_spared_the_longer_inputs(tmp_path, monkeypatch):
    read, described = Readings.read, []
    monkeypatch.setattr(Readings, "read", lambda *given: described.append(given[3]) or read(*given))
    _, report = optimized(tmp_path, running_sum(), SEQUENCES, recipes="qdq")
    [loss_found] = (trial["loss"]["value"] for trial in report["trials"] if trial["name"] == "int8 qdq")
    assert "Checking int8 qdq at a length of 48" in described
    described.clear()
    _, report = optimized(tmp_path, running_sum(), SEQUENCES, recipes="qdq", budget=1.05 * loss_found)
    assert next(trial["status"] for trial in report["trials"] if trial["name"] == "int8 qdq") == "too close"
    assert "Checking int8 qdq at a length of 48" not in described


@pytest.mark.parametrize(("limit", "most_tries"), [(3000, 2), (3001, 16), (7777, 16), (12000, 1)])
def test_a_limit_that_is_not_stated_is_found_and_a_fixed_length_at_once(limit, most_tries):
    tried = []
    assert _longest_that_fits(lambda length: tried.append(length) or length <= limit, 3000, 12000) == limit
    assert len(tried) <= most_tries


def test_convert_calibrates_on_longer_inputs_too(tmp_path):
    narrowcast.convert(running_sum(), "int8", tmp_path / "int8.onnx", SEQUENCES)
    assert loss(running_sum(), tmp_path / "int8.onnx", {"x": normal(20, 48, 64, seed=7)}) < 0.01


def test_text_without_a_stated_limit_is_checked_at_four_times_its_longest(tmp_path):
    feeds = encoder_feeds(30)
    report = optimized(tmp_path, encoder(), feeds, recipes="qoperator")[1]
    longest = max(feed["input_ids"].shape[1] for feed in feeds)
    assert report["coverage"]["shapes"]["input_ids"]["to"][1] == 4 * longest


def test_a_range_for_each_call_is_scored_in_the_batch_that_is_timed(tmp_path):
    rows = normal(240, 64, seed=1) * np.exp(normal(240, 1, seed=2))
    model = parse(
        "unit (float[batch, 64] x) => (float[batch, 64] y) { z = MatMul(x, w)  y = LpNormalization(z) }",
        w=dense(64, 64, 1),
    )
    feeds = [{"x": row[None]} for row in rows]
    file, report = optimized(tmp_path, model, feeds, budget="50%", recipes="dynamic", objective="throughput")
    alone = np.mean([loss(model, file, feed) for feed in feeds[:40]])
    served = np.mean([loss(model, file, {"x": batch}) for batch in rows.reshape(-1, 16, 64)])
    assert served > 10 * alone
    assert report["quality"]["loss"]["low"] < served < report["quality"]["loss"]["high"]


def detector(objectness=1.0):
    """Four box sides in pixels, and scores that are a thousand times smaller."""
    return parse(
        "boxes (float[1, 50, 64] x) => (float[1, 50, 8] y) { raw = MatMul(x, w)  y = Mul(raw, sizes) }",
        w=dense(64, 8, 1),
        sizes=[300.0, 100.0, 30.0, 10.0, 0.3 * objectness, 1.0, 3.0, 1.0],
    )


def test_a_small_channel_cannot_be_ruined_unseen(tmp_path):
    feeds = [{"x": normal(1, 50, 64, seed=seed)} for seed in range(12)]
    assert loss(detector(), detector(0.0), feeds[0]) < 1e-5
    original, ruined = saved(detector(), tmp_path / "a.onnx"), saved(detector(0.0), tmp_path / "b.onnx")
    assert not narrowcast.verify(original, ruined, feeds)
    report = narrowcast.optimize(original, feeds, targets="ort-cpu", recipes="qdq").report
    assert integer_layers(report) == 1


def test_a_channel_that_int8_would_ruin_keeps_its_layer_in_float(tmp_path):
    sizes = np.geomspace(1, 1e-4, 16).astype(np.float32)
    model = parse(
        "faint (float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) { y = Conv(x, w) }",
        w=(dense(16, 16, 1) * sizes[:, None])[:, :, None, None],
    )
    feeds = [{"x": normal(1, 16, 8, 8, seed=seed)} for seed in range(31)]
    file, _ = optimized(tmp_path, model, feeds[1:], recipes="qoperator")
    wanted, got = run(model, feeds[0])[0], run(file, feeds[0])[0]
    assert max(error_energy(wanted[:, channel], got[:, channel]) for channel in range(16)) < 0.15


def recurrence(state="state", new="state_out", second=""):
    rotation = np.linalg.qr(normal(64, 64, seed=1))[0]
    return parse(
        f"""step (float[1, 64] x, float[1, 64] {state}) => (float[1, 64] {new} {second and ", float[1, 64] copy"}) {{
            turned = MatMul({state}, rotation)  pushed = MatMul(x, w)  {new} = Add(turned, pushed)  {second}
        }}""",
        rotation=0.999 * rotation,
        w=dense(64, 64, 2),
    )


def steps(model, rows, name):
    state, feeds = np.zeros((1, 64), np.float32), []
    for row in rows:
        feeds.append({"x": row[None], name: state})
        state = run(model, feeds[-1])[0]
    return feeds


@pytest.mark.parametrize(("state", "new"), [("h", "h_out"), ("state", "new")])
def test_a_model_is_checked_on_its_own_state(tmp_path, state, new):
    model = recurrence(state, new)
    file, report = optimized(tmp_path, model, steps(model, normal(60, 64, seed=3), state), recipes="qdq")
    assert report["coverage"]["state"] == {state: new}
    assert integer_layers(report) == 1
    wanted, got = ([feed[state] for feed in steps(m, normal(400, 64, seed=4), state)[300:]] for m in (model, file))
    assert error_energy(wanted, got) < 0.01


def test_an_unclear_state_is_asked_for(cli, tmp_path):
    model = recurrence("state", "first", "copy = Neg(turned)")
    feeds = steps(model, normal(12, 64), "state")[::-1]  # in order, they would show the pair
    np.savez("data.npz", **{name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
    command = ("optimize", saved(model, tmp_path / "m.onnx"), "--data", "data.npz", "--target", "ort-cpu", "-o", "out")
    status, _, error = cli(*command)
    assert status == 2
    assert "--state state=" in error
    assert "first fed back as state" in " ".join(cli(*command, "--recipe", "qdq", "--state", "state=first")[1].split())
    assert "fed back" not in cli(*command, "--recipe", "qdq", "--state", "state=none")[1]


@pytest.mark.parametrize(("accuracy", "quantized"), [(0.2, True), (0.99, False)])
def test_a_model_that_is_right_more_often_than_it_is_sure_has_more_to_lose(tmp_path, accuracy, quantized):
    model = parse("g (float[n, 64] x) => (float[n, 10] logits) { logits = MatMul(x, w) }", w=2 * dense(64, 10, 1))
    fresh = {"x": normal(20_000, 64, seed=99)}
    own, other = (
        run(file, fresh)[0]
        for file in (model, optimized(tmp_path, model, mlp_feeds(300), budget="50%", recipes="qdq")[0])
    )
    chances = np.exp(own) / np.exp(own).sum(axis=1, keepdims=True)
    by_probabilities = 1 - chances[np.arange(len(own)), other.argmax(axis=1)].sum() / chances.max(axis=1).sum()
    options = {"evaluate": lambda runner: accuracy, "budget": f"{400 * by_probabilities}%", "recipes": "qdq"}
    assert bool(integer_layers(optimized(tmp_path, model, mlp_feeds(300), **options)[1])) == quantized

"""Searches that are judged by a task, from the user's files to `check`."""

import json
import sys

import numpy as np
import onnx
import pytest
from scipy.stats import spearmanr

import narrowcast
from narrowcast.data.samples import Sample, Samples
from narrowcast.data.signature import TensorSpec
from narrowcast.measure.comparison import Comparison
from narrowcast.progress import Progress
from narrowcast.runtimes.runner import Runner
from narrowcast.tasks.output_kind import LOSS, worst_ratio

from graphs import mlp, mlp_feeds, normal, parse, run, saved
from words import write_tokenizer

ON_ORT = {"targets": "ort-cpu", "recipes": "qdq", "threads": 1}


class Fixed(Runner):
    model = None

    def __init__(self, output):
        self.output = output

    def __call__(self, feeds):
        return [self.output]


def detector(outputs, channels):
    """Each of 16 cells may hold one box. The graph ends in NonMaxSuppression."""
    corners = np.array([[x, y, x + 7, y + 7] for y in range(0, 32, 8) for x in range(0, 32, 8)], np.float32)
    return parse(
        f"""g (float[1, {channels}, 32, 32] image) => ({outputs}) {{
            hidden = Conv <strides = [8, 8]> (image, first)
            active = Relu(hidden)
            logits = Conv(active, second)
            chances = Sigmoid(logits)
            flat = Reshape(chances, shape)
            picked = NonMaxSuppression(corners, flat, most, overlap, least)
            rows = Gather <axis = 1> (picked, two)
            all_boxes = Squeeze(corners)
            boxes = Gather(all_boxes, rows)
            all_scores = Squeeze(flat)
            scores = Gather(all_scores, rows)
        }}""",
        first=normal(32, channels, 8, 8, scale=0.1),
        second=normal(1, 32, 1, 1, scale=0.3) - 0.02,
        corners=corners[None],
        **{"shape": [1, 1, 16], "most": [16], "overlap": [0.5], "least": [0.5], "two": 2},
    )


@pytest.mark.parametrize(
    ("outputs", "channels", "task"),
    [
        ("float[n, 4] boxes, float[n] scores", 3, "detection"),
        ("float[n, 4] boxes, float[n] scores", 4, "detection"),
        ("float[n] scores", 3, None),
    ],
)
def test_a_graph_that_picks_its_rows_is_quantized(stopwatch, outputs, channels, task, tmp_path):
    model = detector(outputs, channels)
    feeds = [{"image": normal(1, channels, 32, 32, seed=seed)} for seed in range(90)]
    result = narrowcast.optimize(model, feeds, budget="10%", **ON_ORT)
    quality = result.report["quality"]
    assert result.report["speedup"]["value"] > 1
    assert (quality["task"] or {}).get("name") == task
    result.save(tmp_path / "out")
    quantized = onnx.load(tmp_path / "out" / "model.onnx")
    assert any(len(run(model, feed)[0]) != len(run(quantized, feed)[0]) for feed in feeds)


def test_spearman_scores_the_pairs_and_check_does_so_again(stopwatch, tmp_path):
    table, random = normal(100, 32), np.random.default_rng(0)
    model = parse(
        """g (int64[b, t] input_ids) => (float[b, t, 32] last_hidden_state) {
            embedded = Gather(table, input_ids)
            last_hidden_state = MatMul(embedded, weights)
        }""",
        table=table,
        weights=np.eye(32),
    )
    write_tokenizer(tmp_path)
    pairs = random.integers(1, 12, (60, 2, 4))
    vectors = table[pairs].mean(axis=2)
    cosines = (vectors[:, 0] * vectors[:, 1]).sum(axis=1) / np.linalg.norm(vectors, axis=2).prod(axis=1)
    scores = cosines + 0.1 * normal(60)
    rows = [
        {"text1": " ".join(f"w{n}" for n in one), "text2": " ".join(f"w{n}" for n in other), "score": score}
        for (one, other), score in zip(pairs, scores, strict=True)
    ]
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(json.dumps(row, default=float) for row in rows))
    result = narrowcast.optimize(saved(model, tmp_path / "model.onnx"), data, metric="spearman", budget="3%", **ON_ORT)
    result.save(tmp_path / "out")
    assert result.report["quality"]["output_kinds"] == {}
    checked = narrowcast.check(tmp_path / "out", data).report
    assert checked["float_score"] == pytest.approx(spearmanr(cosines, scores).statistic, abs=1e-3)
    assert checked["task"]["name"] == "embeddings"


@pytest.mark.parametrize(("task", "kinds", "guessed"), [(None, 1, True), ("embeddings", 0, False), ("none", 1, None)])
def test_a_guess_adds_a_check_and_a_named_task_replaces_it(stopwatch, task, kinds, guessed):
    quality = narrowcast.optimize(mlp("embedding"), mlp_feeds(30), task=task, **ON_ORT).report["quality"]
    assert (len(quality["output_kinds"]), (quality["task"] or {}).get("guessed")) == (kinds, guessed)
    assert ("cosine" in quality["meaning"]) == (task != "none")


@pytest.mark.parametrize(("task", "guessed"), [(None, True), ("embeddings", False), ("none", None)])
def test_a_plan_that_was_built_without_data_is_checked_by_its_task(stopwatch, task, guessed, tmp_path):
    model = saved(mlp("embedding"), tmp_path / "model.onnx")
    narrowcast.optimize(model, mlp_feeds(30), **ON_ORT).save(tmp_path / "searched")
    narrowcast.optimize(model, plan=tmp_path / "searched", task=task).save(tmp_path / "built")
    assert (narrowcast.check(tmp_path / "built", mlp_feeds(30)).report["task"] or {}).get("guessed") == guessed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"task": "boxes"}, "detection, embeddings"),
        ({"task": "ctc", "metric": "map"}, "not one of the task ctc"),
        ({"task": "question-answering"}, "needs input_ids.*This model takes x"),
        ({"metric": "map", "budget": 1}, "would allow any loss"),
        ({"metric": "wer", "budget": 2}, "Did you mean 0.02"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(stopwatch, arguments, cause):
    with pytest.raises(narrowcast.InputError, match=cause):
        narrowcast.optimize(mlp(), mlp_feeds(4), **arguments, **ON_ORT)


def test_a_recognizer_that_gets_no_word_right_is_refused(stopwatch, tmp_path):
    model = parse(
        """g (float[1, 640] input_values) => (float[1, 20, 4] logits) {
            frames = Reshape(input_values, shape)
            logits = MatMul(frames, weights)
        }""",
        shape=[1, 20, 32],
        weights=normal(32, 4),
    )
    (tmp_path / "vocab.json").write_text('{"A": 0, "B": 1, "|": 2, "<pad>": 3}')
    feeds = [{"input_values": normal(1, 640, seed=seed), "label": ["other words"]} for seed in range(9)]
    with pytest.raises(narrowcast.InputError, match=r"float model itself scores .* transcript"):
        narrowcast.optimize(saved(model, tmp_path / "model.onnx"), feeds, metric="wer", budget=0.01, **ON_ORT)


def test_a_model_of_timm_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(narrowcast.InputError, match="pip install timm"):
        narrowcast.optimize(tmp_path, "random", **ON_ORT)


def test_a_false_row_of_class_scores_is_a_wrong_answer(tmp_path):
    spec = TensorSpec("logits", np.dtype(np.float32), ("n", 3), computed_shape=True, picks_rows=True)
    rows, samples = 9 * np.eye(3, dtype=np.float32), Samples([Sample({"x": np.zeros(1)}, None)], tmp_path / "samples")
    comparison = Comparison(samples, [spec], lambda: Fixed(rows[:2]), {}, None, tmp_path / "outputs", Progress())
    comparison.fit_kinds()
    assert comparison.criteria.output_kinds == {"logits": "classes"}
    for other in (rows, rows[1:2]):
        assert worst_ratio(comparison.read(Fixed(other), 0).terms[None, LOSS]) > 0.25

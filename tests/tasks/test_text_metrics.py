import json

import numpy as np
import pytest
from tokenizers import Tokenizer

import narrowcast
from narrowcast.tasks.registry import METRICS
from narrowcast.tasks.transcription import word_errors, words_of

from graphs import normal, parse, saved
from words import write_tokenizer


def edits(heard, said):
    if not (heard and said):
        return len(heard) + len(said)
    return min(
        edits(heard[1:], said) + 1, edits(heard, said[1:]) + 1, edits(heard[1:], said[1:]) + (heard[0] != said[0])
    )


def test_word_errors_are_the_fewest_edits():
    random = np.random.default_rng(0)
    for _ in range(200):
        heard, said = (random.choice(["a", "bb", "c"], random.integers(6)).tolist() for _ in range(2))
        assert word_errors(heard, said) == edits(heard, said)


def test_the_rate_is_over_all_words_and_ignores_case_and_punctuation():
    wer = METRICS["wer"]
    pairs = [(" There's iron, they say.", "THERES IRON THEY SAY"), ("a grain or tube", "a grain or two perhaps is")]
    assert wer.score(sum(wer.tally(np.array([heard]), np.array([said])) for heard, said in pairs)) == 3 / 10
    assert words_of("今日は ok") == ["今", "日", "は", "ok"]


def test_perplexity_and_its_forecast_have_their_worked_values():
    perplexity, logits = METRICS["perplexity"], np.log([[[0.5, 0.25, 0.25], [0.125, 0.125, 0.75], [0.2, 0.3, 0.5]]])
    assert perplexity.score(perplexity.tally(logits + 3, np.array([[0, 1, -100]]))) == pytest.approx(4)
    evidence = perplexity.forecast.evidence(np.log([[[0.5, 0.5]]]), np.log([[[0.2, 0.8]]]), np.zeros(0))
    assert perplexity.forecast.score(4, evidence[None]) == pytest.approx(4 * 1.25)


def test_a_causal_model_without_a_cache_is_scored_on_windows_of_the_joined_lines(tmp_path, stopwatch):
    table, head = normal(100, 32), normal(32, 100, scale=0.2)
    body = "x = Gather(table, input_ids) logits = MatMul(x, head)"
    text = f"g (int64[b, n] input_ids) => (float[b, n, 100] logits) {{ {body} }}"
    file = saved(parse(text, table=table, head=head), tmp_path / "model.onnx")
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["TinyForCausalLM"]}))
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    word = tokenizer.id_to_token(9)
    (tmp_path / "text.txt").write_text(f"{word} {word} {word}\n\n" * 40)
    window = tokenizer.encode(" ".join([word] * 20)).ids[:10]
    scores = np.exp(np.float64(table @ head))
    wanted = np.exp(-np.log((scores / scores.sum(1, keepdims=True))[window[:-1], window[1:]]).mean())

    report = narrowcast.optimize(file, tmp_path / "text.txt", metric="perplexity", budget="20%", max_length=10).report
    assert report["quality"]["float_score"] == pytest.approx(wanted, rel=1e-4)
    assert narrowcast.optimize(file, tmp_path / "text.txt", max_length=10).report["timed_shapes"]["input_ids"] == [
        1,
        10,
    ]

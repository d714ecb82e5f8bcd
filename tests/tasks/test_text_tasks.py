import numpy as np
import pytest
from scipy.stats import spearmanr
from seqeval.metrics import f1_score

from narrowcast.data.readers.questions import SEPARATOR
from narrowcast.errors import InputError
from narrowcast.tasks.embeddings import Embeddings, spearman
from narrowcast.tasks.output_kind import EXPECTED
from narrowcast.tasks.question_answering import answer_f1
from narrowcast.tasks.registry import METRICS, guess_task
from narrowcast.tasks.token_labels import TokenLabels

from graphs import normal
from judging import clues_of, loss_of, score_of


def text(*tokens):
    return {"input_ids": np.array([tokens]), "attention_mask": np.array([tokens]) != 0}


def sure(classes, count):
    return 20 * np.eye(count, dtype=np.float32)[list(classes)][None]


@pytest.mark.parametrize("prefixes", ["I", "BI", "BIES"])
def test_entity_f1_is_what_seqeval_gives(prefixes):
    random, names = np.random.default_rng(0), ["O", "O", *(f"{p}-{kind}" for p in prefixes for kind in ("PER", "LOC"))]
    wanted = random.choice(names, (60, 12))
    given = np.where(random.random(wanted.shape) < 0.2, random.choice(names, wanted.shape), wanted)
    metric = METRICS["entity-f1"]
    assert metric.score(metric.tally(given, wanted)) == pytest.approx(f1_score(wanted.tolist(), given.tolist()))


TAGGER = {
    "config.json": {"architectures": ["BertForTokenClassification"], "id2label": {0: "O", 1: "B-PER", 2: "I-PER"}},
    "vocab.json": {"[PAD]": 0, "[CLS]": 1, "word": 2, "##s": 3},
}


def test_a_tagger_loses_by_entities_and_not_by_tokens(tmp_path):
    feeds, own = text(1, 2, 3, 2, 2, 2, 0), {"logits": sure([0, 1, 0, 2, 0, 1, 0], 3)}
    task = guess_task(clues_of(feeds, own, tmp_path, TAGGER))
    assert task.name == "token-labels"
    assert loss_of(task, feeds, own, {"logits": sure([1, 1, 2, 2, 0, 1, 1], 3)}) == 0
    assert loss_of(task, feeds, own, {"logits": sure([0, 1, 0, 2, 0, 0, 0], 3)}) == pytest.approx(1 / 2, rel=0.05)
    assert score_of(task, feeds, own, [["", "I-PER", "", "I-PER", "O", "O", ""]]) == pytest.approx(2 / 3)
    assert score_of(task, feeds, own, [[-100, 1, -100, 2, 0, 1, -100]]) == 1


def test_every_token_counts_in_a_script_without_spaces(tmp_path):
    files = TAGGER | {"vocab.json": {"<s>": 1, "\u2581": 2, "\u5317": 3}}
    feeds, own = text(1, 2, 3, 3, 3, 3), {"logits": sure([0, 0, 1, 2, 0, 0], 3)}
    assert loss_of(guess_task(clues_of(feeds, own, tmp_path, files)), feeds, own, {"logits": sure([0] * 6, 3)}) > 1


def test_entity_f1_asks_for_the_names_of_the_tags(tmp_path):
    feeds, own = text(2, 2), {"logits": sure([0, 1], 3)}
    clues = clues_of(feeds, own, tmp_path)
    assert guess_task(clues) is None
    with pytest.raises(InputError, match="id2label"):
        score_of(TokenLabels.of(clues), feeds, own, [["O", "B-PER"]])


@pytest.mark.parametrize(
    ("given", "wanted", "f1"),
    [("The Denver Broncos!", "denver broncos", 1), ("in 1998 or so", "1998", 0.4), ("", "", 1), ("x", "", 0)],
)
def test_an_answers_f1(given, wanted, f1):
    assert answer_f1(given, wanted) == pytest.approx(f1)


def span(start, end, null=-30.0):
    outputs = {"start_logits": sure([start], 9)[0], "end_logits": sure([end], 9)[0]}
    for scores in outputs.values():
        scores[0, :2] = null, 25  # the question holds no answer, whatever its score
    return outputs


def test_a_span_loses_by_its_overlap():
    feeds = text(7, 4, 9, 4, 4, 4, 4, 9, 0)
    task = guess_task(clues_of(feeds, span(3, 4)))
    assert loss_of(task, feeds, span(3, 4), span(3, 4)) == 0
    assert loss_of(task, feeds, span(3, 4), span(4, 4)) == pytest.approx(1 / 3, rel=1e-3)
    assert loss_of(task, feeds, span(3, 4), span(5, 6)) == pytest.approx(1, rel=1e-3)
    assert loss_of(task, feeds, span(3, 4), span(3, 4, null=30)) == pytest.approx(1, rel=1e-3)
    pieces = SEPARATOR.join(["", "", "", "red ", "fox", "es ", "ran", "", ""])
    assert score_of(task, feeds, span(3, 5), [[pieces, f"cat{SEPARATOR}foxes", ""]]) == pytest.approx(2 / 3)
    assert score_of(task, feeds, span(3, 5, null=30), [[pieces, "red foxes", ""]]) == 1
    assert score_of(task, feeds, span(3, 5, null=30), [[pieces, "", "yes"]]) == 1


@pytest.mark.parametrize(("may_abstain", "share"), [("yes", 1), ("", 0)])
def test_a_model_that_stops_abstaining_is_expected_to_lose_those_questions(may_abstain, share):
    feeds = text(7, 4, 9, 4, 4, 4, 4, 9, 0)
    task = guess_task(clues_of(feeds, span(3, 4)))
    decoded = [task.decode(feeds, list(span(3, 4, null).values())) for null in (30, -30)]
    label = np.array([["", "", may_abstain]])
    lost, worth = task.expected_given_label(task.terms(*decoded)[EXPECTED], *decoded, label)
    assert lost / worth == pytest.approx(share, abs=1e-3)


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda tokens: tokens.mean(axis=0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda tokens: tokens[0]),
        ({"pooling_mode_max_tokens": True}, lambda tokens: tokens.max(axis=0)),
        ({"pooling_mode": "lasttoken"}, lambda tokens: tokens[-1]),
    ],
)
def test_embeddings_are_pooled_as_the_config_says(config, pool, tmp_path):
    feeds, (own, other) = text(5, 5, 5, 0), ({"last_hidden_state": normal(1, 4, 8, seed=seed)} for seed in (0, 1))
    task = guess_task(clues_of(feeds, own, tmp_path, {"1_Pooling/config.json": config}))
    first, second = (pool(outputs["last_hidden_state"][0, :3]) for outputs in (own, other))
    cosine = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    assert loss_of(task, feeds, own, other) == pytest.approx(1 - cosine, rel=1e-5)


def test_hidden_states_alone_are_not_guessed_to_be_embeddings(tmp_path):
    clues = clues_of(text(5, 5), {"last_hidden_state": normal(1, 2, 8)}, tmp_path)
    assert guess_task(clues) is None
    assert "mean as the model has no" in Embeddings.of(clues).reading


def test_spearman_is_what_scipy_gives():
    pairs = (normal(50, 2) + normal(50, 1)).round()
    assert spearman(pairs) == pytest.approx(spearmanr(pairs).statistic)

import numpy as np
import pytest

from narrowcast.tasks.audio import Audio
from narrowcast.tasks.output_kind import EXPECTED
from narrowcast.tasks.registry import guess_task

from graphs import normal
from judging import clues_of, loss_of, score_of

FEEDS, LETTERS = {"input_values": np.zeros((1, 100), np.float32)}, "AB|_"
FILES = {
    "config.json": {"architectures": ["Wav2Vec2ForCTC"], "pad_token_id": 3},
    "vocab.json": {"A": 0, "B": 1, "|": 2, "<pad>": 3},
}


def frames(spelled):
    return {"logits": 20 * np.eye(4, dtype=np.float32)[[LETTERS.index(letter) for letter in spelled]][None]}


def test_ctc_counts_words_and_not_frames(tmp_path):
    own = frames("_AA_AB||B__")
    task = guess_task(clues_of(FEEDS, own, tmp_path, FILES))
    assert score_of(task, FEEDS, own, ["aab b"]) == 0
    assert score_of(task, FEEDS, own, ["ab b"]) == 0.5
    assert loss_of(task, FEEDS, own, frames("__A_AB|_BB_")) == 0
    assert loss_of(task, FEEDS, own, frames("_A__AB||B__"), EXPECTED) == pytest.approx(0, abs=1e-6)
    assert loss_of(task, FEEDS, own, frames("A_AB|B_____"), EXPECTED) == 0
    assert loss_of(task, FEEDS, own, frames("____AB||B__")) == 0.5
    assert loss_of(task, FEEDS, own, frames("_AAAAB||B__"), EXPECTED) == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize(
    "files",
    [
        {"vocab.json": {"a": 0, "b": 1, "c": 2, "<pad>": 3}},
        {"vocab.json": {"x": {"a": 0, "b": 1, "c": 2}, "y": {}}, "tokenizer_config.json": {"target_lang": "x"}},
    ],
)
def test_each_token_is_a_word_where_none_is_a_space(files, tmp_path):
    own = frames("AA_B|")
    assert score_of(guess_task(clues_of(FEEDS, own, tmp_path, FILES | files)), FEEDS, own, ["a b c d"]) == 0.25


def test_a_word_is_expected_to_be_lost_only_once(tmp_path):
    own = frames("ABAB|ABAB")
    task = guess_task(clues_of(FEEDS, own, tmp_path, FILES))
    assert loss_of(task, FEEDS, own, frames("A_A_|ABAB"), EXPECTED) == pytest.approx(0.5, rel=1e-3)
    assert loss_of(task, FEEDS, own, frames("A_A_|A_AB"), EXPECTED) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(("said", "lost"), [("abab bab", 2), ("abab bb", 1), ("b abab a a", 1), ("a b", 0)])
def test_a_word_that_was_wrong_already_is_not_expected_to_be_lost(said, lost, tmp_path):
    own, other = frames("_|ABAB|BAB"), frames("_|A_A_|B_B")
    task = guess_task(clues_of(FEEDS, own, tmp_path, FILES))
    decoded = (task.decode(FEEDS, [side["logits"]]) for side in (own, other))
    found = task.expected_given_label(np.zeros((1, 2)), *decoded, np.array([said]))
    assert found == pytest.approx([lost, len(said.split())], abs=1e-3)


def tones(*lengths, phase=0.0):
    """Each tone has its own pitch, and lasts so many frames."""
    steps = np.repeat(0.1 * np.arange(1, len(lengths) + 1), 256 * np.array(lengths))
    return {"audio": (0.3 * np.sin(np.cumsum(steps) + phase) + normal(len(steps), seed=0, scale=1e-5))[None, None]}


def test_sound_is_judged_by_its_spectrum():
    own = tones(60, 60, 60)
    task = guess_task(clues_of(FEEDS, own))
    assert task.name == "audio"
    assert loss_of(task, FEEDS, own, {"audio": -own["audio"]}) == pytest.approx(0, abs=1e-9)
    assert loss_of(task, FEEDS, own, {"audio": 10 ** (0.87 / 20) * own["audio"]}) == pytest.approx(0.0105, rel=0.02)
    assert loss_of(task, FEEDS, own, {"audio": own["audio"] + normal(*own["audio"].shape, scale=0.003)}) > 0.05
    assert loss_of(task, FEEDS, own, tones(60, 61, 60)) == np.inf


def test_a_voice_may_hold_a_sound_a_little_longer_but_not_slow_down():
    own = tones(200, 200, 200)
    task = Audio.of(clues_of(FEEDS, own, computed_shape=True))
    assert 0 < loss_of(task, FEEDS, own, tones(201, 200, 200)) < 0.01
    assert loss_of(task, FEEDS, own, tones(220, 220, 220)) > 0.02
    assert loss_of(task, FEEDS, own, tones(200, 200)) > 0.2


def test_a_long_vector_is_not_guessed_to_be_sound():
    assert guess_task(clues_of(FEEDS, {"audio_features": normal(1, 4096, scale=0.1)})) is None

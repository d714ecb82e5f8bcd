"""The parts of generating that need no model, and a stored folder."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import narrowcast
from narrowcast.data.drivers.opening import Opening
from narrowcast.data.drivers.script import SCORED
from narrowcast.data.drivers.speech import short_window, split_at_pauses, whole_window
from narrowcast.runtimes.generation.pipeline import Pipeline, find_loop
from narrowcast.runtimes.steps import Steps

STORED = Path(__file__).parents[1] / "stored/format-2/generating"


class Stuck(Steps):
    """It says 1 2 3 for ever, though its second choice after a 3 is to say 4 and end."""

    def __init__(self):
        self.tokens = []

    def feed(self, tokens, every=False):
        self.tokens += tokens
        self.length, logits = len(self.tokens), np.zeros((1, 6))
        logits[0, {3: 1, 4: 5}.get(self.tokens[-1], self.tokens[-1] + 1)] = 2
        logits[0, 4] += self.tokens[-1] == 3
        return logits

    def rewind(self, length):
        self.tokens, self.length = self.tokens[:length], length


def test_a_transcript_that_loops_takes_its_second_choice_at_the_first_repeat():
    opening = Opening({"config.json": {"decoder_start_token_id": 0, "eos_token_id": 5}, "generation_config.json": {}})
    pipeline = Pipeline(SimpleNamespace(context_length=200), SimpleNamespace(start=lambda *_: Stuck()), None)
    assert pipeline.transcribe(opening, {}, [0], 100) == ([1, 2, 3, 4], True)
    assert find_loop([7] * 12 + [1, 2, 3] * 5) is None  # as people do say


@pytest.mark.parametrize("seconds", [5, 30, 31, 95])
def test_a_recording_is_split_in_its_pauses_and_nothing_is_lost(seconds):
    sound = np.random.default_rng(0).uniform(0.5, 1, 100 * seconds)
    sound[np.arange(len(sound)) % 800 >= 750] = 0
    pieces = list(split_at_pauses(sound, 3000, 100))
    np.testing.assert_array_equal(np.concatenate(pieces), sound)
    assert max(map(len, pieces)) <= 3000 and (len(pieces) == 1) == (seconds <= 30)
    assert all(piece[-1] == 0 for piece in pieces[:-1])


@pytest.mark.parametrize("frames", [1, 701, 2800, 3000])
def test_a_short_window_holds_the_whole_ones_rows_at_its_positions(frames):
    features = np.full((1, 2, 3000), -0.5)
    features[:, :, :frames] = np.random.default_rng(0).random((2, frames))

    def rows(feed):
        """Two convolutions, as Whisper's."""
        first = np.convolve(feed["input_features"][0, 0], [1, 2, 4], "same")
        return np.convolve(first, [3, 5, 7], "same")[::2][feed["rows"]]

    short = short_window(features, 4)
    np.testing.assert_allclose(rows(short), rows(whole_window(features))[short["positions"]])
    assert {*range((frames + 1) // 2), 1499} <= {*short["positions"]} and (frames > 701 or len(short["rows"]) < 750)


def test_a_stored_folder_still_generates():
    [example] = json.loads((STORED / "report.json").read_text())["generation"]["examples"][:1]
    assert narrowcast.load(STORED).generate(example["source"], 32) == example["text"] != ""


def test_a_last_token_that_is_also_the_padding_is_read():
    tokens, run = np.array([[20, 30, 40, 0]]), narrowcast.load(STORED)
    [last] = run({"input_ids": tokens, SCORED: np.array(1)})
    np.testing.assert_allclose(last, run({"input_ids": np.append(tokens, [[9]], axis=1)})[0][:, 3:4], atol=1e-4)

"""The word error rate of a transcript."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from narrowcast.errors import InputError
from narrowcast.tasks.metrics import Forecast, Metric, mean_of
from narrowcast.tasks.near_misses import NearMisses, log_probabilities

_RIVALS = 16
# Scripts that are written without spaces: Thai, Lao, Burmese, Khmer, kana and Chinese characters.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def words_of(text: str) -> list[str]:
    """Without letter case and punctuation. In a script that has no spaces, each character counts as a word."""
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    letters = "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in text)
    return _UNSPACED.sub(r" \g<0> ", letters).split()


def word_errors(heard: Sequence[str], said: Sequence[str]) -> int:
    """The fewest words to replace, drop and add."""
    places, words = np.arange(len(said) + 1), np.array(said, str)
    costs = places
    for count, word in enumerate(heard, 1):
        costs = np.concatenate([[count], np.minimum(costs[1:] + 1, costs[:-1] + (words != word))])
        costs = np.minimum.accumulate(costs - places) + places
    return int(costs[-1])


def _said(label: np.ndarray) -> list[str]:
    if label.dtype.kind != "U" or label.size != 1:
        raise InputError(f"wer needs each clip's transcript as its label, and one is {label.dtype}{list(label.shape)}.")
    return words_of(label.item())


def _tally(text: np.ndarray, label: np.ndarray) -> np.ndarray:
    return np.array([word_errors(words_of(text.item()), _said(label)), len(_said(label))])


def _evidence(own: np.ndarray, other: np.ndarray, label: np.ndarray) -> np.ndarray:
    """The right tokens that would be lost, if the float model's probabilities are true; and the words."""
    if not own.size:
        return np.zeros(2)
    own, other = (log_probabilities(logits.reshape(-1, logits.shape[-1])) for logits in (own, other))
    rivals = np.argpartition(-own, min(_RIVALS, own.shape[1] - 1), axis=1)[:, :_RIVALS]
    lost = NearMisses.of(*(np.take_along_axis(scores, rivals, 1) for scores in (own, other))).loss()[0]
    return np.array([lost, len(_said(label))])


_FORECAST = Forecast(_evidence, lambda rate, rows: rate + mean_of(rows.sum(axis=0)))
_WHY_USELESS = "Check that each transcript is its clip's and in the model's own spelling, and check the sampling rate."
WER = Metric("the word error rate", _tally, mean_of, False, _FORECAST, labels="transcripts", why_useless=_WHY_USELESS)

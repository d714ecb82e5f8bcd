"""Speech recognition with CTC: a token or a blank for each frame of sound."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from narrowcast.data.drivers.decoder import Arrays
from narrowcast.errors import InputError
from narrowcast.tasks.classification import Classification
from narrowcast.tasks.near_misses import NearMisses
from narrowcast.tasks.output_kind import MASKED_SCORE, Terms
from narrowcast.tasks.task import Clues, Task
from narrowcast.tasks.transcription import WER, word_errors, words_of

_SPECIAL = re.compile(r"<.+>|\[.+\]")
_IMPOSSIBLE = -100.0  # a log-probability


@dataclass(frozen=True)
class Ctc(Task):
    name = "ctc"
    meaning = "the share of words that would be heard wrongly, going by the float model's probabilities"
    metrics: ClassVar = {"wer": WER}
    picks_answers = True

    scores: Classification
    blank: int
    spellings: Mapping[int, str]
    """Without a vocabulary, each token counts as a word."""

    @classmethod
    def is_plain(cls, clues: Clues) -> bool:
        gives_frames = any("logit" in spec.name and len(spec.shape or "btc") == 3 for spec in clues.outputs)
        return gives_frames and not clues.takes_tokens and clues.files.has_head("ForCTC")

    @classmethod
    def of(cls, clues: Clues) -> Self:
        places = [place for place in clues.float_outputs(3) if "hidden" not in clues.outputs[place].name]
        if not places or clues.takes_tokens:
            raise clues.lacks(cls.name, "sound, and scores [batch, frames, tokens]")
        spec, scores = clues.outputs[places[0]], [example.outputs[places[0]] for example in clues.examples]
        blank = clues.files.read("config.json").get("pad_token_id")
        if not isinstance(blank, int) or not 0 <= blank < scores[0].shape[-1]:  # most frames are blank
            blank = int(np.bincount(np.concatenate([part.argmax(axis=-1).ravel() for part in scores])).argmax())
        spellings = {
            number: "" if _SPECIAL.fullmatch(token) else re.sub("[|\u2581]", " ", token)
            for number, token in clues.files.vocabulary().items()
        }
        reading = f"the best token of each frame of {spec.name}, with {blank} as the blank"
        reading += "" if spellings else ". There is no vocabulary, so each token counts as a word"
        return cls(
            (places[0],), reading, Classification(Classification.fit(spec, scores).probabilities), blank, spellings
        )

    def decode(self, feeds: Arrays, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Log-probabilities."""
        return self.scores.log_probabilities(outputs[0].clip(min=-MASKED_SCORE)).reshape(outputs[0].shape)

    def _text(self, frames: np.ndarray) -> str:
        best = frames.argmax(axis=1)
        tokens = best[(best != self.blank) & (np.diff(best, prepend=-1) != 0)].tolist()
        return "".join(self.spellings.get(token, "") if self.spellings else f"{token} " for token in tokens)

    def compare(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        terms = np.zeros((3, 1, 2))
        for own, other in zip(reference.astype(float), output.astype(float), strict=True):
            said, heard = words_of(self._text(own)), words_of(self._text(other))
            regret = np.sum(np.exp(own.max(axis=1)) - np.exp(own[np.arange(len(own)), other.argmax(axis=1)]))
            best = own.argmax(axis=1)
            silent, words = self._silent_tokens(best, own.shape[1]), max(len(said), 1)
            expected = NearMisses.of(_merge(own, silent), _merge(other, silent)).runs_lost(self._word_starts(best))
            lost = min(regret, word_errors(heard, said))
            terms[:, 0] += (lost, words), (expected, words), NearMisses.of(own, other).output_error()
        return terms, 0

    def _word_starts(self, best: np.ndarray) -> np.ndarray:
        """The first frame of each word, or of the gap before it."""
        tokens = set(best.tolist()) - {self.blank}
        if self.spellings:
            tokens = {token for token in tokens if len(words_of(f"a{self.spellings.get(token, '')}a")) > 1}
        return np.union1d([0], np.flatnonzero(np.isin(best, list(tokens)) & (np.diff(best, prepend=-1) != 0)))

    def _silent_tokens(self, best: np.ndarray, count: int) -> np.ndarray:
        """[frames, tokens]: those that add nothing to the text, between the frames before and after."""
        before, after, tokens = np.r_[self.blank, best[:-1]], np.r_[best[1:], self.blank], np.arange(count)
        repeats = (tokens == before[:, None]) | (tokens == after[:, None])
        return np.asarray(repeats | (tokens == self.blank) & (before != after)[:, None])

    def for_metric(self, decoded: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.spellings:
            raise InputError(
                "wer needs the text of the model's tokens. Put its vocab.json beside it, or give --tokenizer."
            )
        said = np.array(" ".join(label.flat)) if label.dtype.kind == "U" else label
        return np.array(" ".join(map(self._text, decoded))), said


def _merge(scores: np.ndarray, silent: np.ndarray) -> np.ndarray:
    """With the silent tokens of each frame as one, since a letter that comes a frame late is no error."""
    merged = np.where(silent, _IMPOSSIBLE, scores.clip(min=_IMPOSSIBLE))
    total = np.logaddexp.reduce(np.where(silent, scores, -np.inf), axis=1)
    merged[np.arange(len(scores)), silent.argmax(axis=1)] = total.clip(min=_IMPOSSIBLE)
    return merged

"""Speech recognition with CTC: a token or a blank for each frame of sound."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from statistics import fmean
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
        if not any(" " in spelling for spelling in spellings.values()):  # as with phonemes, each token is a word
            spellings = {number: f"{spelling} " for number, spelling in spellings.items()}
        reading = f"the best token of each frame of {spec.name}, with {blank} as the blank"
        reading += "" if spellings else ". There is no vocabulary, so each token counts as a word"
        return cls(
            (places[0],), reading, Classification(Classification.fit(spec, scores).probabilities), blank, spellings
        )

    def decode(self, feeds: Arrays, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Log-probabilities."""
        return self.scores.log_probabilities(outputs[0].clip(min=-MASKED_SCORE)).reshape(outputs[0].shape)

    def _text(self, best: np.ndarray) -> str:
        """From each frame's token."""
        tokens = best[(best != self.blank) & (np.diff(best, prepend=-1) != 0)].tolist()
        return "".join(self.spellings.get(token, "") if self.spellings else f"{token} " for token in tokens)

    def compare(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        terms = np.zeros((3, 1, 2))
        for own, other in zip(reference.astype(float), output.astype(float), strict=True):
            said, heard = (words_of(self._text(scores.argmax(axis=1))) for scores in (own, other))
            regret = np.sum(np.exp(own.max(axis=1)) - np.exp(own[np.arange(len(own)), other.argmax(axis=1)]))
            near, lost, words = NearMisses.of(own, other), min(regret, word_errors(heard, said)), max(len(said), 1)
            terms[:, 0] += (lost, words), (self._words_lost(near, said), words), near.output_error()
        return terms, 0

    def expected_given_label(
        self, expected: np.ndarray, reference: np.ndarray, output: np.ndarray, label: np.ndarray
    ) -> np.ndarray:
        """The words that change first are those that the float model has wrong already."""
        if len(reference) != label.size:
            return np.asarray(expected[0])
        rows = zip(reference.astype(float), output.astype(float), map(words_of, label.flat), strict=True)
        return np.asarray(
            sum(np.array([self._words_lost(NearMisses.of(*pair), said), len(said)]) for *pair, said in rows)
        )

    def _words_lost(self, near: NearMisses, said: Sequence[str]) -> float:
        """By the texts, as a letter that comes late is no error. A word that luck puts right earns nothing."""

        def lost(*answers: np.ndarray) -> int:
            own, other = (words_of(self._text(best)) for best in answers)
            if own == other:
                return 0
            spoilt = _places_heard(own, said) - _places_heard(other, said)
            return max(len(spoilt), word_errors(other, said) - word_errors(own, said))

        return fmean(map(lost, *near.answers()))

    def for_metric(self, decoded: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.spellings:
            raise InputError(
                "wer needs the text of the model's tokens. Put its vocab.json beside it, or give --tokenizer."
            )
        said = np.array(" ".join(label.flat)) if label.dtype.kind == "U" else label
        return np.array(" ".join(map(self._text, decoded.argmax(axis=2)))), said


def _places_heard(heard: Sequence[str], said: Sequence[str]) -> set[int]:
    blocks = SequenceMatcher(None, heard, said, autojunk=False).get_matching_blocks()
    return {place for _, start, size in blocks for place in range(start, start + size)}

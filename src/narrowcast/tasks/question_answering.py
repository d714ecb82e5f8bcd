"""An answer that is a span of the context, given by scores for its first and its last token."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from narrowcast.data.drivers.decoder import TOKENS, Arrays
from narrowcast.data.readers.questions import SEPARATOR
from narrowcast.errors import InputError
from narrowcast.tasks.classification import Classification
from narrowcast.tasks.metrics import BY_TASK, Metric, mean_of
from narrowcast.tasks.near_misses import RIVALS, NearMisses, log_probabilities
from narrowcast.tasks.output_kind import MASKED_SCORE, Terms
from narrowcast.tasks.task import Clues, Task, real_positions

_LONGEST_ANSWER = 30
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def answer_f1(given: str, wanted: str) -> float:
    """By SQuAD's rules: over words, without letter case, punctuation or articles."""
    found, true = (
        Counter(re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())
        for text in (given, wanted)
    )
    return 2 * (found & true).total() / (found.total() + true.total()) if found or true else 1.0


def _tally(texts: np.ndarray, answers: np.ndarray) -> np.ndarray:
    pairs = zip(texts, answers, strict=True)
    return np.array([sum(max(answer_f1(text, one) for one in row.split(SEPARATOR)) for text, row in pairs), len(texts)])


_WHY_USELESS = "Check that the answers are spans of their contexts, and that the tokenizer is the model's own."
_F1 = Metric(
    "the F1 of the answers' words", _tally, mean_of, True, BY_TASK, counts_answers=True, why_useless=_WHY_USELESS
)


def _span_scores(scores: np.ndarray) -> np.ndarray:
    """Of each first token and length, flat, from [(start, end), tokens]. The first token stands for no answer."""
    start, end = np.r_[-np.inf, scores[0, 1:]], np.r_[scores[1], np.full(_LONGEST_ANSWER - 1, -np.inf)]
    return np.ravel(start[:, None] + np.lib.stride_tricks.sliding_window_view(end, _LONGEST_ANSWER))


def _overlaps(spans: np.ndarray) -> np.ndarray:
    """The F1 of each span's tokens against each other's."""
    first, extra = np.divmod(spans, _LONGEST_ANSWER)
    shared = np.minimum.outer(first + extra, first + extra) - np.maximum.outer(first, first) + 1
    return np.asarray(2 * shared.clip(min=0) / np.add.outer(extra + 1, extra + 1))


@dataclass(frozen=True)
class QuestionAnswering(Task):
    name = "question-answering"
    meaning = "the share of the answers' F1 that would be lost, going by the float model's probabilities"
    metrics: ClassVar = {"squad-f1": _F1}
    picks_answers = True

    @classmethod
    def is_plain(cls, clues: Clues) -> bool:
        return clues.takes_tokens and {"start_logits", "end_logits"} <= {spec.name for spec in clues.outputs}

    @classmethod
    def of(cls, clues: Clues) -> Self:
        first, names = clues.examples[0], [spec.name for spec in clues.outputs]
        shape = first.feeds[TOKENS].shape if clues.takes_tokens else None
        places = [place for place in clues.float_outputs(2) if first.outputs[place].shape == shape]
        if len(places) != 2:
            raise clues.lacks(cls.name, f"{TOKENS}, and two outputs [batch, tokens] for an answer's start and end")
        start, end = sorted(places, key=lambda place: "end" in names[place].lower())
        return cls((start, end), f"the best span of up to {_LONGEST_ANSWER} tokens by {names[start]} and {names[end]}")

    @property
    def parts(self) -> int:
        """Which span it is, and whether there is an answer at all."""
        return 2

    def decode(self, feeds: Arrays, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """[rows, (start, end), tokens], which is -inf outside the context and the first token."""
        tokens = feeds[TOKENS]
        allowed = np.zeros(tokens.shape, bool)
        for row, real in enumerate(real_positions(feeds, tokens.shape)):
            # The last token is a separator, and the context begins after the first one.
            is_separator = tokens[row] == tokens[row, len(real) - 1 - real[::-1].argmax()]
            after = real & ~is_separator & (is_separator.cumsum() > 0)
            allowed[row] = after if after.any() else real
        allowed[:, 0] = True
        return np.where(allowed[:, None], np.stack(outputs, axis=1).clip(min=-MASKED_SCORE), -np.inf).astype(float)

    def compare(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        terms = np.zeros((3, 2, 2))
        for own, other in zip(reference, output, strict=True):
            spans = np.stack([_span_scores(own), _span_scores(other)])
            if (count := min(int(np.isfinite(spans[0]).sum()), RIVALS)) < 2:
                continue
            choice = np.array([[own[:, 0].sum(), spans[0].max()], [other[:, 0].sum(), spans[1].max()]])
            terms[:, 1:] += np.asarray(Classification().compare_finite(choice[:1], choice[1:])[0])
            spans = log_probabilities(spans)
            rivals = np.argsort(-spans[0], kind="stable")[:count]
            credit = _overlaps(np.r_[rivals, spans[1].argmax()])
            best, *_, chosen = np.exp(spans[0, rivals]) @ credit[:-1]
            near = NearMisses.of(spans[:1, rivals], spans[1:, rivals])
            terms[:, 0] += (best - chosen, best), near.loss(credit=credit[:-1, :-1]), near.output_error()
        return terms, 0

    def expected_given_label(
        self, expected: np.ndarray, reference: np.ndarray, output: np.ndarray, label: np.ndarray
    ) -> np.ndarray:
        """Where "no answer" is a choice, changing that choice loses the whole question."""
        (lost, worth), (flipped, chosen) = expected
        return np.array([lost + (worth * flipped / chosen if chosen and label[0, 2] else 0), worth])

    def for_metric(self, decoded: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if label.dtype.kind != "U" or label.shape != (len(decoded), 3):
            raise InputError(
                "squad-f1 needs each question's context and answers. "
                "Give SQuAD's JSON, or JSON Lines with question, context and answers."
            )
        texts = []
        for scores, (pieces, _, may_abstain) in zip(decoded, label, strict=True):
            spans = _span_scores(scores)
            first, extra = divmod(int(spans.argmax()), _LONGEST_ANSWER)
            abstains = may_abstain and scores[:, 0].sum() > spans.max()
            texts.append("" if abstains else "".join(pieces.split(SEPARATOR)[first : first + extra + 1]))
        return np.array(texts), label[:, 1]

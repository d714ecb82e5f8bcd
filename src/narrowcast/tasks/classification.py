"""Scores for classes, of which the best is the answer."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from narrowcast.data.samples import IGNORED
from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.errors import InputError
from narrowcast.tasks.channels import Answers
from narrowcast.tasks.metrics import Forecast, Metric, label_mismatch, mean_of
from narrowcast.tasks.near_misses import NearMisses, answers_lost, label_evidence, log_probabilities
from narrowcast.tasks.output_kind import MASKED_SCORE, FloatKind, Terms

_MAPS = re.compile("attentions|attn_(weights|probs)|attention_(weights|probs|maps?|scores)", re.IGNORECASE)
_SCORES = re.compile(r"logit|score|prob|class|softmax", re.IGNORECASE)


def _classified(output: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scores [n, classes] and their class numbers [n]."""
    scores = output.reshape(-1, output.shape[-1] if output.ndim else 1)
    classes = scores.shape[1]
    if kind_of(label.dtype) not in "iubf" or label.size != len(scores) or classes < 2 or (label != label // 1).any():
        raise label_mismatch(output, label, "one class number for each row of scores")
    numbers = label.ravel().astype(np.int64)
    counted = numbers != IGNORED
    if ((numbers[counted] < 0) | (numbers[counted] >= classes)).any():
        raise label_mismatch(output, label, f"class numbers from 0 to {classes - 1}")
    return scores[counted].astype(np.float64), numbers[counted]


def top_k(k: int) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def tally(output: np.ndarray, label: np.ndarray) -> np.ndarray:
        scores, numbers = _classified(output, label)
        hits = (np.argsort(-scores, axis=1, kind="stable")[:, :k] == numbers[:, None]).any(axis=1)
        return np.array([np.sum(hits & ~np.isnan(scores).any(axis=1)), len(numbers)])

    return tally


def _confusion(output: np.ndarray, label: np.ndarray) -> np.ndarray:
    scores, numbers = _classified(output, label)
    answers, classes = scores.argmax(axis=1), scores.shape[1]
    found = [numbers[answers == numbers], np.concatenate([answers, numbers])]
    return np.concatenate([np.bincount(part, minlength=classes) for part in found])


def _macro_f1(counts: np.ndarray) -> float:
    right, named = counts.reshape(2, -1)
    return float(np.mean(2 * right[named > 0] / named[named > 0]))


def _class_evidence(own: np.ndarray, other: np.ndarray, label: np.ndarray) -> np.ndarray:
    (scores, numbers), changed = _classified(own, label), _classified(other, label)[0]
    probabilities = bool((scores >= 0).all() and np.allclose(scores.sum(axis=1), 1, atol=1e-2))
    own, other = (log_probabilities(np.nan_to_num(x).clip(-1e30, 1e30), probabilities) for x in (scores, changed))
    return label_evidence(own, other, numbers)


_ANSWERS = Forecast(_class_evidence, lambda score, rows: score - mean_of(rows.sum(axis=0)), answers_lost)


def _are_probabilities(examples: Sequence[np.ndarray]) -> bool:
    return all((example >= 0).all() and np.allclose(example.sum(-1), 1, atol=1e-2) for example in examples)


@dataclass(frozen=True)
class ScoresKind(FloatKind):
    """For logits or probabilities along the last axis."""

    probabilities: bool = False

    @classmethod
    def recognizes(cls, spec: TensorSpec, examples: Sequence[np.ndarray]) -> bool:
        first = examples[0]
        if not first.ndim or first.shape[-1] < 2 or _MAPS.search(spec.name):  # a map's rows sum to 1, but pick nothing
            return False
        if spec.computed_shape and spec.fixed(first.ndim - 1) is None:  # one score for each thing that was found
            return False
        # Scores that all lie in 0..1 without summing to 1 are separate probabilities, not rivals.
        separate = all(((example >= 0) & (example <= 1)).all() for example in examples)
        return _are_probabilities(examples) or bool(_SCORES.search(spec.name) and first.ndim <= 3 and not separate)

    @classmethod
    def fit(cls, spec: TensorSpec, examples: Sequence[np.ndarray]) -> Self:
        cls.check(spec, examples)
        if not examples[0].ndim or examples[0].shape[-1] < 2:
            raise InputError(
                f"The output {spec} has no scores along its last axis, so it cannot be {cls.name}. Use values."
            )
        return cls(_are_probabilities(examples))

    @property
    def filler(self) -> float:
        return 0.0 if self.probabilities else -MASKED_SCORE

    def compare(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        """A row that both models filled, as they do padding, is no answer."""
        filled = (np.ptp(reference, axis=-1) == 0) & (reference == output).all(axis=-1)
        if filled.ndim < 2 or not filled.any():
            return super().compare(reference, output)
        return ((0, 0), 0) if filled.all() else super().compare(reference[~filled], output[~filled])

    def log_probabilities(self, scores: np.ndarray) -> np.ndarray:
        return log_probabilities(scores.reshape(-1, scores.shape[-1]), self.probabilities)


@dataclass(frozen=True)
class Classification(ScoresKind):
    name = "classes"
    meaning = "the share of right answers that would be lost, going by the float model's probabilities"
    metrics: ClassVar = {
        "accuracy": Metric("the accuracy", top_k(1), mean_of, True, _ANSWERS, counts_answers=True),
        "top5": Metric("the top-5 accuracy", top_k(5), mean_of, True, _ANSWERS, counts_answers=True),
        "f1": Metric(
            "the mean F1 of the classes", _confusion, _macro_f1, True, _ANSWERS, counts_answers=True, fits_slices=False
        ),
    }
    picks_answers = True

    answers: Answers | None = None

    @classmethod
    def fit(cls, spec: TensorSpec, examples: Sequence[np.ndarray]) -> Self:
        task = super().fit(spec, examples)
        return replace(task, answers=Answers.common_in([e.argmax(-1) for e in examples if e.size] or [[]]))

    @property
    def channels(self) -> int:
        return len(self.answers or ())

    def compare_finite(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        """The float model's probability of its own answer, against its probability of the other model's."""
        own, other = self.log_probabilities(reference), self.log_probabilities(output)
        best, picked = np.exp(own.max(axis=1)), np.exp(own[np.arange(len(own)), other.argmax(axis=1)])
        near = NearMisses.of(own, other)
        whole = np.array([(np.sum(best - picked), best.sum()), near.loss(), near.output_error()])[:, None, :]
        return whole, self.answers.terms(own.argmax(axis=1), best - picked, best) if self.answers else 0

    def answer(self, output: np.ndarray) -> int | None:
        return int(output.argmax()) if output.size and output.shape[-1:] == (output.size,) else None

    def confidence(self, output: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            output = output[np.ptp(output, axis=-1) != 0] if output.ndim > 2 and output.size else output
            return np.asarray(np.exp(self.log_probabilities(output.astype(np.float64)).max(axis=-1, initial=-np.inf)))

"""Scores for the next token, at each position. The loss is the KL divergence from the float model's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from narrowcast.data.samples import IGNORED
from narrowcast.data.signature import TensorSpec
from narrowcast.tasks.classification import ScoresKind
from narrowcast.tasks.metrics import Forecast, Metric, label_mismatch, mean_of
from narrowcast.tasks.near_misses import log_probabilities
from narrowcast.tasks.output_kind import OutputKind, Terms
from narrowcast.tasks.transcription import WER

_SMALLEST_VOCABULARY = 1000
_MOST_NATS = 300.0


def _log_likelihood(output: np.ndarray, label: np.ndarray) -> np.ndarray:
    """The negative one of the next tokens, and their count."""
    if output.ndim != 3 or label.shape != output.shape[:2]:
        raise label_mismatch(output, label, "logits for each token of input_ids")
    counted = label != IGNORED
    scores = log_probabilities(output[counted].astype(np.float32))
    return np.array([-scores[np.arange(len(scores)), label[counted]].sum(dtype=np.float64), len(scores)])


def _divergence(own: np.ndarray, other: np.ndarray, label: np.ndarray) -> np.ndarray:
    """If the float model's probabilities are true, the log of the perplexity grows by the KL divergence."""
    own, other = (log_probabilities(logits.reshape(-1, logits.shape[-1]).astype(np.float32)) for logits in (own, other))
    with np.errstate(invalid="ignore"):  # a masked score is -inf in both
        return np.array([np.nansum(np.exp(own) * (own - other), dtype=np.float64), len(own)])


def _perplexity(counts: np.ndarray) -> float:
    return math.exp(min(mean_of(counts), _MOST_NATS))


_FORECAST = Forecast(_divergence, lambda perplexity, rows: perplexity * _perplexity(rows.sum(axis=0)))


class LanguageModelling(ScoresKind):
    name = "tokens"
    meaning = "the KL divergence of the next token from the float model's, which is about the rise in perplexity"
    metrics: ClassVar = {
        "perplexity": Metric("the perplexity", _log_likelihood, _perplexity, False, _FORECAST, labels="next tokens"),
        "wer": WER,
    }

    @classmethod
    def recognizes(cls, spec: TensorSpec, examples: Sequence[np.ndarray]) -> bool:
        first = examples[0]
        return first.ndim == 3 and first.shape[-1] >= _SMALLEST_VOCABULARY and super().recognizes(spec, examples)

    def compare_finite(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        own, other = self.log_probabilities(reference), self.log_probabilities(output)
        return (float(np.sum(np.exp(own) * (own - other))), len(own)), 0


class Cache(OutputKind):
    """A decoder's KV cache. Its errors count by what they do to later steps, so it need only be finite."""

    name = "state"
    is_fed_back = True

    @classmethod
    def keep(cls, output: Any) -> np.ndarray:
        return np.array([*output.shape, np.isfinite(output).all()])

    def compare(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        return (0 if np.array_equal(reference, output) else np.inf, 1), 0

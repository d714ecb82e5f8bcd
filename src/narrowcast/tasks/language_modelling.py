"""Scores for the next token, at each position. The loss is the KL divergence from the float model's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowcast.data.signature import TensorSpec
from narrowcast.tasks.classification import ScoresTask
from narrowcast.tasks.task import Task, Terms

_SMALLEST_VOCABULARY = 1000


class LanguageModelling(ScoresTask):
    name = "tokens"

    @classmethod
    def recognizes(cls, spec: TensorSpec, examples: Sequence[np.ndarray]) -> bool:
        first = examples[0]
        return first.ndim == 3 and first.shape[-1] >= _SMALLEST_VOCABULARY and super().recognizes(spec, examples)

    def compare_finite(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        own, other = self.log_probabilities(reference), self.log_probabilities(output)
        return (float(np.sum(np.exp(own) * (own - other))), len(own)), 0


class Cache(Task):
    """A decoder's KV cache. Its errors count by what they do to later steps, so it need only be finite."""

    name = "state"
    is_fed_back = True

    @classmethod
    def keep(cls, output: Any) -> np.ndarray:
        return np.array([*output.shape, np.isfinite(output).all()])

    def compare(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        return (0 if np.array_equal(reference, output) else np.inf, 1), 0

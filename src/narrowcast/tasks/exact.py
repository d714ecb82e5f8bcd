"""Labels, ids and text. The loss is the share of them that change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.tasks.channels import Answers
from narrowcast.tasks.output_kind import OutputKind, Terms


@dataclass(frozen=True)
class Exact(OutputKind):
    name = "exact"
    meaning = "the share of the output values that differ from the float model's"

    answers: Answers | None = None

    @classmethod
    def recognizes(cls, spec: TensorSpec, examples: Sequence[np.ndarray]) -> bool:
        return kind_of(examples[0].dtype) != "f"

    @classmethod
    def fit(cls, spec: TensorSpec, examples: Sequence[np.ndarray]) -> OutputKind:
        return cls(Answers.common_in(examples) if kind_of(examples[0].dtype) in "iub" else None)

    @property
    def channels(self) -> int:
        return len(self.answers or ())

    def answer(self, output: np.ndarray) -> int | None:
        return int(output.item()) if output.size == 1 and kind_of(output.dtype) in "iub" else None

    def compare(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        changed = np.ravel(reference != output)
        by_answer = self.answers.terms(reference.ravel(), changed, np.ones(len(changed))) if self.answers else 0
        return (int(np.count_nonzero(changed)), reference.size), by_answer

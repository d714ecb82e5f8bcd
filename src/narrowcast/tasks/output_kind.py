"""What an output means, and so how far it is from the float model's. A kind is fitted to one output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from narrowcast.data.readers.arrays import as_array
from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.errors import InputError
from narrowcast.tasks.channels import ALLOWANCE
from narrowcast.tasks.metrics import Metric

LOSS, EXPECTED, OUTPUT_ERROR = range(3)
"""The rows of `terms`. EXPECTED is a steadier estimate of LOSS. OUTPUT_ERROR moves even if no answer changes."""
MASKED_SCORE = 1e30  # models write a masked score as -inf or the least float
_CHANNEL_WEIGHT = 0.05  # so that a channel ranks layers only where it is far worse than the rest

Terms = tuple[ArrayLike, ArrayLike]
"""A (numerator, denominator) for the whole output or for each of its parts; then those of its channels, or 0."""


@dataclass(frozen=True)
class OutputKind:
    name: ClassVar[str]
    """As `--output-kind` takes it, and reports store it."""
    meaning: ClassVar[str] = ""
    """It ends a sentence that begins: The loss is."""
    metrics: ClassVar[Mapping[str, Metric]] = {}
    """Those that score such an output against labels."""
    picks_answers: ClassVar[bool] = False
    """Its loss is the share of answers that change."""
    is_fed_back: ClassVar[bool] = False

    @classmethod
    def recognizes(cls, spec: TensorSpec, examples: Sequence[np.ndarray]) -> bool:
        """Whether an output whose kind was not given is of this one. `examples` are the float model's."""
        return False

    @classmethod
    def fit(cls, spec: TensorSpec, examples: Sequence[np.ndarray]) -> OutputKind:
        return cls()

    @classmethod
    def keep(cls, output: Any) -> np.ndarray:
        """What is compared. A classifier that ends in a convolution gives [batch, classes, 1, 1]."""
        array = as_array(output)
        return array[:, :, 0, 0] if array.ndim == 4 and array.shape[2:] == (1, 1) else array

    @property
    def parts(self) -> int:
        """How many parts of the output must each be in budget."""
        return 1

    @property
    def channels(self) -> int:
        """How many channels or classes are watched besides. Each loses only what is past its allowance."""
        return 0

    def confidence(self, output: np.ndarray) -> np.ndarray:
        """The probability of each answer, if it `picks_answers`."""
        raise NotImplementedError

    def answer(self, output: np.ndarray) -> int | None:
        """The class that the output gives, if it gives exactly one."""
        return None

    def without_channels(self) -> OutputKind:
        return self

    def compare(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        raise NotImplementedError

    def is_comparable(self, reference: np.ndarray, output: np.ndarray) -> bool:
        return reference.shape == output.shape

    def terms(self, reference: np.ndarray, output: np.ndarray) -> np.ndarray:
        """[measure, part, (numerator, denominator)]. Each measure is a ratio of sums over the samples."""
        terms = np.zeros((3, self.parts + self.channels, 2))
        whole, by_channel = terms[:, : self.parts], terms[:, self.parts :]
        if not self.is_comparable(reference, output):
            whole[:] = np.inf, 1
        elif reference.size or output.size:
            with np.errstate(all="ignore"):
                of_whole, by_channel[:] = self.compare(reference, output)
            assert np.shape(of_whole)[-1:] == (2,), "compare returns ((numerator, denominator), channels)"
            whole[:] = of_whole
        by_channel[:OUTPUT_ERROR, :, 0] -= ALLOWANCE * by_channel[:OUTPUT_ERROR, :, 1]
        by_channel[OUTPUT_ERROR, :, 0] *= _CHANNEL_WEIGHT
        return terms


@dataclass(frozen=True)
class FloatKind(OutputKind):
    """For an output of floats, in which masked places must stay masked."""

    @classmethod
    def check(cls, spec: TensorSpec, examples: Sequence[np.ndarray]) -> None:
        if kind_of(examples[0].dtype) != "f":
            raise InputError(f"The output {spec} is not a float, so it cannot be compared as {cls.name}. Use exact.")
        if any(example.size for example in examples) and not any(np.isfinite(e).any() for e in examples):
            raise InputError(
                f"The float model's output {spec.name!r} is all NaN or inf on these samples. Check the data."
            )

    @property
    def filler(self) -> float:
        """What stands in a masked place."""
        return 0.0

    def compare(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        reference, output = reference.astype(np.float64), output.astype(np.float64)
        real = np.abs(reference) < MASKED_SCORE
        if not real.all() or not np.isfinite(output).all():
            # Where the float model gives NaN, it has no answer to keep.
            if (real != (np.abs(output) < MASKED_SCORE))[~np.isnan(reference)].any():
                return (np.inf, 1), 0
            reference, output = np.where(real, reference, self.filler), np.where(real, output, self.filler)
        return self.compare_finite(reference, output)

    def compare_finite(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        raise NotImplementedError


def worst_ratio(terms: np.ndarray) -> float:
    """For terms [sample, part, 2]: every part of every output must be in budget, so the worst one counts."""
    numerator, denominator = terms.sum(axis=0).T
    with np.errstate(all="ignore"):
        return float(np.max(np.where(numerator > 0, numerator / denominator, 0.0)))

"""What is measured of a candidate, and what measuring needs of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from narrowcast.measure.budget import Budget
from narrowcast.measure.estimate import Estimate
from narrowcast.measure.slices import Slice
from narrowcast.runtimes.runner import Runner


class Risk(NamedTuple):
    """A loss, in the budget's terms, that the score on the user's samples cannot show."""

    where: str
    loss: float
    samples: Sequence[int]
    """Those on which it shows."""
    on_long_inputs: bool = False


class Fit(NamedTuple):
    """How a pruned or merged candidate is to be judged."""

    samples: frozenset[int]
    """Those that it was fitted to, which therefore cannot judge it."""
    trusted: bool
    """The user's own measure, on data like theirs, is all that counts."""
    is_fed: bool = False
    """`evaluate` feeds some of the samples."""


@dataclass(frozen=True)
class Quality:
    loss: Estimate
    """In the budget's terms."""
    score: float | None
    distance: Estimate | None
    expected: Estimate | None = None
    """The loss to expect on many fresh samples: steadier than `loss`, and with that from values beyond the ranges."""
    float_score: float | None = None
    """On the same samples as `score`."""
    risks: Sequence[Risk] = ()
    slices: Sequence[Slice] = ()
    """Of the samples that were read. Each one that is ruined is among the risks too."""

    @property
    def worst_risk(self) -> Risk | None:
        return max(self.risks, key=lambda risk: risk.loss, default=None)

    def within(self, budget: Budget) -> bool:
        return all(loss <= budget.amount for loss in (self.loss.value, *(risk.loss for risk in self.risks)))


class Candidate(Protocol):
    """A candidate to be scored. It may answer with what `measure` gave for the same key before.

    What it remembers is raw, so it holds for any budget.
    """

    name: str
    unseen_share: float
    """The loss to expect from values beyond the samples, as a share of the loss on values like theirs."""
    mixes_rows: bool
    """A row's result depends on its batch mates."""
    fit: Fit | None = None

    def running(self) -> AbstractContextManager[Runner]: ...

    def results(self, key: object, measure: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]: ...

    def score(self, key: object, measure: Callable[[], float]) -> float: ...

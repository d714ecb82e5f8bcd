"""A way to leave out more and more of a model's work."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from narrowcast.quantization.plan import Plan


class Ladder(ABC):
    what: ClassVar[str]
    """For a trial's name."""
    step: ClassVar[float] = 0.04
    """The least share between two steps that is worth a trial."""
    shares: np.ndarray
    """Of the cost that each step saves, by estimate. They rise."""
    losses: np.ndarray
    """The label-free loss that each step adds, by estimate. Only its shape need be right."""

    @abstractmethod
    def plan(self, share: float) -> Plan: ...

    def close(self) -> None:  # noqa: B027 (not every ladder has files)
        pass

    def share_at(self, loss: float) -> float:
        return float(np.interp(loss, [0, *self.losses], [0, *self.shares]))

    def loss_at(self, share: float) -> float:
        return float(np.interp(share, [0, *self.shares], [0, *self.losses]))

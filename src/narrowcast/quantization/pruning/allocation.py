"""Sharing a cut between blocks, so that it costs the least error for the time that it saves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.quantization.pruning.fitting import Ranking


@dataclass(frozen=True)
class Allocation:
    """Steps through all blocks, the best buy first."""

    blocks: Sequence[str]
    removed: Sequence[tuple[int, ...]]
    """All that its block has lost after each step."""
    shares: np.ndarray
    """Of the model's cost, saved by the steps so far."""
    errors: np.ndarray
    """Of the outputs, by estimate."""

    @classmethod
    def of(
        cls, rankings: Mapping[str, Ranking], measured: Mapping[str, np.ndarray], unit_costs: Mapping[str, float]
    ) -> Allocation:
        """`measured` is the output error at each ranking's tried steps."""
        steps = []
        for name, ranking in rankings.items():
            errors = np.diff(_output_errors(ranking, measured[name]), prepend=0)
            savings = np.diff(ranking.removed, prepend=0) * unit_costs[name]
            prices = np.maximum.accumulate(_pooled(errors / savings))  # a block's steps go in their own order
            steps += [
                (price, count, name, tuple(sorted(ranking.order[:count].tolist())), saving, error)
                for price, count, saving, error in zip(prices, ranking.removed, savings, errors, strict=True)
            ]
        _, _, blocks, removed, saved, added = zip(*sorted(steps), strict=True)
        return cls(blocks, removed, np.cumsum(saved), np.cumsum(added))

    def up_to(self, share: float) -> dict[str, tuple[int, ...]]:
        count = int(np.searchsorted(self.shares, share, side="right"))
        return dict(zip(self.blocks[:count], self.removed[:count], strict=True))


def _output_errors(ranking: Ranking, measured: np.ndarray) -> np.ndarray:
    """The block's own error gives the curve its shape between the steps that were measured."""
    steps, own = ranking.tried, np.maximum(ranking.errors, 1e-30)
    gains = np.interp(own, own[steps], np.maximum.accumulate(measured) / own[steps])
    return np.asarray(np.maximum.accumulate(gains * own))


def _pooled(prices: np.ndarray) -> np.ndarray:
    """A dear step that leads to cheap ones is priced together with them."""
    counts = np.arange(1, len(prices) + 1)
    return np.array([np.min(np.cumsum(prices[start:]) / counts[: len(prices) - start]) for start in counts - 1])

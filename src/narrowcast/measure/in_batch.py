"""A Runner for the user's `evaluate` that serves each of its calls in a batch of the timed size."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.data.stacking import Stacker
from narrowcast.runtimes.runner import Runner


class InBatch(Runner):
    def __init__(self, runner: Runner, stacker: Stacker) -> None:
        self._runner, self._stacker = runner, stacker
        self._turns = itertools.count(step=stacker.rows - 1)

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        return self._stacker.run(self._runner, [feeds], next(self._turns))[0]

    @property
    def model(self) -> Any:
        return self._runner.model

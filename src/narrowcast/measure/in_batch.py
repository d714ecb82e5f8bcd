"""A Runner for the user's `evaluate` that serves each of its calls in a batch of the timed size."""

from __future__ import annotations

import itertools

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.data.stacking import Stacker
from narrowcast.runtimes.runner import Runner, Wrapper


class InBatch(Wrapper):
    def __init__(self, runner: Runner, stacker: Stacker) -> None:
        super().__init__(runner)
        self._stacker = stacker
        self._turns = itertools.count(step=stacker.rows - 1)

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        return self._stacker.run(self._runner, [feeds], next(self._turns))[0]

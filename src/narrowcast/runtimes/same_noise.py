"""Running models that draw noise so that each gives a sample the same noise, and their outputs can be compared."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.noise import SEED, SEEDS
from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import arrays_digest
from narrowcast.quantization.network import SWITCH, Network
from narrowcast.quantization.observers import PICKS
from narrowcast.runtimes.runner import Runner, Wrapper
from narrowcast.runtimes.workers.remote import Launch


def draws_noise(network: Network) -> bool:
    return isinstance(network, OnnxNetwork) and network.draws_noise


def open_repeatable(network: Network, launch: Launch, opener: Callable[[Launch], Runner]) -> Runner:
    """A file that was made from `network`: for its outputs, and not for timing."""
    if isinstance(network, OnnxNetwork) and (file := network.with_fixed_noise(launch.file)):
        return _SameNoise(opener(replace(launch, file=file, cache=None)), launch)
    return opener(launch)


class _SameNoise(Wrapper):
    """The noise follows from the feeds, so that each sample has its own."""

    def __init__(self, runner: Runner, original: Launch) -> None:
        super().__init__(runner)
        self._original = original
        self._given = WeakValueDictionary[int, np.ndarray]()

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        outputs = self._runner(self._seeded(feeds))
        self._given.update({id(output): output for output in outputs if isinstance(output, np.ndarray)})
        return outputs

    def _seeded(self, feeds: Feeds) -> Feeds:
        # State that is fed back differs a little between two models.
        names = [name for name in sorted(feeds) if name not in (SWITCH, PICKS) and id(feeds[name]) not in self._given]
        digest = arrays_digest([[feeds[name] for name in names]])
        return {**feeds, SEED: np.array(zlib.crc32(digest.encode()) % SEEDS, np.int64)}

    @cached_property
    def model(self) -> Any:
        """That of the file as it is, since no caller knows of the seed."""
        return self._original.open().model

    def close(self) -> None:
        self._runner.close()

    def _time_calls(self, batches: Sequence[Feeds], warmup: int, calls: int, seconds: float) -> list[float]:
        return self._runner._time_calls(list(map(self._seeded, batches)), warmup, calls, seconds)

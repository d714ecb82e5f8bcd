"""What the search needs from the thing being lowered."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from narrowcast.data.signature import Feeds, TensorSpec
from narrowcast.progress import NO_LIMIT, Clock
from narrowcast.quantization.layer import Layer
from narrowcast.quantization.pins import Claims, Pins
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.statistics import Observation, Statistics
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import Target

SWITCH = "narrowcast_switch"


class Network(Protocol):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    def layers(self) -> list[Layer]:
        """In the order in which they run. Raises TrialError if the model cannot be prepared for lowering."""

    def claims(self, pins: Pins) -> Claims:
        """The pins that hold on each layer and op. Raises InputError for one that matches nothing, or cannot hold."""

    def weights_by_input(self, layer: str) -> np.ndarray:
        """[input channels, the weights that read each], for a matmul or conv layer."""

    def observe(
        self, feeds: Iterable[Feeds], count: int, open_runner: Callable[[Path], Runner]
    ) -> dict[str, Observation]:
        """Run `count` feeds in float. Tensors that held inf or NaN are left out of the result."""

    def build(self, plan: Plan, statistics: Statistics, target: Target, clock: Clock = NO_LIMIT) -> Path:
        """The file in which `target` runs `plan`. It lasts until it is discarded."""

    def build_switched(self, plan: Plan, statistics: Statistics, groups: Sequence[Collection[str]]) -> Path:
        """A file with one more input, SWITCH: the index of the one group of layers that runs lowered."""

    def digest(self, file: Path) -> bytes:
        """Equal for files that are the same, as when a rewrite finds nothing to do."""

    def discard(self, file: Path) -> None: ...

    def size(self, file: Path) -> int:
        """Bytes on disk, weights included."""

"""Running the float model on samples, to learn its tensors' ranges."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from narrowcast.data.feeds import Feeds, OpenFile
from narrowcast.data.samples import Samples
from narrowcast.errors import InputError, TrialError
from narrowcast.progress import Progress
from narrowcast.quantization.network import AbsMax, Network
from narrowcast.quantization.statistics import Observation

Found = TypeVar("Found")


@dataclass
class Calibration:
    samples: Samples
    open_file: OpenFile
    progress: Progress
    count: int
    """How many of the samples give the ranges."""
    overflow_count: int
    """How many are searched for values that overflow a narrow float."""

    def observe(self, network: Network) -> dict[str, Observation]:
        indices = self.indices(self.count)
        calls = self.samples.calibration_count(indices)
        return self._run("Calibrating", indices, lambda feeds: network.observe(feeds, calls, self.open_file))

    def absmax(self, network: Network) -> AbsMax:
        indices = self.indices(self.overflow_count)
        return self._run("Looking for overflow", indices, lambda feeds: network.absmax(feeds, self.open_file))

    def indices(self, count: int) -> list[int]:
        """Held-out samples come last, for a job that has no final check."""
        spare = self.samples.held_out[: max(count - len(self.samples.search), 0)]
        return [*self.samples.for_calibration(count), *spare]

    def blame(self, started: Sequence[int], error: TrialError) -> None:
        """Raises InputError if one of the samples that were `started` is at fault."""
        if started:
            raise InputError(
                f"The float model fails on sample {started[-1] + 1}: {error} Check that sample."
            ) from error

    def _run(self, stage: str, indices: Sequence[int], measure: Callable[[Iterator[Feeds]], Found]) -> Found:
        started: list[int] = []
        with self.progress.stage(stage, len(indices)) as advance:

            def feeds() -> Iterator[Feeds]:
                for index in indices:
                    started.append(index)
                    yield from self.samples.calibration_feeds(index)
                    advance()

            try:
                return measure(feeds())
            except TrialError as error:
                self.blame(started, error)
                raise

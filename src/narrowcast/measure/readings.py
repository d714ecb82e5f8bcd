"""A candidate's results on the samples. The journal keeps them, so they are always read in the same parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import chain, pairwise, zip_longest

import numpy as np

from narrowcast.measure.comparison import Comparison, SampleResult
from narrowcast.measure.quality import Candidate
from narrowcast.progress import Progress
from narrowcast.tasks.output_kind import worst_ratio

QUICK_SAMPLES = 48
ESTIMATE_SAMPLES = 256
MOST_SAMPLES = 1024
STOPS = (QUICK_SAMPLES, 128, ESTIMATE_SAMPLES, MOST_SAMPLES)
FEWEST_TO_TELL = 20


@dataclass(frozen=True)
class Readings:
    comparison: Comparison
    progress: Progress

    def read_in_parts(self, candidate: Candidate, indices: Sequence[int], description: str) -> list[SampleResult]:
        parts = (indices[start:stop] for start, stop in pairwise((0, *STOPS, len(indices))))
        return [result for part in parts if part for result in self.read(candidate, part, description, indices)]

    def read(
        self, candidate: Candidate, indices: Sequence[int], description: str, ahead: Sequence[int] = ()
    ) -> list[SampleResult]:
        """The float model is slow to load, so it also runs the samples that will be read next, `ahead`."""
        comparison = self.comparison

        def measure() -> dict[str, np.ndarray]:
            comparison.prepare(list(dict.fromkeys([*indices, *ahead])))
            batches, results = comparison.batches(indices), []
            with self.progress.stage(description, len(indices)) as advance, candidate.running() as runner:
                for result in chain.from_iterable(runner._map(partial(comparison.read_batch, runner), batches)):
                    results.append(result)
                    advance()
            return {
                "terms": np.stack([result.terms for result in results]),
                "tallies": np.array([result.tallies for result in results if result.tallies is not None]),
                "evidence": np.array([result.evidence for result in results if result.evidence is not None]),
                "traits": np.stack([result.traits for result in results]),
            }

        names = [field.name for field in fields(SampleResult)]
        arrays = candidate.results([list(indices), comparison.samples.conditions, names], measure)
        return [SampleResult(*parts) for parts in zip_longest(*(arrays[name] for name in names))]


def worst(results: list[SampleResult], measure: int, parts: np.ndarray | slice = slice(None)) -> float:
    terms = np.stack([result.terms[measure][parts] for result in results])
    return worst_ratio(terms) if terms.size else 0.0

"""Samples joined into batches as a server joins them, padded with zeros to the longest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from narrowcast.data.drivers.decoder import Arrays
from narrowcast.data.feeds import Run
from narrowcast.data.signature import TensorSpec


@dataclass(frozen=True)
class Stacker:
    rows: int
    batched: Sequence[str]
    """The inputs that have a row for each sample. The others are shared."""
    mates: Sequence[Arrays]
    """Samples that fill a batch up."""

    @classmethod
    def of(cls, inputs: Sequence[TensorSpec], timed: Arrays, mates: Sequence[Arrays]) -> Stacker | None:
        """None unless the `timed` batch is larger than that of the first of `mates`."""
        grown = [
            spec.name
            for spec in inputs
            if spec.fixed(0) is None and timed[spec.name].ndim and len(timed[spec.name]) > len(mates[0][spec.name])
        ]
        return cls(len(timed[grown[0]]), grown, mates) if grown else None

    def rows_of(self, feeds: Arrays) -> int:
        return len(feeds[self.batched[0]])

    def groups(self, indices: Sequence[int], rows: Mapping[int, int]) -> Iterator[list[int]]:
        """In order, as many samples as fit in each batch."""
        group: list[int] = []
        for index in indices:
            if group and sum(map(rows.__getitem__, group)) + rows[index] > self.rows:
                yield group
                group = []
            group.append(index)
        if group:
            yield group

    def stacked(self, samples: Sequence[Arrays], turn: int = 0) -> dict[str, np.ndarray]:
        """`samples`, and then mates, which are cut to their size. Each `turn` starts with another mate."""
        parts, count = list(samples), sum(map(self.rows_of, samples))
        rows, start = max(self.rows, count), turn % len(self.mates)
        for mate in cycle([*self.mates[start:], *self.mates[:start]]):
            if count >= rows:
                break
            parts.append(mate)
            count += max(self.rows_of(mate), 1)
        feeds = dict(samples[0])
        for name in self.batched:
            shape = np.max([np.shape(sample[name]) for sample in samples], axis=0)[1:].tolist()
            feeds[name] = np.concatenate([_fit(np.asarray(part[name]), shape) for part in parts])[:rows]
        return feeds

    def run(self, run: Run, samples: Sequence[Arrays], turn: int = 0) -> list[list[np.ndarray]]:
        """Each sample's rows of the outputs, with their padding."""
        outputs, ends = run(self.stacked(samples, turn)), np.cumsum([0, *map(self.rows_of, samples)])
        return [[output[ends[place] : ends[place + 1]] for output in outputs] for place in range(len(samples))]

    @staticmethod
    def trimmed(output: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Without its padding."""
        return output[tuple(map(slice, shape))] if output.ndim == len(shape) else output


def _fit(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    kept = array[(slice(None), *map(slice, shape))]
    fitted = np.full((len(array), *shape), "" if array.dtype.hasobject else 0, array.dtype)
    fitted[tuple(map(slice, kept.shape))] = kept
    return fitted

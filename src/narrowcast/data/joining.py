"""Inputs of a free length, and samples joined end to end to reach another length than the data has."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.data.drivers.decoder import MASK, TOKENS, Arrays
from narrowcast.data.signature import TensorSpec, kind_of

_LENGTH = re.compile("seq|len|time|frame|token|step|^t$", re.IGNORECASE)
_BATCH = re.compile("batch|^[bn]$", re.IGNORECASE)


@dataclass(frozen=True)
class Joiner:
    axes: Mapping[str, int]
    """The free length of each input that has one. The first sets the length of the sample."""
    counts: Sequence[str]
    """Inputs that state that length."""
    ends: tuple[int, int]
    """How many tokens, 0 or 1, open and close every text. A joined one has them once."""
    is_text: bool

    @classmethod
    def of(cls, inputs: Sequence[TensorSpec], examples: Sequence[Arrays]) -> Joiner | None:
        """None if no input has a free length."""
        ordered = sorted(inputs, key=lambda spec: spec.name != TOKENS)
        axes = {spec.name: axis for spec in ordered if (axis := _length_axis(spec, examples)) is not None}
        if not axes:
            return None
        main, axis = next(iter(axes.items()))
        counts = [
            spec.name
            for spec in inputs
            if spec.name not in axes and "len" in spec.name.lower() and kind_of(spec.dtype) in "iu"
            if all((feeds[spec.name] <= feeds[main].shape[axis]).all() for feeds in examples)
        ]
        is_text = kind_of(examples[0][main].dtype) in "iu" and examples[0][main].ndim == 2 and axis == 1
        texts = [cls(axes, counts, (0, 0), is_text)._row(feeds)[main][0] for feeds in examples] if is_text else []
        texts = [text for text in texts if len(text) > 2]
        opens, closes = (int(len(texts) > 1 and len({text[end] for text in texts}) == 1) for end in (0, -1))
        return cls(axes, counts, (opens, closes), is_text)

    @property
    def main(self) -> str:
        return next(iter(self.axes))

    def length(self, feeds: Arrays) -> int:
        """Without padding."""
        if self.is_text and MASK in self.axes:
            return int(np.count_nonzero(feeds[MASK], axis=-1).max(initial=0))
        return int(feeds[self.main].shape[self.axes[self.main]])

    def joined(self, samples: Iterable[Arrays], length: int) -> dict[str, np.ndarray]:
        """From as many of `samples`, which must not run out, as it takes."""
        rows, total, (opens, closes) = [], 0, self.ends
        for feeds in samples:
            rows.append(self._row(feeds))
            total += max(self.length(rows[-1]) - opens - closes, 1)
            if total >= length:
                break
        joined = dict(rows[0])
        for name, axis in self.axes.items():
            if any(row[name].shape[axis] != self.length(row) for row in rows):
                continue  # it has a length of its own, as a decoder's tokens have beside the encoder's
            parts = [np.moveaxis(row[name], axis, 0) for row in rows]
            inner = np.concatenate([part[opens : len(part) - closes] if len(part) > 2 else part for part in parts])
            inner = inner.take(np.arange(length - opens - closes), 0, mode="wrap")
            whole = np.concatenate([parts[0][:opens], inner, parts[0][len(parts[0]) - closes :]])
            joined[name] = np.ascontiguousarray(np.moveaxis(whole, 0, axis))
            if name == "position_ids":
                joined[name] = np.broadcast_to(np.arange(length, dtype=whole.dtype), joined[name].shape).copy()
        return joined | {name: np.full_like(joined[name], length) for name in self.counts}

    def _row(self, feeds: Arrays) -> dict[str, np.ndarray]:
        """The first row of a batch, without its padding."""
        main = feeds[self.main]
        if not self.axes[self.main]:
            return dict(feeds)
        row = {name: array[:1] if array.shape[:1] == main.shape[:1] else array for name, array in feeds.items()}
        if not (self.is_text and MASK in self.axes and row[MASK].shape == row[self.main].shape and row[MASK].any()):
            return row
        real = row[MASK][0] != 0
        padded = [name for name, axis in self.axes.items() if row[name].shape[axis] == len(real)]
        return row | {name: row[name].compress(real, self.axes[name]) for name in padded}


def _length_axis(spec: TensorSpec, examples: Sequence[Arrays]) -> int | None:
    """Exports often leave free what is not, so an axis must vary in the data, be named so, or be the only one."""
    shapes = np.array(
        [feeds[spec.name].shape for feeds in examples if feeds[spec.name].ndim == examples[0][spec.name].ndim]
    )
    labels = spec.shape or ("?",) * shapes.shape[1]
    free = [axis for axis, label in enumerate(labels) if isinstance(label, str) and not _BATCH.search(label)]
    named = [axis for axis in free if _LENGTH.search(str(labels[axis]))]
    inner = [axis for axis in free if axis]
    varying = [axis for axis in inner if np.ptp(shapes[:, axis])]
    if len(inner) > 1 and len(labels) > 3:  # an image, whose sides are no length
        varying = []
    return next((found[0] for found in (named, varying, inner) if len(found) == 1), None)

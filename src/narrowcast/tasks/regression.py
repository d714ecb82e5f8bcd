"""Embeddings, boxes, audio and any other values. The loss is the squared error, as a share of their energy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.tasks.channels import Channels
from narrowcast.tasks.metrics import Forecast, Metric, label_mismatch, mean_of
from narrowcast.tasks.output_kind import MASKED_SCORE, FloatKind, OutputKind, Terms

# Channels whose sizes lie this far apart, with none between, are different quantities: boxes and scores, say.
_SCALE_GAP = 10.0


def _error(power: int) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def tally(output: np.ndarray, label: np.ndarray) -> np.ndarray:
        if kind_of(label.dtype) not in "iubf" or label.size != output.size:
            raise label_mismatch(output, label, "one number for each value of the output")
        return np.array([np.sum(np.abs(output.ravel().astype(np.float64) - label.ravel()) ** power), label.size])

    return tally


def _change(own: np.ndarray, other: np.ndarray, label: np.ndarray) -> np.ndarray:
    return np.array([np.sum(np.square(other.astype(np.float64) - own)), own.size])


def _absolute_error_with(error: float, changes: np.ndarray) -> float:
    """Exact for normal errors and changes."""
    each = np.sqrt(error**2 + 2 / np.pi * changes[:, 0] / changes[:, 1].clip(min=1))
    return float(each @ changes[:, 1] / max(changes[:, 1].sum(), 1))


# Rounding errors are all but independent of the model's own, so their squares add.
_SQUARES = Forecast(_change, lambda score, rows: score + mean_of(rows.sum(axis=0)))

_ROOT = Forecast(_change, lambda score, rows: _SQUARES.score(score**2, rows) ** 0.5)


@dataclass(frozen=True)
class Regression(FloatKind):
    name = "values"
    meaning = "the squared error of the outputs, as a share of the float model's energy"
    metrics: ClassVar = {
        "mae": Metric("the mean absolute error", _error(1), mean_of, False, Forecast(_change, _absolute_error_with)),
        "mse": Metric("the mean squared error", _error(2), mean_of, False, _SQUARES),
        "rmse": Metric("the root mean squared error", _error(2), lambda counts: mean_of(counts) ** 0.5, False, _ROOT),
    }

    part_axis: int = -1
    part_of: np.ndarray | None = None
    """Which part each position along `part_axis` belongs to, for values of very different scales."""
    watched: tuple[Channels, ...] = ()

    @classmethod
    def recognizes(cls, spec: TensorSpec, examples: Sequence[np.ndarray]) -> bool:
        return True

    @classmethod
    def fit(cls, spec: TensorSpec, examples: Sequence[np.ndarray]) -> OutputKind:
        cls.check(spec, examples)
        real = [np.where(np.abs(example) < MASKED_SCORE, example, 0) for example in examples]
        return cls(*_parts(examples), Channels.along_each_axis(real))

    @property
    def parts(self) -> int:
        return 1 if self.part_of is None else int(self.part_of.max()) + 1

    @property
    def channels(self) -> int:
        return sum(map(len, self.watched))

    def without_channels(self) -> OutputKind:
        return replace(self, watched=())

    def compare_finite(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        energies = self._by_part(np.square(output - reference)), self._by_part(np.square(reference))
        by_channel = [channels.terms(reference, output) for channels in self.watched]
        return np.stack(energies, -1), np.concatenate(by_channel) if by_channel else 0

    def _by_part(self, energy: np.ndarray) -> np.ndarray:
        if self.part_of is None or energy.shape[self.part_axis] != len(self.part_of):
            return np.full(self.parts, energy.sum())
        by_position = np.moveaxis(energy, self.part_axis, 0).reshape(len(self.part_of), -1).sum(axis=1)
        return np.bincount(self.part_of, by_position)


def _parts(examples: Sequence[np.ndarray]) -> tuple[int, np.ndarray | None]:
    """The axis with the widest gap between the sizes of its positions, and the parts that the gaps make."""
    best_gap = np.log(_SCALE_GAP)
    found: tuple[int, np.ndarray | None] = (-1, None)
    for axis in range(min(examples[0].ndim - 1, 1), examples[0].ndim) if examples[0].ndim else ():
        length = examples[0].shape[axis]
        if length < 2 or any(e.shape[axis] != length or not e.size for e in examples):
            continue
        rows = np.concatenate([np.moveaxis(e, axis, -1).reshape(-1, length) for e in examples]).astype(np.float64)
        sizes = np.sqrt(np.mean(np.where(np.abs(rows) < MASKED_SCORE, rows, 0) ** 2, axis=0))
        live = np.sort(np.log(sizes[sizes > 1e-7 * sizes.max()]))  # dead channels have no scale of their own
        gaps = np.diff(live)
        if len(rows) >= 4 and gaps.size and gaps.max() > best_gap:
            edges = np.exp((live[:-1] + gaps / 2)[gaps > np.log(_SCALE_GAP)])
            parts = np.where(sizes > 1e-7 * sizes.max(), np.searchsorted(edges, sizes), len(edges))
            best_gap, found = gaps.max(), (axis, parts)
    return found

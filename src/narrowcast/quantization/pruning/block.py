"""What can be pruned, and what a Plan holds of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from narrowcast.errors import InputError

_CHANNELS_AT_A_TIME = 64  # whole tiles of the int8 kernels, with or without AVX-512
_FEWEST_STEPS = 8


@dataclass(frozen=True)
class Block:
    """An attention or an FFN: layers that fan out into heads or channels, and a closing MatMul that sums them."""

    name: str
    """The closing layer's."""
    kind: Literal["heads", "channels"]
    units: int
    """How many heads or channels it has."""
    shape: tuple[int, int]
    """Of the closing layer's weights."""
    weights: int
    """Of all its layers."""
    nodes: frozenset[str]

    @property
    def unit_width(self) -> int:
        return self.shape[0] // self.units

    @property
    def step(self) -> int:
        """How many units go at a time."""
        if self.kind == "heads":
            return 1
        return _CHANNELS_AT_A_TIME if self.units >= _FEWEST_STEPS * _CHANNELS_AT_A_TIME else 16

    def kept_channels(self, removed: Sequence[int]) -> np.ndarray:
        """The closing layer's inputs that stay."""
        return np.delete(np.arange(self.shape[0]).reshape(self.units, -1), list(removed), axis=0).ravel()


@dataclass(frozen=True, eq=False)
class Refit:
    """What is added to the closing layer's kept weights and to its bias. In int8, as a plan file holds it."""

    change: np.ndarray
    scale: np.ndarray
    bias: np.ndarray

    @classmethod
    def of(cls, change: np.ndarray, mean_input: np.ndarray, mean_error: np.ndarray) -> Refit:
        scale = np.maximum(np.abs(change).max(axis=0) / 127, np.finfo(np.float32).tiny).astype(np.float32)
        rounded = np.rint(change / scale).astype(np.int8)
        return cls(rounded, scale, (mean_error - mean_input @ (rounded * scale)).astype(np.float32))

    @property
    def weights(self) -> np.ndarray:
        return np.asarray(self.change * self.scale)


@dataclass(frozen=True)
class Cut:
    """One block, pruned. A block that loses nothing may still be refitted, to make up for those before it."""

    block: str
    removed: tuple[int, ...]
    refit: Refit | None = None


def check_cuts(cuts: Sequence[Cut], blocks: Sequence[Block]) -> None:
    """Those of a stored plan. Raises InputError."""
    by_name, fix = {block.name: block for block in blocks}, "Undo your edit, or take it out of 'cuts'."
    for cut in cuts:
        if (block := by_name.get(cut.block)) is None:
            raise InputError(f"The layer {cut.block!r} does not close an attention or an FFN that can be pruned. {fix}")
        if not set(cut.removed) < set(range(block.units)) or len(set(cut.removed)) < len(cut.removed):
            raise InputError(
                f"{cut.block!r} has {block.kind} 0 to {block.units - 1}. Remove each at most once, and keep one."
            )
        kept, outputs = len(block.kept_channels(cut.removed)), block.shape[1]
        shapes = cut.refit and (cut.refit.change.shape, cut.refit.scale.shape, cut.refit.bias.shape)
        if shapes and shapes != ((kept, outputs), (outputs,), (outputs,)):
            raise InputError(f"The refit of {cut.block!r} was made for another number of {block.kind}. {fix}")


@dataclass(frozen=True)
class Stage:
    """The part of a model from one block's result up to the next one's closing layer. Tensors go by name."""

    block: Block
    file: Path
    inputs: Sequence[str]
    outputs: Sequence[str]
    closing_input: str
    result: str
    """What the closing layer would make, with its bias."""
    residual: str | None
    """What that is added to."""
    carried: Sequence[str]
    """What later stages read."""
    weights: np.ndarray
    bias: np.ndarray

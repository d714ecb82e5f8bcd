"""Hard-swish in SiLU's place. It needs no exponential, and a convolution's kernel can compute it as it goes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from narrowcast.errors import InputError
from narrowcast.quantization.statistics import Observation

_PLAIN = np.array([1.0, 0.0, 1.0, 0.0])
_STEPS = 8
_DAMPING = 1e-4
"""It holds a channel whose values cannot settle every coefficient near the plain hard-swish."""
_EXTREMES_SHARE = 0.01
"""Of the fit's weight. A channel's rare large values, which the sampled rows miss, are often the ones that matter."""


@dataclass(frozen=True)
class Silu:
    """One that follows a convolution."""

    name: str
    """Its layer's."""
    channels: int
    foldable: int
    """How many of a HardSwish's coefficients the convolutions around it can take in, from the first on."""


@dataclass(frozen=True)
class HardSwish:
    """gain * hard_swish(scale * x + shift) + offset."""

    layer: str
    coefficients: np.ndarray = field(compare=False)
    """[(scale, shift, gain, offset), channels]"""

    @classmethod
    def plain(cls, silu: Silu) -> HardSwish:
        return cls(silu.name, np.tile(_PLAIN, (silu.channels, 1)).T.astype(np.float32))

    @classmethod
    def fit(cls, silu: Silu, seen: Observation) -> HardSwish:
        """To SiLU on the values that its input held, by damped Gauss-Newton steps."""
        extremes = seen.block_ranges.reshape(-1, silu.channels)
        inputs = np.vstack([seen.rows, extremes]).T.astype(np.float64)
        counts = [len(seen.rows), len(extremes)]
        weights = np.repeat(np.array([1 - _EXTREMES_SHARE, _EXTREMES_SHARE]) / counts, counts)
        wanted, free = inputs * (1 + np.tanh(inputs / 2)) / 2, silu.foldable
        found = np.tile(_PLAIN, (silu.channels, 1))
        for _ in range(_STEPS):
            scale, shift, gain, offset = found.T[..., None]
            moved = scale * inputs + shift
            curve = moved * np.clip(moved / 6 + 0.5, 0, 1)
            slope = gain * np.where(np.abs(moved) < 3, moved / 3 + 0.5, moved > 0)
            jacobian = np.stack([slope * inputs, slope, curve, np.ones_like(curve)][:free], axis=1)
            normal = (jacobian * weights) @ jacobian.swapaxes(1, 2) + _DAMPING * np.eye(free)
            gradient = (jacobian * weights) @ (wanted - gain * curve - offset)[..., None]
            found[:, :free] += np.linalg.solve(normal, gradient)[..., 0]
        found[~(found[:, 2] > 0)] = _PLAIN  # a MaxPool may follow
        return cls(silu.name, found.T.astype(np.float32))


def check_hard_swishes(fits: Sequence[HardSwish], silus: Sequence[Silu]) -> None:
    """Those of a stored plan. Raises InputError."""
    by_name, fix = {silu.name: silu for silu in silus}, "Undo your edit, or take it out of 'hard_swishes'."
    for fit in fits:
        if (silu := by_name.get(fit.layer)) is None:
            raise InputError(f"The layer {fit.layer!r} is not a SiLU after a convolution. {fix}")
        is_whole = fit.coefficients.shape == (len(_PLAIN), silu.channels)
        if not is_whole or (fit.coefficients.T != _PLAIN)[:, silu.foldable :].any() or fit.coefficients[2].min() <= 0:
            raise InputError(f"The hard-swish of {fit.layer!r} was fitted for another layer. {fix}")

"""Evening out a MatMul's input, so that one range serves all of it, and one scale each column of the weights.

Each channel is first divided, to balance it against its weights. A Hadamard rotation can then spread each outlier over
a block of channels, at the cost of three small ops. The weights undo both.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce

import numpy as np

from narrowcast.quantization.methods.smoothing import floor_quiet_channels
from narrowcast.quantization.statistics import Statistics, TensorStatistics

BLOCK = 32
HADAMARD = np.asarray(reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5) / np.sqrt(BLOCK), np.float32)
"""It is its own inverse."""
# Half of the range, over the root mean square. At this ratio, rounding to a byte adds noise of a twentieth.
_OUTLYING = 24


def evened_name(tensor: str, rotated: bool) -> str:
    return f"{tensor}_{'rotated' if rotated else 'balanced'}"


def balance(seen: TensorStatistics, weights: Iterable[np.ndarray]) -> np.ndarray:
    """The divisors. Rounding does least harm where the input and the weights share the spread of the channels."""
    sizes = np.sqrt(sum(np.einsum("kn,kn->k", matrix, matrix) for matrix in weights))
    ratios = floor_quiet_channels(np.sqrt(seen.energy(centred=False))) / floor_quiet_channels(sizes)
    return np.asarray(np.sqrt(ratios / np.median(ratios)), np.float32)


def has_outliers(seen: TensorStatistics, divisor: np.ndarray) -> bool:
    """Once it is balanced."""
    seen = _balanced(seen, divisor)
    return bool(seen.high.max() - seen.low.min() > 2 * _OUTLYING * np.sqrt(np.mean(seen.deviation**2 + seen.mean**2)))


def even_weights(weights: np.ndarray, divisor: np.ndarray, rotated: bool) -> np.ndarray:
    """[inputs, outputs]."""
    if not rotated:
        return np.asarray(weights * divisor[:, None])
    blocks = (HADAMARD * divisor.reshape(-1, 1, BLOCK)) @ weights.reshape(-1, BLOCK, weights.shape[1])
    return np.asarray(blocks.reshape(weights.shape))


def with_evened(statistics: Statistics, divisors: Mapping[str, np.ndarray]) -> Statistics:
    """Adds what follows for each tensor under its `evened_name`, so that nothing is calibrated or stored twice."""
    found = dict(statistics)
    for tensor, divisor in divisors.items():
        found[evened_name(tensor, False)] = balanced = _balanced(statistics[tensor], divisor)
        if len(divisor) % BLOCK == 0:
            found[evened_name(tensor, True)] = _rotated(balanced)
    return found


def _balanced(seen: TensorStatistics, divisor: np.ndarray) -> TensorStatistics:
    low, high, mean, deviation = (array / divisor for array in (seen.low, seen.high, seen.mean, seen.deviation))
    return TensorStatistics(low, high, mean, deviation, seen.components, np.ones_like(mean))


def _rotated(seen: TensorStatistics) -> TensorStatistics:
    """The range is only an estimate, which no static scale may rest on."""

    def rotate(rows: np.ndarray) -> np.ndarray:
        return np.asarray(rows.reshape(-1, BLOCK) @ HADAMARD).reshape(rows.shape)

    def spread(squares: np.ndarray) -> np.ndarray:
        return np.asarray(squares.reshape(-1, BLOCK).mean(axis=1).repeat(BLOCK))

    shared = seen.components * seen.deviation
    own = np.maximum(seen.deviation**2 - np.sum(shared**2, axis=0), 0)
    mean, shared = rotate(seen.mean), rotate(shared)
    deviation = np.sqrt(spread(own) + np.sum(shared**2, axis=0))
    reach = np.sqrt(spread(np.maximum(seen.high - seen.mean, seen.mean - seen.low) ** 2))
    components = shared / np.where(deviation > 0, deviation, 1)
    return TensorStatistics(mean - reach, mean + reach, mean, deviation, components, seen.weight_reach)

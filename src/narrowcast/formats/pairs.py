"""Eight-bit weights that cannot saturate, as each pair of neighbours along the inputs keeps to a bound.

Without VNNI, x86 kernels add the products of inputs 2k and 2k + 1 in int16. An input is at most 255, so that sum fits
if the two weights add up to 128 at most, either way. If their signs differ, it always does.
"""

from __future__ import annotations

import numpy as np

LARGEST_PAIR = 128


def pair_absmax(weights: np.ndarray) -> np.ndarray:
    """For weights [inputs, outputs], the largest magnitude of a pair's sum in each output channel."""
    sums = weights[:-1:2] + weights[1::2]
    return np.asarray(np.abs(sums, out=sums).max(axis=0, initial=0))


def limit_pairs(quantized: np.ndarray) -> None:
    """Rounding can take a pair a little past the bound that its scale was chosen for. Each weight gives up half."""
    first, second = quantized[:-1:2], quantized[1::2]
    sums = np.add(first, second, dtype=np.int16)
    over = np.unravel_index(np.flatnonzero(np.abs(sums) > LARGEST_PAIR), sums.shape)
    excess = sums[over] - np.sign(sums[over]) * LARGEST_PAIR
    first[over] -= excess // 2
    second[over] -= excess - excess // 2

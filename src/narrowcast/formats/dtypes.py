"""Arrays of the types that ml_dtypes adds to NumPy, as the bytes that the runtimes hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def load_extended(name: str) -> np.dtype:
    """Imported on first use: it takes seconds, which every worker would pay."""
    import ml_dtypes

    dtype: np.dtype = np.dtype(getattr(ml_dtypes, name))
    return dtype


def to_bytes(array: np.ndarray) -> np.ndarray:
    """Flat uint8. Elements of four bits or two share a byte, the first in the lowest bits."""
    raw, shifts = np.ascontiguousarray(array).reshape(-1).view(np.uint8), _shifts(array.dtype)
    if len(shifts) == 1:
        return raw
    groups = np.pad(raw, (0, -len(raw) % len(shifts))).reshape(-1, len(shifts))
    return np.asarray(np.bitwise_or.reduce((groups & (0xFF >> shifts[-1])) << shifts, axis=1))


def from_bytes(raw: np.ndarray, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    raw, shifts = raw.reshape(-1).view(np.uint8), _shifts(dtype)
    if len(shifts) > 1:
        raw = ((raw[:, None] >> shifts) & (0xFF >> shifts[-1])).reshape(-1)[: math.prod(shape)]
    return raw.view(dtype).reshape(shape)


def _shifts(dtype: np.dtype) -> np.ndarray:
    import ml_dtypes

    describe: Any = ml_dtypes.finfo if "float" in dtype.name else ml_dtypes.iinfo
    bits = describe(dtype).bits
    return np.arange(0, 8, bits if bits <= 4 else 8, dtype=np.uint8)

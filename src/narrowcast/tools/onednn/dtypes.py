"""The element types of a case, under oneDNN's names."""

from __future__ import annotations

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

NUMPY: dict[str, np.dtype] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "f8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "s64": np.dtype(np.int64),
    "s32": np.dtype(np.int32),
    "s8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
    "s4": np.dtype(ml_dtypes.int4),
    "u4": np.dtype(ml_dtypes.uint4),
    "boolean": np.dtype(np.bool_),
}
FLOATS = ("f32", "f16", "bf16")
F8 = ("f8_e5m2", "f8_e4m3")
QUANTIZED_INTEGERS = ("s8", "u8", "s4", "u4")
QUANTIZED = (*QUANTIZED_INTEGERS, *F8)
INDICES = ("s32", "s64")

_STORED_AS = {"bf16": "f32", "f8_e5m2": "f32", "f8_e4m3": "f32", "s4": "s8", "u4": "u8"}


@cache
def describe_type(dtype: str) -> Any:
    describe: Any = ml_dtypes.finfo if dtype in (*FLOATS, *F8) else ml_dtypes.iinfo
    return describe(NUMPY[dtype])


def limits(dtype: str) -> tuple[float, float]:
    """The least and the largest finite value."""
    if dtype == "boolean":
        return 0, 1
    return float(describe_type(dtype).min), float(describe_type(dtype).max)


def storable(array: np.ndarray, dtype: str) -> np.ndarray:
    """The same values, in a type that an .npz file can hold."""
    return array.astype(NUMPY[_STORED_AS.get(dtype, dtype)], copy=False)

"""Narrow floats as ml_dtypes has them, and the values on which rounding to them is hardest."""

import ml_dtypes
import numpy as np

TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m4": ml_dtypes.float8_e3m4,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def sizes_of(dtype):
    """Every finite value from 0 up, decoded from its code by the library."""
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{np.dtype(dtype).itemsize}")
    values = codes.view(dtype).astype(np.float32)
    return np.unique(np.abs(values[np.isfinite(values)]))


def probes(dtype):
    """Every value, every tie (the one before overflow too), the f32 on either side of each, and the extremes."""
    sizes = sizes_of(dtype).astype(np.float64)
    ties = sizes + np.diff(sizes, append=2 * sizes[-1] - sizes[-2]) / 2
    points = np.concatenate([sizes, ties, [2 * sizes[-1], 3.4e38, np.inf]]).astype(np.float32)
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, 0)])
    return np.concatenate([points, -points])


def assert_same_bits(got, wanted):
    np.testing.assert_array_equal(*(np.where(np.isnan(x), np.nan, x).view(np.uint32) for x in (got, wanted)))

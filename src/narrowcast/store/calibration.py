"""Calibration's observations as named arrays, for the journal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields

import numpy as np

from narrowcast.quantization.statistics import Observation, TensorStatistics
from narrowcast.store.journal import Arrays

CALIBRATION = "calibration"
_STATISTICS = [field.name for field in fields(TensorStatistics)]


def to_arrays(observations: Mapping[str, Observation]) -> Arrays:
    """Tensors go by number, as their names may hold anything."""
    arrays = {"tensors": np.array(list(observations), str)}
    for number, seen in enumerate(observations.values()):
        parts = {name: getattr(seen.statistics, name) for name in _STATISTICS}
        parts |= {"rows": seen.rows, "block_ranges": seen.block_ranges}
        parts |= {"rows_per_call": seen.rows_per_call, "row_count": seen.row_count}
        arrays |= {f"{number}.{name}": np.asarray(part) for name, part in parts.items()}
    return arrays


def from_arrays(arrays: Arrays) -> dict[str, Observation]:
    return {
        tensor: Observation(
            TensorStatistics(**{name: arrays[f"{number}.{name}"] for name in _STATISTICS}),
            arrays[f"{number}.rows"],
            arrays[f"{number}.block_ranges"],
            float(arrays[f"{number}.rows_per_call"]),
            float(arrays[f"{number}.row_count"]),
        )
        for number, tensor in enumerate(arrays["tensors"].tolist())
    }

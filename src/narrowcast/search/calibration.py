"""Calibration that goes through the journal, and leaves the held-out samples alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial

import numpy as np

from narrowcast.errors import TrialError
from narrowcast.measure.comparison import Comparison
from narrowcast.quantization.calibration import Calibration
from narrowcast.quantization.network import AbsMax, Network
from narrowcast.quantization.statistics import Observation, TensorStatistics
from narrowcast.store.journal import Arrays, Journal

CALIBRATION = "calibration"
_STATISTICS = [field.name for field in fields(TensorStatistics)]


@dataclass
class RecordedCalibration(Calibration):
    journal: Journal
    target: str
    comparison: Comparison

    def observe(self, network: Network) -> dict[str, Observation]:
        key, observe = [self.target, self.count, self.samples.conditions], super().observe
        return _from_arrays(self.journal.recall_arrays(CALIBRATION, key, lambda: _to_arrays(observe(network))))

    def absmax(self, network: Network) -> AbsMax:
        return self.journal.recall("peaks", len(self.indices(self.overflow_count)), partial(super().absmax, network))

    def indices(self, count: int) -> list[int]:
        return self.samples.for_calibration(count)

    def blame(self, started: Sequence[int], error: TrialError) -> None:
        """Only if the user's own model fails too. Otherwise the search keeps that model."""
        self.comparison.prepare(self.indices(self.count))


def _to_arrays(observations: Mapping[str, Observation]) -> Arrays:
    """Tensors go by number, as their names may hold anything."""
    arrays = {"tensors": np.array(list(observations), str)}
    for number, seen in enumerate(observations.values()):
        parts = {name: getattr(seen.statistics, name) for name in _STATISTICS}
        parts |= {"rows": seen.rows, "block_ranges": seen.block_ranges}
        parts |= {"rows_per_call": seen.rows_per_call, "row_count": seen.row_count, "bad_calls": seen.bad_calls}
        arrays |= {f"{number}.{name}": np.asarray(part) for name, part in parts.items()}
    return arrays


def _from_arrays(arrays: Arrays) -> dict[str, Observation]:
    return {
        tensor: Observation(
            TensorStatistics(**{name: arrays[key] for name in _STATISTICS if (key := f"{number}.{name}") in arrays}),
            arrays[f"{number}.rows"],
            arrays[f"{number}.block_ranges"],
            float(arrays[f"{number}.rows_per_call"]),
            float(arrays[f"{number}.row_count"]),
            int(arrays.get(f"{number}.bad_calls", 0)),
        )
        for number, tensor in enumerate(arrays["tensors"].tolist())
    }

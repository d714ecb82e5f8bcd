import numpy as np

from narrowcast.search.calibration import _from_arrays


def test_a_calibration_that_was_stored_without_gates_opens():
    names = ("low", "high", "mean", "deviation", "components", "weight_reach", "rows", "block_ranges")
    arrays = {f"0.{name}": np.full(3, place, np.float32) for place, name in enumerate(names)}
    arrays |= {"tensors": np.array(["x"]), "0.rows_per_call": np.array(1.0), "0.row_count": np.array(8.0)}
    seen = _from_arrays(arrays)["x"].statistics
    assert (seen.high.tolist(), seen.gate_reach.size) == ([1, 1, 1], 0)

"""Calibration inside the graph: each tensor is reduced where it is made, so no whole activation leaves the runtime."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from narrowcast.graph.edit import Editor
from narrowcast.plan.statistics import Observer
from narrowcast.targets.runner import Feeds

_PICKS = "narrowcast_picks"
_SUMMARIES = 5
_MOST_ROWS, _FEWEST_ROWS = 2048, 128
_ROW_SAMPLE_BYTES = 192 * 2**20
# A tensor without channels is sampled by element, this many for each row that the others give.
_ELEMENTS_PER_ROW = 32


class Channels(NamedTuple):
    width: int
    spatial_axes: int
    """How many axes follow them: a convolution's, or none."""


def add_taps(model: ir.Model, tensors: Mapping[str, Channels | None]) -> None:
    """Replace the model's outputs by each tensor's minimum, maximum, mean, row count and some of its rows."""
    editor, values = Editor(model), ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    picks = ir.val(_PICKS, ir.DataType.FLOAT, ["narrowcast_rows", _ELEMENTS_PER_ROW])
    model.graph.inputs.append(picks)
    model.graph.outputs.clear()
    flat = editor.integers("tap_flat", [-1])
    by_element = editor.op("Reshape", "tap_elements", picks, flat)
    by_row = editor.op("Gather", "tap_rows", picks, editor.integers("tap_column", 0), axis=1)
    most_picks = editor.integers("tap_most", _MOST_ROWS * _ELEMENTS_PER_ROW)
    for name, channels in tensors.items():
        rows = values[name]
        if channels and channels.spatial_axes:
            rows = editor.op("Transpose", "tap_last", rows, perm=[0, *range(2, 2 + channels.spatial_axes), 1])
        shape = editor.integers("tap_shape", [-1, channels.width]) if channels else flat
        rows, axes = editor.op("Reshape", "tap_matrix", rows, shape), editor.integers("tap_axes", [0])
        reductions = [editor.op(op, "tap", rows, axes, keepdims=0) for op in ("ReduceMin", "ReduceMax", "ReduceMean")]
        size = editor.op("Shape", "tap_size", rows, end=1)
        count = editor.op("Cast", "tap_count", size, to=ir.DataType.FLOAT)
        positions = editor.op("Mul", "tap_positions", by_row if channels else by_element, count)
        # All of the picks, or none from an empty tensor.
        positions = editor.op("Slice", "tap_usable", positions, axes, editor.op("Mul", "tap_end", size, most_picks))
        sample = editor.op("Gather", "tap", rows, editor.op("Cast", "tap_indices", positions, to=ir.DataType.INT64))
        for output in (*reductions, count, sample):
            output.dtype = ir.DataType.FLOAT
            model.graph.outputs.append(output)


def read_taps(
    run: Callable[[Feeds], list[np.ndarray]], tensors: Mapping[str, Channels | None], feeds: Iterable[Feeds], count: int
) -> dict[str, Observer]:
    width = sum(channels.width if channels else _ELEMENTS_PER_ROW for channels in tensors.values())
    rows = int(np.clip(_ROW_SAMPLE_BYTES // (4 * width), _FEWEST_ROWS, _MOST_ROWS))
    observers, random = {name: Observer() for name in tensors}, np.random.default_rng(0)
    for index, feed in enumerate(feeds):
        share = rows * index // -count - rows * (index + 1) // -count  # the shares add up to `rows`
        # One pick from each equal stretch of the rows, shuffled; just under 1, so that none rounds up past the end.
        strata = (np.arange(max(share, 1))[:, None] + random.random((max(share, 1), _ELEMENTS_PER_ROW))) / max(share, 1)
        outputs = run({**feed, _PICKS: (0.99999 * random.permutation(strata)).astype(np.float32)})
        for position, (name, channels) in enumerate(tensors.items()):
            low, high, mean, seen, sample = outputs[_SUMMARIES * position : _SUMMARIES * (position + 1)]
            sample = sample.reshape(-1, channels.width if channels else 1)[: None if share else 0]
            observers[name].add(low.ravel(), high.ravel(), mean.ravel(), int(seen[0]), sample)
    return observers

"""Falling back by runs of neighbouring layers, since a feature map costs time wherever it changes format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from narrowcast.errors import TrialError
from narrowcast.measure.profile import time_by_layer
from narrowcast.quantization.layer import INPUT, OUTPUT, Layer
from narrowcast.quantization.statistics import Observation
from narrowcast.runtimes.workers.remote import profile
from narrowcast.search.testbed import Testbed
from narrowcast.search.trial import Trial, milliseconds
from narrowcast.store.journal import stop_if_disk_full

Savings = Mapping[str, float]
"""By layer, the share of the float model's time that quantizing it saves. It can be negative."""

_LONGEST_RUN = 24
_CHANGE_OF_FORMAT = 24
"""Rounding an element and moving it to the other kernels' layout takes as long as this many float multiplications."""
_MOST_UNNAMED = 0.3


def measure_savings(testbed: Testbed, quantized: Trial, unquantized: Trial) -> Savings:
    """From both profiles, each scaled to its trial's latency. Empty if they cannot be relied on."""
    if testbed.disturbed & {quantized, unquantized} or not testbed.launches[quantized].target.runtime.names_kernels:
        return {}
    trials = quantized, unquantized
    try:
        after, before = testbed.journal.recall(
            "savings", [*map(testbed.keys.get, trials)], lambda: [_shares_of_time(testbed, trial) for trial in trials]
        )
    except TrialError as error:
        stop_if_disk_full(error)
        return {}
    if not after or not before:
        return {}
    ratio = milliseconds(quantized) / milliseconds(unquantized)
    return {name: before.get(name, 0) - ratio * after.get(name, 0) for name in sorted(before | after)}


def _shares_of_time(testbed: Testbed, trial: Trial) -> dict[str, float]:
    runs = profile(testbed.launches[trial], testbed.feeds, testbed.context.clock)
    times, rest = time_by_layer(runs, testbed.network.owners())
    # A kernel can be named after an activation that it took in. Such layers share the time of the nameless kernels.
    nameless = sum(rest.get(op, 0) for op in sorted({run.op for run in runs if run.multiplies}))
    missing = {layer.name: layer.weights for layer in testbed.network.layers() if layer.name not in times}
    guessed = {name: nameless * weights / sum(missing.values()) for name, weights in missing.items() if weights}
    return guessed | {name: time.share for name, time in times.items()} if sum(rest.values()) < _MOST_UNNAMED else {}


class FloatRuns:
    """Groups of layers, in the order in which they run, and the feature maps that pass between them."""

    def __init__(
        self, groups: Sequence[Sequence[Layer]], layers: Sequence[Layer], observations: Mapping[str, Observation]
    ) -> None:
        """`layers` are all of the model's. Those that are in no group are in float."""
        inside = [layer for group in groups for layer in group]
        maps = {name for layer in inside if OUTPUT in layer.activations for name in layer.activations.values()}
        tensors = sorted(maps & observations.keys())
        touched = [{name for layer in group for name in layer.activations.values()} for group in groups]
        self._touches = np.array([[name in own for name in tensors] for own in touched], np.int16)
        made = {layer.activations.get(OUTPUT) for layer in inside}
        read = {layer.activations[role] for layer in inside for role in layer.input_roles}
        self._meets_floats = np.array([name not in made or name not in read for name in tensors], bool)
        seen = [(layer, observations.get(layer.activations.get(INPUT, ""))) for layer in layers]
        work = sum(layer.type.work(layer, found.rows_per_call) for layer, found in seen if found) or 1.0
        sizes = [observations[name].rows_per_call * len(observations[name].statistics.low) for name in tensors]
        self._prices = _CHANGE_OF_FORMAT * np.array(sizes, np.float32) / np.float32(work)

    def in_order(
        self, errors: np.ndarray, savings: np.ndarray, least: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, float]]:
        """Each run's groups, and the share of the time that it costs once those before it are in float.

        Those that save time come first, and then those with the most error for their cost. No group costs less than
        its entry in `least`.
        """
        left, meets_floats = np.arange(len(errors)), self._meets_floats
        while len(left):
            starts, ends = np.triu_indices(len(left) + 1, 1)
            starts, ends = starts[ends - starts <= _LONGEST_RUN], ends[ends - starts <= _LONGEST_RUN]
            touches, in_integers = _sums(self._touches[left], starts, ends), self._touches[left].sum(axis=0)
            changes = (meets_floats | (touches > 0)) & (touches < in_integers)
            costs = _sums(savings[left], starts, ends) + changes @ self._prices
            costs -= (meets_floats & (in_integers > 0)) @ self._prices
            if least is not None:
                costs = np.maximum(costs, _sums(least[left], starts, ends))
            best = np.argmin(costs) if costs.min() <= 0 else np.argmax(_sums(errors[left], starts, ends) / costs)
            yield left[starts[best] : ends[best]], float(costs[best])
            meets_floats = meets_floats | (touches[best] > 0)
            left = np.delete(left, slice(starts[best], ends[best]))

    def __bool__(self) -> bool:
        """Whether there is any feature map."""
        return bool(self._prices.size)


def _sums(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    totals = np.cumsum(np.concatenate([np.zeros_like(values[:1]), values]), axis=0, dtype=values.dtype)
    return np.asarray(totals[ends] - totals[starts])

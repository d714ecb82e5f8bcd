"""The part of calibration that the backends share: which tensors are observed, and reading their observers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from narrowcast.data.feeds import Feeds, Run
from narrowcast.quantization.layer import INPUT, Layer
from narrowcast.quantization.statistics import Observation, Observer
from narrowcast.quantization.weights import WeightTensor

PICKS = "narrowcast_picks"

MOST_ROWS, _FEWEST_ROWS = 2048, 128

_ROW_SAMPLE_BYTES = 192 * 2**20

# A tensor without channels is sampled by element, this many for each row that the others give.
ELEMENTS_PER_ROW = 32


class ObservedChannels(NamedTuple):
    width: int
    spatial_axes: int
    """How many axes follow them: a convolution's, or none."""


class Weighted(Protocol):
    @property
    def layer(self) -> Layer: ...

    @property
    def spatial_axes(self) -> int: ...

    @property
    def weight_tensor(self) -> WeightTensor: ...


def observe_layers(
    layers: Iterable[Weighted], read: Callable[[Mapping[str, ObservedChannels | None]], dict[str, Observer]]
) -> dict[str, Observation]:
    """`read` runs the samples, with an observer on each of the tensors that it is given."""
    tensors: dict[str, ObservedChannels | None] = {}
    readers: dict[str, list[Weighted]] = defaultdict(list)
    gates = []
    for found in layers:
        if found.layer.type.is_gate:
            gates.append(found.layer)
        tensors |= dict.fromkeys(found.layer.activations.values())
        if found.layer.type.linear:
            readers[found.layer.activations[INPUT]].append(found)
    absmax = {}
    for name, own in readers.items():
        if len({found.spatial_axes for found in own}) > 1:  # its channels are another axis for each reader
            del tensors[name]
        else:
            absmax[name] = np.max([found.weight_tensor.absmax() for found in own], axis=0)
            tensors[name] = ObservedChannels(len(absmax[name]), own[0].spatial_axes)
    for gate in gates:
        if channels := gate.scaled_tensors and tensors.get(gate.scaled_tensors[-1]):
            tensors |= dict.fromkeys((gate.activations[INPUT], *gate.scaled_tensors), channels)
    observers = read(tensors) if tensors else {}
    pooled: dict[str, Observation | None] = {}
    for names in _twin_inputs([found.layer for own in readers.values() for found in own]):
        # A branch that no sample reached gets no ranges from its twin.
        names = [name for name in names if name in observers and observers[name].is_usable]
        if len(names) > 1 and (pool := Observer.pooled([observers[name] for name in names])):
            pooled |= dict.fromkeys(names, pool.finish(np.max([absmax[name] for name in names], axis=0)))
    observations = {
        name: seen for name in tensors if (seen := pooled.get(name) or observers.pop(name).finish(absmax.get(name)))
    }
    for gate in gates:
        if observations.keys() >= {gate.activations[INPUT], *gate.scaled_tensors}:
            observations |= _through_gate(gate, observations)
    return observations


def _through_gate(gate: Layer, observations: Mapping[str, Observation]) -> dict[str, Observation]:
    """A gate's input needs no range below the floor. What is left of it sets the scales that pass through."""
    source = gate.activations[INPUT]
    whole = observations[source].statistics
    low, high = whole.low.clip(min=gate.floor), whole.high.clip(min=gate.floor)
    statistics = {source: replace(whole, low=low, high=high)}
    if len(low) > 1:
        statistics |= {name: observations[name].statistics for name in gate.scaled_tensors}
        statistics = {name: replace(seen, gate_reach=np.maximum(-low, high)) for name, seen in statistics.items()}
    return {name: replace(observations[name], statistics=seen) for name, seen in statistics.items()}


def _twin_inputs(layers: Sequence[Layer]) -> list[list[str]]:
    """The tensors to observe as one, so that layers with the same weights quantize them alike."""
    inputs = {layer.name: layer.activations[INPUT] for layer in layers}
    groups: dict[str, frozenset[str]] = {}
    for layer in layers:
        if layer.twin in inputs:
            pair = inputs[layer.name], inputs[layer.twin]
            group = frozenset(pair).union(*(groups.get(name, ()) for name in pair))
            groups |= dict.fromkeys(group, group)
    return [sorted(group) for group in set(groups.values())]


def read_observers(
    run: Run, tensors: Mapping[str, ObservedChannels | None], feeds: Iterable[Feeds], count: int
) -> dict[str, Observer]:
    width = sum(channels.width if channels else ELEMENTS_PER_ROW for channels in tensors.values())
    rows = int(np.clip(_ROW_SAMPLE_BYTES // (4 * width), _FEWEST_ROWS, MOST_ROWS))
    observers, random = {name: Observer() for name in tensors}, np.random.default_rng(0)
    for index, feed in enumerate(feeds):
        share = rows * index // -count - rows * (index + 1) // -count  # the shares add up to `rows`
        # One pick from each equal stretch of the rows, shuffled; just under 1, so that none rounds up past the end.
        strata = (np.arange(max(share, 1))[:, None] + random.random((max(share, 1), ELEMENTS_PER_ROW))) / max(share, 1)
        outputs = run({**feed, PICKS: (0.99999 * random.permutation(strata)).astype(np.float32)})
        for position, (name, channels) in enumerate(tensors.items()):
            low, high, total, seen, sample = outputs[5 * position : 5 * position + 5]
            sample = sample.reshape(-1, channels.width if channels else 1)[: None if share else 0]
            observers[name].add(low.ravel(), high.ravel(), total.ravel(), int(seen[0]), sample)
    return observers

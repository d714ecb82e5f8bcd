"""Reading a runtime's profile: where the time goes, and which quantized layers really ran on an integer kernel."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from narrowcast.runtimes.runtime import KernelRun

_LAST_SUFFIX = re.compile(r"[_/][^_/]*$")


@dataclass(frozen=True)
class LayerTime:
    share: float
    kernel: str
    """The one that took longest of those that serve the layer."""
    layers: int
    """How many layers that kernel serves. Each has an equal part of its time."""


def time_by_layer(
    runs: Sequence[KernelRun], owners: Mapping[str, str | None]
) -> tuple[dict[str, LayerTime], dict[str, float]]:
    """Shares of the time: of each layer whose own kernel the profile names, and of the rest by op, largest first.

    `owners` gives the layer, if any, that each node and tensor of the graph is part of.
    """
    total = sum(run.milliseconds for run in runs) or 1.0
    named = [
        {owner for node in run.nodes for name in _layers_in(node, owners) if (owner := owners[name])} for run in runs
    ]
    parts: dict[str, list[LayerTime]] = defaultdict(list)
    rest: dict[str, float] = defaultdict(float)
    for run, layers in zip(runs, named, strict=True):
        for layer in layers:
            parts[layer].append(LayerTime(run.milliseconds / total / len(layers), run.op, len(layers)))
        if not layers:
            rest[run.op] += run.milliseconds / total
    times = {}
    for layer, own in parts.items():
        longest = max(own, key=lambda part: part.share)
        times[layer] = LayerTime(sum(part.share for part in own), longest.kernel, longest.layers)
    return times, dict(sorted(rest.items(), key=lambda pair: -pair[1]))


def layers_run_in_float(runs: Sequence[KernelRun], layers: Collection[str], quantized: Collection[str]) -> list[str]:
    """Those of `quantized` that no integer kernel accounts for. `layers` names every matrix product and convolution."""
    integer: set[str] = set()
    floating: set[str] = set()
    unexplained = False
    for run in runs:
        if run.multiplies:
            named = {layer for node in run.nodes for layer in _layers_in(node, layers)}
            (integer if run.integer else floating).update(named)
            unexplained |= not run.integer and not named and run.op != "Subgraph"
    # Runtimes rename some nodes. A layer that goes unnamed is cleared only if no float product is nameless.
    return [layer for layer in quantized if layer not in integer and (layer in floating or unexplained)]


def _layers_in(node: str, layers: Collection[str]) -> list[str]:
    """Fused kernels join their nodes' names with `+`, and runtimes add suffixes, or `fused` in front."""
    found = []
    for name in [node] if node in layers else node.removeprefix("fused ").split("+"):
        while name not in layers and (shorter := _LAST_SUFFIX.sub("", name)) != name:
            name = shorter
        if name in layers:
            found.append(name)
    return found

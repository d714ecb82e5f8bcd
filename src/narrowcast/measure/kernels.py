"""Reading a runtime's profile to see which lowered layers really ran on an integer kernel."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from narrowcast.targets.target import KernelRun

_LAST_SUFFIX = re.compile(r"[_/][^_/]*$")


def layers_run_in_float(runs: Sequence[KernelRun], layers: Collection[str], lowered: Collection[str]) -> list[str]:
    """Those of `lowered` that no integer kernel accounts for. `layers` names every matrix product and convolution."""
    integer: set[str] = set()
    floating: set[str] = set()
    unexplained = False
    for run in runs:
        if run.multiplies:
            named = {layer for node in run.nodes for layer in _layers_in(node, layers)}
            (integer if run.integer else floating).update(named)
            unexplained |= not run.integer and not named and run.op != "Subgraph"
    # Runtimes rename some nodes. A layer that goes unnamed is cleared only if no float product is nameless.
    return [layer for layer in lowered if layer not in integer and (layer in floating or unexplained)]


def _layers_in(node: str, layers: Collection[str]) -> list[str]:
    """Fused kernels join their nodes' names with `+`, and runtimes add suffixes."""
    found = []
    for name in [node] if node in layers else node.split("+"):
        while name not in layers and (shorter := _LAST_SUFFIX.sub("", name)) != name:
            name = shorter
        if name in layers:
            found.append(name)
    return found

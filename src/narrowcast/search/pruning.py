"""Pruning as a ladder: each block is ranked on some samples, tried on others, and priced by the runtime's profile."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import call_size
from narrowcast.measure.comparison import Comparison
from narrowcast.measure.profile import time_by_layer
from narrowcast.quantization.layer import INPUT
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.pruning.allocation import Allocation
from narrowcast.quantization.pruning.block import Block, Cut, Refit
from narrowcast.quantization.pruning.fitting import Fitter, Ranking
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.workers.remote import profile
from narrowcast.search.ladder import Ladder
from narrowcast.search.sensitivity import measure_switched
from narrowcast.search.testbed import Testbed
from narrowcast.search.trial import Trial
from narrowcast.store.journal import Arrays

REFIT = "refit"
_LONG_SAMPLE = 2
"""A sample that is longer than this many typical ones counts for no more than they do."""


class Pruning(Ladder):
    what = "pruned"

    def __init__(
        self,
        testbed: Testbed,
        comparison: Comparison,
        open_file: Callable[[Path], Runner],
        blocks: Sequence[Block],
        base: Trial,
        fitted: Sequence[int],
        tried: Sequence[int],
        for_size: bool,
    ) -> None:
        """The model is refitted on the samples `fitted`, and each block's sensitivity is measured on `tried`."""
        self._testbed, self._comparison, self._open_file = testbed, comparison, open_file
        self._blocks, self._base, self._fitted = blocks, base, fitted
        self._key = [[block.name for block in blocks], list(fitted), comparison.samples.conditions]
        arrays = testbed.journal.recall_arrays("pruning", [self._key, list(tried)], partial(self._study, tried))
        rankings, errors = {}, {}
        for number, block in enumerate(blocks):
            *ranking, errors[block.name] = (arrays[f"{number}.{part}"] for part in _STUDIED)
            rankings[block.name] = Ranking(*ranking)
        costs = testbed.journal.recall("block costs", [testbed.keys[base], for_size], partial(self._costs, for_size))
        self._allocation = Allocation.of(rankings, errors, {b.name: costs[b.name] / b.units for b in blocks})
        self.shares, self.losses = self._allocation.shares, self._allocation.errors * float(arrays["loss per error"])

    def plan(self, share: float) -> Plan:
        removed = self._allocation.up_to(share)

        def measure() -> Arrays:
            with self._testbed.context.progress.stage(f"Pruning {share:.0%}", len(self._blocks)) as advance:
                cuts = self._fitter.refit(removed, advance)
            refits = {cut.block: vars(cut.refit) for cut in cuts}
            names = enumerate(block.name for block in self._blocks)
            return {f"{n}.{part}": array for n, name in names for part, array in refits.get(name, {}).items()}

        arrays = self._testbed.journal.recall_arrays(REFIT, [self._key, removed], measure)
        cuts = [
            Cut(block.name, removed.get(block.name, ()), Refit(*(arrays[f"{number}.{part}"] for part in _REFIT)))
            for number, block in enumerate(self._blocks)
            if f"{number}.bias" in arrays
        ]
        return replace(self._base.plan, cuts=tuple(cuts))

    def close(self) -> None:
        if "_fitter" in vars(self):
            self._fitter.discard()
            for stage in self._fitter.stages:
                self._testbed.network.discard(stage.file)

    @cached_property
    def _fitter(self) -> Fitter:
        stages = self._testbed.network.stages([block.name for block in self._blocks])
        return Fitter(stages, self._feeds(), self._open_file, self._testbed.context.scratch)

    def _feeds(self) -> Iterator[tuple[Feeds, float]]:
        samples = self._comparison.samples
        typical = max(samples.sizes[samples.median])
        for index in self._fitted:
            for feeds in samples.calibration_feeds(index):
                yield feeds, min(_LONG_SAMPLE * typical / max(*call_size(feeds), 1), 1.0)

    def _study(self, tried: Sequence[int]) -> Arrays:
        network, stage = self._testbed.network, self._testbed.context.progress.stage
        with stage("Ranking the heads and channels", len(self._blocks)) as advance:
            rankings, examples = self._fitter.rank(advance)
        build = partial(network.build_switched_cuts, examples)
        errors, rate = measure_switched(
            self._testbed, "Trying the cuts", build, len(examples), self._comparison, tried, self._open_file
        )
        arrays = {"loss per error": np.array(rate)}
        for number, block in enumerate(self._blocks):
            parts = (*vars(rankings[block.name]).values(), errors[[cut.block == block.name for cut in examples]])
            arrays |= {f"{number}.{name}": part for name, part in zip(_STUDIED, parts, strict=True)}
        return arrays

    def _costs(self, for_size: bool) -> Mapping[str, float]:
        """Each block's share of the time. Where the profile does not name them all, that of the multiplications."""
        testbed, launch = self._testbed, self._testbed.launches[self._base]
        if for_size:
            total = sum(layer.weights for layer in testbed.network.layers())
            return {block.name: block.weights / total for block in self._blocks}
        if launch.target.runtime.names_kernels:
            inside = {node: block.name for block in self._blocks for node in block.nodes}
            owners = {name: inside.get(layer or name) for name, layer in testbed.network.owners().items()}
            times, _ = time_by_layer(profile(launch, testbed.feeds, testbed.context.clock), owners)
            if len(times) == len(self._blocks) and all(time.share for time in times.values()):
                return {name: time.share for name, time in times.items()}
        observations = testbed.quantizer.observations
        work = {
            layer.name: layer.weights * (seen.rows_per_call if (seen := observations.get(tensor)) else 1)
            for layer in testbed.network.layers()
            if layer.type.linear and (tensor := layer.activations[INPUT])
        }
        whole = sum(work.values())
        return {block.name: sum(work.get(node, 0) for node in sorted(block.nodes)) / whole for block in self._blocks}


_STUDIED = ("order", "removed", "errors", "tried", "output errors")
_REFIT = ("change", "scale", "bias")

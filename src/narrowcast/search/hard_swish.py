"""Hard-swish for SiLU as a ladder: the SiLUs that move the outputs least, for the time that they take, go first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from narrowcast.errors import TrialError
from narrowcast.measure.comparison import Comparison
from narrowcast.quantization.hard_swish import HardSwish, Silu
from narrowcast.quantization.plan import Plan
from narrowcast.runtimes.runner import Runner
from narrowcast.search.ladder import Ladder
from narrowcast.search.sensitivity import measure_switched
from narrowcast.search.testbed import Testbed
from narrowcast.store.journal import Arrays

_LEAST_SIZE = 0.02
"""Of the largest SiLU's. A smaller one saves too little to repay trying it."""


class HardSwishes(Ladder):
    what = "saved by hard-swish"
    step = 0.01

    def __init__(
        self,
        testbed: Testbed,
        comparison: Comparison,
        open_file: Callable[[Path], Runner],
        silus: Sequence[Silu],
        base: Plan,
        fitted: Sequence[int],
        tried: Sequence[int],
        saving: float,
    ) -> None:
        """Each is fitted on the samples `fitted`, and tried on `tried`. All together save `saving` of the time."""
        self._testbed, self._comparison, self._open_file, self._base = testbed, comparison, open_file, base
        key = [[silu.name for silu in silus], list(fitted), list(tried), comparison.samples.conditions]
        arrays = testbed.journal.recall_arrays("hard-swish", key, partial(self._study, silus, fitted, tried))
        order = np.argsort(arrays["losses"] / arrays["sizes"], kind="stable")
        self._fits = [HardSwish(str(arrays["layers"][place]), arrays[str(place)]) for place in order]
        self.shares = saving * np.cumsum(arrays["sizes"][order]) / arrays["sizes"].sum()
        self.losses = np.cumsum(arrays["losses"][order])

    def plan(self, share: float) -> Plan:
        return replace(self._base, hard_swishes=tuple(self._fits[: np.abs(self.shares - share).argmin() + 1]))

    def _study(self, silus: Sequence[Silu], fitted: Sequence[int], tried: Sequence[int]) -> Arrays:
        network, stage, samples = self._testbed.network, self._testbed.context.progress.stage, self._comparison.samples
        with stage("Fitting hard-swish to each SiLU"):
            feeds = (feeds for index in fitted for feeds in samples.calibration_feeds(index))
            seen = network.observe_silus(feeds, samples.calibration_count(fitted), self._open_file)
            sizes = {silu: seen[silu.name].rows_per_call * silu.channels for silu in silus if silu.name in seen}
            least = _LEAST_SIZE * max(sizes.values(), default=0)
            sizes = {silu: size for silu, size in sizes.items() if size >= least}
            fits = [HardSwish.fit(silu, seen[silu.name]) for silu in sizes]
        if not fits:
            raise TrialError("no SiLU's input was finite on the samples.")
        build = partial(network.build_switched_hard_swishes, fits)
        errors, rate = measure_switched(
            self._testbed, "Trying each hard-swish", build, len(fits), self._comparison, tried, self._open_file
        )
        return {
            "layers": np.array([fit.layer for fit in fits]),
            "losses": rate * errors,
            "sizes": np.array(list(sizes.values())),
            **{str(place): fit.coefficients for place, fit in enumerate(fits)},
        }

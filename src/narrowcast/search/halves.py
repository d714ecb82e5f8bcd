"""Plans for a device that wants f16 in the file, which need a choice for every op and not only for the layers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial

from narrowcast.backends.onnx.analysis.float_types import FloatConversion
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.data.samples import Samples
from narrowcast.formats.format import F32
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.recipe import Recipe
from narrowcast.quantization.validation import aligned
from narrowcast.runtimes.target import Target
from narrowcast.search.outcome import Goal
from narrowcast.search.testbed import Testbed

_FEWEST_SAMPLES, _MOST_SAMPLES = 16, 64


class Halves:
    def __init__(self, testbed: Testbed, goal: Goal, samples: Samples, affordable: float) -> None:
        self._testbed, self._goal, self._samples = testbed, goal, samples
        self._count = int(min(max(affordable, _FEWEST_SAMPLES), _MOST_SAMPLES))

    def completed(self, plan: Plan, recipe: Recipe, target: Target) -> Plan:
        network = self._testbed.network
        if not isinstance(network, OnnxNetwork) or recipe.floats == F32 or not recipe.floats_by_layer:
            return plan
        layers = {site.layer for site, _ in plan.choices}
        asked = FloatConversion(
            recipe.floats, network.claims(self._goal.pins), None, False, target.float_refusal, layers
        )
        return aligned(network.narrowed(plan, asked, self._peaks)[0])

    @cached_property
    def _peaks(self) -> Mapping[str, float]:
        """A CPU that stands in for the device computes f16 ops in f32, so no score there would show an overflow."""
        testbed, indices = self._testbed, self._samples.for_calibration(self._count)

        def measure() -> dict[str, float]:
            assert isinstance(testbed.network, OnnxNetwork)
            feeds = (feeds for index in indices for feeds in self._samples.calibration_feeds(index))
            with testbed.progress.stage("Looking for overflow"):
                return dict(testbed.network.absmax(feeds, partial(testbed.open_file, self._goal.analysis_target)))

        return testbed.journal.recall("peaks", len(indices), measure)

"""Calibrating and quantizing a model without the search."""

from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.errors import TrialError
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.methods.settings import MethodSettings
from narrowcast.quantization.planner import Planner
from narrowcast.quantization.rules import Rules
from narrowcast.runtimes.registry import TARGETS

from graphs import saved

ORT = TARGETS["ort-cpu"]


def recipes_of(target):
    return target.capabilities.recipes(target.runtime.features)


def recipe_of(target, family):
    return next(recipe for recipe in recipes_of(target) if recipe.family == family)


class Calibrated:
    def __init__(self, model, feeds, folder):
        self.network = OnnxNetwork(saved(model, folder / "source.onnx"), folder)
        self.observations = self.network.observe(feeds, len(feeds), lambda file: ORT.runtime.open(file, {}, 1))
        self.statistics = {name: seen.statistics for name, seen in self.observations.items()}
        self._cache = self.network.new_cache()

    def planner(self, calibration="auto", for_size=False, **methods):
        rules = Rules(methods=MethodSettings.parse(calibration, methods))
        return Planner(self.network, self.observations, rules, for_size)

    def plan(self, target, recipe, calibration="auto", **methods):
        return self.planner(calibration, **methods).plan(recipe, target.capabilities.weight_format)

    def build(self, target, plan):
        if reason := self.network.refusal(plan, target.capabilities):
            raise TrialError(reason)
        return self.network.build(CalibratedPlan(plan, self.statistics, self._cache), target.capabilities.passes())

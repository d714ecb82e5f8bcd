"""Calibrating and lowering a model without the search."""

from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.formats.format import INT7_WEIGHTS, INT8_WEIGHTS
from narrowcast.quantization.planner import Planner
from narrowcast.quantization.rules import MethodRules
from narrowcast.runtimes.registry import TARGETS
from narrowcast.runtimes.target import VNNI

from graphs import saved

ORT = TARGETS["ort-cpu"]


def recipe_of(target, family):
    return next(recipe for recipe in target.recipes(target.features) if recipe.family == family)


class Calibrated:
    def __init__(self, model, feeds, folder):
        self.network = OnnxNetwork(saved(model, folder / "source.onnx"), folder)
        self.observations = self.network.observe(feeds, len(feeds), lambda file: ORT.open(file, {}, 1))
        self.statistics = {name: seen.statistics for name, seen in self.observations.items()}

    def plan(self, target, recipe, calibration="auto", **methods):
        planner = Planner(self.network, self.observations, MethodRules.parse(calibration, methods))
        return planner.plan(recipe, INT8_WEIGHTS if VNNI in target.features else INT7_WEIGHTS)

    def build(self, target, plan):
        return self.network.build(plan, self.statistics, target)

"""The files that onnxruntime-web takes."""

from __future__ import annotations

from dataclasses import replace

from narrowcast.quantization.recipe import Recipe
from narrowcast.runtimes.ort.capabilities import OrtCpu


class OrtWeb(OrtCpu):
    """Weights stay safe for a CPU without VNNI, as transformers.js under Node runs the same file on native kernels."""

    name = "ort-web"

    def recipes(self, features: frozenset[str]) -> list[Recipe]:
        # A folder cannot give transformers.js a session's options.
        return [replace(recipe, options=()) for recipe in super().recipes(features)]

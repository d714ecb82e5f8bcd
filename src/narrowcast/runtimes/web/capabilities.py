"""The files that onnxruntime-web takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from narrowcast.formats.format import DYNAMIC_UINT8
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.recipe import Recipe
from narrowcast.runtimes.ort.capabilities import OrtCpu

_NO_GAIN = (
    "repeat_norms",  # in WebAssembly a norm costs more than the Mul that it saves
    "fuse_integer_attention",
    "standardize_attention",  # and its opset is past the runtime of transformers.js 3
    "quantize_nbits_inputs",
)


class OrtWeb(OrtCpu):
    """Weights stay safe for a CPU without VNNI, as transformers.js under Node runs the same file on native kernels."""

    name = "ort-web"

    def recipes(self, features: frozenset[str]) -> list[Recipe]:
        """Without options, which a folder cannot give to transformers.js."""
        on_cpu = {
            recipe.family: replace(recipe, options=(), rewrites=tuple(r for r in recipe.rewrites if r not in _NO_GAIN))
            for recipe in reversed(super().recipes(features))  # the first of each family
        }
        static = on_cpu["qoperator"]
        quick = replace(static, rewrites=(*static.rewrites, "approximate_gelu"), note="approximate GELU")
        return [
            static,
            quick,
            replace(quick, lean=True, note="lean"),
            replace(static, family="dynamic", activations=DYNAMIC_UINT8),
            on_cpu["qdq"],
            on_cpu["f32"],
            # These run in f32, so only the download gains. The build has no kernel for fp8, MX or int16.
            *(replace(on_cpu[family], occasion="size") for family in ("w4", "w8")),
        ]

    def passes(self) -> Sequence[Pass]:
        from narrowcast.runtimes.web.passes import WEB_PASSES

        return WEB_PASSES

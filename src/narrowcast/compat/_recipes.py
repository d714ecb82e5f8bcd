"""The `recipes` of an old config, which here are settings for methods."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from narrowcast.compat._notices import no_effect
from narrowcast.compat._values import as_list, require_kind
from narrowcast.errors import require_one_of
from narrowcast.quantization.methods.bias_correction import BiasCorrection
from narrowcast.quantization.methods.settings import MethodSettings
from narrowcast.quantization.methods.smoothing import SmoothQuant

FIRST, LAST = "first_conv_or_matmul_quantization", "last_conv_or_matmul_quantization"
AROUND = "pre_post_process_quantization"
UNROUNDED = "optypes_to_exclude_output_quant"
_KINDS: dict[str, type] = {
    "smooth_quant": bool,
    "smooth_quant_args": Mapping,
    "fast_bias_correction": bool,
    FIRST: bool,
    LAST: bool,
    AROUND: bool,
    UNROUNDED: list,
}
_IDLE = (
    "add_qdq_pair_to_weight", "autoround_args", "awq_args", "dedicated_qdq_pair", "gemm_to_matmul", "gptq_args",
    "graph_optimization_level", "layer_wise_quant", "layer_wise_quant_args", "rtn_args", "teq_args",
    "weight_correction",
)  # fmt: skip
_IDLE_SMOOTHING = (
    "auto_alpha_args", "calib_iter", "default_alpha", "folding", "op_types", "percentile", "record_max_info",
    "scales_per_op", "weight_clip",
)  # fmt: skip


def given_recipes(recipes: Mapping[str, Any] | None) -> dict[str, Any]:
    """None stands for a key's default."""
    return {key: value for key, value in (recipes or {}).items() if value is not None}


def check_recipes(recipes: Mapping[str, Any] | None) -> None:
    if recipes is None:
        return
    require_kind("recipes", recipes, Mapping)
    for key in recipes:
        require_one_of("key of recipes", key, [*_KINDS, *_IDLE])
    for key, value in (recipes := given_recipes(recipes)).items():
        require_kind(f"recipes[{key!r}]", value, _KINDS.get(key, object))
    smoothing = recipes.get("smooth_quant_args", {})
    for key in smoothing:
        require_one_of("key of smooth_quant_args", key, ["alpha", *_IDLE_SMOOTHING])
    for alpha in as_list(smoothing.get("alpha")):
        MethodSettings.parse("auto", {SmoothQuant.name: alpha})


def recipe_methods(recipes: Mapping[str, Any]) -> dict[str, bool | float]:
    """A method that `recipes` does not mention is left to the search."""
    methods: dict[str, bool | float] = {}
    for key, method in (("smooth_quant", SmoothQuant.name), ("fast_bias_correction", BiasCorrection.name)):
        if key in recipes:
            methods[method] = recipes[key]
    idle, smoothing = [key for key in recipes if key in _IDLE], recipes.get("smooth_quant_args", {})
    if methods.get(SmoothQuant.name):
        idle += [key for key in smoothing if key != "alpha"]
        if len(alphas := as_list(smoothing.get("alpha"))) == 1 and alphas != ["auto"]:
            methods[SmoothQuant.name] = float(alphas[0])
    elif smoothing:
        no_effect("smooth_quant_args", "smooth_quant is not True")
    for key in idle:
        no_effect(f"{key} in recipes", "narrowcast has no such setting")
    return methods

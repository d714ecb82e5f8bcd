"""The exact rewrites that a strategy may switch on or off."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from narrowcast.quantization.passes import Pass

_SHARED = (
    "split_gemms", "fold_shapes", "fix_reshapes", "unflatten_matmuls", "join_transposes", "scale_scores_once",
    "drop_nan_guards", "fuse_gelu", "fuse_layer_norm", "fold_scales", "slice_early",
)  # fmt: skip
_TARGETS_OWN = (
    "repeat_norms", "scale_values_early", "merge_projections", "fuse_attention", "fuse_integer_attention",
    "transpose_keys_late", "slice_queries", "standardize_attention",
)  # fmt: skip
PATTERNS = (*_SHARED, *_TARGETS_OWN)


def switch_passes(passes: Iterable[Pass], patterns: Mapping[str, bool]) -> list[Pass]:
    return [step for step in passes if patterns.get(step.name, True)]


def switch_rewrites(usual: Iterable[str], patterns: Mapping[str, bool]) -> tuple[str, ...]:
    """For a Plan: the target's own rewrites that are on."""
    switches = {**dict.fromkeys(usual, True), **patterns}
    return tuple(name for name, on in switches.items() if on and name not in _SHARED)

"""The float passes that every target's list starts with. Layers and statistics refer to the graph that they leave."""

from __future__ import annotations

from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.passes.activations import fuse_gelu, fuse_layer_norm
from narrowcast.backends.onnx.passes.cleanup import clean_up, name_outer_inputs, name_rows_apart, upgrade_opset
from narrowcast.backends.onnx.passes.constants import fold_constants
from narrowcast.backends.onnx.passes.half_precision import widen_halves
from narrowcast.backends.onnx.passes.pools import shield_pools
from narrowcast.backends.onnx.passes.reshapes import fix_reshapes, fold_shapes, split_gemms, unflatten_matmuls
from narrowcast.backends.onnx.passes.scales import fold_scales
from narrowcast.backends.onnx.passes.sdpa import drop_nan_guards, join_transposes, scale_scores_once
from narrowcast.backends.onnx.passes.slices import slice_early
from narrowcast.backends.onnx.pipeline import Pass

PREPARATION = (
    Pass.of(clean_up),
    Pass.of(upgrade_opset),
    Pass.of(fold_constants),
    Pass.of(widen_halves),
    Pass.of(split_gemms),
    Pass.of(fold_shapes),
    Pass.of(fix_reshapes),
    Pass.of(unflatten_matmuls),
    Pass.of(join_transposes),
    Pass.of(scale_scores_once),
    Pass.of(drop_nan_guards),
    Pass.of(fuse_gelu),
    Pass.of(fuse_layer_norm),
    Pass.of(fold_scales),
    Pass.of(slice_early),
    Pass.of(shield_pools),
    Pass.of(name_outer_inputs),
    Pass.of(name_rows_apart),
    Pass.of(infer_shapes),
)

"""The float passes that every target's list starts with. Layers and statistics refer to the graph that they leave."""

from __future__ import annotations

from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.passes.activations import fuse_gelu, fuse_layer_norm
from narrowcast.backends.onnx.passes.cleanup import clean_up, name_outer_inputs, name_rows_apart, upgrade_opset
from narrowcast.backends.onnx.passes.constants import fold_constants
from narrowcast.backends.onnx.passes.fused import expand_fused_ops
from narrowcast.backends.onnx.passes.half_precision import widen_halves
from narrowcast.backends.onnx.passes.heads import respell_heads
from narrowcast.backends.onnx.passes.idle import drop_open_masks, fold_instance_gains
from narrowcast.backends.onnx.passes.pools import chain_pools, pool_means, shield_pools
from narrowcast.backends.onnx.passes.reshapes import fix_reshapes, fold_shapes, split_gemms, unflatten_matmuls
from narrowcast.backends.onnx.passes.scales import fold_scales
from narrowcast.backends.onnx.passes.sdpa import drop_nan_guards, join_transposes, scale_scores_once
from narrowcast.backends.onnx.passes.slices import slice_early
from narrowcast.backends.onnx.passes.stored_weights import dequantize_weights
from narrowcast.quantization.passes import Pass

PREPARATION = (
    Pass("clean_up", clean_up),
    Pass("upgrade_opset", upgrade_opset),
    Pass("dequantize_weights", dequantize_weights),
    Pass("expand_fused_ops", expand_fused_ops),
    Pass("fold_constants", fold_constants),
    Pass("widen_halves", widen_halves),
    Pass("split_gemms", split_gemms),
    Pass("fold_shapes", fold_shapes),
    Pass("fix_reshapes", fix_reshapes),
    Pass("unflatten_matmuls", unflatten_matmuls),
    Pass("join_transposes", join_transposes),
    Pass("scale_scores_once", scale_scores_once),
    Pass("drop_open_masks", drop_open_masks),
    Pass("drop_nan_guards", drop_nan_guards),
    Pass("fuse_gelu", fuse_gelu),
    Pass("fuse_layer_norm", fuse_layer_norm),
    Pass("fold_scales", fold_scales),
    Pass("fold_instance_gains", fold_instance_gains),
    Pass("slice_early", slice_early),
    Pass("pool_means", pool_means),
    Pass("chain_pools", chain_pools),
    Pass("shield_pools", shield_pools),
    Pass("name_outer_inputs", name_outer_inputs),
    Pass("name_rows_apart", name_rows_apart),
    Pass("respell_heads", respell_heads),
    Pass("infer_shapes", infer_shapes),
)

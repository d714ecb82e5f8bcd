"""The passes that make a file for ONNX Runtime."""

from __future__ import annotations

from functools import partial

from narrowcast.backends.onnx.passes.attention import fuse_attention, scale_values_early
from narrowcast.backends.onnx.passes.concats import split_concats
from narrowcast.backends.onnx.passes.scales import repeat_norms
from narrowcast.backends.onnx.writers.groups import expand_mx_on_load
from narrowcast.backends.onnx.writers.kernel_shapes import round_before_clips, widen_biases
from narrowcast.backends.onnx.writers.standard import (
    CONVS_AS_MATMULS,
    FOLDING_PASSES,
    FUSE_FOCUS,
    MERGE_PROJECTIONS,
    SHARE_JOIN_SCALES,
    SHARE_WEIGHTS,
    SLICE_QUERIES,
    WRITE_QDQ,
    standard_passes,
)
from narrowcast.formats.format import INT8
from narrowcast.quantization.layer import WEIGHT
from narrowcast.quantization.passes import Pass, has_groups
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.recipe import SCALES_APART
from narrowcast.runtimes.devices import Device
from narrowcast.runtimes.ort.column_scales import scale_columns_apart
from narrowcast.runtimes.ort.depthwise import pad_depthwise
from narrowcast.runtimes.ort.gates import fuse_integer_gates
from narrowcast.runtimes.ort.gelu import approximate_gelu
from narrowcast.runtimes.ort.matmul_nbits import pack_weights, quantize_nbits_inputs
from narrowcast.runtimes.ort.qattention import fuse_integer_attention
from narrowcast.runtimes.ort.qoperator import bias_gemms, fuse_integer_ops
from narrowcast.runtimes.ort.standard_attention import standardize_attention


def _has_signed_activations(plan: Plan) -> bool:
    return any(site.role != WEIGHT and choice.format == INT8 for site, choice in plan.choices)


def _is_qoperator(plan: Plan) -> bool:
    return plan.form == "qoperator"


CPU_PASSES = (
    WRITE_QDQ,
    SLICE_QUERIES,  # it infers shapes, which it could not do past one of the runtime's own ops
    Pass("repeat_norms", repeat_norms, optional=True),
    Pass("scale_values_early", scale_values_early, optional=True),
    Pass("approximate_gelu", approximate_gelu, optional=True).when(_is_qoperator),
    *FOLDING_PASSES,
    SHARE_JOIN_SCALES,
    FUSE_FOCUS,
    Pass("split_concats", split_concats),
    MERGE_PROJECTIONS,
    Pass("fuse_integer_attention", fuse_integer_attention, optional=True),
    Pass("fuse_attention", fuse_attention, optional=True),
    Pass("pack_weights", pack_weights).when(has_groups),
    Pass("quantize_nbits_inputs", quantize_nbits_inputs, optional=True).when(has_groups),
    Pass("expand_mx_on_load", expand_mx_on_load).when(has_groups),
    CONVS_AS_MATMULS,
    Pass("bias_gemms", bias_gemms).when(lambda plan: not _is_qoperator(plan)),
    Pass("round_before_clips", round_before_clips).when(_has_signed_activations),
    Pass("fuse_integer_gates", fuse_integer_gates).when(_is_qoperator),
    Pass("fuse_integer_ops", fuse_integer_ops).when(_is_qoperator),
    Pass(SCALES_APART, scale_columns_apart, optional=True).when(_is_qoperator),
    Pass("pad_depthwise", pad_depthwise).when(_is_qoperator),
    Pass("standardize_attention", standardize_attention, optional=True),
    SHARE_WEIGHTS,
)


def device_passes(device: Device) -> list[Pass]:
    return standard_passes(
        Pass("fuse_integer_ops", partial(fuse_integer_ops, microsoft_ops=device.microsoft_ops)).when(_is_qoperator),
        Pass("widen_biases", widen_biases).when(lambda plan: device.float_bias and not _is_qoperator(plan)),
    )

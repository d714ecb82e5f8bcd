"""Standard ONNX, for no runtime in particular."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from narrowcast.backends.onnx.passes.gains import fold_gains
from narrowcast.backends.onnx.passes.scales import fold_scales
from narrowcast.backends.onnx.pipeline import Pass
from narrowcast.backends.onnx.writers.floats import write_floats
from narrowcast.backends.onnx.writers.qdq import CalibratedPlan, quantize_before_pools, write_qdq
from narrowcast.formats.format import UINT8
from narrowcast.quantization.layer import GRU, LSTM
from narrowcast.quantization.recipe import Recipe

RECIPE = Recipe("qdq", "qdq", UINT8, no_kernel=(LSTM, GRU))
"""ONNX has no integer form of a recurrent op, so only its weights are stored in int8."""


def passes(calibrated: CalibratedPlan, then: Sequence[Pass] = ()) -> list[Pass]:
    """Those that follow preparation. Floats come last, since the integer passes, and `then`, read f32 weights."""
    plan = calibrated.plan
    integers = [
        Pass("lower_to_qdq", partial(write_qdq, calibrated=calibrated)),
        *calibrated.for_groups(fold_gains),
        Pass("fold_smoothing", fold_scales),
        Pass.of(quantize_before_pools),
        *then,
    ]
    floats = [Pass("lower_floats", partial(write_floats, plan=plan))]
    return [*(integers if plan.integer_layers else ()), *(floats if plan.narrow_floats else ())]

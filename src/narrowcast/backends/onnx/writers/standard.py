"""Standard ONNX, for no runtime in particular. The runtimes' own lists of passes are made from these."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor
from narrowcast.backends.onnx.layers.registry import find_layers
from narrowcast.backends.onnx.passes.focus import fuse_focus
from narrowcast.backends.onnx.passes.gains import fold_gains
from narrowcast.backends.onnx.passes.joins import share_join_scales
from narrowcast.backends.onnx.passes.opset import require_opset
from narrowcast.backends.onnx.passes.projections import merge_projections
from narrowcast.backends.onnx.passes.scales import fold_scales
from narrowcast.backends.onnx.passes.sharing import share_weights
from narrowcast.backends.onnx.passes.slices import slice_queries
from narrowcast.backends.onnx.writers.conv_matmuls import convs_as_matmuls
from narrowcast.backends.onnx.writers.floats import write_floats
from narrowcast.backends.onnx.writers.groups import opset_for
from narrowcast.backends.onnx.writers.kernel_shapes import quantize_before_pools
from narrowcast.backends.onnx.writers.qdq import QdqWriter
from narrowcast.formats.format import UINT8
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.capabilities import Capabilities
from narrowcast.quantization.layer import GRU, LSTM
from narrowcast.quantization.passes import Pass, has_groups
from narrowcast.quantization.recipe import Recipe


def write_qdq(model: ir.Model, calibrated: CalibratedPlan) -> None:
    require_opset(model, opset_for(calibrated.plan))
    editor, layers = Editor(model), find_layers(model.graph)
    writer = QdqWriter(editor, calibrated, layers)
    for layer in layers:
        calibrated.clock.check()
        with editor.inside(layer.graph):
            writer.write(layer)


WRITE_QDQ = Pass("lower_to_qdq", write_qdq, reads_plan=True)
FOLDING_PASSES = (
    Pass("fold_gains", fold_gains).when(has_groups),
    Pass("fold_smoothing", fold_scales),
    Pass("pool_on_codes", quantize_before_pools),
)
CONVS_AS_MATMULS = Pass("convs_as_matmuls", convs_as_matmuls, reads_plan=True)
QDQ_PASSES = (WRITE_QDQ, *FOLDING_PASSES, replace(CONVS_AS_MATMULS, optional=True))
MERGE_PROJECTIONS = Pass("merge_projections", merge_projections, optional=True)
SLICE_QUERIES = Pass("slice_queries", slice_queries, optional=True)
SHARE_JOIN_SCALES = Pass("share_join_scales", share_join_scales, optional=True)
FUSE_FOCUS = Pass("fuse_focus", fuse_focus)
SHARE_WEIGHTS = Pass("share_weights", share_weights)


def standard_passes(*then: Pass) -> list[Pass]:
    """Floats come after the integer passes and `then`, which read f32 weights."""
    integers = [step.when(lambda plan: plan.integer_layers) for step in (*QDQ_PASSES, *then)]
    floats = Pass("lower_floats", write_floats, reads_plan=True).when(lambda plan: plan.narrow_floats)
    return [*integers, floats, SHARE_WEIGHTS]


class StandardOnnx(Capabilities):
    name = "standard ONNX"
    takes_row_scales = True

    def recipes(self, features: frozenset[str]) -> list[Recipe]:
        """ONNX has no integer form of a recurrent op, so only its weights are stored in int8."""
        return [Recipe("qdq", "qdq", UINT8, no_kernel=(LSTM, GRU))]

    def passes(self) -> Sequence[Pass]:
        return standard_passes()

"""The passes that make a file for OpenVINO."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import (
    Editor,
    attribute,
    constant,
    is_op,
    made_by,
    only_reader,
    operand,
    required,
    trace_back,
)
from narrowcast.backends.onnx.passes.attention import transpose_keys_late
from narrowcast.backends.onnx.passes.pools import shield_padded_pools
from narrowcast.backends.onnx.writers.groups import first_columns
from narrowcast.backends.onnx.writers.standard import (
    FUSE_FOCUS,
    MERGE_PROJECTIONS,
    QDQ_PASSES,
    SHARE_JOIN_SCALES,
    SHARE_WEIGHTS,
    SLICE_QUERIES,
)
from narrowcast.quantization.passes import Pass, has_groups


def fill_last_groups(model: ir.Model) -> None:
    """OpenVINO takes only whole groups. So a MatMul's input gains zeros, and a table's rows lose theirs."""
    editor = Editor(model)
    for node in editor.walk():
        size = attribute(node, "block_size") if is_op(node, "DequantizeLinear") else None
        if not size or (quantized := constant(node.inputs[0])) is None or quantized.ndim != 2:
            continue
        name, axis, result = str(node.name), attribute(node, "axis", 1), node.outputs[0]
        if not (missing := -quantized.shape[axis] % size):
            continue
        pads = [(0, missing if index == axis else 0) for index in range(2)]
        lookups = [reader for reader in result.consumers() if is_op(reader, "Gather") and not attribute(reader, "axis")]
        if axis == 0 and (matmul := only_reader(result, "MatMul")) and made_by(matmul.inputs[1], node.op_type) is node:
            sizes, last = editor.integers(f"{name}_pads", [0, missing]), editor.integers(f"{name}_axis", [-1])
            matmul.replace_input_with(0, editor.op("Pad", name, required(matmul, 0), sizes, None, last))
        elif axis == 1 and len(lookups) == len(result.consumers()):
            for lookup in lookups:
                with editor.inside(lookup.graph):
                    rows = editor.succeed(lookup, "Gather", *lookup.inputs)
                    editor.replace(lookup.outputs[0], first_columns(editor, rows, quantized.shape[1]))
        else:
            continue
        node.replace_input_with(0, editor.constant(name, np.pad(quantized.view(np.uint8), pads).view(quantized.dtype)))
        result.shape = None


def add_biases_apart(model: ir.Model) -> None:
    """OpenVINO lays out a bias by the shape of the convolution's result, and then reads the graph's other sizes there.

    That keeps the bias out of the kernel, and it goes wrongly into the rounding that follows.
    """
    if not any(is_op(node, "Shape") for node in model.graph.all_nodes()):
        return
    editor = Editor(model)
    for conv in editor.walk():
        if not is_op(conv, "Conv", "ConvTranspose") or (bias := operand(conv, 2)) is None:
            continue
        if (weight := constant(trace_back(conv.inputs[1], "DequantizeLinear"))) is None:
            continue
        name, shape = f"{conv.name}_bias", [1, -1, *[1] * (weight.ndim - 2)]
        laid_out = editor.op("Reshape", name, bias, editor.integers(f"{name}_shape", shape))
        add = editor.node("Add", f"{name}_add", [conv.outputs[0], laid_out])
        editor.replace(conv.outputs[0], add.outputs[0], keep=[add])
        conv.resize_inputs(2)


PASSES = (
    *QDQ_PASSES,
    SHARE_JOIN_SCALES,
    FUSE_FOCUS,
    SLICE_QUERIES,
    Pass("shield_padded_pools", shield_padded_pools),
    Pass("transpose_keys_late", transpose_keys_late, optional=True),
    MERGE_PROJECTIONS,
    Pass("fill_last_groups", fill_last_groups).when(has_groups),
    Pass("add_biases_apart", add_biases_apart).when(lambda plan: plan.integer_layers),
    SHARE_WEIGHTS,
)

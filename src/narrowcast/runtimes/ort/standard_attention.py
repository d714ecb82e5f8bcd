"""ONNX's own Attention, whose kernel reads each head where it lies. MultiHeadAttention's first copies them apart."""

from __future__ import annotations

from functools import cache

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, attribute, is_added, operand
from narrowcast.backends.onnx.passes.opset import require_opset

_OPSET = 23
# The kernel gives zeros for a row whose mask is all the lowest float, where Softmax gives the mean of the values.
_LOWEST_MASK = np.finfo(np.float32).min / 2


def standardize_attention(model: ir.Model) -> None:
    """In the place of what `fuse_attention` wrote."""
    if not any(map(_is_fused, model.graph.all_nodes())):
        return
    require_opset(model, _OPSET)
    editor = Editor(model)

    @cache
    def bounded(mask: ir.Value, graph: ir.Graph) -> ir.Value:
        lowest = editor.constant(f"{mask.name}_lowest", np.array(_LOWEST_MASK, np.float32))
        return editor.op("Max", f"{mask.name}_bounded", mask, lowest)

    for node in filter(_is_fused, editor.walk()):
        heads, mask = attribute(node, "num_heads"), operand(node, 5)
        inputs = [*node.inputs[:3], *([bounded(mask, editor.graph)] if mask else [])]
        settings = {"q_num_heads": heads, "kv_num_heads": heads, "scale": attribute(node, "scale")}
        editor.replace(node.outputs[0], editor.succeed(node, "Attention", *inputs, **settings))


def _is_fused(node: ir.Node) -> bool:
    # Attention is defined to scale queries and keys by the scale's square root.
    return node.op_type == "MultiHeadAttention" and is_added(node) and attribute(node, "scale") > 0

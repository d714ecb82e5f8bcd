"""A two-stage vocabulary head. A coarse one scores every token, and the best few are scored again in eight bits."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, required
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer
from narrowcast.backends.onnx.weights import matmul_bias
from narrowcast.formats.format import INT8_WEIGHTS
from narrowcast.quantization.layer import INPUT
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.statistics import Statistics
from narrowcast.quantization.weights import quantize_table


def add_shortlist(model: ir.Model, head: GraphLayer, count: int, statistics: Statistics) -> None:
    """`head` is a MatMul, still in float. A table that is tied to it gets the same rows, which are stored once."""
    editor, name, weights = Editor(model), f"{head.layer.name}_shortlist", head.weight
    table = quantize_table(weights.T, Choice(INT8_WEIGHTS))
    # The bias takes in the rounding error on the mean input, whose few large channels would cause most of it.
    seen, own = statistics.get(head.layer.activations[INPUT]), matmul_bias(head.node, weights.shape[1])
    mean = np.zeros(len(weights), np.float32) if seen is None else seen.mean
    bias = mean @ weights - table.scale * np.einsum("vd,d->v", table.values, mean) + (own[1] if own else 0)

    coarse, readers = head.result, set(head.result.consumers())
    best = editor.node("TopK", name, [coarse, editor.integers(name, [count])], 2, sorted=0).outputs[1]
    rows = editor.op("Gather", name, editor.constant(f"{name}_table", table.values), best)
    column = editor.op("Unsqueeze", name, required(head.node, 0), editor.integers(name, [-1]))
    scores = editor.op("MatMul", name, editor.op("Cast", name, rows, to=ir.DataType.FLOAT), column)
    scores = editor.op("Squeeze", name, scores, editor.integers(name, [-1]))
    for op, by_token in (("Mul", table.scale), ("Add", bias.astype(np.float32))):
        scores = editor.op(op, name, scores, editor.op("Gather", name, editor.constant(name, by_token), best))
    fine = editor.op("ScatterElements", name, coarse, best, scores, axis=-1)
    editor.replace(coarse, fine, keep=[node for node in coarse.consumers() if node not in readers])

"""Balancing and rotating the inputs of a decoder's MatMuls. The graph computes the same, and loses less to rounding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, rank, required
from narrowcast.backends.onnx.layers.embedding import EmbeddingLayer
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer
from narrowcast.backends.onnx.layers.matmul import MatMulLayer
from narrowcast.backends.onnx.layers.registry import find_layers
from narrowcast.backends.onnx.passes.gains import fold_gains
from narrowcast.quantization.layer import INPUT
from narrowcast.quantization.rotation import BLOCK, HADAMARD, balance, even_weights, evened_name, has_outliers
from narrowcast.quantization.statistics import Statistics

Divisors = Mapping[str, np.ndarray]
"""By tensor."""


def find_divisors(layers: Iterable[GraphLayer], statistics: Statistics) -> Divisors:
    weights = defaultdict(list)
    for found in layers:
        if isinstance(found, MatMulLayer) and (tensor := found.layer.activations[INPUT]) in statistics:
            weights[tensor].append(found.weight)
    return {tensor: balance(statistics[tensor], matrices) for tensor, matrices in weights.items()}


def choose_rotations(
    layers: Iterable[GraphLayer], statistics: Statistics, divisors: Divisors, always: Collection[str]
) -> dict[str, bool]:
    """The layers whose inputs are balanced, and whether each is rotated too: if it has outliers, or is in `always`."""
    chosen = {}
    for found in layers:
        if not isinstance(found, MatMulLayer) or (tensor := found.layer.activations[INPUT]) not in divisors:
            continue
        maker, is_spiky = required(found.node, 0).producer(), has_outliers(statistics[tensor], divisors[tensor])
        # Attention's result is a mean of values, and is mostly even as it is. A divisor would cost an op there.
        if is_spiky or maker is None or maker.op_type != "GroupQueryAttention":
            fits = len(found.weight) % BLOCK == 0 and _has_rows(found.node.outputs[0])
            chosen[found.layer.name] = fits and (is_spiky or found.layer.name in always)
    return chosen


def rotate_inputs(model: ir.Model, divisors: Divisors, chosen: Mapping[str, bool]) -> None:
    """Each new input goes by its `evened_name`."""
    editor, layers = Editor(model), find_layers(model.graph)
    hadamard, inputs = editor.constant("hadamard", HADAMARD), dict[Hashable, ir.Value]()
    tensors = [(found, found.layer.activations[INPUT]) for found in layers if found.layer.name in chosen]
    for found, tensor in tensors:
        value, divisor, rotated = required(found.node, 0), divisors[tensor], chosen[found.layer.name]
        with editor.inside(found.graph):
            if (key := (value, found.graph, rotated)) not in inputs:
                even, result = _divide(editor, value, divisor), found.node.outputs[0]
                inputs[key] = _rotate(editor, even, hadamard, result, len(divisor)) if rotated else even
            weights = editor.constant(f"{found.node.name}_even_weight", even_weights(found.weight, divisor, rotated))
        found.node.replace_input_with(0, inputs[key])
        found.node.replace_input_with(1, weights)
    for table in (found for found in layers if isinstance(found, EmbeddingLayer)):
        head = next((head for head in table.heads if head.layer.name in chosen), None)
        if head and _has_rows(table.result) and not table.result.is_graph_output():
            divisor = divisors[head.layer.activations[INPUT]]
            _follow_head(editor, table, head, hadamard, divisor, chosen[head.layer.name])
    fold_gains(model)
    for found, tensor in tensors:  # last, as folding gives a layer another value to read
        required(found.node, 0).name = evened_name(tensor, chosen[found.layer.name])


def _follow_head(
    editor: Editor, table: EmbeddingLayer, head: MatMulLayer, hadamard: ir.Value, divisor: np.ndarray, rotated: bool
) -> None:
    """So that the two stay tied. The rows that are looked up are turned back."""
    rows, readers = table.result, tuple(table.result.uses())
    with editor.inside(table.graph):
        table.node.replace_input_with(0, editor.constant(f"{table.node.name}_even_table", head.weight.T))
        plain = _divide(editor, _rotate(editor, rows, hadamard, rows, len(divisor)) if rotated else rows, divisor)
    for reader, index in readers:
        reader.replace_input_with(index, plain)


def _has_rows(value: ir.Value) -> bool:
    return (rank(value) or 0) > 1


def _divide(editor: Editor, value: ir.Value, divisor: np.ndarray) -> ir.Value:
    name = f"{value.name}_balance"
    result = editor.op("Mul", name, value, editor.constant(name, 1 / divisor))
    result.type, result.shape = value.type, value.shape
    return result


def _rotate(editor: Editor, value: ir.Value, hadamard: ir.Value, like: ir.Value, width: int) -> ir.Value:
    """`like` has as many axes as `value`, whose own may not be known."""
    name, kept = f"{value.name}_rotation", [0] * ((rank(like) or 0) - 1)
    blocks = editor.op("Reshape", name, value, editor.integers(name, [*kept, width // BLOCK, BLOCK]))
    mixed = editor.op("MatMul", name, blocks, hadamard)
    result = editor.op("Reshape", name, mixed, editor.integers(name, [*kept, width]))
    result.type, result.shape = value.type, value.shape
    return result

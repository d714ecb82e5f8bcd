"""Taking heads and channels out of a graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.blocks import GraphBlock, find_blocks
from narrowcast.backends.onnx.editing import (
    Editor,
    axis_size,
    is_op,
    operand,
    required_constant,
    split_constant,
)
from narrowcast.quantization.pruning.block import Cut


def prune(model: ir.Model, cuts: Sequence[Cut]) -> None:
    """Every node and tensor keeps its name. Shapes must be inferred again."""
    editor, blocks = Editor(model), {found.block.name: found for found in find_blocks(model.graph)}
    for cut in cuts:
        found = blocks[cut.block]
        kept = found.block.kept_channels(cut.removed)
        if cut.removed:
            _narrow(editor, found, kept, cut.removed)
        weights = found.weights[kept]
        if cut.refit:
            weights += cut.refit.weights
            _add_to_bias(editor, found, cut.refit.bias)
        _set_constant(editor, found.closing, 1, weights)


def add_switched_cuts(model: ir.Model, cuts: Sequence[Cut], input_name: str) -> None:
    """The new int64 input says which of `cuts` is made. A branch adds what that would change in its block's result."""
    editor, blocks = Editor(model), {found.block.name: found for found in find_blocks(model.graph)}
    model.graph.inputs.append(chosen := ir.val(input_name, ir.DataType.INT64, []))
    results = {name: found.result for name, found in blocks.items()}
    readers = {name: tuple(result.consumers()) for name, result in results.items()}
    sums = dict(results)
    for index, cut in enumerate(cuts):
        assert cut.refit is not None
        found, name = blocks[cut.block], f"{cut.block}_cut"
        change = -found.weights
        change[found.block.kept_channels(cut.removed)] = cut.refit.weights
        made, skipped = (ir.Graph([], [], nodes=[], name=editor.fresh(name)) for _ in range(2))
        with editor.inside(made):
            product = editor.op("MatMul", name, found.closing.inputs[0], editor.constant(name, change))
            added = editor.op("Add", name, product, editor.constant(name, cut.refit.bias))
            made.outputs.append(editor.op("Add", name, sums[cut.block], added))
        with editor.inside(skipped):
            skipped.outputs.append(editor.op("Identity", name, sums[cut.block]))
        made.outputs[0].dtype = skipped.outputs[0].dtype = ir.DataType.FLOAT
        is_chosen = editor.op("Equal", name, chosen, editor.integers(name, index))
        sums[cut.block] = editor.op("If", name, is_chosen, then_branch=made, else_branch=skipped)
    for name in dict.fromkeys(cut.block for cut in cuts):
        editor.replace(results[name], sums[name], keep=list(set(results[name].consumers()) - set(readers[name])))


def _narrow(editor: Editor, found: GraphBlock, kept: np.ndarray, removed: Sequence[int]) -> None:
    block = found.block
    gone = np.delete(np.arange(block.shape[0]), kept)
    for (node, index), starts in found.columns.items():
        columns = np.concatenate([start + gone for start in starts])
        _set_constant(editor, node, index, np.delete(required_constant(node, index), columns, axis=-1))
    for node, axis in found.reshapes.items():
        shape = required_constant(node, 1).copy()
        if shape[axis] > 0:
            shape[axis] = shape[axis] * len(kept) // block.shape[0]
        _set_constant(editor, node, 1, shape)
    for node in sorted(found.nodes, key=lambda node: str(node.name)):
        if is_op(node, "Split") and operand(node, 1):
            _set_constant(editor, node, 1, np.full(len(node.outputs), len(kept), np.int64))
    if found.attention and (mask := found.attention.mask) is not None and axis_size(mask, 1) != 1:
        heads = editor.integers(f"{block.name}_heads", np.delete(np.arange(block.units), removed).tolist())
        fewer = editor.op("Gather", f"{block.name}_mask", mask, heads, axis=1)
        for reader, index in tuple(mask.uses()):
            if reader in found.nodes:
                reader.replace_input_with(index, fewer)


def _add_to_bias(editor: Editor, found: GraphBlock, change: np.ndarray) -> None:
    result, bias = found.result, found.bias + change
    if (add := result.producer()) is not found.closing and add and (parts := split_constant(add)):
        _set_constant(editor, add, 1 if add.inputs[0] is parts[0] else 0, bias)
        return
    # The sum takes over the product's name, by which later layers know their statistics.
    name = str(found.closing.name)
    biased = editor.op("Add", f"{name}_bias", result, editor.constant(f"{name}_refit_bias", bias))
    is_output = result.is_graph_output()
    editor.replace(result, biased, keep=[node for node in [biased.producer()] if node])
    if not is_output:
        biased.name, result.name = result.name, biased.name


def _set_constant(editor: Editor, node: ir.Node, index: int, array: np.ndarray) -> None:
    """A new one, as others may share the old."""
    node.replace_input_with(index, editor.constant(f"{node.name}_pruned", array))

"""Finding the attentions and FFNs whose heads or channels can be taken out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.rows import POINTWISE
from narrowcast.backends.onnx.editing import (
    attribute,
    axis_size,
    bodies,
    constant,
    is_last_axis,
    is_op,
    only_reader,
    operand,
    rank,
    required,
    required_constant,
)
from narrowcast.backends.onnx.layers.graph_layer import float_weight
from narrowcast.backends.onnx.passes.attention import Attention, attention_nodes, find_attention
from narrowcast.backends.onnx.weights import matmul_bias
from narrowcast.quantization.pruning.block import Block

_CHANNELWISE = (*POINTWISE, "Softplus", "HardSwish", "HardSigmoid", "LeakyRelu", "Elu", "Mish", "Neg", "Clip")


@dataclass
class GraphBlock:
    """The nodes between a closing MatMul and the MatMuls that make its channels."""

    closing: ir.Node
    nodes: set[ir.Node] = field(default_factory=set)
    columns: dict[tuple[ir.Node, int], set[int]] = field(default_factory=lambda: defaultdict(set))
    """The constant operands that have a column for each channel, and where those columns start."""
    reshapes: dict[ir.Node, int] = field(default_factory=dict)
    """Each one's axis that counts heads or channels."""
    attention: Attention | None = None

    @property
    def weights(self) -> np.ndarray:
        return required_constant(self.closing, 1)

    @property
    def result(self) -> ir.Value:
        added = matmul_bias(self.closing, self.weights.shape[1])
        return (added[0] if added else self.closing).outputs[0]

    @property
    def bias(self) -> np.ndarray:
        added = matmul_bias(self.closing, self.weights.shape[1])
        return added[1] if added else np.zeros(self.weights.shape[1], np.float32)

    @property
    def residual(self) -> ir.Value | None:
        add = only_reader(self.result, "Add")
        other = next((value for value in add.inputs if value is not self.result), None) if add else None
        return other if other is not None and constant(other) is None else None

    @property
    def block(self) -> Block:
        (width, outputs), nodes = self.weights.shape, (*self.nodes, self.closing)
        matrices = (constant(node.inputs[1]) for node in nodes if is_op(node, "MatMul"))
        return Block(
            str(self.closing.name),
            "heads" if self.attention else "channels",
            self.attention.heads if self.attention else width,
            (width, outputs),
            sum(matrix.size for matrix in matrices if matrix is not None),
            frozenset(str(node.name) for node in nodes),
        )


def find_blocks(graph: ir.Graph) -> list[GraphBlock]:
    """In the order in which they run. A model with control flow has none, as it cannot be run in stages."""
    if any(bodies(node) for node in graph):
        return []
    attentions, found, taken = {one.result: one for one in find_attention(graph)}, [], set[ir.Node]()
    for node in graph:
        weights = float_weight(node.inputs[1]) if is_op(node, "MatMul") else None
        if weights is None or weights.ndim != 2:
            continue
        block = GraphBlock(node)
        if _follow(block, required(node, 0), 0, attentions) and _is_closed(block) and not block.nodes & taken:
            found.append(block)
            taken.add(node)
    return found


def _follow(block: GraphBlock, value: ir.Value, start: int, attentions: Mapping[ir.Value, Attention]) -> bool:
    """Back to the weights that make the block's channels, which lie along `value`'s last axis from `start` on."""
    if (node := value.producer()) is None or (width := axis_size(value, -1)) is None:
        return False
    if value in attentions and not start and block.attention in (None, attentions[value]):
        return _follow_attention(block, attentions[value])
    block.nodes.add(node)
    if is_op(node, "MatMul"):
        block.columns[node, 1].add(start)
        return float_weight(node.inputs[1]) is not None and rank(node.inputs[1]) == 2
    if is_op(node, *_CHANNELWISE):
        wide = [(index, given) for index, given in enumerate(node.inputs) if given and _spans_channels(given)]
        for index in (index for index, given in wide if constant(given) is not None):
            block.columns[node, index].add(start)
        return all(_follow(block, given, start, attentions) for _, given in wide if constant(given) is None)
    if is_op(node, "Split") and is_last_axis(attribute(node, "axis", 0), value):
        # Every part loses as many channels, so they stay equal.
        alike = all(axis_size(part, -1) == block.weights.shape[0] and part.uses() for part in node.outputs)
        return alike and _follow(block, required(node, 0), start + width * (value.index() or 0), attentions)
    if is_op(node, "Reshape") and constant(node.inputs[1]) is not None:
        block.reshapes[node] = -1
    elif not _moves_rows(node):
        return False
    return axis_size(node.inputs[0], -1) == width and _follow(block, required(node, 0), start, attentions)


def _spans_channels(value: ir.Value) -> bool:
    array = constant(value)
    return axis_size(value, -1) != 1 and (array.ndim if array is not None else rank(value)) != 0


def _moves_rows(node: ir.Node) -> bool:
    data = node.inputs[0] if node.inputs else None
    if is_op(node, "Slice"):
        axes = constant(operand(node, 3))
        return axes is not None and not any(is_last_axis(int(axis), data) for axis in axes)
    if is_op(node, "GatherND"):
        indexed = axis_size(node.inputs[1], -1)
        return indexed is not None and indexed + int(attribute(node, "batch_dims", 0)) < (rank(data) or 0)
    return is_op(node, "Squeeze", "Unsqueeze") or (
        is_op(node, "Gather") and not is_last_axis(attribute(node, "axis", 0), data)
    )


def _follow_attention(block: GraphBlock, found: Attention) -> bool:
    block.attention, operands = found, (found.query, found.key, found.value)
    block.nodes |= (nodes := attention_nodes(found))
    block.reshapes |= {node: 2 for node in sorted(nodes, key=lambda node: str(node.name)) if is_op(node, "Reshape")}
    if found.mask is not None and axis_size(found.mask, 1) not in (1, found.heads):
        return False
    return all(_follow(block, value, 0, {}) for value in operands)


def _is_closed(block: GraphBlock) -> bool:
    """Nothing else sees its channels, and they are more than a low-rank product's."""
    values = [value for node in block.nodes for value in node.outputs if constant(value) is None]
    seen = any(value.is_graph_output() or set(value.consumers()) - block.nodes - {block.closing} for value in values)
    return not seen and any(not is_op(node, "MatMul", "Add") for node in block.nodes)

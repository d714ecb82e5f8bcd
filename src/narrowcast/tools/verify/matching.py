"""Which tensors of two graphs may be the same, going by names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection

import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor, constant, is_op, operand
from narrowcast.tools.verify.extract import reads, tensors_of

# What gets folded into the op before it, or is written after it by a quantizer.
_TRAILING = ("Add", "Sub", "Mul", "Div", "BatchNormalization", "Relu", "Clip", "Cast")
_LONGEST_TRAIL = 3
_GIVES_NO_TENSOR = re.compile("Sequence(Construct|Insert|Erase|Empty|Map)|SplitToSequence|^Optional$|ZipMap")
# Where an op that returns quantized values has their scale, which their zero point follows.
_OUTPUT_SCALE = {
    "QLinearConv": 6, "QLinearMatMul": 6, "QLinearAdd": 6, "QLinearMul": 6, "QGemm": 7, "QLinearConcat": 0,
    "QLinearGlobalAveragePool": 3, "QLinearAveragePool": 3, "QLinearSigmoid": 3, "QLinearLeakyRelu": 3,
}  # fmt: skip


class Flow:
    """A graph as the paths that its inputs' values take. Weights, and sizes read from shapes, are not on them."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        _decode_results(model)
        _spell_out_dropouts(model)
        model.graph.sort()
        self.tensors = tensors_of(model)
        self.live = dict.fromkeys(value for value in model.graph.inputs if not value.is_initializer())
        self.place = {node: number for number, node in enumerate(model.graph)}
        for node in model.graph:
            if not is_op(node, "Shape", "Size") and any(value in self.live for value in reads(node)):
                self.live |= dict.fromkeys(node.outputs)
        counts = Counter(node.name for node in model.graph)
        self.nodes = {node.name: node for node in model.graph if node.name and counts[node.name] == 1}

    def stretch(self, end: str, bounds: Collection[str]) -> tuple[list[ir.Node], list[str]]:
        """The ops, in order, that make `end` from tensors among `bounds`, and those tensors."""
        nodes: set[ir.Node] = set()
        starts: dict[str, None] = {}
        pending = [self.tensors[end]]
        while pending:
            if (node := pending.pop().producer()) is not None and node not in nodes:
                nodes.add(node)
                for value in (value for value in reads(node) if value in self.live):
                    if value.name in bounds:
                        starts[str(value.name)] = None
                    else:
                        pending.append(value)
        return sorted(nodes, key=self.place.__getitem__), list(starts)

    def can_show(self, value: ir.Value) -> bool:
        node = value.producer()
        if node is None or value not in self.live or not (value.uses() or value.is_graph_output()):
            return False
        return isinstance(value.type, ir.TensorType | None) and not _GIVES_NO_TENSOR.search(node.op_type)

    def trail(self, value: ir.Value, is_shared: Callable[[ir.Node], bool]) -> list[str]:
        """`value`, and the results of the steps after it that the other graph does not have."""
        found = [value]
        while len(found) <= _LONGEST_TRAIL and len(readers := found[-1].consumers()) == 1:
            if not is_op(readers[0], *_TRAILING) or readers[0] not in self.place or is_shared(readers[0]):
                break
            found.append(readers[0].outputs[0])
        return [str(value.name) for value in found if self.can_show(value)]


def list_candidates(reference: Flow, other: Flow) -> list[tuple[list[str], list[str]]]:
    """In the other graph's order: some tensors of each graph, of which one on each side should be the same."""

    def known_to(flow: Flow) -> Callable[[ir.Node], bool]:
        return lambda node: node.name in flow.nodes or node.outputs[0].name in flow.tensors

    found = []
    for node in other.model.graph:
        twin = reference.nodes.get(node.name or "") if node.name in other.nodes else None
        for index, value in enumerate(node.outputs):
            match = reference.tensors.get(value.name or "")
            if match is None and twin is not None and index < len(twin.outputs):
                match = twin.outputs[index]
            if match is not None and reference.can_show(match) and other.can_show(value):
                found.append((reference.trail(match, known_to(other)), other.trail(value, known_to(reference))))
    return found


def _spell_out_dropouts(model: ir.Model) -> None:
    """OpenVINO renames an input that a Dropout reads, and any tensor may become an input here."""
    for node in model.graph:
        if is_op(node, "Dropout") and not any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:]):
            training = operand(node, 2)
            if training is None or ((setting := constant(training)) is not None and not setting.any()):
                node.op_type = "Identity"
                node.attributes.clear()
                node.resize_inputs(1)
                node.resize_outputs(1)


def _decode_results(model: ir.Model) -> None:
    """Give each integer op a float result, under its own name, which its readers encode again without loss."""
    editor = Editor(model)
    for node in tuple(model.graph):
        at = _OUTPUT_SCALE.get(node.op_type)
        if at is not None and len(parameters := node.inputs[at : at + 2]) == 2 and None not in parameters:
            if (quantized := node.outputs[0]).is_graph_output():
                continue
            decoded = editor.op("DequantizeLinear", f"{node.name}_decoded", quantized, *parameters)
            decoder = decoded.producer()
            assert decoder is not None
            editor.replace(
                quantized, editor.op("QuantizeLinear", f"{node.name}_encoded", decoded, *parameters), keep=[decoder]
            )
            node.name, decoder.name = editor.fresh(f"{node.name}_codes"), node.name

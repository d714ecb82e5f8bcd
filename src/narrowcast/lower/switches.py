"""One model in which any layer can be lowered, or not, from call to call. It spares a build for each layer."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from narrowcast.graph.edit import Editor
from narrowcast.lower.layers import GraphLayer, find_layers
from narrowcast.lower.qdq import Lowering, QdqWriter


def add_switches(model: ir.Model, lowering: Lowering, groups: Sequence[Collection[str]], input_name: str) -> None:
    """The new int64 input says which of `groups` runs as the plan has it. All other layers run in float."""
    editor, layers = Editor(model), find_layers(model.graph)
    writer = QdqWriter(editor, lowering, layers)
    chosen = ir.val(input_name, ir.DataType.INT64, [])
    model.graph.inputs.append(chosen)
    group_of = {name: index for index, group in enumerate(groups) for name in group}
    for found in layers:
        if (index := group_of.get(name := found.layer.name)) is None:
            continue
        lowered, plain = (ir.Graph([], [], nodes=[], name=editor.fresh(f"{name}_branch")) for _ in range(2))
        with editor.inside(lowered):
            lowered.outputs.append(writer.lower(_copied(editor, found)))
        with editor.inside(plain):
            plain.outputs.append(_copied(editor, found).result)
        for branch in (lowered, plain):
            branch.outputs[0].dtype = ir.DataType.FLOAT
        is_chosen = editor.op("Equal", f"{name}_chosen", chosen, editor.integers(f"{name}_group", index))
        editor.replace(
            found.result, editor.op("If", f"{name}_switch", is_chosen, then_branch=lowered, else_branch=plain)
        )


def _copied(editor: Editor, found: GraphLayer) -> GraphLayer:
    copies: dict[ir.Value | None, ir.Value] = {}
    nodes = []
    for node in found.nodes:
        inputs = [copies.get(value, value) for value in node.inputs]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        nodes.append(editor.node(node.op_type, str(node.name), inputs, **attributes))
        copies[node.outputs[0]] = nodes[-1].outputs[0]
    return replace(found, nodes=tuple(nodes))

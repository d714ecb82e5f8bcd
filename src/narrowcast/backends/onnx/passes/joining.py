"""Making the files of one export fit together."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor
from narrowcast.backends.onnx.passes.cleanup import name_uniquely
from narrowcast.data.drivers.decoder import BRANCH


def prefix_names(model: ir.Model, prefix: str) -> None:
    """So that no node or inner tensor has the name of one in another graph."""
    name_uniquely(model)
    signature = {*model.graph.inputs, *model.graph.outputs}
    for node in model.graph.all_nodes():
        node.name = f"{prefix}{node.name}"
        for value in node.outputs:
            if value.name and value not in signature:
                value.name = f"{prefix}{value.name}"


def merge_decoders(first: ir.Model, later: ir.Model, pasts: Mapping[str, str]) -> ir.Model:
    """The graph for the prompt and the one for the later steps, as the two branches of one.

    `pasts` has the input that each of the first one's cache outputs is fed back as.
    """
    shared = {str(value.name): value for model in (first, later) for value in model.graph.inputs}
    inputs = {name: ir.val(name, type=value.type, shape=value.shape) for name, value in shared.items()}
    results = [ir.val(value.name, type=value.type, shape=value.shape) for value in first.graph.outputs]
    for value in first.graph.inputs:  # whose shapes are the wider ones
        inputs[str(value.name)].shape = value.shape
    given = {value.name: value for value in later.graph.outputs}
    later.graph.outputs.clear()
    for result in results:  # later steps leave cross-attention's cache as it is
        past = pasts.get(str(result.name), "")
        later.graph.outputs.append(given.get(result.name) or Editor(later).op("Identity", f"{past}_kept", inputs[past]))
        later.graph.outputs[-1].type = result.type
    for graph in (first.graph, later.graph):
        for value in tuple(graph.inputs):
            if not value.is_initializer():
                value.replace_all_uses_with(inputs[str(value.name)])
            graph.inputs.remove(value)
    is_later = ir.val(BRANCH, ir.DataType.BOOL, [1])
    node = ir.node("If", [is_later], {"then_branch": later.graph, "else_branch": first.graph}, outputs=results)
    opsets = {**later.opset_imports, **first.opset_imports}
    graph = ir.Graph([*inputs.values(), is_later], results, nodes=[node], opset_imports=opsets, name="decoder")
    name_uniquely(merged := ir.Model(graph, ir_version=first.ir_version))
    return merged

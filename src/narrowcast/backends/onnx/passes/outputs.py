"""Dropping the outputs that nobody wants, with the work that only they need."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from narrowcast.backends.onnx.editing import bodies, is_op
from narrowcast.backends.onnx.pipeline import tidy


def keep_outputs(model: ir.Model, names: Collection[str]) -> None:
    """They stay in the model's own order."""
    graph = model.graph
    for value in [value for value in graph.outputs if value.name not in names]:
        graph.outputs.remove(value)
    tidy(model)
    for node in [node for node in graph if is_op(node, "If")]:
        _drop_unread_results(graph, node)
    tidy(model)


def _drop_unread_results(graph: ir.Graph, node: ir.Node) -> None:
    """A branch computes all of its results, whether or not they are read."""
    read = [place for place, value in enumerate(node.outputs) if value.uses() or value.is_graph_output()]
    if len(read) == len(node.outputs):
        return
    for branch in bodies(node):
        kept = [branch.outputs[place] for place in read]
        branch.outputs.clear()
        branch.outputs.extend(kept)
    new = ir.Node("", "If", node.inputs, node.attributes.values(), num_outputs=len(read), name=node.name)
    graph.insert_after(node, new)
    for old, value in zip((node.outputs[place] for place in read), new.outputs, strict=True):
        value.name, value.type, value.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(value, replace_graph_outputs=True)
    graph.remove(node, safe=True)

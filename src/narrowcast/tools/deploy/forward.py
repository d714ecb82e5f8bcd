"""The first passes of a deployment: the graph that inference needs, with its custom ops under the library's names."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from narrowcast.backends.onnx.editing import Editor, attribute, constant, is_op, operand, required
from narrowcast.backends.onnx.pipeline import tidy
from narrowcast.data.readers.reading import some
from narrowcast.errors import InputError
from narrowcast.tools.deploy.strategy import CustomOp
from narrowcast.tools.verify.extract import reads

_TRAINING_DOMAINS = ("ai.onnx.preview.training", "ai.onnx.training")


def extract_forward(model: ir.Model, warnings: list[str]) -> None:
    graph = model.graph
    graph.sort()
    common.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, 4)  # before that, every weight had to be an input too
    common.InlinePass()(model)
    read = [value for value in graph.inputs if value.uses()]
    editor, training = Editor(model), set[ir.Value]()
    for node in editor.walk():
        if node.domain in _TRAINING_DOMAINS or not training.isdisjoint(reads(node)):
            training.update(node.outputs)
        elif is_op(node, "Dropout"):
            _drop_dropout(editor, node, warnings)
        elif is_op(node, "BatchNormalization") and (attribute(node, "training_mode") or len(node.outputs) > 1):
            training.update(node.outputs[1:])
            result = editor.succeed(node, node.op_type, *node.inputs, epsilon=attribute(node, "epsilon", 1e-5))
            editor.replace(node.outputs[0], result)
            warnings.append("BatchNormalization was in training mode. It now uses its running statistics.")
    if dropped := [value for value in graph.outputs if value in training]:
        if len(dropped) == len(graph.outputs):
            raise InputError("Every output of the model is for training. Export it for inference.")
        for value in dropped:
            graph.outputs.remove(value)
        tidy(model)
        unread = [value for value in read if not value.uses() and not value.is_graph_output()]
        for value in unread:
            graph.inputs.remove(value)
        names = [value.name for value in (*unread, *dropped)]
        warnings.append(f"These inputs and outputs serve only training, and were dropped: {some(names)}.")
    for domain in _TRAINING_DOMAINS:
        model.opset_imports.pop(domain, None)


def _drop_dropout(editor: Editor, node: ir.Node, warnings: list[str]) -> None:
    mode = constant(switch) if (switch := operand(node, 2)) else np.array(False)
    if mode is None:  # the caller decides
        return
    if mode.item():
        warnings.append("Dropout was in training mode. It now drops nothing.")
        node.resize_inputs(1)
    if not any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:]):
        editor.replace(node.outputs[0], required(node, 0))


def map_custom_ops(model: ir.Model, ops: Sequence[CustomOp], warnings: list[str]) -> None:
    roots = (model.graph, *(function.graph for function in model.functions.values()))
    nodes = [(root, node) for root in roots for node in root.all_nodes()]
    found = [(custom, [pair for pair in nodes if pair[1].op_type == custom.op]) for custom in ops]
    mapped = {node for _, pairs in found for _, node in pairs}
    versions = {node.domain: root.opset_imports.get(node.domain) for root, node in nodes if node not in mapped}
    for custom, pairs in found:
        if not pairs:
            warnings.append(f"The model has no op {custom.op!r}, so that entry of custom_ops has no effect.")
            continue
        domain = "" if custom.domain == "ai.onnx" else custom.domain
        if (version := versions.setdefault(domain, custom.version)) != custom.version:
            raise InputError(
                f"custom_ops maps {custom.op!r} to version {custom.version} of {custom.domain!r}, but other ops use "
                f"version {version}, and a model can have only one. Give {version}."
            )
        for root, node in pairs:
            node.op_type, node.domain, node.overload = custom.name, domain, ""
            root.opset_imports[domain] = model.opset_imports[domain] = custom.version

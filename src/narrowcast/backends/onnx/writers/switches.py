"""One model in which any layer can be quantized, or not, from call to call. It spares a build for each layer."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import is_f32
from narrowcast.backends.onnx.editing import Editor, attributes_of
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer
from narrowcast.backends.onnx.layers.registry import find_layers
from narrowcast.backends.onnx.passes.opset import require_opset
from narrowcast.backends.onnx.writers.groups import expand_mx_on_load, opset_for
from narrowcast.backends.onnx.writers.qdq import QdqWriter
from narrowcast.backends.onnx.writers.simulated import Simulator
from narrowcast.formats.format import F32, Format
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.layer import COMPUTE


def add_switches(
    model: ir.Model, calibrated: CalibratedPlan, groups: Sequence[Collection[str]], input_name: str
) -> None:
    """The new int64 input says which of `groups` runs as the plan has it. All other layers run in float."""
    require_opset(model, opset_for(calibrated.plan))
    editor, layers = Editor(model), find_layers(model.graph)
    # A gate in integers rounds its result even if its readers fall back, so that error counts as its own too.
    writer = QdqWriter(editor, calibrated, layers, always_round={f.layer.name for f in layers if f.layer.type.is_gate})
    chosen = ir.val(input_name, ir.DataType.INT64, [])
    model.graph.inputs.append(chosen)
    group_of = {name: index for index, group in enumerate(groups) for name in group}
    for found in layers:
        if (index := group_of.get(name := found.layer.name)) is None:
            continue
        results = [value for value in found.nodes[-1].outputs if value.uses() or value.is_graph_output()]
        quantized, plain = (ir.Graph([], [], nodes=[], name=editor.fresh(f"{name}_branch")) for _ in range(2))
        for branch in (quantized, plain):
            with editor.inside(branch):
                copy = _copy_layer(editor, found)
                if branch is quantized and (format := calibrated.plan.at(name, COMPUTE).format) != F32:
                    _round_operands(editor, copy.node, format)
                made = [writer.write(copy) if branch is quantized else copy.result, *copy.nodes[-1].outputs[1:]]
            branch.outputs.extend(made[result.index() or 0] for result in results)
            for value in branch.outputs:
                value.dtype = ir.DataType.FLOAT
        with editor.inside(found.graph):
            is_chosen = editor.op("Equal", f"{name}_chosen", chosen, editor.integers(f"{name}_group", index))
            switch = editor.node(
                "If", f"{name}_switch", [is_chosen], len(results), then_branch=quantized, else_branch=plain
            )
            for result, switched in zip(results, switch.outputs, strict=True):
                editor.replace(result, switched)
    expand_mx_on_load(model)


def _round_operands(editor: Editor, node: ir.Node, format: Format) -> None:
    """With ops, since a CPU may drop a pair of casts, and would then show a narrow float to be harmless."""
    simulator = Simulator(editor)
    for index, value in enumerate(node.inputs):
        if value is not None and is_f32(value):
            node.replace_input_with(index, simulator.rounded(value, format.float_type))


def _copy_layer(editor: Editor, found: GraphLayer) -> GraphLayer:
    copies: dict[ir.Value | None, ir.Value] = {}
    nodes = []
    for node in found.nodes:
        inputs = [copies.get(value, value) for value in node.inputs]
        nodes.append(editor.node(node.op_type, str(node.name), inputs, len(node.outputs), **attributes_of(node)))
        copies[node.outputs[0]] = nodes[-1].outputs[0]
    return replace(found, nodes=tuple(nodes))

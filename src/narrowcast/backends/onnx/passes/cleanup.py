"""The first passes: no local functions, one opset and unique names."""

from __future__ import annotations

import logging

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from narrowcast.backends.onnx.editing import Editor, bodies, constant, is_op, required
from narrowcast.backends.onnx.passes.opset import OPSET, find_since_version, require_opset

_IR_VERSION = 9

# Both libraries narrate ordinary steps as warnings. Their results are checked here instead.
for _library in ("onnxscript", "onnx_ir"):
    logging.getLogger(_library).setLevel(logging.ERROR)


def clean_up(model: ir.Model) -> None:
    if not _has_optional_inputs(model):
        common.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    model.graph.sort()
    _share_opset(model)
    common.InlinePass()(model)
    _loosen_loops(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            # Exporters leave stale shapes behind, such as the example's batch size, and folding would believe them.
            if node.domain == "" and not value.is_graph_output():
                value.shape = None
    common.IdentityEliminationPass()(model)
    name_uniquely(model)


def _share_opset(model: ir.Model) -> None:
    """A function may state another opset if its ops are the same in both, but it is inlined only from the model's."""
    for function in model.functions.values():
        own = function.opset_imports.get("", 0)
        opset = model.opset_imports.setdefault("", own or OPSET)
        ops = {node.op_type for node in function.all_nodes() if not node.domain}
        if all(find_since_version(op, own) == find_since_version(op, opset) for op in ops):
            function.opset_imports[""] = opset


def _loosen_loops(model: ir.Model) -> None:
    editor = Editor(model)
    for loop in (node for node in editor.walk() if is_op(node, "Loop")):
        if not any(loop.inputs[1:]):  # removing dead code would trim the empty operand, which must be there
            loop.resize_inputs(2)
            loop.replace_input_with(1, editor.constant(f"{loop.name}_always", np.array(True)))
        body = bodies(loop)[0]
        for state in (*body.inputs[2:], *body.outputs[1 : len(body.inputs) - 1]):
            if state.shape is not None and not state.is_initializer():  # it is declared as on the first turn
                state.shape = ir.Shape([None] * len(state.shape))


def _has_optional_inputs(model: ir.Model) -> bool:
    """Inputs with a default value. Where a weight is among them, an old exporter has just listed them all."""
    defaults = [value.const_value for value in model.graph.inputs if value.const_value is not None]
    return model.ir_version >= 4 and not any(len(t.shape) > 1 and t.dtype.is_floating_point() for t in defaults)


def upgrade_opset(model: ir.Model) -> None:
    if model.opset_imports.setdefault("", OPSET) < OPSET:
        require_opset(model, OPSET)
        name_uniquely(model)


def name_outer_inputs(model: ir.Model) -> None:
    """Give a body its own name for an outer tensor that a layer reads, so that it is calibrated only when that runs."""
    editor = Editor(model)
    own: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}
    for node in editor.walk():
        value = node.inputs[0] if is_op(node, "MatMul", "Conv", "ConvTranspose", "LSTM", "GRU") else None
        if value is not None and value.graph is not editor.graph and constant(value) is None:
            if (value, editor.graph) not in own:
                own[value, editor.graph] = editor.op("Identity", f"{value.name}_inside", value)
            node.replace_input_with(0, own[value, editor.graph])


def name_rows_apart(model: ir.Model) -> None:
    """Give MatMuls their own name for a tensor that a convolution reads too, as its channels lie on another axis."""
    editor = Editor(model)
    for node in editor.walk():
        if is_op(node, "Conv", "ConvTranspose"):
            data = required(node, 0)
            readers = [r for r, index in data.uses() if is_op(r, "MatMul") and index == 0 and r.graph is node.graph]
            rows = editor.op("Identity", f"{data.name}_rows", data) if readers else None
            for reader in readers:
                reader.replace_input_with(0, rows)


def name_uniquely(model: ir.Model) -> None:
    """The first node or value with a name keeps it, even from another branch. Unnamed nodes go by their result."""
    editor, nodes, values = Editor(model), set(), set()
    for graph in editor.graphs():
        made = (value for node in graph for value in node.outputs if value.name)
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values(), *made)):
            if value.name in values:
                value.name = editor.fresh(str(value.name))
            values.add(value.name)
        for node in graph:
            if not node.name or node.name in nodes:
                result = next((value.name for value in node.outputs if value.name), "")
                node.name = editor.fresh(f"{node.name or node.op_type}:{result}")
            nodes.add(node.name)

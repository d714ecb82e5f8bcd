"""The first passes: one opset, unique names, and constants folded at full precision."""

from __future__ import annotations

import logging

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, version_converter

from narrowcast.graph.edit import Editor, attribute, constant, is_op
from narrowcast.graph.shapes import infer_shapes

OPSET = 20
"""The first with Gelu. Per-channel Q/DQ needs 13 and LayerNormalization 17."""
_IR_VERSION = 9

# Both libraries narrate ordinary steps as warnings. Their results are checked here instead.
for _library in ("onnxscript", "onnx_ir"):
    logging.getLogger(_library).setLevel(logging.ERROR)


def clean_up(model: ir.Model) -> None:
    model.ir_version = max(model.ir_version, _IR_VERSION)
    model.graph.sort()
    common.InlinePass()(model)
    common.RemoveInitializersFromInputsPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for node in model.graph:
        for value in node.outputs:
            # Exporters leave stale shapes behind, such as the example's batch size, and folding would believe them.
            if node.domain == "" and not value.is_graph_output():
                value.shape = None
    common.IdentityEliminationPass()(model)
    _name_nodes(model)


def upgrade_opset(model: ir.Model) -> None:
    if model.opset_imports.setdefault("", OPSET) >= OPSET:
        return
    infer_shapes(model)  # without ranks, the converter wraps every Softmax in reshapes
    version_converter.convert_version(model, OPSET, fallback=True)
    if model.opset_imports.get("", OPSET) != OPSET:
        raise ValueError(f"opset {model.opset_imports['']} could not be raised to {OPSET}")
    _name_nodes(model)


def fold_constants(model: ir.Model) -> None:
    optimizer.fold_constants(model, onnx_shape_inference=False, should_fold=_is_weight_arithmetic)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.IdentityEliminationPass()(model)
    _transpose_tied_weights(model)
    _name_nodes(model)


def _transpose_tied_weights(model: ir.Model) -> None:
    """The library will not copy a large weight that something else reads, as a language model's head and table do."""
    editor = Editor(model)
    for node in tuple(model.graph):
        if is_op(node, "Transpose") and (weight := constant(node.inputs[0])) is not None:
            transposed = weight.transpose(attribute(node, "perm"))
            editor.replace(node.outputs[0], editor.constant(f"{node.outputs[0].name}_folded", transposed))


def _is_weight_arithmetic(node: ir.Node) -> bool | None:
    """True folds even a large weight: a layer is only lowered if its weight is a constant. None leaves it to size."""
    reshapes_weights = is_op(node, "Transpose", "Reshape", "Cast", "Concat", "Squeeze", "Unsqueeze", "Mul", "Div")
    return True if reshapes_weights and all(constant(value) is not None for value in node.inputs) else None


def _name_nodes(model: ir.Model) -> None:
    """The first node with a name keeps it. Unnamed nodes are called after their result."""
    editor, seen = Editor(model), set()
    for node in model.graph:
        if not node.name or node.name in seen:
            node.name = editor.fresh(f"{node.name or node.op_type}:{node.outputs[0].name}")
        seen.add(node.name)

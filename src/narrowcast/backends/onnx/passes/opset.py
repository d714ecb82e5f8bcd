"""Upgrading a model's opset."""

from __future__ import annotations

import onnx
import onnx_ir as ir
from onnxscript import version_converter

from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.editing import Editor, attribute, is_op
from narrowcast.backends.onnx.passes.legacy import is_legacy, respell

OPSET = 20
"""The first with Gelu. Per-channel Q/DQ needs 13 and LayerNormalization 17."""
_NEEDS_NO_RANKS = 13
# The converter stops at an op that a runtime has put among ONNX's own, but passes over one from another domain.
_SET_ASIDE = "narrowcast.unknown"


def find_since_version(op: str, opset: int) -> int | None:
    """The opset in which `op` last changed, as of this one. None if ONNX does not define it."""
    return onnx.defs.get_schema(op, opset).since_version if onnx.defs.has(op, opset) else None


def require_opset(model: ir.Model, opset: int) -> None:
    if model.opset_imports.setdefault("", opset) >= opset:
        return
    if model.opset_imports[""] < _NEEDS_NO_RANKS:
        infer_shapes(model)  # without ranks, the converter wraps every Softmax in reshapes
    before, old = _find_annotated(model), model.opset_imports[""]
    legacy = {node.name for node in model.graph.all_nodes() if is_legacy(node, old)}
    for node in model.graph.all_nodes():
        if node.name in legacy or not (node.domain or find_since_version(node.op_type, old)):
            node.domain, model.opset_imports[_SET_ASIDE] = _SET_ASIDE, 1
        elif is_op(node, "Resize"):
            _respell_tf_resize(node)
    version_converter.convert_version(model, opset, fallback=True)
    model.opset_imports.pop(_SET_ASIDE, None)
    for node in (node for node in model.graph.all_nodes() if node.domain == _SET_ASIDE):
        node.domain = ""
    # From an old opset, the converter builds a new graph without these.
    for key, part in _find_annotated(model).items():
        if key in before:
            part.metadata_props.update(before[key].metadata_props)
            part.doc_string = before[key].doc_string
    if model.opset_imports.get("", opset) != opset:
        raise ValueError(f"opset {model.opset_imports['']} could not be raised to {opset}: export it at a later one.")
    editor = Editor(model)
    for node in (node for node in editor.walk() if node.name in legacy):
        respell(editor, node)
    model.ir_version = max(model.ir_version, onnx.helper.OP_SET_ID_VERSION_MAP["ai.onnx", opset])


def _respell_tf_resize(node: ir.Node) -> None:
    """Opset 13 dropped tf2onnx's mode. As floor(v + 0.5) rounds v with ties upward, another picks the same pixel."""
    spelling = (attribute(node, "coordinate_transformation_mode"), attribute(node, "nearest_mode"))
    if spelling == ("tf_half_pixel_for_nn", "floor") and attribute(node, "mode", "nearest") == "nearest":
        node.attributes.add(ir.AttrString("coordinate_transformation_mode", "half_pixel"))
        node.attributes.add(ir.AttrString("nearest_mode", "round_prefer_ceil"))


def _find_annotated(model: ir.Model) -> dict[object, ir.Graph | ir.Node | ir.Value]:
    """The parts of a model that can carry a user's notes."""
    graph = model.graph
    values: dict[object, ir.Value] = {("value", value.name): value for value in (*graph.inputs, *graph.outputs)}
    return {"graph": graph, **values, **{("node", node.name): node for node in graph.all_nodes()}}

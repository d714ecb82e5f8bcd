"""Computing a half-precision model in f32, from which every other format is made."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import complete_types
from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.editing import Editor, bodies, constant, is_op, made_by

FLOATS_16 = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# Their results' type does not simply follow their operands'.
_BOUND_TO_A_TYPE = ("BitCast", "CastLike", "QuantizeLinear", "DequantizeLinear")


def widen_halves(model: ir.Model) -> None:
    """Inputs, outputs, the edges of control flow and ops that ONNX does not define keep their types."""
    if not any(value.dtype in FLOATS_16 for graph in model.graphs() for value in graph.initializers.values()):
        return
    infer_shapes(model)
    complete_types(model)
    editor = Editor(model)
    wide: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}
    for node in editor.walk():
        operands = [(index, value) for index, value in enumerate(node.inputs) if value and value.dtype in FLOATS_16]
        if not operands or not _can_widen(node):
            continue
        for index, value in operands:
            if (value, editor.graph) not in wide:
                wide[value, editor.graph] = _widen(editor, value)
            node.replace_input_with(index, wide[value, editor.graph])
        if is_op(node, "Cast"):
            if node.outputs[0].dtype == ir.DataType.FLOAT:
                editor.replace(node.outputs[0], wide[operands[0][1], editor.graph])
            continue
        for result in (value for value in node.outputs if value.dtype in FLOATS_16):
            narrow = editor.node("Cast", f"{result.name}_narrow", [result], to=result.dtype)
            editor.replace(result, narrow.outputs[0], keep=[narrow])
            result.type = ir.TensorType(ir.DataType.FLOAT)


def _can_widen(node: ir.Node) -> bool:
    if node.domain or is_op(node, *_BOUND_TO_A_TYPE) or "dtype" in node.attributes or bodies(node):
        return False
    return all(isinstance(value.type, ir.TensorType) for value in (*node.inputs, *node.outputs) if value and value.name)


def _widen(editor: Editor, value: ir.Value) -> ir.Value:
    if (array := constant(value)) is not None:
        return editor.constant(f"{value.name}_wide", array.astype(np.float32))
    cast = made_by(value, "Cast")
    if cast and (source := cast.inputs[0]) and source.dtype == ir.DataType.FLOAT:
        return source
    result = editor.op("Cast", f"{value.name}_wide", value, to=ir.DataType.FLOAT)
    result.type, result.shape = ir.TensorType(ir.DataType.FLOAT), value.shape
    return result

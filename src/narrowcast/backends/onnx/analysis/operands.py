"""Which of a node's f32 operands and results may be narrow, as its ONNX schema has it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from narrowcast.backends.onnx.editing import bodies, is_op, operand, scalar

MOVERS = (
    "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split", "Concat",
    "Gather", "GatherElements", "GatherND", "Where", "Trilu", "Pad", "DepthToSpace", "SpaceToDepth",
)  # fmt: skip
"""Their results are copies of their operands' elements."""
WEIGHTED = ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "DeformConv", "RNN", "LSTM", "GRU")
COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
SOURCES = ("Cast", "ConstantOfShape")
"""An attribute sets the type of their result."""
TYPE_BLIND = ("Cast", "Shape", "Size")
"""They read a tensor in whatever type it has."""
RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
SMALLEST_WEIGHT = 256
"""A constant with fewer elements saves no room worth having, and may be a setting whose every bit counts."""

# These have several type variables, and runtimes expect them to agree. Elsewhere a second one is for coordinates,
# counts or statistics, which need their precision.
_ONE_TYPE = ("BatchNormalization", "CastLike", "Pow", "RMSNormalization", "Attention")
_LEFT_ALONE = ("QuantizeLinear", "DequantizeLinear", "Range", "If", "Loop", "Scan", "Shape", "Size", "BitCast")


@dataclass(frozen=True)
class Operands:
    inputs: frozenset[int] = frozenset()
    outputs: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)


def find_narrowable(node: ir.Node, opset: int, dtype: ir.DataType) -> Operands:
    """The positions that change when the node computes in `dtype`. Empty if it cannot."""
    schema = _schema(node, opset)
    if schema is None or is_op(node, *_LEFT_ALONE):
        return Operands()
    inputs, outputs = _f32_variables(schema.inputs, node.inputs), _f32_variables(schema.outputs, node.outputs)
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    if is_op(node, *SOURCES):
        inputs = {}
    elif 0 not in outputs and any(value.dtype is None for value in node.outputs if value.name):
        return Operands()  # a sequence, or some other result that would change its type unseen
    elif outputs and not is_op(node, *_ONE_TYPE) and next(iter(outputs.values())) not in inputs.values():
        return Operands()
    variables = [*outputs.values(), *inputs.values()]
    variables = variables if is_op(node, *_ONE_TYPE) else variables[:1]
    if not all(f"tensor({dtype.name.lower()})" in allowed.get(variable, ()) for variable in variables):
        return Operands()
    types = [value.type for value in (*node.inputs, *node.outputs) if value and value.type]
    if not all(isinstance(kind, ir.TensorType) for kind in types):
        return Operands()
    return Operands(*(frozenset(i for i, name in side.items() if name in variables) for side in (inputs, outputs)))


def complete_types(model: ir.Model) -> None:
    """Inference stops at an op that ONNX does not know. Past it, one type variable means one type."""
    for node in model.graph.all_nodes():
        if (schema := _schema(node, model.opset_imports[""])) is None or bodies(node):
            continue
        if is_op(node, "Cast") and node.outputs[0].type is None:
            node.outputs[0].dtype = ir.DataType(node.attributes["to"].as_int())
        typed = [*_variables(schema.inputs, node.inputs), *_variables(schema.outputs, node.outputs)]
        known = {variable: value.type for _, variable, value in typed if isinstance(value.type, ir.TensorType)}
        for _, variable, value in typed:
            if value.type is None and variable in known:
                value.dtype = known[variable].dtype


def line_up(own: Sequence[ir.Value | None], inner: Sequence[ir.Value]) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Control flow's own operands or results, each with its body's. They line up from the end."""
    return ((outer, value) for outer, value in zip(own[::-1], inner[::-1], strict=False) if outer is not None)


def is_random(node: ir.Node) -> bool:
    """A Dropout is, unless it is known not to be training."""
    may_train = is_op(node, "Dropout") and (training := operand(node, 2)) is not None and scalar(training) != 0
    return may_train or is_op(node, *RANDOM)


def is_f32(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT


def is_fixed(value: ir.Value | None) -> bool:
    """A constant of a cleaned-up graph. Its data is not read."""
    return value is not None and value.is_initializer() and not value.is_graph_input()


def is_weight(value: ir.Value) -> bool:
    return is_f32(value) and not value.is_graph_input() and elements(value) >= SMALLEST_WEIGHT


def elements(value: ir.Value) -> int:
    """Of a constant, and 1 for anything else."""
    return value.const_value.size if value.const_value is not None else 1


def _schema(node: ir.Node, opset: int) -> onnx.defs.OpSchema | None:
    is_defined = node.domain == "" and onnx.defs.has(node.op_type, opset)
    return onnx.defs.get_schema(node.op_type, opset) if is_defined else None


def _variables(
    formals: Sequence[onnx.defs.OpSchema.FormalParameter], values: Sequence[ir.Value | None]
) -> Iterator[tuple[int, str, ir.Value]]:
    for index, value in enumerate(values):
        if value is not None and value.name and formals:
            yield index, formals[min(index, len(formals) - 1)].type_str, value  # the last may be variadic


def _f32_variables(
    formals: Sequence[onnx.defs.OpSchema.FormalParameter], values: Sequence[ir.Value | None]
) -> dict[int, str]:
    return {index: variable for index, variable, value in _variables(formals, values) if is_f32(value)}

"""Symbolic shape inference that follows shapes through the arithmetic exporters compute them with.

ONNX's own inference forgets a dimension at the first computed Reshape. Here two dimensions get the same name only
where the graph proves them equal. A name that two inputs share is trusted only if the graph also broadcasts those two
dimensions together, since exporters give one name to lengths that differ.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import onnx
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.lengths import Dim as Dim
from narrowcast.backends.onnx.analysis.lengths import Lengths
from narrowcast.backends.onnx.analysis.operands import COMPARISONS
from narrowcast.backends.onnx.editing import attribute, axis_size, bodies, constant, is_op, operand, rank, required

_LONGEST_SHAPE = 16
_LONGEST_KEPT = 1024
_Operand = tuple[ir.DataType, tuple[Dim, ...] | None, bytes | None]
"""Its type, its shape and, if it is a short constant, its content."""
_Inferred = tuple[ir.DataType, tuple[Dim, ...] | None]
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Where", *COMPARISONS)


def infer_shapes(model: ir.Model) -> ShapeFacts:
    """Write a type and a shape on every value where they can be known."""
    facts = ShapeFacts(model, {})
    return ShapeFacts(model, facts.twins) if facts.twins else facts


class ShapeFacts:
    def __init__(self, model: ir.Model, twins: Mapping[str, str]) -> None:
        self.twins: dict[str, str] = {}
        """Input dimensions that were found to be another's equal. A second inference can build on them."""
        self._model = model
        self._dims: dict[ir.Value, list[Dim]] = {}
        self._contents: dict[ir.Value, list[Dim]] = {}
        self._sources: dict[str, frozenset[str]] = {}
        self._by_sources: dict[frozenset[str], str] = {}
        self._labels: dict[str, str] = {}
        self._at_most: dict[str, str] = {}
        self._in_body = False
        self._lengths = Lengths(self._unknown)
        for value in model.graph.inputs:
            if value.shape is not None:
                self._dims[value] = [self._input_dim(size, twins) for size in value.shape]
        for node in model.graph:
            self._visit(node)

    def _input_dim(self, size: int | ir.SymbolicDim, twins: Mapping[str, str]) -> Dim:
        if isinstance(size, int) and size > 0:
            return size
        name = self._unknown()
        if isinstance(size, ir.SymbolicDim) and size.value:
            self._labels[name] = str(size.value)
        while name in twins:
            name = twins[name]
        return name

    def dims(self, value: ir.Value | None) -> list[Dim] | None:
        if value is not None and value.const_value is not None and not value.is_graph_input():
            return list(value.const_value.shape.numpy())
        return self._dims.get(value) if value is not None else None

    def contents(self, value: ir.Value | None) -> list[Dim] | None:
        """The elements of a short integer vector or scalar."""
        dims = self.dims(value)
        if dims is not None and len(dims) <= 1 and all(isinstance(d, int) and d <= _LONGEST_SHAPE for d in dims):
            array = constant(value)
            if array is not None and array.dtype.kind in "ib":
                return [int(element) for element in array.ravel()]
        return self._contents.get(value) if value is not None else None

    def _visit(self, node: ir.Node) -> None:
        if is_op(node, "If", "Loop", "Scan"):
            self._visit_bodies(node)
        inferred = self._ask_onnx(node)
        for value, found in itertools.zip_longest(node.outputs, inferred):
            dims = self._either(node, value) if is_op(node, "If") else None if node.domain else self._follow_dims(node)
            if node.op_type == "GroupQueryAttention" and value.index() == 0 and (width := axis_size(value, -1)):
                dims = [*queries[:2], width] if (queries := self.dims(node.inputs[0])) else None
            if node.op_type == "QuickGelu":
                value.type, dims = required(node, 0).type, self.dims(node.inputs[0])
            if found is not None:
                value.type = value.type or ir.TensorType(found[0])
                if dims is None and found[1] is not None:
                    dims = [d if isinstance(d, int) or d in self._sources else self._unknown() for d in found[1]]
            if dims is not None:
                self._dims[value] = dims
            if not value.is_graph_output() and (dims is not None or node.domain == ""):
                value.shape = None if dims is None else ir.Shape(dims)
        if node.domain == "" and (contents := self._follow_contents(node)) is not None:
            self._contents[node.outputs[0]] = contents
        elif rank(node.outputs[0]) in (0, 1) and (length := self._lengths.computed_by(node, self.contents)):
            self._contents[node.outputs[0]] = length

    def _visit_bodies(self, node: ir.Node) -> None:
        outer, self._in_body = self._in_body, True
        for body in bodies(node):
            for value, given in zip(body.inputs, node.inputs, strict=False):
                value.type = value.type or (given.type if given else None)
                if value.shape is not None:  # a state may change its size from turn to turn
                    self._dims[value] = [self._unknown() for _ in value.shape]
            for inner in body:
                self._visit(inner)
            for value, made in zip(reversed(node.outputs), reversed(body.outputs), strict=False):
                value.type = value.type or made.type
        self._in_body = outer

    def _either(self, node: ir.Node, result: ir.Value) -> list[Dim] | None:
        """What both branches of an If agree on."""
        first, second = (self.dims(branch.outputs[result.index() or 0]) for branch in bodies(node))
        if first is None or second is None or len(first) != len(second):
            return None
        return [size if size == other else self._unknown() for size, other in zip(first, second, strict=True)]

    def _unknown(self) -> str:
        name = f"narrowcast_dim{len(self._sources)}"
        self._sources[name] = frozenset([name])
        return name

    def _ask_onnx(self, node: ir.Node) -> Sequence[_Inferred | None]:
        operands: list[_Operand | None] = []
        for value in node.inputs:
            if value is None:
                operands.append(None)
                continue
            tensor, dims = value.const_value, self.dims(value)
            dtype = value.dtype if tensor is None else tensor.dtype
            if bodies(node) or dtype is None or not isinstance(value.type, ir.TensorType | None):
                return ()
            is_short = tensor is not None and tensor.size <= _LONGEST_SHAPE and not value.is_graph_input()
            data = tensor.tobytes() if tensor is not None and is_short and dtype != ir.DataType.STRING else None
            operands.append((dtype, None if dims is None else tuple(dims), data))
        attributes = tuple(ir.serde.serialize_attribute(a).SerializeToString() for a in node.attributes.values())
        op = node.op_type, self._model.opset_imports.get(node.domain, 1), node.domain
        # A long attribute holds weights, which the cache must not keep alive.
        infer = _infer_node if sum(map(len, attributes)) > _LONGEST_KEPT else _recall_node
        return infer(op, attributes, tuple(operands), tuple(bool(value.name) for value in node.outputs))

    def _follow_dims(self, node: ir.Node) -> list[Dim] | None:
        """A result's shape, for the ops where more can be known than ONNX works out."""
        first = self.dims(operand(node, 0))
        if is_op(node, *_BROADCASTING) and "broadcast" not in node.attributes:
            return self._broadcast([self.dims(value) for value in node.inputs])
        if is_op(node, "MatMul"):
            second = self.dims(node.inputs[1])
            if first and second and min(len(first), len(second)) >= 2:
                return [*(self._broadcast([first[:-2], second[:-2]]) or []), first[-2], second[-1]]
        if is_op(node, "Conv") and first and (weight := self.dims(node.inputs[1])):
            return self._lengths.after_conv(node, first, weight)
        if is_op(node, "Expand"):
            return self._broadcast([first, self.contents(node.inputs[1])])
        if is_op(node, "ConstantOfShape"):
            return self.contents(node.inputs[0])
        if is_op(node, "Range") and self.contents(node.inputs[0]) == [0] and self.contents(node.inputs[2]) == [1]:
            return self.contents(node.inputs[1])
        if is_op(node, "Slice") and first:
            return self._prefix(first, [self.contents(value) for value in node.inputs[1:]])
        if is_op(node, "Reshape") and (target := self.contents(operand(node, 1))) is not None:
            return self._reshape(first, target, bool(attribute(node, "allowzero", 0)))
        return None

    def _broadcast(self, shapes: Sequence[list[Dim] | None]) -> list[Dim] | None:
        known = [shape for shape in shapes if shape is not None]
        if len(known) < len(shapes):
            return None
        result: list[Dim] = []
        for axis in range(-max(map(len, known)), 0):
            sizes = {shape[axis] for shape in known if len(shape) >= -axis} - {1}
            fixed = [size for size in sizes if isinstance(size, int)]
            if fixed or len(sizes) <= 1:
                result.append(next(iter(fixed or sizes), 1))
                continue
            # Broadcasting the same dimensions together gives the same size wherever it happens.
            sources = frozenset[str]().union(*(self._sources[str(size)] for size in sizes))
            sources -= {size for size in sources if self._at_most.get(size) in sources}
            if not self._in_body:  # which may never run, and so proves nothing
                self._find_twins(sources)
            if len(sources) == 1:
                self._by_sources[sources] = next(iter(sources))
            elif sources not in self._by_sources:
                self._by_sources[sources] = self._unknown()
                self._sources[self._by_sources[sources]] = sources
            result.append(self._by_sources[sources])
        return result

    def _find_twins(self, broadcast: frozenset[str]) -> None:
        first: dict[str, str] = {}
        for name in (name for name in self._labels if name in broadcast):
            if (twin := first.setdefault(self._labels[name], name)) != name:
                self.twins.setdefault(name, twin)

    def _prefix(self, source: list[Dim], arguments: list[list[Dim] | None]) -> list[Dim] | None:
        """`table[:, :length]`, as for position ids. Its size is the length's, wherever the two are broadcast."""
        match arguments:
            case [[0], [str(length)], [int(axis)]] | [[0], [str(length)], [int(axis)], [1]]:
                if isinstance(source[axis], int) and source[axis]:
                    result = list(source)
                    result[axis] = name = self._unknown()
                    self._at_most[name] = length
                    return result
            case [[0], [int(end)], [int(axis)]] | [[0], [int(end)], [int(axis)], [1]] if end < 0:
                if trimmed := self._lengths.after_trim(source[axis], -end):  # as after a kernel of even size
                    result = list(source)
                    result[axis] = trimmed
                    return result
        return None

    def _reshape(self, source: list[Dim] | None, target: list[Dim], allow_zero: bool) -> list[Dim]:
        result = list(target)
        for axis, size in enumerate(target):
            if size == 0 and not allow_zero:
                result[axis] = source[axis] if source and axis < len(source) else self._unknown()
        if -1 in result:
            rest = _quotient(source, [size for size in result if size != -1]) if source is not None else None
            result[result.index(-1)] = self._unknown() if rest is None else rest
        return result

    def _follow_contents(self, node: ir.Node) -> list[Dim] | None:
        if rank(node.outputs[0]) not in (0, 1):
            return None
        if is_op(node, "Shape"):
            dims = self.dims(node.inputs[0])
            return None if dims is None else dims[attribute(node, "start", 0) : attribute(node, "end")]
        if is_op(node, "ConstantOfShape"):
            fill, shape = attribute(node, "value"), self.contents(node.inputs[0])
            if fill is not None and fill.dtype == ir.DataType.INT64 and shape and shape[0] in range(_LONGEST_SHAPE):
                return [int(fill.numpy().item())] * int(shape[0])
            return None
        operands = [contents for value in node.inputs if (contents := self.contents(value)) is not None]
        if not operands or len(operands) < len(node.inputs):
            return None
        if is_op(node, "Unsqueeze", "Squeeze", "Reshape", "Identity"):
            return operands[0]
        if is_op(node, "Cast") and attribute(node, "to") == ir.DataType.INT64:
            return operands[0]
        if is_op(node, "Concat"):
            return [element for contents in operands for element in contents]
        if is_op(node, "Gather", "Slice") and rank(required(node, 0)) == 1:
            return _pick(node.op_type, operands[0], operands[1:])
        if is_op(node, "Add", "Mul", "Div", "Equal", "Where") and all(operands):
            columns = zip(*np.broadcast_arrays(*(np.array(contents, object) for contents in operands)), strict=True)
            elements = [_element(node.op_type, *column) for column in columns]
            return None if None in elements else [element for element in elements if element is not None]
        return None


def _infer_node(
    op: tuple[str, int, str], attributes: Sequence[bytes], operands: Sequence[_Operand | None], outputs: Sequence[bool]
) -> list[_Inferred | None]:
    node, types, data = onnx.NodeProto(op_type=op[0], domain=op[2]), {}, {}
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    node.output.extend(f"result{place}" if is_named else "" for place, is_named in enumerate(outputs))
    for place, given in enumerate(operands):
        node.input.append(name := f"operand{place}" if given else "")
        if given:
            dtype, dims, content = given
            types[name] = onnx.helper.make_tensor_type_proto(dtype, dims)
            if content is not None:
                data[name] = onnx.TensorProto(data_type=dtype, dims=map(int, dims or ()), raw_data=content)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(*op), node, types, data)
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return []  # an op that ONNX does not know stays as it is
    return [_read_type(inferred[name].tensor_type) if name in inferred else None for name in node.output]


# Passes infer shapes again and again, and most nodes are as they were.
_recall_node = lru_cache(maxsize=2**14)(_infer_node)


def _read_type(tensor: onnx.TypeProto.Tensor) -> _Inferred | None:
    dims = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in tensor.shape.dim)
    return (ir.DataType(tensor.elem_type), dims if tensor.HasField("shape") else None) if tensor.elem_type else None


def _quotient(whole: list[Dim], part: list[Dim]) -> Dim | None:
    """The product of `whole` over that of `part`, if it is a number or a single named dimension."""
    names = Counter(d for d in whole if isinstance(d, str))
    names.subtract(d for d in part if isinstance(d, str))
    above, below = (math.prod(d for d in dims if isinstance(d, int)) for dims in (whole, part))
    if not below or above % below or any(count < 0 for count in names.values()):
        return None
    left = list(names.elements())
    return above // below if not left else left[0] if len(left) == 1 and above == below else None


def _pick(op: str, elements: list[Dim], arguments: list[list[Dim]]) -> list[Dim] | None:
    numbers = [[int(x) for x in argument] for argument in arguments if all(isinstance(x, int) for x in argument)]
    if not numbers or len(numbers) < len(arguments):
        return None
    if op == "Gather":
        in_range = all(-len(elements) <= i < len(elements) for i in numbers[0])
        return [elements[i] for i in numbers[0]] if in_range else None
    return elements[numbers[0][0] : numbers[1][0]] if numbers[3:] in ([], [[1]]) else None


def _element(op: str, a: Dim, b: Dim, c: Dim = 0) -> Dim | None:
    if op == "Where":
        return b if a else c
    if op == "Equal":
        numbers = [x for x in (a, b) if isinstance(x, int)]
        # A dimension is never negative, which settles the test that exporters write for `expand(-1)`.
        return int(a == b) if a == b or len(numbers) == 2 or (numbers and numbers[0] < 0) else None
    if op == "Div":
        return a // b if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0 else None
    if isinstance(a, int) and isinstance(b, int):
        return a + b if op == "Add" else a * b
    neutral = 0 if op == "Add" else 1
    return a if b == neutral else b if a == neutral else None

"""The ops that a narrow float would break, and why. Most can be seen in the graph; the rest show on samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.indices import index_floats
from narrowcast.backends.onnx.analysis.operands import COMPARISONS, MOVERS, SMALLEST_WEIGHT, elements, is_f32, line_up
from narrowcast.backends.onnx.analysis.powers import power_paths
from narrowcast.backends.onnx.editing import attribute, bodies, constant, is_op, made_by, scalar, trace_back
from narrowcast.formats.floats import FloatType
from narrowcast.quantization.network import AbsMax

MEANS = ("ReduceMean", "GlobalAveragePool", "AveragePool")
COUNTS = "it computes sizes or positions"
INDEXES = "it carries ids or positions, which must stay exact"
POWERS = "its squares or exponentials may overflow, and there are no samples to tell"
MASKED = "it takes a mask, or a constant out of range"

_HEADROOM = 2
_SMALLEST_MASK = 1e4
_LARGEST_EPSILON = 1e-4
# Without samples, a sum of more terms than this is taken to overflow. It lets each term reach 256 in f16.
_MOST_TERMS = 255
_SUMS = (*MEANS, "ReduceSum", "ReduceL1")
_SUMS_OF_SQUARES = ("ReduceL2", "ReduceSumSquare")
_WHOLE_NORMS = ("InstanceNormalization", "LpNormalization", "MeanVarianceNormalization", "LRN")
KEEP_HUGE = (*MOVERS, "Cast", "CastLike", "Add", "Sub", "Mul", "Neg", "Min", "Max", "Sum")
_KEEP_TINY = (*MOVERS, "Cast", "CastLike", "Add", "Clip", "Max", "Sqrt")


def sum_of(mean: ir.Node) -> str:
    return f"the sum in {mean.name}"


def fits(weight: ir.Value, narrow: FloatType) -> bool:
    return _constant_absmax(weight, math.isinf(narrow.overflow)) <= narrow.largest


def find_hazards(model: ir.Model, narrow: FloatType, absmax: AbsMax | None) -> dict[ir.Node, str]:
    nodes = list(model.graph.all_nodes())
    saturates = narrow.overflow == narrow.largest  # then ordinary values are meant to be cut off, and masks are not
    limit = max(narrow.largest, _SMALLEST_MASK * 0.99) if saturates else narrow.largest / _HEADROOM
    absmaxes = {value: _constant_absmax(value, math.isinf(narrow.overflow)) for node in nodes for value in _fixed(node)}
    least = min(2.0**narrow.least_exponent, _LARGEST_EPSILON)
    huge = {value for value, absmax in absmaxes.items() if absmax > limit} | mask_inputs(model)
    tiny = {value for value, absmax in absmaxes.items() if 0 < absmax < least and elements(value) < SMALLEST_WEIGHT}
    found = dict.fromkeys(_spread(model.graph, tiny, _KEEP_TINY), "it relies on a constant too small for the type")
    found |= dict.fromkeys(_spread(model.graph, huge, KEEP_HUGE), MASKED)
    for node in nodes:
        if absmax is not None and not saturates and _observed_absmax(node, absmax) > limit:
            found.setdefault(node, "it comes near overflow on the samples")
    if narrow.exponent_bits < 8 and not saturates:
        long_sums = (node for node in nodes if absmax is None and is_op(node, *_SUMS) and _terms(node) > _MOST_TERMS)
        found |= dict.fromkeys(long_sums, "its sum may overflow, and there are no samples to tell")
        normalizing = set(_normalizations(model.graph))
        if absmax is None:
            found = dict.fromkeys(power_paths(model, normalizing), POWERS) | found
        found |= dict.fromkeys(normalizing, "it is part of a normalization, whose squares may overflow")
    exact = index_floats(model)
    # An op that only reads such a value beside others, as a layer may, gets its own narrow copy.
    indexing = (node for node in nodes if not exact.isdisjoint(node.outputs) or _decides_on(node, exact))
    return found | dict.fromkeys(indexing, INDEXES) | dict.fromkeys(_find_counting(nodes), COUNTS)


def _decides_on(node: ir.Node, exact: set[ir.Value]) -> bool:
    return is_op(node, *COMPARISONS, "OneHot", "Mod", "CastLike") and not exact.isdisjoint(node.inputs)


def mask_inputs(model: ir.Model) -> set[ir.Value]:
    """Float inputs that are added to computed scores before a Softmax. A caller may fill them with float-min."""
    found = set()
    for node in model.graph.all_nodes():
        add = made_by(_skip_movers(node.inputs[0]), "Add") if is_op(node, "Softmax", "LogSoftmax") else None
        terms = list(map(_skip_movers, add.inputs if add else node.inputs[3:4] if is_op(node, "Attention") else ()))
        if not any(term and term.is_initializer() for term in terms):
            found.update(terms)
    return {value for value in model.graph.inputs if value in found and is_f32(value)}


def _skip_movers(value: ir.Value | None) -> ir.Value | None:
    return trace_back(value, *MOVERS, "Cast")


def _fixed(node: ir.Node) -> list[ir.Value]:
    values = (*node.inputs, *(node.outputs if is_op(node, "ConstantOfShape") else ()))
    return [v for v in values if v and is_f32(v) and (v.is_initializer() or made_by(v, "ConstantOfShape"))]


def _array(value: ir.Value) -> np.ndarray:
    if (array := constant(value)) is not None:
        return array
    fill = attribute(node, "value") if (node := value.producer()) else None
    return np.zeros(1, np.float32) if fill is None else np.asarray(fill.numpy())


def _constant_absmax(value: ir.Value, holds_inf: bool) -> float:
    array = _array(value)
    absmax = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    if math.isfinite(absmax):
        return absmax
    return float(np.abs(array[np.isfinite(array) if holds_inf else ~np.isnan(array)]).max(initial=0))


def _spread(graph: ir.Graph, marked: set[ir.Value], carriers: tuple[str, ...]) -> Iterator[ir.Node]:
    """The nodes that touch a marked value. The result of one among `carriers` is marked in turn."""
    for node in graph:
        for body in bodies(node):
            marked.update(inner for outer, inner in line_up(node.inputs, body.inputs) if outer in marked)
            yield from _spread(body, marked, carriers)
            marked.update(outer for outer, inner in line_up(node.outputs, body.outputs) if inner in marked)
        if not marked.isdisjoint((*node.inputs, *node.outputs)):
            yield node
            if is_op(node, *carriers):
                marked.update(filter(is_f32, node.outputs))


def _terms(node: ir.Node) -> float:
    if is_op(node, "AveragePool"):
        return float(math.prod(attribute(node, "kernel_shape")))
    shape = node.inputs[0].shape if node.inputs[0] else None
    if shape is None:
        return math.inf
    given = constant(node.inputs[1]) if node.inputs[1:] else None
    axes = range(2 if is_op(node, "GlobalAveragePool") else 0, len(shape)) if given is None or not given.size else given
    sizes = [shape[int(axis)] for axis in axes]
    return math.prod(size if isinstance(size, int) else math.inf for size in sizes)


def _observed_absmax(node: ir.Node, absmax: AbsMax) -> float:
    names = [str(value.name) for value in (*node.inputs, *node.outputs) if value is not None]
    return max(absmax.get(name, 0.0) for name in (*names, sum_of(node)))


def _normalizations(graph: ir.Graph) -> Iterator[ir.Node]:
    """From the squares, through their sum and its root, to the op that divides by it."""
    sums: set[ir.Value] = set()
    for node in graph.all_nodes():
        square = made_by(node.inputs[0], "Pow", "Mul") if is_op(node, *_SUMS) else None
        if square and (scalar(square.inputs[1]) == 2 if is_op(square, "Pow") else len(set(square.inputs)) == 1):
            sums.update((*square.outputs, *node.outputs))
        elif is_op(node, *_SUMS_OF_SQUARES):
            sums.update(node.outputs)
        elif is_op(node, *_WHOLE_NORMS):
            yield node
    yield from _spread(graph, sums, _KEEP_TINY)


def _find_counting(nodes: list[ir.Node]) -> Iterator[ir.Node]:
    """Arithmetic on sizes, and angles made from positions. bf16 cannot tell 257 from 256."""
    counters = {body.inputs[0] for node in nodes if is_op(node, "Loop") for body in bodies(node)}
    sizes = _find_derived(nodes, lambda value: value in counters or bool(made_by(value, "Shape", "Size", "Range")))
    integers = _find_derived(nodes, lambda value: value.dtype is not None and value.dtype.is_integer())
    yield from (node for node in nodes if node in sizes and not is_op(node, "ConstantOfShape"))
    angles = {node for node in integers if is_op(node, "Sin", "Cos")}
    for node in reversed(nodes):
        if node in angles:
            yield node
            angles.update(before for before in node.predecessors() if before in integers)


def _find_derived(nodes: list[ir.Node], is_root: Callable[[ir.Value], bool]) -> set[ir.Node]:
    """The nodes that read nothing but roots, small constants and each other's results."""
    found: set[ir.Node] = set()
    for node in nodes:
        if not bodies(node) and all(
            value is None
            or value.producer() in found
            or is_root(value)
            or (value.is_initializer() and (elements(value) < SMALLEST_WEIGHT or not is_f32(value)))
            for value in node.inputs
        ):
            found.add(node)
    return found

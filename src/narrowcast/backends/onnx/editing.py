"""Reading and editing a graph: the few verbs that every pass is written in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.io.external import WeightStore

MICROSOFT = "com.microsoft"
_ADDED = "added"


def is_op(node: ir.Node, *ops: str) -> bool:
    return node.domain == "" and node.op_type in ops


def is_added(node: ir.Node) -> bool:
    """By a pass, and so not the user's own."""
    return _ADDED in node.meta


def operand(node: ir.Node | None, index: int) -> ir.Value | None:
    """None if there is no node, so that a pattern can be followed step by step and checked once."""
    return node.inputs[index] if node is not None and index < len(node.inputs) else None


def required(node: ir.Node, index: int) -> ir.Value:
    """An operand that the op's schema does not let a model leave out."""
    value = node.inputs[index]
    assert value is not None
    return value


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: given.value for name, given in node.attributes.items()}


def is_padded(node: ir.Node) -> bool:
    """Of a convolution or a pool."""
    return any(attribute(node, "pads", ())) or "SAME" in attribute(node, "auto_pad", "")


def permutation(transpose: ir.Node) -> tuple[int, ...]:
    return tuple(attribute(transpose, "perm", ()))


def bodies(node: ir.Node) -> list[ir.Graph]:
    """The branches of an If, or the body of a Loop or a Scan."""
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def constant(value: ir.Value | None) -> np.ndarray | None:
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def required_constant(node: ir.Node, index: int) -> np.ndarray:
    """An operand that a match has already found to be constant."""
    array = constant(node.inputs[index])
    assert array is not None
    return array


def scalar(value: ir.Value | None) -> float | None:
    """A constant that broadcasts to anything without changing its rank."""
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 and array.ndim <= 1 else None


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def is_last_axis(axis: int, value: ir.Value | None) -> bool:
    return axis in (-1, (rank(value) or 0) - 1)


def axis_size(value: ir.Value | None, axis: int | None) -> int | None:
    """None unless it is fixed. It needs no inferred shapes for a constant."""
    if value is None or axis is None:
        return None
    shape = tensor.shape if (tensor := ir.convenience.get_const_tensor(value)) is not None else value.shape
    size = shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else None


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and is_op(node, *ops) else None


def trace_back(value: ir.Value | None, *ops: str) -> ir.Value | None:
    """What `value` is made from by a chain of `ops`, each on its first operand."""
    while node := made_by(value, *ops):
        value = node.inputs[0]
    return value


def nodes_between(ends: list[ir.Value], starts: Iterable[ir.Value | None]) -> set[ir.Node]:
    """Those that `ends` are computed by, as far back as `starts`."""
    found: set[ir.Node] = set()
    stops, waiting = set(starts), list(ends)
    while waiting:
        if (value := waiting.pop()) not in stops and (node := value.producer()) and node not in found:
            found.add(node)
            waiting += filter(None, node.inputs)
    return found


def only_reader(value: ir.Value, *ops: str) -> ir.Node | None:
    """The one node that reads `value`, if it is among `ops` and nothing else can see the value."""
    readers, producer = value.consumers(), value.producer()
    if value.is_graph_output() or len(readers) != 1 or (producer and readers[0].graph is not producer.graph):
        return None
    return readers[0] if is_op(readers[0], *ops) else None


def private_producer(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The node that makes `value`, if it is among `ops` and has a single reader."""
    if value is None or value.is_graph_output() or len(readers := value.consumers()) != 1:
        return None
    return made_by(value, *ops) if readers[0].graph is value.graph else None


def split_constant(node: ir.Node | None) -> tuple[ir.Value, np.ndarray] | None:
    """A binary op's computed operand and its constant one. Only Add and Mul may have them in either order."""
    if node is None:
        return None
    for computed, fixed in ((0, 1), (1, 0)) if is_op(node, "Add", "Mul") else ((0, 1),):
        array = constant(node.inputs[fixed])
        if array is not None and constant(node.inputs[computed]) is None:
            return required(node, computed), array
    return None


def per_channel(array: np.ndarray, channels: int, trailing: int, of_rank: int | None) -> np.ndarray | None:
    """`array` as a vector, if it varies only along the axis that has `trailing` axes after it."""
    if array.ndim > (of_rank or 1):
        return None
    along_channels = array.ndim > trailing and array.shape[-1 - trailing] == array.size == channels
    return np.broadcast_to(array.ravel(), (channels,)) if array.size == 1 or along_channels else None


def inherit(new: ir.Node, old: ir.Node) -> None:
    """`new` takes over the name and the notes of the node that it replaces."""
    new.name, old.name, new.doc_string = old.name, new.name, old.doc_string
    new.metadata_props.update(old.metadata_props)


class Editor:
    """Adds nodes and constants under names that nothing in the model has. The pipeline sorts them into place."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.graph = model.graph
        self._next_suffix: dict[str, int] = {}
        self._taken: set[str | None] = set()
        for graph in model.graphs():
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._taken.update((node.name, *(value.name for value in node.outputs)))

    def graphs(self) -> Iterator[ir.Graph]:
        """The main graph, then every body. What is added goes into the one that was yielded last."""
        for graph in tuple(self.model.graphs()):
            with self.inside(graph):
                yield graph

    def walk(self) -> Iterator[ir.Node]:
        """Every node of `graphs`."""
        for graph in self.graphs():
            yield from tuple(graph)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._next_suffix[wanted] = self._next_suffix.get(wanted, 0) + 1
            name = f"{wanted}_{self._next_suffix[wanted]}"
        self._taken.add(name)
        return name

    def constant(self, name: str, array: np.ndarray) -> ir.Value:
        tensor = WeightStore.of(self.model).keep(array, self.fresh(name))
        value = ir.val(tensor.name, tensor.dtype, ir.Shape(array.shape), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def integers(self, name: str, values: int | Sequence[int]) -> ir.Value:
        return self.constant(name, np.array(values, np.int64))

    def node(
        self,
        op: str,
        name: str,
        inputs: Sequence[ir.Value | None],
        outputs: int = 1,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Node:
        node = ir.node(op, inputs, attributes, domain=domain, num_outputs=outputs, name=self.fresh(name))
        for value in node.outputs:
            value.name = self.fresh(f"{name}_output")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        node.meta[_ADDED] = True
        self.graph.append(node)
        return node

    def op(self, op: str, name: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(op, name, inputs, **attributes).outputs[0]

    def succeed(self, old: ir.Node, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """A new node that takes over `old`'s name, so that the user's names and a runtime's profile still match."""
        node = self.node(op, f"{old.name}_replaced", inputs, **attributes)
        inherit(node, old)
        return node.outputs[0]

    def replace(self, old: ir.Value, new: ir.Value, keep: Sequence[ir.Node] = ()) -> None:
        """Make everything that reads `old`, except the nodes in `keep`, read `new`."""
        for reader, index in tuple(old.uses()):
            if reader not in keep:
                reader.replace_input_with(index, new)
        if old.is_graph_output():
            output = self.replace_output(old, new, f"{old.name}_replaced")
            output.type = old.type
            output.metadata_props.update(old.metadata_props)
        elif new.type is None:
            new.type, new.shape = old.type, old.shape

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """`replace`, and `new` goes by `old`'s name, which a stored plan may hold."""
        name = old.name
        self.replace(old, new)
        if old.name == name:
            old.name, new.name = new.name, name

    def replace_output(self, old: ir.Value, new: ir.Value, retired_name: str) -> ir.Value:
        """`new`, or a copy where it cannot be renamed, takes `old`'s name and its place among the graph's outputs."""
        with self.inside(old.graph):
            if new.producer() is None or new.is_graph_output() or new.graph is not self.graph:
                source, new = new, self.op("Identity", f"{old.name}_copy", new)
                new.type = source.type
            name, old.name = old.name, self.fresh(retired_name)
            new.name, new.shape, new.doc_string = name, old.shape, old.doc_string
            for index, output in enumerate(self.graph.outputs):
                if output is old:
                    self.graph.outputs[index] = new
        return new

    @contextmanager
    def inside(self, subgraph: ir.Graph | ir.Function | None) -> Iterator[None]:
        assert isinstance(subgraph, ir.Graph)  # and not a function, since those are inlined first
        outer, self.graph = self.graph, subgraph
        try:
            yield
        finally:
            self.graph = outer

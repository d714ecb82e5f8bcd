"""A layer in an ONNX graph. A subclass matches the nodes of one LayerType, and writes its weights."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import constant, is_op, operand, required, required_constant, scalar
from narrowcast.quantization.layer import INPUT, OUTPUT, WEIGHT, Layer
from narrowcast.quantization.layer_types.layer_type import LayerType
from narrowcast.quantization.weights import WeightTensor

if TYPE_CHECKING:
    from narrowcast.backends.onnx.writers.qdq import QdqWriter


class Surroundings(NamedTuple):
    """What is known of a graph when one of its nodes is matched."""

    attended: set[ir.Value]
    """The results of whole attentions."""
    by_result: dict[ir.Value, GraphLayer]
    """The layers so far that can quantize their result."""


@dataclass(frozen=True)
class GraphLayer:
    layer: Layer
    nodes: tuple[ir.Node, ...]
    """The layer's op, then whatever a kernel takes in with it: a bias, an activation, a max-pool."""
    shares_inputs: ClassVar[bool] = True
    """It quantizes its inputs as they are, so their producers need not do so too."""

    @classmethod
    def match(cls, node: ir.Node, around: Surroundings) -> GraphLayer | None:
        raise NotImplementedError

    @classmethod
    def of(cls, type: LayerType, nodes: Sequence[ir.Node], inputs: int, result: bool = False, **rest: Any) -> Self:
        """Its first `inputs` operands are activations. With `result`, that is a site too."""
        node = nodes[0]
        activations = {f"{INPUT}{index or ''}": str(required(node, index).name) for index in range(inputs)}
        if result:
            activations[OUTPUT] = str(nodes[-1].outputs[0].name)
        return cls(Layer(str(node.name), node.op_type, type, activations, bounds=_bounds(nodes), **rest), tuple(nodes))

    @property
    def node(self) -> ir.Node:
        return self.nodes[0]

    @property
    def graph(self) -> ir.Graph:
        assert isinstance(self.node.graph, ir.Graph)
        return self.node.graph

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def weight(self) -> np.ndarray:
        return required_constant(self.node, 1)

    @property
    def weight_tensor(self) -> WeightTensor:
        """Of a linear layer."""
        raise NotImplementedError

    @property
    def spatial_axes(self) -> int:
        """How many axes of its input follow the channels."""
        return 0

    @property
    def input_uses(self) -> list[tuple[ir.Node, int, str]]:
        """Each node that reads one of its activations, with the operand's index and role."""
        return [(self.node, index, role) for index, role in enumerate(self.layer.input_roles)]

    def write(self, writer: QdqWriter) -> ir.Value:
        """Returns the layer's result, before that is rounded."""
        self.write_inputs(writer)
        return self.write_weights(writer) if writer.plan.at(self.layer.name, WEIGHT).format.is_scaled else self.result

    def write_inputs(self, writer: QdqWriter) -> None:
        for index, role in enumerate(self.layer.input_roles):
            if writer.plan.at(self.layer.name, role).format.is_scaled:
                encoded = writer.encode(required(self.node, index), self.layer, role, self.spatial_axes)
                self.node.replace_input_with(index, encoded)

    def write_weights(self, writer: QdqWriter) -> ir.Value:
        """Returns the layer's result, which is a new value if ops were added after it."""
        raise NotImplementedError


def _bounds(nodes: Sequence[ir.Node]) -> tuple[float, float]:
    clip = next((node for node in nodes if is_op(node, "Clip")), None)
    low, high = (scalar(operand(clip, index)) if clip else None for index in (1, 2))
    return -math.inf if low is None else low, math.inf if high is None else high


def float_weight(value: ir.Value | None) -> np.ndarray | None:
    array = constant(value)
    usable = array is not None and array.dtype == np.float32 and array.size
    return array if usable and array is not None and np.isfinite(array.sum(dtype=np.float32)) else None


def traits_of(node: ir.Node, traits: Mapping[str, object]) -> tuple[str, ...]:
    return (node.op_type, *(trait for trait, fits in traits.items() if fits))

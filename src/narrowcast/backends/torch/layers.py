"""An exported PyTorch program as a plain graph of aten ops, and the layers in it that can be quantized."""

from __future__ import annotations

import math
import operator
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from narrowcast.errors import TrialError
from narrowcast.quantization.layer import INPUT, Layer
from narrowcast.quantization.layer_types.attention import QkMatMul
from narrowcast.quantization.layer_types.embedding import Embedding, is_large_table
from narrowcast.quantization.layer_types.layer_type import LayerType
from narrowcast.quantization.layer_types.linear import Conv, MatMul
from narrowcast.quantization.weights import WeightTensor

aten = torch.ops.aten
_CONVS = {
    aten.conv1d.default: "Conv1d",
    aten.conv1d.padding: "Conv1d",
    aten.conv2d.default: "Conv2d",
    aten.conv2d.padding: "Conv2d",
}


@dataclass(frozen=True)
class TorchLayer:
    layer: Layer
    node: str
    weight: Any = None
    bias: Any = None
    groups: int | None = None
    """A convolution's."""

    @property
    def weight_tensor(self) -> WeightTensor:
        return WeightTensor.of(self.weight.numpy().T if self.groups is None else self.weight.numpy(), self.groups)

    @property
    def spatial_axes(self) -> int:
        return int(self.weight.ndim) - 2


class Graph:
    """A copy that can be edited. It shares the tensors, none of which is ever written to."""

    def __init__(self, source: Any, constants: dict[str, Any]) -> None:
        self.fx, self.constants = fx.Graph(), dict(constants)
        copies: dict[Any, Any] = {}
        self.fx.output(self.fx.graph_copy(source, copies))
        self.nodes = {node.name: copy for node, copy in copies.items()}

    def op(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        return self.fx.call_function(target, args, kwargs)

    def constant(self, name: str, value: Any) -> Any:
        while name in self.constants:
            name += "_"
        tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value, order="C"))
        self.constants[name] = tensor.contiguous()
        return self.fx.get_attr(name)

    def value(self, node: Any) -> Any:
        """The tensor, if no input can change it, as with a weight that is a slice or has been normalized."""
        if not isinstance(node, fx.Node) or not _is_constant(node, depth=8):
            return None
        if node.op == "get_attr":
            return self.constants[node.target]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.value)
        return node.target(*args, **kwargs)

    def module(self) -> Any:
        self.fx.eliminate_dead_code()
        return fx.GraphModule(self.constants, self.fx)


def _is_constant(node: Any, depth: int) -> bool:
    if node.op != "call_function":
        return bool(node.op == "get_attr")
    sources = node.all_input_nodes
    return bool(depth and sources) and not node.is_impure() and all(_is_constant(x, depth - 1) for x in sources)


def arguments(node: Any) -> dict[str, Any]:
    """An aten op's, by name, with the defaults filled in."""
    formal = node.target._schema.arguments
    given = dict(zip((argument.name for argument in formal), node.args, strict=False)) | dict(node.kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in formal}


def prepare(program: Any) -> Graph:
    """With no op that writes in place, batch norms folded, and every product with a matrix of weights as `linear`."""
    functional = program.run_decompositions({})
    if changed := list(functional.graph_signature.buffers_to_mutate.values()):
        raise TrialError(f"The module changes its buffer {changed[0].removeprefix('model.')} when it is called.")
    module = functional.module(check_guards=False)
    held = {node.target: operator.attrgetter(node.target)(module) for node in module.graph.find_nodes(op="get_attr")}
    graph = Graph(module.graph, {name: x.detach() if isinstance(x, torch.Tensor) else x for name, x in held.items()})
    for node in list(graph.fx.nodes):
        with graph.fx.inserting_before(node):
            if node.target is aten._assert_tensor_metadata.default:  # it would insist on the CPU
                graph.fx.erase_node(node)
            elif node.target in (aten.matmul.default, aten.mm.default, aten.addmm.default):
                _as_linear(graph, node)
            elif node.target is aten._native_batch_norm_legit_no_training.default:
                _fold_batch_norm(graph, node)
    graph.fx.eliminate_dead_code()
    return graph


def _as_linear(graph: Graph, node: Any) -> None:
    *bias, data, matrix = node.args
    weight, shift = graph.value(matrix), graph.value(bias[0]) if bias else None
    if weight is None or weight.ndim != 2 or node.kwargs:
        return
    if bias and (shift is None or shift.shape != weight.shape[1:]):
        return
    node.target, node.args = aten.linear.default, (data, graph.constant(f"{node.name}_weight", weight.T), *bias)


def _fold_batch_norm(graph: Graph, node: Any) -> None:
    norm = arguments(node)
    conv, results = norm["input"], list(node.users)
    if conv.target not in _CONVS or len(conv.users) > 1 or any(result.args[1] != 0 for result in results):
        return
    own = arguments(conv)
    sources = [own["weight"], own["bias"], norm["running_mean"], norm["running_var"], norm["weight"], norm["bias"]]
    values = list(map(graph.value, sources))
    if any(source is not None and value is None for source, value in zip(sources, values, strict=True)):
        return
    if conv.meta["val"].ndim != values[0].ndim:  # without a batch axis, the norm's channels are another axis
        return
    weight, bias = torch.nn.utils.fuse_conv_bn_weights(*values[:4], norm["eps"], *values[4:])
    with graph.fx.inserting_before(conv):
        own["weight"] = graph.constant(f"{conv.name}_weight", weight.detach())
        own["bias"] = graph.constant(f"{conv.name}_bias", bias.detach())
    conv.args, conv.kwargs = tuple(own.values()), {}
    for result in results:
        result.replace_all_uses_with(conv)


def find_layers(graph: Graph) -> list[TorchLayer]:
    found, counts = [], Counter[str]()

    def add(node: Any, op: str, type: LayerType, tensor: Any, weight: Any = None, stride: int = 1, **rest: Any) -> None:
        stack = list(node.meta.get("nn_module_stack", {}).values())
        path = (stack[-1][0] if stack else "").removeprefix("model").lstrip(".")
        name = f"{path}.attention".lstrip(".") if type.in_attention else path or op.lower()
        counts[name] += 1
        name += f"#{counts[name]}" if counts[name] > 1 else ""
        activations = {} if tensor is None else {INPUT: tensor.name}
        layer = Layer(name, op, type, activations, 0 if weight is None else weight.numel(), stride)
        found.append(TorchLayer(layer, node.name, weight, **rest))

    for node in graph.fx.nodes:
        if node.target is aten.scaled_dot_product_attention.default and node.meta["val"].dtype == torch.float32:
            add(node, "Attention", QkMatMul(), node.args[0])
        if node.target not in (aten.linear.default, aten.embedding.default, *_CONVS):
            continue
        own = arguments(node)
        weight, bias = graph.value(own["weight"]), graph.value(own.get("bias"))
        if not _is_usable(weight) or (own.get("bias") is not None and (not _is_usable(bias) or bias.ndim != 1)):
            continue
        if node.target is aten.embedding.default:
            if is_large_table(weight.shape):
                add(node, "Embedding", Embedding(), None, weight)
        elif node.target in _CONVS:
            stride = math.prod(own["stride"] or ())
            add(node, _CONVS[node.target], Conv(), own["input"], weight, stride, bias=bias, groups=own["groups"])
        elif weight.ndim == 2 and not _is_constant(own["input"], depth=8):
            add(node, "Linear", MatMul(), own["input"], weight, bias=bias)
    return found


def _is_usable(weight: Any) -> bool:
    return weight is not None and weight.dtype == torch.float32 and weight.numel() and bool(weight.sum().isfinite())

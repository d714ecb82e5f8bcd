"""A graph as a row of blocks, between any two of which it can be cut without changing a kernel.

A block is an op with weights, and every light op that can run as soon as it has: the bias, the activation, the
rounding to integers. What a runtime folds into the op that reads it is copied to each stage that needs it, so that
quantized values cross a cut and not their floats.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

import onnx_ir as ir

from narrowcast.backends.onnx.editing import bodies, is_op, made_by
from narrowcast.tools.deploy.sizes import Sizes
from narrowcast.tools.verify.extract import reads

_MOST_BLOCKS = 96
_LINEAR_OPS = re.compile("MatMul|Gemm|Conv|Einsum|Attention|LSTM|GRU|RNN")
_DYNAMIC = "DynamicQuantizeLinear"


@dataclass(frozen=True)
class Span:
    """The blocks from `start` up to `stop`, as one stage. Sizes are bytes, for one micro-batch."""

    start: int
    stop: int
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    received: int
    sent: int
    weights: int
    working: int
    """Its inputs and outputs, and the most that is alive at once if each buffer is reused after its last read."""

    @property
    def memory(self) -> int:
        return self.weights + self.working


class Blocks:
    def __init__(self, model: ir.Model, sizes: Sizes, wanted: int, static: bool = False) -> None:
        """There are fewer than `wanted` only if the graph allows no more. With `static`, cuts get fixed shapes."""
        self._model, self._sizes, self._static = model, sizes, static
        self._sources: dict[ir.Value, list[ir.Value]] = {}
        """For a weight or a copied op's result: the tensors, not copied, that it is made from."""
        self._weights: dict[ir.Value, set[ir.Value]] = {}
        self._reads = self._sort_out_copies()
        groups = self._merge(self._group(self._is_heavy), wanted, self._in_attention())
        if len(groups) < wanted and not any("Quantize" in node.op_type for node in model.graph):
            groups = self._merge(self._group(lambda node: True), wanted, set())
        self._groups = groups
        made, last = self._lives(groups)
        self._made = made
        self._last = last | {value: len(groups) for value in model.graph.outputs}
        self._taken = [
            [v for v in dict.fromkeys(v for node in group for v in self._reads[node]) if made.get(v, -1) < index]
            for index, group in enumerate(groups)
        ]
        self._given = [
            [value for node in group for value in node.outputs if self._last.get(value, index) > index]
            for index, group in enumerate(groups)
        ]
        self._held = [set[ir.Value]().union(*map(self._weights_of, group)) for group in groups]
        self._peaks = self._find_peaks()
        self.span = cache(self._span)

    def __len__(self) -> int:
        return len(self._groups)

    def _sort_out_copies(self) -> dict[ir.Node, list[ir.Value]]:
        """What each op that is not copied reads, apart from weights."""
        for weight in self._model.graph.initializers.values():
            self._sources[weight], self._weights[weight] = [], {weight}
        found = {}
        for node in self._model.graph:
            sources = list(dict.fromkeys(s for value in reads(node) for s in self._sources.get(value, [value])))
            if self._is_copied(node, sources):
                for value in node.outputs:
                    self._sources[value], self._weights[value] = sources, self._weights_of(node)
            else:
                found[node] = sources
        return found

    def _is_copied(self, node: ir.Node, sources: Sequence[ir.Value]) -> bool:
        if any(value.is_graph_output() for value in node.outputs) or bodies(node):
            return False
        if node.op_type in ("DequantizeLinear", _DYNAMIC):
            return True
        if not sources:
            return not node.domain and not re.match("Random|Bernoulli|Multinomial|Dropout", node.op_type)
        computed = [value for value in reads(node) if self._sources.get(value) != []]
        return is_op(node, "Mul") and all(made_by(value, _DYNAMIC) for value in computed)  # the matmul's scale

    def _weights_of(self, node: ir.Node) -> set[ir.Value]:
        inner = (
            weight for body in bodies(node) for g in (body, *body.subgraphs()) for weight in g.initializers.values()
        )
        return set(inner).union(*(self._weights.get(value, ()) for value in reads(node)))

    def _is_heavy(self, node: ir.Node) -> bool:
        fixed = [value is not None and self._sources.get(value) == [] for value in node.inputs]
        if node.op_type.startswith("Gather"):
            return fixed[0]
        return bool(bodies(node) or (_LINEAR_OPS.search(node.op_type) and any(fixed)))

    def _group(self, is_heavy: Callable[[ir.Node], bool]) -> list[list[ir.Node]]:
        places: dict[ir.Node, int] = {}
        count = 0
        for node, sources in self._reads.items():
            if is_heavy(node):
                places[node], count = count, count + 1
            elif after := [places[maker] for value in sources if (maker := value.producer()) in places]:
                places[node] = max(after)
        # What is made from the inputs alone waits for its first reader.
        first: dict[ir.Value, int] = {}
        end = max(count, 1) - 1
        for node in reversed(self._reads):
            place = places.setdefault(node, min(first.get(value, end) for value in node.outputs))
            first |= {value: min(first.get(value, end), place) for value in self._reads[node]}
        groups: list[list[ir.Node]] = [[] for _ in range(end + 1)]
        for node in self._reads:
            groups[places[node]].append(node)
        return groups

    def _lives(self, groups: Sequence[Sequence[ir.Node]]) -> tuple[dict[ir.Value, int], dict[ir.Value, int]]:
        """The group that makes each tensor, and the last that reads it."""
        placed = [(index, node) for index, group in enumerate(groups) for node in group]
        made = {value: index for index, node in placed for value in node.outputs}
        return made, {value: index for index, node in placed for value in self._reads[node]}

    def _in_attention(self) -> set[ir.Value]:
        """The operands of a matmul without weights. A runtime may fuse them with the ops on both sides."""
        return {
            value
            for node, sources in self._reads.items()
            if re.search("MatMul|Einsum", node.op_type) and not self._is_heavy(node) and len(sources) > 1
            for value in sources
        }

    def _merge(self, groups: list[list[ir.Node]], wanted: int, inner: set[ir.Value]) -> list[list[ir.Node]]:
        """Joined wherever a cut is not allowed and, in a long graph, wherever a cut nearby carries less."""
        made, last = self._lives(groups)
        steps = [0] * (len(groups) + 1)
        barriers = steps.copy()
        for value in made.keys() & last.keys():
            barred = value in inner or not self._can_cross(value)
            for totals, amount in ((steps, self._bytes(value)), (barriers, barred)):
                totals[made[value] + 1] += amount
                totals[last[value] + 1] -= amount
        crossing, blocked = list(accumulate(steps)), list(accumulate(barriers))
        cuts = [index for index in range(1, len(groups)) if not blocked[index]]
        width = max(len(cuts) // max(_MOST_BLOCKS // 2, wanted), 1) if len(cuts) > _MOST_BLOCKS else 1
        cuts = [min(cuts[start : start + width], key=crossing.__getitem__) for start in range(0, len(cuts), width)]
        return [[node for group in groups[a:b] for node in group] for a, b in pairwise([0, *cuts, len(groups)])]

    def _can_cross(self, value: ir.Value) -> bool:
        return isinstance(value.type, ir.TensorType) and value.name in self._sizes

    def _bytes(self, value: ir.Value) -> int:
        if value.const_value is not None:
            return value.const_value.nbytes
        width = value.dtype.itemsize if value.dtype and value.dtype != ir.DataType.STRING else 4
        return math.ceil(math.prod(self._sizes.get(str(value.name), (0,))) * width)

    def _total(self, values: Iterable[ir.Value]) -> int:
        return sum(map(self._bytes, values))

    def _find_peaks(self) -> list[int]:
        last = {value: node for group in self._groups for node in group for value in self._reads[node]}
        alive, peaks = 0, []
        for group in self._groups:
            peaks.append(0)
            for node in group:
                alive += self._total(node.outputs)
                peaks[-1] = max(peaks[-1], alive)
                alive -= self._total(
                    v for v in (*self._reads[node], *node.outputs) if v.producer() and last.get(v, node) is node
                )
        return peaks

    def _span(self, start: int, stop: int) -> Span:
        taken = (value for values in self._taken[start:stop] for value in values)
        inputs = [value for value in dict.fromkeys(taken) if self._made.get(value, -1) < start]
        outputs = [value for values in self._given[start:stop] for value in values if self._last[value] >= stop]
        if stop == len(self):
            outputs += [value for value in dict.fromkeys(self._model.graph.outputs) if value.is_initializer()]
        received, sent = self._total(inputs), self._total(outputs)
        weights = self._total(set[ir.Value]().union(*self._held[start:stop]))
        return Span(
            start, stop, inputs, outputs, received, sent, weights, received + sent + max(self._peaks[start:stop])
        )

    def cut_out(self, span: Span) -> ir.Model:
        graph = ir.convenience.extract(self._model.graph, span.inputs, span.outputs)
        # A Squeeze without axes makes even the rank depend on the feed.
        ranked = not any(n.op_type == "Squeeze" and len(n.inputs) == 1 and not n.attributes for n in self._reads)
        for port, value in zip((*graph.inputs, *graph.outputs), (*span.inputs, *span.outputs), strict=True):
            seen = self._sizes.get(str(value.name))
            if seen is not None and ((value.shape is None and ranked) or self._static):
                port.shape = ir.Shape(seen if self._static else [None] * len(seen))
        model = ir.Model(graph, ir_version=self._model.ir_version, producer_name="narrowcast")
        model.metadata_props.update(self._model.metadata_props)
        return model

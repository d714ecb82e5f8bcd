"""The pass pipeline and its trace."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable
from copy import deepcopy

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from narrowcast.errors import TrialError, brief
from narrowcast.quantization.passes import Pass, PassRecord

Tracer = Callable[[PassRecord, ir.Model], None]


def run_passes(model: ir.Model, passes: Iterable[Pass], tracer: Tracer | None = None) -> None:
    # The libraries' passes merge the shapes of the values that they join, which can fix or rename a free dimension.
    signature = _signature(model)
    for step in passes:
        before, started = _census(model) if tracer else Counter(), time.perf_counter()
        try:
            step.run(model)
            tidy(model)
        except (OSError, MemoryError):
            raise  # the machine's failure, not this candidate's
        except Exception as error:
            raise TrialError(f"pass {step.name} failed: {brief(error).rstrip('.')}.") from error
        if step.changes_signature:
            signature = _signature(model)
        for value in (*model.graph.inputs, *model.graph.outputs):
            value.shape = deepcopy(signature.get(value.name, value.shape))
        if tracer:
            seconds, after = time.perf_counter() - started, _census(model)
            changes = {op: after[op] - before[op] for op in sorted(before | after) if after[op] != before[op]}
            tracer(PassRecord(step.name, seconds, after.total(), changes), model)


def _signature(model: ir.Model) -> dict[str | None, ir.Shape | None]:
    return {value.name: deepcopy(value.shape) for value in (*model.graph.inputs, *model.graph.outputs)}


def tidy(model: ir.Model) -> None:
    bodies = list(model.graph.subgraphs()) if _has_bodies(model.graph) else []
    if bodies or not _is_sorted(model.graph):
        model.graph.sort()
    RemoveUnusedNodesPass()(model)
    for body in bodies:  # the library leaves their unused weights behind
        for name, value in tuple(body.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del body.initializers[name]


def _has_bodies(graph: ir.Graph) -> bool:
    kinds = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
    return any(attribute.type in kinds for node in graph for attribute in node.attributes.values())


def _is_sorted(graph: ir.Graph) -> bool:
    """Most passes change nothing in a given model, and this is far cheaper than sorting."""
    earlier: set[ir.Node | None] = {None}
    for node in graph:
        if not earlier.issuperset(value.producer() for value in node.inputs if value is not None):
            return False
        earlier.add(node)
    return True


def _census(model: ir.Model) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.all_nodes())

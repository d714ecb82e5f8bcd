"""A user's pins, carried over to the prepared graph and checked against what its layers can take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.names import Heirs
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer
from narrowcast.errors import InputError
from narrowcast.formats.format import UINT8, WIDE_INPUTS
from narrowcast.quantization.layer import Layer
from narrowcast.quantization.pins import Claim, Claims, SourceOp, match_pins, resolve_claims
from narrowcast.quantization.rules import Rule


def find_claims(
    pins: Sequence[Rule], ops: Sequence[SourceOp], prepared: ir.Model, layers: Sequence[GraphLayer]
) -> Claims:
    by_name, heirs = {op.name: op for op in ops}, Heirs(ops, prepared)
    by_node = {node: found for found in layers for node in found.nodes}
    carried: dict[ir.Node, list[Claim]] = defaultdict(list)
    first: dict[Rule, tuple[Claim, SourceOp]] = {}
    for name, claims in match_pins(pins, ops).items():
        nodes = heirs.of(op := by_name[name])
        for claim in claims:
            first.setdefault(claim.rule, (claim, op))
            for node in nodes:
                found = by_node.get(node)
                if not claim.format.is_scaled or (found and found.node is node and _takes(found.layer, claim)):
                    carried[node].append(claim)
    held = {claim.rule for claims in carried.values() for claim in claims}
    for pin, (claim, op) in first.items():
        if pin.format.is_scaled and pin not in held:
            raise InputError(
                f"{pin} cannot be applied: {claim.name!r} meets the {op.op} {op.name!r}, which cannot take it as "
                f"{pin.format}. A float such as f16 or f32 would work. int8 is for the layers that "
                "`narrowcast inspect` lists: their weights can be int8, int8/channel, fp8 or in groups, and their "
                "inputs int8, uint8, int16 or fp8."
            )
    result = {
        str(node.name): resolve_claims(f"the {node.op_type} {node.name!r}", claims) for node, claims in carried.items()
    }
    for found in layers:
        # An integer kernel takes in the bias and the activation after it, so a float pin on those holds the layer.
        followers = [claim for node in found.nodes[1:] for claim in carried.get(node, ())]
        own = result.get(found.layer.name, [])
        if followers and (not own or own[-1].format.is_scaled):
            result[found.layer.name] = resolve_claims(f"the layer {found.layer.name!r}", [*own, *followers])
    return result


def _takes(layer: Layer, claim: Claim) -> bool:
    if not layer.weights and not claim.exact:
        return False
    if claim.part == "weight":
        return bool(layer.weights) and claim.format not in (UINT8, *WIDE_INPUTS)
    if claim.part == "input":
        return bool(layer.input_roles) and (claim.format.granularity == "tensor" or claim.format.dynamic)
    return claim.part == "op"

"""The Quantizer of a model that generates. Each graph's part of a stored plan is checked against its own target."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from narrowcast.errors import InputError, require_one_of
from narrowcast.models.generation.graph_set import GraphSet
from narrowcast.quantization.capabilities import Capabilities
from narrowcast.quantization.generation import (
    CACHES,
    LAST_LOGITS,
    ROTATIONS,
    SHORT_WINDOWS,
    SHORTLISTS,
    join_plans,
    rotation_of,
    split_plan,
)
from narrowcast.quantization.layer import INPUT
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.quantizer import Quantizer
from narrowcast.quantization.statistics import Statistics
from narrowcast.runtimes.generation.manifest import DECODER, ENCODER
from narrowcast.runtimes.registry import cpu_targets


class GenerationQuantizer(Quantizer):
    network: GraphSet

    def validate(self, plan: Plan, statistics: Statistics, target: Capabilities) -> Plan:
        network, self.statistics = self.network, statistics
        if plan.unpadding or plan.is_fitted:
            raise InputError("A model that generates cannot be unpadded, pruned or merged. Undo your edit.")
        if plan.form == "original" and not plan.encoder:
            return self._validate_graph(DECODER, plan, target, ())
        if bool(plan.encoder) == network.is_causal or plan.form == "original":
            raise InputError("Its encoder does not fit the model, or the form original. Undo your edit.")
        decoder, encoder = split_plan(plan, network.layer_names(ENCODER))
        cache, own = network.abilities.cache, [LAST_LOGITS, *ROTATIONS.values(), *SHORTLISTS.values()]
        own += [CACHES[bits] for bits in target.cache_bits] if cache and {*cache} <= statistics.keys() else []
        rewrites = [*decoder.rewrites, *(encoder.rewrites if encoder else ())]
        for family in (ROTATIONS, SHORTLISTS, CACHES, SHORT_WINDOWS):
            if len(named := [name for name in rewrites if name in family.values()]) > 1:
                raise InputError(f"It has both {named[0]} and {named[1]}. Keep one.")
        decoder = self._validate_graph(DECODER, decoder, target, own)
        inputs = {layer.name: decoder.at(layer.name, INPUT).format for layer in network.layers() if layer.type.rowwise}
        static = next((name for name, format in inputs.items() if format.is_scaled and not format.dynamic), None)
        if static and (rotation := rotation_of(decoder)):
            raise InputError(f"With {rotation}, the input of {static!r} has no known range. Make it uint8/dynamic.")
        if encoder is None or plan.encoder is None:
            return decoder
        targets = {found.name: found.capabilities for found in cpu_targets("onnx")}
        require_one_of("target for the encoder", plan.encoder.target, targets)
        own = [*SHORT_WINDOWS.values()] if network.abilities.has_window else []
        encoder = self._validate_graph(ENCODER, encoder, targets[plan.encoder.target], own)
        return join_plans(decoder, encoder, plan.encoder.target)

    def _validate_graph(self, name: str, plan: Plan, target: Capabilities, own: Collection[str]) -> Plan:
        """`own` are the rewrites that it may have besides its target's."""
        quantizer = Quantizer(self.network.graphs[name], self.rules)
        usual = replace(plan, rewrites=tuple(rewrite for rewrite in plan.rewrites if rewrite not in own))
        checked = quantizer.validate(usual, self.statistics, target)
        self.warnings += quantizer.warnings
        return replace(checked, rewrites=plan.rewrites)

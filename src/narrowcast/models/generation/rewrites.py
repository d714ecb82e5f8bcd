"""The rewrites that a plan can name for a model that generates, whatever its targets' own are."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import partial

import onnx_ir as ir

from narrowcast.backends.onnx.layers.graph_layer import GraphLayer
from narrowcast.backends.onnx.layers.registry import find_layers
from narrowcast.backends.onnx.passes.cache import quantize_cache
from narrowcast.backends.onnx.passes.last_logits import keep_last_logits
from narrowcast.backends.onnx.passes.rotation import choose_rotations, find_divisors, rotate_inputs
from narrowcast.backends.onnx.passes.shortlist import add_shortlist
from narrowcast.quantization.generation import CACHES, LAST_LOGITS, ROTATIONS, SHORTLISTS
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.statistics import Statistics


def find_heads(layers: Iterable[GraphLayer], vocabulary: int | str) -> list[GraphLayer]:
    """The last MatMul of a graph or of a branch, if it scores the vocabulary."""
    last = {found.graph: found for found in layers if found.layer.type.takes_groups and found.layer.type.rowwise}
    return [found for found in last.values() if found.weight.shape[1] == vocabulary]


def rotation_passes(layers: Sequence[GraphLayer], heads: Collection[str], statistics: Statistics) -> list[Pass]:
    """`layers` are the prepared graph's, so that a layer gets the same weights whatever other passes run."""

    def rotate(model: ir.Model, everywhere: bool) -> None:
        # A head is rotated once in a call, and gains most.
        always = {found.layer.name for found in layers} if everywhere else heads
        divisors = find_divisors(layers, statistics)
        rotate_inputs(model, divisors, choose_rotations(layers, statistics, divisors, always))

    return [Pass(name, partial(rotate, everywhere=everywhere), optional=True) for everywhere, name in ROTATIONS.items()]


def decoder_passes(layers: Sequence[GraphLayer], heads: Collection[str], statistics: Statistics) -> list[Pass]:
    """They come before the target's."""

    def shortlist(model: ir.Model, count: int) -> None:
        for head in (found for found in find_layers(model.graph) if found.layer.name in heads):
            add_shortlist(model, head, min(count, head.weight.shape[1]), statistics)

    changing = partial(Pass, optional=True, changes_signature=True)
    return [
        changing(LAST_LOGITS, keep_last_logits),
        *rotation_passes(layers, heads, statistics),
        *(Pass(name, partial(shortlist, count=count), optional=True) for count, name in SHORTLISTS.items()),
        *(changing(name, partial(quantize_cache, bits=bits, statistics=statistics)) for bits, name in CACHES.items()),
    ]

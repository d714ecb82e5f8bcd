"""Layers and their sites: how a Network shows itself to the search."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from narrowcast.quantization.layer_types.layer_type import LayerType


INPUT, WEIGHT, OUTPUT = "input", "weight", "output"
COMPUTE, STORAGE, BOUNDARY = "compute", "storage", "boundary"
"""Roles for narrow floats: the type in which any op computes, that of the weights of one which computes in f32, and
that of an input or output of the model, whose name stands in the place of a layer's."""

# Layers that some runtimes have no int8 kernel for, in the words that give the reason.
LSTM, GRU, TRANSPOSED_CONV = "LSTM", "GRU", "ConvTranspose"
GROUPED_TRANSPOSED_CONV = "ConvTranspose with groups"
LATE_RESET_GRU = "GRU with linear_before_reset"
FIXED_RECURRENCE = "a recurrent layer of fixed shape"
UNUSUAL_RECURRENCE = "a recurrent layer with a clip, peepholes, sequence lengths or activations of its own"
VECTOR_MATMUL = "a MatMul whose input has one axis"
UNROUNDED_CONV = "a convolution of this shape with a float result"
UNBOUNDED = (-math.inf, math.inf)


class Site(NamedTuple):
    """An operand or the result of a layer. The role is `input` (then `input1`, ...), `weight` or `output`."""

    layer: str
    role: str


@dataclass(frozen=True)
class Layer:
    name: str
    """The node's name in the user's model."""
    op: str
    type: LayerType
    activations: Mapping[str, str]
    """The tensor at each role except `weight`."""
    weights: int = 0
    stride: int = 1
    """Input positions for each output position."""
    scales_fold: bool = False
    """A scale on each input channel would fold into the norm or the weights before it, and so cost nothing."""
    traits: tuple[str, ...] = ()
    """Which of the descriptions above fit it."""
    bounds: tuple[float, float] = UNBOUNDED
    """Of its result, where a Clip follows it."""
    floor: float = -math.inf
    """A gate's result is zero for every input below this."""
    scaled_tensors: tuple[str, ...] = ()
    """Those that a scale on a gate's input passes through. Convolutions read the last, and undo it."""
    is_tied: bool = False
    """It is a table whose transpose a MatMul reads, as a language model's head does."""
    twin: str | None = None
    """An earlier layer with the same weights, in another branch or body."""
    gives_floats: bool = False
    """It convolves along one axis, or follows such a layer, and no layer with weights reads its result as it is."""
    sets_length: bool = False
    """Its result goes into durations, which are rounded and added up to give the length of an output."""

    @property
    def input_roles(self) -> list[str]:
        return [role for role in self.activations if role != OUTPUT]

    @property
    def sites(self) -> list[Site]:
        return [Site(self.name, role) for role in (*self.activations, *([WEIGHT] if self.weights else []))]

"""Which files a target takes. This needs neither the target's runtime nor its device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal

from narrowcast.formats.format import INT7_WEIGHTS, INT8_WEIGHTS, Format
from narrowcast.quantization.layer import Layer
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.plan import BF16_KERNELS, INT8_PAIRS, VNNI, Plan
from narrowcast.quantization.recipe import Recipe

Options = Mapping[str, str]
ShapeRule = Literal["free", "batch of 1", "static"]
NO_OPTIONS: Options = {}
ALL_FEATURES = frozenset({VNNI, INT8_PAIRS, BF16_KERNELS})


class Capabilities(ABC):
    name: str
    reads: Literal["onnx", "torch"] = "onnx"
    """The backend whose files it takes."""
    shapes: ShapeRule = "free"
    on_cpu = True
    """Its kernels are the CPU's, so a file may rely on that CPU's features."""
    stand_in: str | None = None
    """For a device: the CPU target that scores its files in a cross build."""
    assumed_features = ALL_FEATURES
    """What a cross build takes the device to have."""
    sets_floats_itself = False
    """One option sets the precision of every float op, and the types in a file only say how it is stored."""
    takes_row_scales = False
    """A device that takes static int8 alone would run the ops for them elsewhere, or not at all."""
    cache_bits: tuple[int, ...] = ()
    """The widths to which its fused attention can quantize a KV cache."""
    exact_integers: int | None = None
    """The largest integer that it computes exactly, if that is less than the type holds."""
    integer_options = NO_OPTIONS
    """The options that a file with int8 in it needs, besides those for its floats."""

    @property
    def float_options(self) -> Options:
        """The options that run a float model at full precision."""
        return {}

    @abstractmethod
    def recipes(self, features: frozenset[str]) -> list[Recipe]:
        """What may be fastest on a CPU with these features, the likeliest first."""

    def passes(self) -> Sequence[Pass]:
        """From the prepared graph to its file. A subclass imports them here, as a worker has no need of them."""
        return ()

    @property
    def weight_format(self) -> Format:
        """Without VNNI, pairs of products are added in int16, which seven-bit weights cannot overflow.

        A file for a CPU may be copied to any other, so it does not matter what this one has.
        """
        return INT7_WEIGHTS if self.on_cpu else INT8_WEIGHTS

    @property
    def takes_pairs(self) -> bool:
        """A probe can show which products its MatMul kernels add in pairs."""
        return self.on_cpu and self.reads == "onnx" and self.stand_in is None

    def options_for(self, whole: Format) -> Options:
        """For a file whose float ops are all in `whole`."""
        return self.float_options

    def file_options(self, floats: Format, has_integers: bool) -> Options:
        return {**self.options_for(floats), **(self.integer_options if has_integers else {})}

    def options_on_stand_in(self, options: Options) -> Options:
        return options

    def forced_float(self, options: Options) -> str | None:
        """The narrow float in which these options let any op compute, whatever its type in the file."""
        return None

    def float_refusal(self, op: str, opset: int, format: Format) -> str | None:
        """Why a file with this op in a narrow float would not load, or would be wrong."""
        return None

    def scaled_refusal(self, format: Format) -> str | None:
        """Why the runtime would not compute what a file with quantized values in this format says."""
        return None

    def layer_refusal(self, layer: Layer, plan: Plan) -> str | None:
        """Why it would not run this integer layer as the plan has it."""
        return None

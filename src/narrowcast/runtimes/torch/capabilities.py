"""The programs that PyTorch takes, on the CPU or a GPU."""

from __future__ import annotations

from dataclasses import replace

from narrowcast.formats import format as formats
from narrowcast.quantization.capabilities import Capabilities, Options
from narrowcast.quantization.plan import BF16_KERNELS
from narrowcast.quantization.recipe import Recipe

COMPILER = "compiler"
EAGER, INDUCTOR = {COMPILER: "none"}, {COMPILER: "inductor"}


class Torch(Capabilities):
    reads = "torch"

    def __init__(self, device: str, activations: formats.Format = formats.UINT8) -> None:
        self.device, self.name, self._activations = device, f"torch-{device}", activations
        self.on_cpu, self.stand_in = (True, None) if device == "cpu" else (False, "torch-cpu")

    @property
    def float_options(self) -> Options:
        return EAGER

    def options_on_stand_in(self, options: Options) -> Options:
        return EAGER  # nothing is timed there, so compiling would gain nothing

    def scaled_refusal(self, format: formats.Format) -> str | None:
        unwritten = format.is_scaled and (format.in_groups or not format.is_byte_integer)
        return f"{self.name} takes int8 and bf16, and not {format}" if unwritten else None

    def recipes(self, features: frozenset[str]) -> list[Recipe]:
        """Each costs a compilation, so there are few."""
        options = tuple(INDUCTOR.items())
        int8 = Recipe("qdq", "qdq", self._activations, options=options, floats_by_layer=True)
        bf16 = Recipe("bf16", "float", floats=formats.BF16, options=options, floats_by_layer=True)
        return [
            int8,
            *([replace(int8, floats=formats.BF16), bf16] if BF16_KERNELS in features else []),
            replace(int8, family="dynamic", activations=formats.DYNAMIC_UINT8, occasion="request"),
            Recipe("f32", "float", options=options),
        ]

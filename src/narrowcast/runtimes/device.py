"""The capabilities that a row of the device table describes, and what its runtime needs to know of it."""

from __future__ import annotations

import importlib.util
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property

from narrowcast.formats.format import F16, F32, INT8, Format
from narrowcast.quantization.capabilities import Capabilities, Options
from narrowcast.quantization.layer import GROUPED_TRANSPOSED_CONV, VECTOR_MATMUL, WEIGHT, Layer
from narrowcast.quantization.plan import VNNI, Plan
from narrowcast.quantization.recipe import Recipe
from narrowcast.runtimes.devices import Device
from narrowcast.runtimes.runtime import Runtime


class DeviceRuntime(Runtime):
    """It goes before a library's own Runtime among a class's bases."""

    capabilities: DeviceCapabilities
    names_kernels = False  # a device's compiler fuses whole subgraphs, under names of its own

    def absence(self) -> str | None:
        return self._absence

    @cached_property
    def _absence(self) -> str | None:
        problem = self._problem() if importlib.util.find_spec(self.module) else f"{self.module} is not installed"
        return problem and f"{problem} ({self.capabilities.device.setup})"

    @abstractmethod
    def _problem(self) -> str | None:
        """Why the installed runtime cannot reach the device."""

    @cached_property
    def features(self) -> frozenset[str]:
        from narrowcast.runtimes.registry import TARGETS

        # Only x86 kernels saturate. oneDNN would run the probe's Q/DQ in float, so the CPU provider answers for it.
        on_cpu = self.capabilities.on_cpu
        return TARGETS["ort-cpu"].runtime.features & {VNNI} if on_cpu else self.capabilities.assumed_features

    def options_without(self, feature: str, options: Options) -> Options | None:
        return None

    def cache_refusal(self, options: Options) -> str | None:
        # An engine is for one model of device and one driver, and the key knows neither.
        return Runtime.cache_refusal(self, options)

    def float_note(self, format: Format) -> str:
        return ""


class DeviceCapabilities(Capabilities):
    stand_in = "ort-cpu"

    def __init__(self, device: Device) -> None:
        self.device, self.name, self.shapes, self.on_cpu = device, device.name, device.shapes, device.is_cpu
        self.integer_options = device.integer_options
        self.assumed_features = frozenset() if device.is_cpu else frozenset({VNNI})

    @property
    def float_options(self) -> Options:
        return self.device.options

    def file_options(self, floats: Format, has_integers: bool) -> Options:
        mixed = self.device.mixed_options if has_integers and floats == F16 else {}
        return {**super().file_options(floats, has_integers), **mixed}

    def options_on_stand_in(self, options: Options) -> Options:
        # Q/DQ is computed as it is written, so that no rewrite or kernel of the CPU's own shows in the loss.
        return {"session.disable_quant_qdq": "1"}

    def float_refusal(self, op: str, opset: int, format: Format) -> str | None:
        usable = format == F32 or (format == F16 and self.device.f16 != "no")
        return None if usable else f"{self.name} does not take {format}"

    def scaled_refusal(self, format: Format) -> str | None:
        inputs = [way.activations for way in self.device.integers]
        weights = INT8 if self.device.one_weight_scale else replace(INT8, granularity="channel")
        if not format.is_scaled or format in inputs or replace(format, used_bits=None) in (INT8, weights):
            return None
        return f"{self.name} takes {inputs[0]} inputs and {weights} weights, and not {format}"

    def layer_refusal(self, layer: Layer, plan: Plan) -> str | None:
        ways = [way for way in self.device.integers if way.form == plan.form and layer.op in way.ops]
        if not ways or layer.type.in_attention:
            return f"{self.name} does not take that {layer.op} in int8, in the form {plan.form}"
        for site in layer.sites:
            format = plan.at(*site).format
            if site.role != WEIGHT and format.is_scaled and format not in (way.activations for way in ways):
                return f"{self.name} takes its {site.role} in {ways[0].activations}, and not {format}"
        return None

    def recipes(self, features: frozenset[str]) -> list[Recipe]:
        device = self.device
        integers = [
            Recipe(
                "dynamic" if way.activations.dynamic else way.form,
                way.form,
                way.activations,
                # Without an integer op that takes the rounding in, it would only lose bits.
                rounds_last_conv=way.form == "qoperator",
                no_kernel=(GROUPED_TRANSPOSED_CONV, VECTOR_MATMUL),
                expands_weights=False,
                occasion=way.occasion,
                one_weight_scale=device.one_weight_scale,
                ops=way.ops,
            )
            for way in device.integers
        ]
        mixed = [replace(recipe, floats=F16) for recipe in integers if recipe.occasion == "always"]
        in_f16 = [*mixed, Recipe("f16", "float", floats=F16)] if device.f16 != "no" else []
        in_f32 = [*integers, Recipe("f32", "float")] if device.f16 != "always" else []
        return [
            replace(
                recipe,
                options=tuple(self.file_options(recipe.floats, bool(recipe.activations)).items()),
                floats_by_layer=recipe.floats == F16 and device.f16 == "in the file",
            )
            for recipe in sorted([*in_f16, *in_f32], key=lambda recipe: recipe.activations is None)
        ]

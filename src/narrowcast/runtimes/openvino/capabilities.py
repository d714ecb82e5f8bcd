"""The files that OpenVINO takes, on the CPU, a GPU or an NPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from narrowcast.formats import format as formats
from narrowcast.quantization import layer
from narrowcast.quantization.capabilities import Capabilities, Options
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.plan import BF16_KERNELS, VNNI
from narrowcast.quantization.recipe import Recipe
from narrowcast.runtimes.device import DeviceCapabilities
from narrowcast.runtimes.devices import PRECISION
from narrowcast.runtimes.openvino.checks import EXACT_INTEGERS

# Always stated: with VNNI, the kernel for weights in groups would by itself round its input to int8, in groups of 32.
_INPUT_GROUPS = "DYNAMIC_QUANTIZATION_GROUP_SIZE"

_NO_KERNEL = (
    layer.GROUPED_TRANSPOSED_CONV,
    layer.LATE_RESET_GRU,
    layer.FIXED_RECURRENCE,
    layer.UNUSUAL_RECURRENCE,
    layer.VECTOR_MATMUL,
)


def _in_floats(recipe: Recipe, floats: formats.Format) -> Recipe:
    return replace(recipe, floats=floats, options=((PRECISION, floats.element),))


class _OpenVino(Capabilities):
    sets_floats_itself = True
    exact_integers = EXACT_INTEGERS

    def forced_float(self, options: Options) -> str | None:
        return None if options.get(PRECISION, "f32") == "f32" else options[PRECISION]

    def passes(self) -> Sequence[Pass]:
        from narrowcast.runtimes.openvino.passes import PASSES

        return PASSES


class OpenVinoCpu(_OpenVino):
    name = "openvino-cpu"
    takes_row_scales = True

    @property
    def float_options(self) -> Options:
        return {PRECISION: "f32"}

    def options_for(self, whole: formats.Format) -> Options:
        return {PRECISION: "bf16"} if whole == formats.BF16 else self.float_options

    def float_refusal(self, op: str, opset: int, format: formats.Format) -> str | None:
        lacks = f"{self.name} lacks the 64-bit integers that stochastic rounding needs"
        return lacks if format.rounding == "stochastic" else None

    def scaled_refusal(self, format: formats.Format) -> str | None:
        dropped = format.is_integer and format.bits == 16
        return f"{self.name} takes 16-bit rounding out of a model, and computes in float" if dropped else None

    def recipes(self, features: frozenset[str]) -> list[Recipe]:
        # The runtime fuses a scale, a shift and the rounding after them by itself, and takes float results from a
        # convolution, so it needs fewer rewrites and fewer integer sites than ONNX Runtime.
        int8 = Recipe("qdq", "qdq", formats.UINT8, rounds_last_conv=False, no_kernel=_NO_KERNEL, expands_weights=False)
        sliced = replace(int8, rewrites=("slice_queries", "share_join_scales"), gates="fused")
        late_keys = (*sliced.rewrites, "transpose_keys_late")
        attention = replace(sliced, attention=True, rewrites=late_keys, attention_note="attention")
        merged = replace(attention, rewrites=(*late_keys, "merge_projections"), attention_note="attention, joint QKV")
        floats = formats.BF16 if BF16_KERNELS in features else formats.F32
        stated = ((PRECISION, "f32"), (_INPUT_GROUPS, "32" if VNNI in features else "0"))
        return [
            _in_floats(sliced, floats),
            _in_floats(attention, floats),
            _in_floats(attention, formats.F32),
            _in_floats(merged, formats.F32),
            _in_floats(Recipe(floats.element, "float"), floats),
            _in_floats(Recipe("f32", "float"), formats.F32),
            *replace(int8, options=stated).in_other_formats(lambda format: not self.scaled_refusal(format)),
        ]


class OpenVinoDevice(DeviceCapabilities, _OpenVino):
    def options_for(self, whole: formats.Format) -> Options:
        return {PRECISION: "f16"} if whole == formats.F16 else self.float_options

"""The files that ONNX Runtime takes, on the CPU and with other providers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from narrowcast.formats.format import BF16, DYNAMIC_UINT8, UINT8, Format
from narrowcast.quantization.capabilities import Capabilities, Options
from narrowcast.quantization.layer import GRU, LSTM, TRANSPOSED_CONV, UNROUNDED_CONV
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.recipe import SCALES_APART, Recipe
from narrowcast.runtimes.device import DeviceCapabilities
from narrowcast.runtimes.ort.providers import OrtProvider
from narrowcast.runtimes.ort.runtime import OrtRuntime


class OrtCpu(Capabilities):
    name = "ort-cpu"
    takes_row_scales = True
    cache_bits = (8, 4)

    @cached_property
    def _bf16_kernels(self) -> dict[str, list[tuple[int, int]]]:
        """The ranges of opsets in which each op has one."""
        from onnxruntime.capi._pybind_state import get_all_opkernel_def

        found = defaultdict(list)
        for kernel in get_all_opkernel_def():
            takes_bf16 = any("tensor(bfloat16)" in types for types in kernel.type_constraints.values())
            if takes_bf16 and kernel.provider in OrtRuntime.providers and not kernel.domain:
                found[kernel.op_name].append(kernel.version_range)
        return dict(found)

    def float_refusal(self, op: str, opset: int, format: Format) -> str | None:
        # Where an f16 kernel is missing, the runtime adds casts by itself.
        if format != BF16 or any(first <= opset <= last for first, last in self._bf16_kernels.get(op, ())):
            return None
        return f"{self.name} has no bf16 kernel for it"

    def recipes(self, features: frozenset[str]) -> list[Recipe]:
        # The runtime's SkipLayerNormalization is slower on a CPU than the Add and the norm that it replaces.
        options = (("optimization.disable_specified_optimizers", "SkipLayerNormFusion"),)
        folds = ("repeat_norms", "scale_values_early", "quantize_nbits_inputs")
        apart = (*folds, "slice_queries", "fuse_attention", "standardize_attention", "share_join_scales")
        fused = (*apart, "fuse_integer_attention")
        static = Recipe("qoperator", "qoperator", UINT8, rewrites=fused, options=options)
        static = replace(
            static,
            recurrent=DYNAMIC_UINT8,
            no_kernel=(GRU, TRANSPOSED_CONV, UNROUNDED_CONV),
            gates="integer",
            convs_as_matmuls=True,  # qdq rounds every result, which is faster where it will do
        )
        dynamic = replace(static, family="dynamic", activations=DYNAMIC_UINT8)
        qdq = Recipe("qdq", "qdq", UINT8, rewrites=(*folds, "merge_projections"), options=options)
        return [
            static,
            replace(static, rewrites=apart, attention_note="Q, K, V apart"),
            replace(static, lean=True, rewrites=(*fused, "approximate_gelu"), note="lean"),
            dynamic,
            replace(qdq, no_kernel=(LSTM, GRU, TRANSPOSED_CONV)),
            replace(dynamic, rewrites=(*fused, SCALES_APART), occasion="few rows", note="scales apart"),
            Recipe("f32", "float", rewrites=("fuse_attention",), options=options),
            *replace(qdq, rewrites=(*qdq.rewrites, "fuse_attention")).in_other_formats(lambda format: True),
        ]

    def passes(self) -> Sequence[Pass]:
        from narrowcast.runtimes.ort.passes import CPU_PASSES

        return CPU_PASSES


class OrtDevice(DeviceCapabilities):
    @cached_property
    def float_options(self) -> Options:
        preferred = {**self.device.options, **self.device.preferred_options}
        starts = self.device.preferred_options and not OrtProvider(self).start_problem(preferred)
        return preferred if starts else self.device.options

    def forced_float(self, options: Options) -> str | None:
        return "f16" if self.device.mixed_options.keys() & options.keys() else None

    def passes(self) -> Sequence[Pass]:
        from narrowcast.runtimes.ort.passes import device_passes

        return device_passes(self.device)

"""A layer's float weights and bias, turned into integer codes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from narrowcast.backends.onnx.weights import Weight
from narrowcast.formats.gptq import ErrorFeedback
from narrowcast.formats.integer import QParams, cast_to_format, round_to_format
from narrowcast.quantization.encoding import Encoding
from narrowcast.quantization.plan import CORRECT_BIAS, GPTQ, Choice
from narrowcast.quantization.statistics import TensorStatistics

# Half of int32, which leaves the other half for the sum of products.
_LARGEST_BIAS = 2**30
# Columns are rounded a slab at a time, so a vocabulary-wide layer needs no float copies of its own size.
_SLAB_ELEMENTS = 2**22


@dataclass(frozen=True)
class WeightTensor:
    """MatMul and Conv weights seen alike, as [input channels of one group, taps, output channels]."""

    values: np.ndarray
    groups: int = 1

    @classmethod
    def of(cls, weight: np.ndarray, groups: int | None) -> WeightTensor:
        """`groups` is a Conv's attribute, and None for a MatMul."""
        if groups is None:
            return cls(weight[:, None, :])
        return cls(weight.reshape(*weight.shape[:2], -1).transpose(1, 2, 0), groups)

    def spread(self, per_input: np.ndarray) -> np.ndarray:
        """A value for each input channel, shaped to multiply `values`."""
        by_group = per_input.reshape(self.groups, -1).T[:, None, :]
        return by_group if self.groups == 1 else np.repeat(by_group, self.values.shape[2] // self.groups, axis=2)

    def by_input(self) -> np.ndarray:
        """[all input channels, the weights that read each]."""
        channels, kernel_size, _ = self.values.shape
        return (
            self.values.reshape(channels, kernel_size, self.groups, -1)
            .transpose(2, 0, 1, 3)
            .reshape(self.groups * channels, -1)
        )

    def absmax(self) -> np.ndarray:
        """For each input channel, its largest weight as a share of the largest in that weight's output channel."""
        parts = []
        for slab in self.slabs():
            sizes = np.abs(self.values[:, :, slab])
            sizes /= np.maximum(sizes.max(axis=(0, 1)), np.finfo(np.float32).tiny)
            parts.append(replace(self, values=sizes).by_input().max(axis=1))
        return np.asarray(np.max(parts, axis=0))

    def slabs(self) -> list[slice]:
        """Of the output channels."""
        channels, kernel_size, outputs = self.values.shape
        width = outputs if self.groups > 1 else max(_SLAB_ELEMENTS // (channels * kernel_size), 1)
        return [slice(start, start + width) for start in range(0, outputs, width)]


def swap_channels(weight: np.ndarray, groups: int) -> np.ndarray:
    """A ConvTranspose's [inputs, outputs of one group, ...] as a Conv's [outputs, inputs of one group, ...]."""
    by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return by_group.reshape(-1, *by_group.shape[2:])


def quantize_table(table: np.ndarray, choice: Choice) -> Weight:
    quantized, scale = np.empty(table.shape, np.int8), np.empty(len(table), np.float32)
    whole = QParams.covering(choice.format, table.min(), table.max()) if choice.format.granularity == "tensor" else None
    for rows in WeightTensor.of(table.T, None).slabs():
        part = table[rows]
        qparams = whole or QParams.covering(
            choice.format, part.min(axis=1, keepdims=True), part.max(axis=1, keepdims=True)
        )
        quantized[rows], scale[rows] = qparams.quantize(part), qparams.scale.ravel()
    return Weight(quantized, 0, whole.scale if whole else scale)


def quantize_layer(
    kernel: WeightTensor, bias: np.ndarray | None, choice: Choice, encoding: Encoding, seen: TensorStatistics
) -> tuple[Weight, np.ndarray]:
    """The codes, laid out as the kernel is, and the float bias that goes with them once the input is encoded."""
    channels, _, outputs = kernel.values.shape
    new_bias = np.zeros(outputs, np.float32) if bias is None else bias.astype(np.float32)
    if encoding.shift.any():
        new_bias += _through(kernel.spread(encoding.shift), kernel.values)
    divisor, mean = kernel.spread(encoding.divisor), kernel.spread(encoding.transformed(seen.mean))
    feedback = None
    if choice.method(GPTQ) and kernel.groups == 1:
        deviation = seen.deviation / encoding.divisor
        feedback = ErrorFeedback(deviation**2, (seen.components * deviation).T)

    format, limits = choice.format, choice.format.limits
    quantized, scale = np.empty(kernel.values.shape, cast_to_format(format, 0).dtype), np.empty(outputs, np.float32)

    def scaled(slab: slice) -> tuple[np.ndarray, np.ndarray]:
        """The weights, and how far each output channel's grid must reach."""
        values = np.multiply(kernel.values[:, :, slab], divisor, order="C")
        absmax = np.maximum(values.max(axis=(0, 1)), -values.min(axis=(0, 1)))
        # Kernels may add the bias in int32, in steps of the two scales' product: tiny weights must not overflow it.
        least_scale = np.abs(new_bias[slab]) / (encoding.qparams.scale * _LARGEST_BIAS)
        if encoding.qparams.format.is_byte_integer and format.is_integer:
            absmax = np.maximum(absmax, least_scale * limits[1])
        return values, absmax

    shared = max(scaled(slab)[1].max() for slab in kernel.slabs()) if format.granularity == "tensor" else None
    for slab in kernel.slabs():
        values, absmax = scaled(slab)
        absmax = absmax if shared is None else np.full_like(absmax, shared)
        qparams = QParams.covering(format, -absmax, absmax)
        if feedback is None:
            quantized[:, :, slab] = qparams.quantize(values)
        else:
            steps = (values / qparams.scale).reshape(channels, -1)
            steps = feedback.round(steps, lambda _, wanted: round_to_format(format, wanted, limits))
            quantized[:, :, slab] = steps.reshape(values.shape)
        scale[slab] = qparams.scale
        if choice.method(CORRECT_BIAS):
            new_bias[slab] += _through(mean, values - quantized[:, :, slab].astype(np.float32) * qparams.scale)
    return Weight(quantized, 2, scale if shared is None else np.asarray(scale[0])), new_bias


def integer_bias(bias: np.ndarray, step: np.ndarray) -> Weight:
    """`step` is the product of the input's and the weights' scales."""
    return Weight(np.rint(bias.astype(np.float64) / step).astype(np.int32), 0, np.asarray(step))


def _through(per_input: np.ndarray, values: np.ndarray) -> np.ndarray:
    """What each output channel makes of an input that is the same at every position."""
    return np.asarray(np.einsum("cto,cto->o", np.broadcast_to(per_input, values.shape), values))

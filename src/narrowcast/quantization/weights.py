"""Quantizing a layer's weights, and changing its bias to match."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from narrowcast.formats.groups import GroupQParams, Rounder
from narrowcast.formats.integer import QParams, cast_to_format, round_to_format
from narrowcast.formats.pairs import LARGEST_PAIR, limit_pairs, pair_absmax
from narrowcast.quantization.encoding import Encoding, input_divisor
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.statistics import TensorStatistics

# Half of int32, which leaves the other half for the sum of products.
_LARGEST_BIAS = 2**30
# Columns are rounded a slab at a time, so a vocabulary-wide layer needs no float copies of its own size.
_SLAB_ELEMENTS = 2**22


@dataclass(frozen=True)
class WeightTensor:
    """MatMul and Conv weights seen alike, as [input channels of one group, kernel positions, output channels]."""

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


class QuantizedWeights(NamedTuple):
    values: np.ndarray
    scale: np.ndarray
    """One for all, one for each output channel or, in groups, laid out as `values` are."""
    bias: np.ndarray = np.zeros(0)
    """In float, for the input as it is encoded."""
    group_size: int = 0
    zero_point: np.ndarray | None = None
    """Only groups may have one."""


def quantize_table(table: np.ndarray, choice: Choice) -> QuantizedWeights:
    format = choice.format
    if format.in_groups:
        values, scale, bias, size, zero_point = quantize_groups(table.T, None, choice, None)
        return QuantizedWeights(values.T, scale.T, bias, size, None if zero_point is None else zero_point.T)
    quantized, scale = np.empty(table.shape, np.int8), np.empty(len(table), np.float32)
    whole = QParams.covering(format, table.min(), table.max()) if format.granularity == "tensor" else None
    for rows in WeightTensor.of(table.T, None).slabs():
        part = table[rows]
        qparams = whole or QParams.covering(format, part.min(axis=1, keepdims=True), part.max(axis=1, keepdims=True))
        quantized[rows], scale[rows] = qparams.quantize(part), qparams.scale.ravel()
    return QuantizedWeights(quantized, whole.scale if whole else scale)


def quantize_groups(
    matrix: np.ndarray, bias: np.ndarray | None, choice: Choice, seen: TensorStatistics | None
) -> QuantizedWeights:
    """For weights [inputs, outputs]. Without statistics, every input counts alike."""
    format, (inputs, outputs) = choice.format, matrix.shape
    new_bias = np.zeros(outputs, np.float32) if bias is None else bias.astype(np.float32)
    divisor, importance, rounder = np.ones(inputs, np.float32), None, None
    if seen is not None:
        divisor = divisor if (divided := input_divisor(choice, seen)) is None else divided
        importance = seen.energy(centred=_corrects_bias(choice)) / divisor**2
        rounder = _rounder(choice, importance, seen.mean / divisor, seen.components * seen.deviation / divisor)
        importance = (importance / max(importance.max(), np.finfo(np.float64).tiny)).astype(np.float32)
    quantized, scales, zero_points = [], [], []
    for slab in WeightTensor.of(matrix, None).slabs():
        weights = np.multiply(matrix[:, slab], divisor[:, None], order="C")
        qparams = GroupQParams.fit(format, weights)
        for method, values in choice.methods:
            qparams = method.fit_groups(values, qparams, weights, importance)
        rounded = qparams.quantize(weights, rounder)
        if seen is not None and _corrects_bias(choice):
            new_bias[slab] += np.einsum("k,kn->n", seen.mean / divisor, weights - qparams.dequantize(rounded))
        quantized.append(cast_to_format(format, rounded))
        scales.append(qparams.scale)
        zero_points.append(qparams.zero_point)
    scale = np.hstack(scales).astype(ml_dtypes.float8_e8m0fnu if format.is_mx else np.float32)
    zero_point = None if format.symmetric else cast_to_format(format, np.hstack(zero_points))
    return QuantizedWeights(np.hstack(quantized), scale, new_bias, format.group_size(inputs), zero_point)


def _corrects_bias(choice: Choice) -> bool:
    return any(method.corrects_bias for method, _ in choice.methods)


def _rounder(choice: Choice, energy: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> Rounder | None:
    """For inputs as they are encoded. Where no bias cancels the error on their mean, the rounding must."""
    factors = (spread if _corrects_bias(choice) else np.vstack([spread, mean])).T
    return next(filter(None, (method.rounder(energy, factors) for method, _ in choice.methods)), None)


def quantize_channels(
    weights: WeightTensor, bias: np.ndarray | None, choice: Choice, encoding: Encoding, seen: TensorStatistics
) -> QuantizedWeights:
    """With a scale for each output channel, or one for all."""
    channels, _, outputs = weights.values.shape
    new_bias = np.zeros(outputs, np.float32) if bias is None else bias.astype(np.float32)
    if encoding.shift.any():
        new_bias += _through(weights.spread(encoding.shift), weights.values)
    divisor = weights.spread(encoding.divisor)
    mean, deviation = encoding.transformed(seen.mean), seen.deviation / encoding.divisor
    energy = deviation**2 if _corrects_bias(choice) else deviation**2 + mean**2
    rounder = _rounder(choice, energy, mean, seen.components * deviation) if weights.groups == 1 else None

    format, limits = choice.format, choice.format.limits
    quantized, scale = np.empty(weights.values.shape, cast_to_format(format, 0).dtype), np.empty(outputs, np.float32)

    def scaled(slab: slice) -> tuple[np.ndarray, np.ndarray]:
        """The weights, and the absmax that each output channel must hold."""
        values = np.multiply(weights.values[:, :, slab], divisor, order="C")
        absmax = np.maximum(values.max(axis=(0, 1)), -values.min(axis=(0, 1)))
        if format.paired:
            absmax = np.maximum(absmax, pair_absmax(values).max(axis=0) * (limits[1] / LARGEST_PAIR))
        # Kernels may add the bias in int32, in steps of the two scales' product: tiny weights must not overflow it.
        least_scale = np.abs(new_bias[slab]) / (encoding.qparams.scale * _LARGEST_BIAS)
        if encoding.qparams.format.is_byte_integer and format.is_integer:
            absmax = np.maximum(absmax, least_scale * limits[1])
        return values, absmax

    largest = max(scaled(slab)[1].max() for slab in weights.slabs()) if format.granularity == "tensor" else None
    for slab in weights.slabs():
        values, absmax = scaled(slab)
        absmax = absmax if largest is None else np.full_like(absmax, largest)
        qparams = QParams.covering(format, -absmax, absmax)
        if rounder is None:
            quantized[:, :, slab] = qparams.quantize(values)
        else:
            steps = (values / qparams.scale).reshape(channels, -1)
            steps = rounder(steps, lambda _, wanted: round_to_format(format, wanted, limits))
            quantized[:, :, slab] = steps.reshape(values.shape)
        if format.paired:
            limit_pairs(quantized[:, :, slab])
        scale[slab] = qparams.scale
        if _corrects_bias(choice):
            values -= np.multiply(quantized[:, :, slab], qparams.scale, dtype=np.float32)
            new_bias[slab] += _through(weights.spread(mean), values)
    return QuantizedWeights(quantized, scale if largest is None else np.asarray(scale[0]), new_bias)


def _through(per_input: np.ndarray, values: np.ndarray) -> np.ndarray:
    """What each output channel makes of an input that is the same at every position."""
    return np.asarray(np.einsum("cto,cto->o", np.broadcast_to(per_input, values.shape), values))

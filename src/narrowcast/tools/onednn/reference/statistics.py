"""Ops that gather values along axes: reductions, softmax and normalizations."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from narrowcast.tools.onednn.case import Op
from narrowcast.tools.onednn.reference.noisy import (
    UNIT,
    Block,
    Noisy,
    add_error,
    map_blocks,
    plus,
    propagate,
    summing_error,
)

Axes = tuple[int, ...]


def _count(values: np.ndarray, axes: Axes) -> int:
    return math.prod(values.shape[axis] for axis in axes)


def _sum(block: Block, axes: Axes) -> Block:
    values, squares = block
    total, energy = values.sum(axes, keepdims=True), np.square(values).sum(axes, keepdims=True)
    error = summing_error(_count(values, axes)) * (energy + np.square(total))
    if squares is None:
        return total, error
    # Terms that are alike are rounded alike, so the sum keeps their relative noise.
    noise = np.broadcast_to(squares, values.shape).sum(axes, keepdims=True)
    return total, error + noise * (1 + np.minimum(np.square(total) / np.maximum(energy, 1e-300), _count(values, axes)))


def _mean(block: Block, axes: Axes) -> Block:
    return propagate(lambda total: total / _count(block[0], axes), _sum(block, axes))


def reduce(op: Op, operands: Sequence[Noisy], dtypes: Sequence[str]) -> list[Noisy]:
    axes = tuple({axis % len(operands[0].shape) for axis in op.attrs["axes"]})

    def rule(block: Block) -> Block:
        values, squares = block
        if op.kind in ("ReduceMax", "ReduceMin"):
            extreme = (np.max if op.kind == "ReduceMax" else np.min)(values, axes, keepdims=True)
            return extreme, None if squares is None else squares.max(axes, keepdims=True)
        if op.kind == "ReduceProd":
            product = values.prod(axes, keepdims=True)
            shares = 0 if squares is None else (squares / np.square(values)).sum(axes, keepdims=True)
            return product, np.square(product) * (shares + summing_error(_count(values, axes))) + 2.0**-252
        if op.kind == "ReduceL2":
            return propagate(lambda total: np.sqrt(np.abs(total)), _sum(propagate(np.square, block), axes))
        if op.kind == "ReduceL1":
            return _sum((np.abs(values), squares), axes)
        return (_mean if op.kind == "ReduceMean" else _sum)(block, axes)

    [result] = map_blocks(lambda block: [rule(block)], operands, dtypes, axes)
    return [result if op.attrs["keep_dims"] else result.move(lambda array: array.squeeze(axes))]


def softmax(op: Op, operands: Sequence[Noisy], dtypes: Sequence[str]) -> list[Noisy]:
    axis = op.attrs["axis"] % len(operands[0].shape)

    def rule(block: Block) -> list[Block]:
        x, squares = block
        peak = x.max(axis, keepdims=True)
        masked = peak == -np.inf
        shifted = x - np.where(masked, 0, peak)
        powers = np.exp(shifted)
        total = powers.sum(axis, keepdims=True)
        shares, log_total = powers / total, np.log(total)
        if op.attrs.get("mode") == "inf_as_zero" and masked.any():
            shares = np.where(masked, 0, shares)
        # The noise of a logit is the relative noise of its power.
        own = plus(squares, np.square(UNIT * (4 - np.maximum(shifted, -1000))))
        common = (shares * own).sum(axis, keepdims=True) + summing_error(x.shape[axis])
        if op.kind == "LogSoftmax":
            return [add_error((shifted - log_total, own + common), UNIT * shifted)]
        noise = np.square(shares) * (own + common) + 2.0**-200
        log_sum = add_error((peak + log_total, common), UNIT * (np.abs(peak) + log_total))
        return [(shares, np.where(masked, 0, noise) if masked.any() else noise), log_sum]

    return map_blocks(rule, operands, dtypes, (axis,))


def _standardize(x: Block, mean: Block, variance: Block, epsilon: float, affine: Sequence[Block]) -> Block:
    spread = propagate(lambda variance: np.sqrt(variance + epsilon), variance)
    result = propagate(lambda x, mean, spread: (x - mean) / spread, x, mean, spread)
    # A runtime may fold the mean into the shift, and round both products.
    result = add_error(result, 2 * UNIT * (np.abs(x[0]) + np.abs(mean[0])) / spread[0])
    for combine, parameter in zip((np.multiply, np.add), affine, strict=False):
        result = propagate(combine, result, parameter)
        result = add_error(result, UNIT * result[0])
    return result


def _moments(x: Block, axes: Axes, centred: bool = True) -> tuple[Block, Block]:
    """The variance's noise allows for computing it as the mean square less the squared mean."""
    mean = _mean(x, axes) if centred else (np.zeros(()), None)
    variance = _mean(propagate(np.square, (x[0] - mean[0], x[1])), axes)
    return mean, add_error(variance, math.sqrt(summing_error(_count(x[0], axes))) * np.square(mean[0]))


def normalize(op: Op, operands: Sequence[Noisy], dtypes: Sequence[str]) -> list[Noisy]:
    """LayerNorm, RMSNorm and GroupNorm."""
    x, *affine = operands if op.attrs.get("use_affine", True) else operands[:1]
    shape = x.shape
    if op.kind != "GroupNorm":
        first = op.attrs["begin_norm_axis"] % len(shape)
        axes, kept = tuple(range(first, len(shape))), shape[:first]
        affine = [parameter.reshape(shape[first:]) for parameter in affine]
    else:
        kept = batch, groups = shape[0], op.attrs["groups"]
        if op.attrs["data_format"] == "NCX":
            x, axes, tail = x.reshape((batch, groups, shape[1] // groups, -1)), (2, 3), [1]
        else:
            x, axes, tail = x.reshape((batch, -1, groups, shape[-1] // groups)), (1, 3), []
        affine = [parameter.reshape((groups, -1, *tail)) for parameter in affine]

    def rule(x: Block, *affine: Block) -> list[Block]:
        mean, variance = _moments(x, axes, centred=op.kind != "RMSNorm")
        return [_standardize(x, mean, variance, op.attrs["epsilon"], affine), mean, variance]

    y, *moments = map_blocks(rule, [x, *affine], dtypes, axes)
    return [y.reshape(shape), *(moment.reshape(kept) for moment in moments)]


def batch_norm(op: Op, operands: Sequence[Noisy], dtypes: Sequence[str]) -> list[Noisy]:
    x, epsilon = operands[0], op.attrs["epsilon"]
    channel = 1 if op.attrs["data_format"] == "NCX" else len(x.shape) - 1
    vectors = [vector.reshape((-1, *[1] * (len(x.shape) - channel - 1))) for vector in operands[1:]]
    if op.kind == "BatchNormInference":
        return map_blocks(lambda x, *v: [_standardize(x, v[2], v[3], epsilon, v[:2])], [x, *vectors], dtypes)
    axes, momentum = tuple(axis for axis in range(len(x.shape)) if axis != channel), op.attrs["momentum"]

    def update_running(old: Block, new: Block) -> Block:
        blend = propagate(lambda old, new: momentum * old + (1 - momentum) * new, old, new)
        return add_error(blend, 2 * UNIT * (np.abs(old[0]) + np.abs(new[0])))

    def rule(x: Block, old_mean: Block, old_variance: Block, *affine: Block) -> list[Block]:
        mean, variance = _moments(x, axes)
        y = _standardize(x, mean, variance, epsilon, affine)
        return [y, update_running(old_mean, mean), update_running(old_variance, variance), mean, variance]

    y, *moments = map_blocks(rule, [x, *vectors], dtypes, axes)
    return [y, *(moment.reshape((-1,)) for moment in moments)]

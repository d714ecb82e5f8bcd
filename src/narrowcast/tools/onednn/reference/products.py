"""MatMul, and the sums of products that convolutions come down to."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from narrowcast.tools.onednn.case import Op
from narrowcast.tools.onednn.reference.noisy import (
    UNIT,
    Block,
    Noisy,
    add_error,
    blocks,
    map_blocks,
    plus,
    propagate,
    summing_error,
)

BLOCK = 2**19
"""Larger than for other ops, as a matrix product is slow in small parts."""
_WHOLE = slice(None)


def product(a: Block, b: Block) -> Block:
    (left, left_noise), (right, right_noise) = a, b
    result, error = left @ right, summing_error(left.shape[-1])
    left, right = np.square(left), np.square(right)
    squares = np.square(result)
    squares *= error
    squares += plus(left_noise, error * left) @ right
    if right_noise is not None:
        squares += left @ right_noise
    return result, squares


def add_bias(result: Noisy, bias: Sequence[Noisy], dtype: str) -> Noisy:
    def add(result: Block, bias: Block) -> list[Block]:
        return [add_error(propagate(np.add, result, bias), 4 * UNIT * bias[0])]

    return map_blocks(add, [result, *bias], [dtype])[0] if bias else result


def matmul(op: Op, operands: Sequence[Noisy], dtypes: Sequence[str]) -> list[Noisy]:
    a, b, *bias = operands
    vectors = [axis for axis, operand in ((-2, a), (-1, b)) if len(operand.shape) == 1]
    a = a.reshape((1, *a.shape)) if -2 in vectors else _swap(a, op.attrs["transpose_a"])
    b = b.reshape((*b.shape, 1)) if -1 in vectors else _swap(b, op.attrs["transpose_b"])
    batch, (rows, terms), columns = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    result = Noisy.blank((*batch, rows, columns), dtypes[0])
    width = min(columns, max(BLOCK // max(terms, 1), 64))
    height = min(rows, max(BLOCK // 16 // max(terms, width), 128))
    each = max(height * terms, terms * width, height * width)
    for matrices in blocks(batch, elements=BLOCK // 8 // each):
        for (across,) in blocks((columns,), elements=width):
            right = b.read((*matrices, _WHOLE, across))
            for (down,) in blocks((rows,), elements=height):
                result.write((*matrices, down, across), product(a.read((*matrices, down, _WHOLE)), right))
    return [add_bias(result.move(lambda array: array.squeeze(tuple(vectors))), bias, dtypes[0])]


def _swap(matrices: Noisy, swap: bool) -> Noisy:
    return matrices.move(lambda array: array.swapaxes(-1, -2)) if swap else matrices

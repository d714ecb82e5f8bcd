"""A whole case, op by op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from narrowcast.tools.onednn.case import Case, Op
from narrowcast.tools.onednn.kinds import MOVES, QUANTIZERS, REDUCTIONS
from narrowcast.tools.onednn.reference import pointwise, products, spatial, statistics
from narrowcast.tools.onednn.reference.noisy import Noisy, map_blocks


def evaluate(case: Case, inputs: Mapping[int, np.ndarray]) -> dict[int, Noisy]:
    """The outputs, before they are rounded to their own types."""
    tensors = {tensor: Noisy(values) for tensor, values in inputs.items()}
    outputs, last_reader = case.outputs(), {tensor: op for op in case.ops for tensor in op.inputs}
    for op in (op for op in case.ops if op.outputs):
        operands, dtypes = [tensors[tensor] for tensor in op.inputs], list(map(case.dtype, op.outputs))
        if 0 in case.shape(op.outputs[0]):
            results = [Noisy(np.empty(case.shape(tensor))) for tensor in op.outputs]
        else:
            with np.errstate(all="ignore"):
                if op.kind in MOVES:
                    operands = [_retype(tensors[tensor], case.dtype(tensor), dtypes[0]) for tensor in op.inputs]
                results = _RULES[op.kind](op, operands, dtypes)
        tensors.update(zip(op.outputs, results, strict=True))
        for tensor in set(op.inputs).difference(outputs):
            if last_reader[tensor] is op:
                del tensors[tensor]
    return {tensor: tensors[tensor] for tensor in outputs}


def _retype(operand: Noisy, old: str, new: str) -> Noisy:
    return operand if old == new or 0 in operand.shape else map_blocks(lambda block: [block], [operand], [new])[0]


def _reshape(op: Op, operands: Sequence[Noisy], _: Sequence[str]) -> list[Noisy]:
    [x], copies = operands, op.attrs["special_zero"]
    return [x.reshape([size or (x.shape[axis] if copies else 0) for axis, size in enumerate(op.attrs["shape"])])]


def _concat(op: Op, operands: Sequence[Noisy], _: Sequence[str]) -> list[Noisy]:
    values = np.concatenate(
        [x.values.astype(np.float32) if x.values.itemsize < 4 else x.values for x in operands], op.attrs["axis"]
    )
    if all(x.noise is None for x in operands):
        return [Noisy(values)]
    noises = [np.zeros(x.shape, np.float32) if x.noise is None else x.noise for x in operands]
    rounding = next((x.rounding for x in operands if x.rounding), None)
    return [Noisy(values, np.concatenate(noises, op.attrs["axis"]), rounding)]


def _index(op: Op, operands: Sequence[Noisy], _: Sequence[str]) -> list[Noisy]:
    shape = operands[0].shape
    return [Noisy(np.broadcast_to(np.indices(shape, sparse=True)[op.attrs["axis"]], shape))]


_RULES: dict[str, Callable[[Op, Sequence[Noisy], Sequence[str]], list[Noisy]]] = {
    **dict.fromkeys(pointwise.KINDS, pointwise.pointwise),
    **dict.fromkeys(QUANTIZERS, pointwise.requantize),
    **dict.fromkeys(REDUCTIONS, statistics.reduce),
    **dict.fromkeys(("SoftMax", "LogSoftmax"), statistics.softmax),
    **dict.fromkeys(("LayerNorm", "RMSNorm", "GroupNorm"), statistics.normalize),
    **dict.fromkeys(("BatchNormInference", "BatchNormForwardTraining"), statistics.batch_norm),
    **dict.fromkeys(("Convolution", "ConvTranspose"), spatial.convolve),
    **dict.fromkeys(("MaxPool", "AvgPool"), spatial.pool),
    "Interpolate": spatial.interpolate,
    "Dropout": pointwise.dropout,
    "MatMul": products.matmul,
    "Reorder": lambda _, operands, __: list(operands),
    "StaticTranspose": lambda op, xs, _: [xs[0].move(lambda array: array.transpose(op.attrs["order"] or None))],
    "StaticReshape": _reshape,
    "Concat": _concat,
    "GenIndex": _index,
}

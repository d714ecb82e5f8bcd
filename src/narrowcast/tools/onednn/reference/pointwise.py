"""Ops that work on one element at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from narrowcast.tools.onednn.case import Op
from narrowcast.tools.onednn.reference.noisy import (
    MARGIN,
    UNIT,
    Block,
    Noisy,
    add_error,
    map_blocks,
    plus,
    propagate,
    round_to,
)

Attributes = Mapping[str, Any]

_APPROXIMATION = 4 * UNIT
# NumPy has no erf. A cubic through points this close is right to 1e-13.
_ERF_STEPS, _ERF_END = 1024, 6
_ERF = np.array([math.erf(step / _ERF_STEPS) for step in range(_ERF_STEPS * _ERF_END + 1)])


def _erf(x: np.ndarray) -> np.ndarray:
    size = np.fmin(np.abs(x), _ERF_END)
    steps = np.rint(size * _ERF_STEPS)
    near = steps / _ERF_STEPS
    rest = size - near
    slope = 2 / math.sqrt(math.pi) * np.exp(-near * near)
    cubic = rest * (1 - rest * (near - rest * (2 * near * near - 1) / 3))
    return np.asarray(np.copysign(_ERF[steps.astype(np.intp)] + slope * cubic, x))


def _gelu(attrs: Attributes, x: np.ndarray) -> np.ndarray:
    if attrs["mode"] == "gelu_tanh":
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))))
    return np.asarray(x / 2 * (1 + _erf(x / math.sqrt(2))))


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))


_EXACT: dict[str, Callable[..., Any]] = {
    "TypeCast": lambda _, x: x,
    "Abs": lambda _, x: np.abs(x),
    "Round": lambda _, x: np.rint(x),
    "ReLU": lambda _, x: np.maximum(x, 0),
    "Clamp": lambda attrs, x: np.minimum(np.maximum(x, attrs["min"]), attrs["max"]),
    "Maximum": lambda _, a, b: np.maximum(a, b),
    "Minimum": lambda _, a, b: np.minimum(a, b),
    "Select": lambda _, condition, a, b: np.where(condition > 0.5, a, b),
}
_ROUNDED: dict[str, Callable[..., np.ndarray]] = {
    "Add": lambda _, a, b: a + b,
    "BiasAdd": lambda _, a, b: a + b,
    "Subtract": lambda _, a, b: a - b,
    "Multiply": lambda _, a, b: a * b,
    "Divide": lambda _, a, b: a / b,
    "Reciprocal": lambda _, x: 1 / x,
    "Square": lambda _, x: x * x,
    "Sqrt": lambda _, x: np.sqrt(x),
    "LeakyReLU": lambda attrs, x: np.where(x < 0, attrs["alpha"] * x, x),
    "PReLU": lambda _, x, slope: np.where(x < 0, slope * x, x),
}
_APPROXIMATED: dict[str, Callable[..., np.ndarray]] = {
    "Exp": lambda _, x: np.exp(x),
    "Log": lambda _, x: np.log(x),
    "Sigmoid": lambda _, x: 1 / (1 + np.exp(-x)),
    "Tanh": lambda _, x: np.tanh(x),
    "Mish": lambda _, x: x * np.tanh(_softplus(x)),
    "SoftPlus": lambda attrs, x: _softplus(attrs["beta"] * x) / attrs["beta"],
    "Elu": lambda attrs, x: np.where(x < 0, attrs["alpha"] * np.expm1(x), x),
    "HardSigmoid": lambda attrs, x: np.clip(attrs["alpha"] * x + attrs["beta"], 0, 1),
    "HardSwish": lambda _, x: x * np.clip(x / 6 + 0.5, 0, 1),
    "GELU": _gelu,
}
_FUNCTIONS = _EXACT | _ROUNDED | _APPROXIMATED
KINDS = (*_FUNCTIONS, "GreaterEqual")


def pointwise(op: Op, operands: Sequence[Noisy], dtypes: Sequence[str]) -> list[Noisy]:
    rank = len(operands[0].shape)
    if op.kind == "BiasAdd" or (op.kind == "PReLU" and op.attrs["per_channel_broadcast"]):
        follows_axis_1 = op.attrs["data_format"] == "NCX" and len(operands[1].shape) == 1
        operands = [operands[0], _along(operands[1], 1, rank) if follows_axis_1 else operands[1]]
    return map_blocks(lambda *parts: [_apply(op, dtypes[0], *parts)], operands, dtypes)


def _apply(op: Op, dtype: str, *operands: Block) -> Block:
    if op.kind == "GreaterEqual":
        (a, _), (b, _) = operands
        gap, squares = propagate(np.subtract, *operands)
        return propagate(lambda gap: (gap >= 0) * 1.0, (np.where(a == b, 0, gap), squares))
    function = partial(_FUNCTIONS[op.kind], op.attrs)
    if (slopes := _squared_slopes(op.kind, operands)) is None:
        values, squares = propagate(function, *operands)
    else:
        values, squares = function(*(values for values, _ in operands)), None
        for (_, noise), slope in zip(operands, slopes, strict=True):
            squares = squares if noise is None else plus(squares, slope(noise))
    if op.kind in ("Divide", "Reciprocal") and squares is not None and (doubt := operands[-1][1]) is not None:
        squares = np.where(np.abs(operands[-1][0]) <= MARGIN * np.sqrt(doubt), np.inf, squares)
    if op.kind == "Round":
        return _whole_steps((values, squares))
    if op.kind in _EXACT or dtype in ("s32", "s64"):
        return values, squares
    if op.kind in _ROUNDED:
        return add_error((values, squares), UNIT * values)
    floor = 2.0**-100 if op.kind == "Exp" else max(abs(op.attrs.get("alpha", 1)), 1)
    if op.kind in ("GELU", "Mish"):  # x times a curve
        return add_error((values, squares), _APPROXIMATION * (floor + np.abs(operands[0][0])))
    return add_error((values, squares), _APPROXIMATION * (floor + np.abs(values)))


def _squared_slopes(kind: str, operands: Sequence[Block]) -> list[Callable[[np.ndarray], np.ndarray]] | None:
    """How an op that is linear in its noisy operands passes on the noise of each. It is quicker than `propagate`."""
    (a, doubt), (b, last_doubt) = operands[0], operands[-1]
    if kind in ("TypeCast", "Add", "BiasAdd", "Subtract"):
        return [np.asarray] * len(operands)
    if kind == "Multiply":
        return [lambda noise: noise * np.square(b), lambda noise: noise * np.square(a)]
    if kind == "Divide" and last_doubt is None:
        return [lambda noise: noise * (1 / np.square(b))] * 2
    if kind == "Select" and doubt is None:
        return [np.asarray, lambda noise: noise * a, lambda noise: noise * (1 - a)]
    return None


def _whole_steps(block: Block) -> Block:
    """The margin allows for one value that fell the other side of a tie, but a sum may hold many."""
    values, squares = block
    return values, None if squares is None else squares * MARGIN**2


def _along(vector: Noisy, axis: int, rank: int) -> Noisy:
    return vector.reshape((-1, *[1] * (rank - axis - 1)))


def dropout(op: Op, operands: Sequence[Noisy], dtypes: Sequence[str]) -> list[Noisy]:
    """Draws are a hash of the seed, the offset and the element's position, as the manual gives it."""
    x, seed, offset, chance = operands
    prime, count = 2039, x.values.size
    cubes = (np.arange(prime) ** 3 % prime).astype(np.int16)
    rows, key = np.arange(-(-count // prime)), seed.values.item() % prime
    for part in (offset.values.item() % prime, rows // prime, rows):
        key = (cubes[key] + part) % prime
    draws, keys = np.arange(prime, dtype=np.int16), np.asarray(key, np.int16)[:, None]
    for _ in range(2):
        draws = cubes[(draws + keys) % prime]

    def rule(*parts: Block) -> list[Block]:
        kept = propagate(lambda x, draw, p: np.where(draw >= p * prime, x / (1 - p), 0), *parts)
        return [add_error(kept, 2 * UNIT * kept[0])]

    return map_blocks(rule, [x, Noisy(draws.ravel()[:count].reshape(x.shape)), chance.reshape(())], dtypes)


def requantize(op: Op, operands: Sequence[Noisy], dtypes: Sequence[str]) -> list[Noisy]:
    """Quantize and Dequantize, static or dynamic."""
    x, *parameters = operands
    shape = x.shape
    parameters = parameters or [Noisy(np.array(op.attrs["scales"], np.float32)), Noisy(np.array(op.attrs["zps"]))]
    if len(parameters) == 1:
        parameters.append(Noisy(np.zeros(())))
    for place, given in enumerate(parameters):
        if given.values.size == 1:
            parameters[place] = given.reshape(())
        elif op.attrs["qtype"] == "per_channel":
            parameters[place] = _along(given, op.attrs["axis"] % len(shape), len(shape))
        else:
            groups = op.attrs["group_shape"]
            x = x.reshape([n for size, group in zip(shape, groups, strict=True) for n in (size // group, group)])
            parameters[place] = given.reshape([n for size in given.shape for n in (size, 1)])

    def quantize(x: Block, scale: Block, zero_point: Block) -> list[Block]:
        steps, squares = propagate(lambda x, scale, zero_point: x / scale + zero_point, x, scale, zero_point)
        squares = plus(squares, np.square(UNIT * (np.abs(steps) + np.abs(zero_point[0]))))
        quantized, doubt = propagate(lambda steps: round_to(steps, dtypes[0]), (steps, squares))
        if np.isnan(quantized.max()):  # no quantized value stands for NaN, so any will do
            doubt = plus(doubt, np.where(np.isnan(quantized), np.inf, 0))
        return [(np.where(np.isnan(quantized), 0, quantized), doubt)]

    def dequantize(quantized: Block, scale: Block, zero_point: Block) -> list[Block]:
        values, squares = propagate(
            lambda q, scale, zero: (q - zero) * scale, _whole_steps(quantized), scale, zero_point
        )
        # A runtime may multiply out the bracket.
        return [(values, plus(squares, np.square(UNIT * (np.abs(values) + np.abs(scale[0] * zero_point[0])))))]

    rule = quantize if op.kind.endswith("Quantize") else dequantize
    return [map_blocks(rule, [x, *parameters], dtypes)[0].reshape(shape)]

"""Rounding to any float type with standard ops on f32, bit for bit as `FloatType.rounded` does it."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor
from narrowcast.formats.floats import NOISE_KEYS, NOISE_MODULUS, NOISE_STEPS, FloatType

_LARGEST_F32 = float(np.finfo(np.float32).max)
_LARGEST_EXPONENT = 127


class Simulator:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._constants: dict[tuple[str, bytes, int], ir.Value] = {}

    def rounded(self, value: ir.Value, narrow: FloatType) -> ir.Value:
        op = self._op
        sizes = op("Abs", value)
        power = self.power_below(sizes, narrow.least_exponent)
        # Every factor is a power of two, so each of these products is exact.
        steps = op("Mul", op("Div", sizes, power), 1 / narrow.epsilon)
        whole = op("Round" if narrow.rounding == "nearest" else "Floor", steps)
        if narrow.rounding == "stochastic":
            whole = op("Add", whole, self._rounds_up(op("Sub", steps, whole), narrow.seed))
            whole = op("Where", op("IsInf", steps), steps, whole)
        result = op("Mul", op("Mul", whole, narrow.epsilon), power)
        overflows = op("IsInf", sizes) if narrow.rounding == "zero" else op("Greater", result, narrow.largest)
        result = op("Where", op("Greater", result, narrow.largest), narrow.largest, result)
        result = op("Where", overflows, narrow.overflow, result)
        # The reciprocal tells -0 from 0, and the value itself serves where that is 0.
        negative = op("Or", op("Less", value, 0.0), op("Less", op("Reciprocal", value), 0.0))
        if narrow.specials == "fnuz":
            negative = op("And", negative, op("Greater", result, 0.0))
        result = op("Mul", result, op("Where", negative, -1.0, 1.0))
        result.name = self._editor.fresh(f"{value.name}_rounded")
        result.dtype, result.shape = ir.DataType.FLOAT, value.shape
        return result

    def power_below(self, sizes: ir.Value, least: int) -> ir.Value:
        """A logarithm is not exact, so it only picks the nearest power, and a comparison settles the rest."""
        op = self._op
        normal = op("Clip", sizes, 2.0**least, _LARGEST_F32)
        nearest = op("Round", op("Mul", op("Log", normal), 1 / math.log(2)))
        index = op("Cast", op("Sub", nearest, float(least)), to=ir.DataType.INT64)
        index = op("Clip", index, 0, _LARGEST_EXPONENT - least)  # NaN has no index
        power = op("Gather", np.ldexp(np.float32(1), np.arange(least, _LARGEST_EXPONENT + 1)), index)
        return op("Where", op("Less", normal, power), op("Mul", power, 0.5), power)

    def _rounds_up(self, remainders: ir.Value, seed: int) -> ir.Value:
        op = self._op
        chances = op("Cast", op("Mul", remainders, float(NOISE_STEPS)), to=ir.DataType.INT64)
        positions = op("Reshape", op("Range", 0, op("Size", chances), 1), op("Shape", chances), allowzero=1)
        state = op("Add", positions, NOISE_KEYS[0])
        for key in (seed, chances, *NOISE_KEYS):
            state = op("Mod", op("Add", op("Mul", state, state), key), NOISE_MODULUS)
        return op("Cast", op("Less", op("Mod", state, NOISE_STEPS), chances), to=ir.DataType.FLOAT)

    def _op(self, op: str, *inputs: ir.Value | float | np.ndarray, **attributes: object) -> ir.Value:
        values = (given if isinstance(given, ir.Value) else self._constant(given) for given in inputs)
        return self._editor.op(op, "round", *values, **attributes)

    def _constant(self, given: float | np.ndarray) -> ir.Value:
        array = np.asarray(given, np.int64 if isinstance(given, int) else np.float32)
        key = (array.dtype.name, array.tobytes(), array.ndim)
        if key not in self._constants:
            with self._editor.inside(self._editor.model.graph):
                self._constants[key] = self._editor.constant("narrowcast_round", array)
        return self._constants[key]

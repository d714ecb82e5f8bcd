"""Values for a case's inputs. Each op says what size of operand keeps its result telling, from the outputs back."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from narrowcast.tools.onednn import kinds
from narrowcast.tools.onednn.case import Case, Op
from narrowcast.tools.onednn.dtypes import F8, INDICES, NUMPY, QUANTIZED, limits

_KEEP_VALUES = (*kinds.MOVES, "TypeCast")
_KEEP_SIZE = (
    *_KEEP_VALUES,
    *("ReLU", "LeakyReLU", "Abs", "MaxPool", "AvgPool", "Interpolate", "BiasAdd", "Select"),
    *("Add", "Subtract", "Maximum", "Minimum", "ReduceMean", "ReduceMax", "ReduceMin"),
)
_NEVER_NEGATIVE = ("Exp", "Sigmoid", "SoftMax", "Abs", "Square", "SoftPlus", "ReduceL1", "ReduceL2")
_PRODUCTS = ("MatMul", "Convolution", "ConvTranspose")
_LOGITS = 2.0
# Among larger quantized values, a zero point that is off by one would be lost in the rounding of bf16.
_MOST_STEPS = 12.0
_FEWEST_STEPS = 0.8


@dataclass(frozen=True)
class _Need:
    size: float | None = None
    """The root mean square, if it matters."""
    positive: bool = False
    octaves: float = 0
    """If set, magnitudes lie within this many doublings of `size`, and so away from zero."""
    step: float = 0
    """Values are multiples of it."""
    centre: int | np.ndarray | None = None
    """For integers: the values that they lie round."""
    exactly: float | None = None


def fill_inputs(case: Case) -> dict[int, np.ndarray]:
    """The same for every run of the same case."""
    needs = _Planner(case).needs()
    return {tensor: _values(case, tensor, needs.get(tensor, _Need())) for tensor in case.inputs()}


class _Planner:
    def __init__(self, case: Case) -> None:
        self._case, self._producers, self._readers = case, case.producers(), case.readers()

    def needs(self) -> dict[int, _Need]:
        needs: dict[int, _Need] = {}
        for op in reversed(self._case.ops):
            wanted = needs.get(op.outputs[0], _Need()) if op.outputs else _Need()
            for tensor, need in zip(op.inputs, self._operands(op, wanted), strict=False):
                positive = need.positive or (wanted.positive and op.kind not in _NEVER_NEGATIVE)
                other = needs.get(tensor, need)
                # Between two readers, the one that could overflow or divide by zero decides.
                need = min(need, other, key=lambda need: (not need.octaves, need.size or math.inf))
                needs[tensor] = replace(need, positive=positive or other.positive)
        return needs

    def _operands(self, op: Op, wanted: _Need) -> list[_Need]:
        case, kind, size = self._case, op.kind, wanted.size or 1
        factor, divisor = _Need(1, octaves=1), _Need(1, positive=True, octaves=1)
        if kind in ("Add", "Subtract") and case.dtype(op.inputs[0]) in INDICES:
            # In a causal mask, the scalars are the lengths of the keys and of the queries.
            length = (1, 1, *case.shape(op.outputs[0]))[-1 if kind == "Add" else -2]
            return [_Need(exactly=None if self._count(tensor) > 1 else length) for tensor in op.inputs]
        if kind == "Select" and all(reader.attrs.get("mode") == "inf_as_zero" for reader in self._after(op)):
            lone = [tensor for tensor in op.inputs[1:] if self._count(tensor) == 1]
            masked = lone if len(lone) == 1 and self._after(op) and len(self._readers[lone[0]]) == 1 else []
            return [_Need(exactly=-math.inf) if tensor in masked else wanted for tensor in op.inputs]
        if kind in _KEEP_SIZE:
            return [wanted] * len(op.inputs)
        if kind in _PRODUCTS:
            return self._factors(op, size)
        if kind in kinds.QUANTIZERS:
            return self._quantizer(op, wanted)
        if kind == "Multiply":
            second_leads = op.inputs[0] not in self._producers and op.inputs[1] in self._producers
            needs = [wanted, _Need(1) if op.inputs[1] in self._producers else factor]
            return [factor, wanted] if second_leads else needs
        if kind == "Clamp":
            return [_Need(min(max(abs(op.attrs["min"]), abs(op.attrs["max"])), 64) or 1)]
        if kind == "BatchNormInference":
            return self._batch_norm(op, size)
        terms = max(self._count(op.inputs[0]) / max(self._count(op.outputs[0]), 1), 1) if op.outputs else 1
        variance, affine = _Need(1, positive=True, octaves=2), _Need(size)
        return {
            "Divide": [wanted, divisor],
            "PReLU": [wanted, factor],
            "Dropout": [wanted, *[_Need(positive=True)] * 2, _Need(0.25, positive=True)],
            "Reciprocal": [divisor],
            **{name: [_Need(1, positive=True, octaves=3)] for name in ("Log", "Sqrt")},
            "Exp": [_Need(1)],
            "Round": [_Need(4, step=0.25)],
            "GreaterEqual": [_Need(1, step=0.25)] * 2,
            "ReduceProd": [_Need(1, octaves=min(2 / math.sqrt(terms), 1))],
            **{name: [_Need(size / math.sqrt(terms))] for name in ("ReduceSum", "ReduceL2")},
            "ReduceL1": [_Need(size / terms)],  # nothing cancels
            **{name: [_Need(), affine, affine] for name in ("LayerNorm", "GroupNorm", "RMSNorm")},
            "BatchNormForwardTraining": [_Need(), _Need(), variance, affine, affine],
            "GenIndex": [],
            "End": [],
        }.get(kind, [_Need(_LOGITS)])

    def _after(self, op: Op) -> list[Op]:
        return self._readers[op.outputs[0]]

    def _count(self, tensor: int) -> int:
        return math.prod(self._case.shape(tensor))

    def _source(self, tensor: int, through: tuple[str, ...]) -> Op | None:
        while (op := self._producers.get(tensor)) and op.kind in through:
            tensor = op.inputs[0]
        return op

    def _quantization_step(self, tensor: int) -> float | None:
        """The step between the values of a dequantized tensor."""
        op = self._source(tensor, _KEEP_VALUES)
        return _typical(op.attrs["scales"]) if op and op.kind == "Dequantize" else None

    def _batch_norm(self, op: Op, size: float) -> list[_Need]:
        spread = _MOST_STEPS * step if (step := self._quantization_step(op.inputs[0])) else 1
        return [_Need(spread), _Need(size), _Need(size), _Need(spread / 2), _Need(spread**2, True, 2)]

    def _factors(self, op: Op, size: float) -> list[_Need]:
        case, (a, b) = self._case, op.inputs[:2]
        if op.kind == "MatMul":
            terms = case.shape(a)[-2:][0 if op.attrs["transpose_a"] else -1]
        else:
            result = case.shape(op.outputs[0])
            terms = self._count(b) // max(result[1 if op.attrs["data_format"] == "NCX" else -1], 1)
        steps = [self._quantization_step(tensor) for tensor in (a, b)]
        sources = [self._source(tensor, (*_KEEP_VALUES, "Quantize", "Dequantize", "Dropout")) for tensor in (a, b)]
        gain = size / math.sqrt(max(terms, 1))
        if any(source and source.kind == "SoftMax" for source in sources):
            sizes = [2 * size] * 2  # a few probabilities hold most of the weight
        elif steps[0] and steps[1]:
            quantized = min(math.sqrt(gain / steps[0] / steps[1]), _MOST_STEPS)
            sizes = [quantized * steps[0], quantized * steps[1]]
        elif step := steps[0] or steps[1]:
            quantized = _MOST_STEPS * step
            sizes = [quantized if own else gain / quantized for own in steps]
        else:
            sizes = [gain, 1] if sources[1] and not sources[0] else [1, gain]
        return [*map(_Need, sizes), _Need(size / 2)]

    def _quantizer(self, op: Op, wanted: _Need) -> list[_Need]:
        quantizes = op.kind.endswith("Quantize")
        dtype = self._case.dtype(op.outputs[0] if quantizes else op.inputs[0])
        low, high = limits(dtype)
        usual = 8 if dtype in F8 else (high - low) / 8
        if op.kind == "Dequantize":
            size = wanted.size and wanted.size / _typical(op.attrs["scales"])
            centre = np.array(op.attrs["zps"])
            if op.attrs["qtype"] == "per_channel":
                trailing = len(shape := self._case.shape(op.inputs[0])) - 1 - op.attrs["axis"] % len(shape)
                return [_Need(size, centre=centre.reshape(-1, *[1] * trailing))]
            return [_Need(size, centre=int(centre[0]))]
        if op.kind == "Quantize":
            if any(tensor.dtype == "bf16" for tensor in self._case.tensors.values()):
                usual = min(usual, _MOST_STEPS)
            # With nothing before it to blur them, values reach past both ends of the range.
            return [_Need(_typical(op.attrs["scales"]) * usual * (1 if op.inputs[0] in self._producers else 5))]
        scale = 2.0 ** max(round(math.log2((wanted.size or 1) / usual / 2)), -12)
        zero_points = _Need(1.5, centre=int((low + high + 1) // 2))
        return [_Need(5 * usual * scale if quantizes else None), _Need(scale, True, 1), zero_points]


def _typical(scales: list[float]) -> float:
    return float(np.median(scales))


def _values(case: Case, tensor: int, need: _Need) -> np.ndarray:
    shape, dtype = case.shape(tensor), case.dtype(tensor)
    if need.exactly is not None:
        return np.full(shape, need.exactly, NUMPY[dtype])
    random = np.random.default_rng(tensor)
    values: np.ndarray = np.atleast_1d(random.random(shape, np.float32))  # between 0 and 1, and worked on in place
    low, high = limits(dtype)
    if dtype == "boolean":
        values = values < 0.6
    elif dtype in (*QUANTIZED, *INDICES) and dtype not in F8:
        spread = math.inf if need.size is None else max(math.sqrt(3) * need.size, 1.5 * _FEWEST_STEPS)
        spread = min(spread, 2**8 if dtype in QUANTIZED else 8)
        centre = np.clip(0 if need.centre is None else need.centre, low, high)
        least = np.clip(centre + 1 if need.positive or need.octaves else centre - spread, low - 0.49, high)
        values *= np.clip(centre + spread, least, high + 0.49) - least
        values += least
        np.rint(values, out=values)
    else:
        size = min(need.size or (high if dtype in F8 else 1), high / 2)
        if need.octaves or values.size == 1:
            signs = (
                1 if need.positive or values.size == 1 else random.choice(np.array([-1, 1], np.float32), values.shape)
            )
            values = np.exp2((2 * values - 1) * (need.octaves or 1)) * (size * signs)
        else:
            values += 0.1 if need.positive else -0.5
            values *= size * (1.5 if need.positive else math.sqrt(12))
        if need.step:
            values = np.rint(values / need.step) * need.step
        np.clip(values, low, high, out=values)
    return values.astype(NUMPY[dtype], copy=False).reshape(shape)

"""Choosing each tensor's methods by the error that they leave in its layers' results, on a sample of its rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from narrowcast.formats.format import Format
from narrowcast.formats.groups import GroupQParams
from narrowcast.quantization.calibration_rules import kept_shares
from narrowcast.quantization.encoding import Encoding, awq_divisor, input_energy
from narrowcast.quantization.layer import UNBOUNDED
from narrowcast.quantization.plan import AWQ, CENTRE, CLIP, CORRECT_BIAS, GPTQ, ROW_SCALE, SMOOTH, Choice, Method
from narrowcast.quantization.rules import MethodRules
from narrowcast.quantization.statistics import Observation, TensorStatistics
from narrowcast.quantization.tails import Tail

_EXPONENTS = (0.35, 0.5, 0.65, 0.8)
# Above 1 is headroom, for a tensor whose range the samples had not yet shown in full.
_CLIPS = (4.0, 2.8, 2.0, 1.6, 1.25, 0.85, 0.7, 0.55, 0.4)
_MOST_ELEMENTS = 2**20
_ROWS_AT_ONCE = 32
_AWQ_EXPONENTS = (0.2, 0.35, 0.5, 0.7)
_AWQ_COLUMNS = 128
# A method must remove this share of the error to be worth its op, or the risk that the rows misled.
_WORTHWHILE = 0.1
# The sample can miss a rare row that matters, such as a first token's.
# So each channel's extreme counts once in this many calls.
_CALLS_PER_EXTREME = 16


class Errors(NamedTuple):
    within: float
    """On values like those of the samples."""
    beyond: float
    tail_index: float


class ErrorModel:
    """The error energy that a choice adds to the results of the layers that read one tensor."""

    def __init__(
        self,
        seen: Observation,
        weights: Sequence[np.ndarray],
        weight_format: Format,
        bounds: tuple[float, float] = UNBOUNDED,
    ) -> None:
        channels = len(seen.statistics.low)
        self._rows = seen.rows[:: -(seen.rows.size // -_MOST_ELEMENTS)]
        self._statistics = replace(seen.statistics, low=seen.unseen_range[0], high=seen.unseen_range[1])
        self._extremes = np.stack(seen.unseen_range)
        self._extreme_share = 1 / (seen.rows_per_call * _CALLS_PER_EXTREME)
        # Every column counts: one with huge weights is often all that an outlier channel feeds.
        self._weights, self._levels = weights, weight_format.limits[1]
        self._one_scale = weight_format.granularity == "tensor"
        self._gain = (
            sum(np.einsum("kn,kn->k", w, w, dtype=np.float64) for w in weights) if weights else np.ones(channels)
        )
        self._weight_errors: dict[bytes, float] = {}
        self._whole, self.tail = seen.statistics, Tail.of(seen, np.asarray(self._gain), bounds)

    def __call__(self, choice: Choice) -> float:
        return self.within_samples(choice) + self.beyond_samples(choice)

    def parts(self, choice: Choice) -> Errors:
        return Errors(self.within_samples(choice), self.beyond_samples(choice), self.tail.index)

    def beyond_samples(self, choice: Choice) -> float:
        """From clipping values that are rarer than any in calibration."""
        encoding = Encoding.of(choice, self._whole)
        if encoding.by_row or choice.format.dynamic:
            return 0.0
        return float(self.tail.clipping_error(encoding) @ (self._gain * encoding.divisor.astype(np.float64) ** 2))

    def within_samples(self, choice: Choice) -> float:
        encoding = Encoding.of(choice, self._statistics)
        error = self._squared_error(encoding, self._rows) + self._extreme_share * self._squared_error(
            encoding, self._extremes
        )
        return float(error @ (self._gain * encoding.divisor.astype(np.float64) ** 2)) + self._weight_error(
            encoding.divisor
        )

    @staticmethod
    def _squared_error(encoding: Encoding, rows: np.ndarray) -> np.ndarray:
        error = encoding.transformed(rows)
        error -= encoding.rounded(error)
        return np.asarray(np.einsum("rk,rk->k", error, error) / len(rows))

    def _weight_error(self, divisor: np.ndarray) -> float:
        if (key := divisor.tobytes()) not in self._weight_errors:
            squared_steps = 0.0
            for matrix in self._weights:
                absmax = np.zeros(matrix.shape[1], np.float32)
                for rows in (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(matrix), _ROWS_AT_ONCE)):
                    np.maximum(absmax, np.abs(matrix[rows] * divisor[rows, None]).max(axis=0), out=absmax)
                if self._one_scale:
                    absmax[:] = absmax.max()
                squared_steps += np.sum(np.square(absmax / self._levels, dtype=np.float64))
            # Bias correction takes out the inputs' mean, so only their variance meets the weights' rounding error.
            variance = np.sum(np.square(self._statistics.deviation / divisor, dtype=np.float64))
            self._weight_errors[key] = float(squared_steps / 12 * variance)
        return self._weight_errors[key]


def choose_methods(
    seen: Observation,
    error: Callable[[Choice], float],
    format: Format,
    scaling: str | None,
    rules: MethodRules,
    by_row: bool = False,
    bounds: tuple[float, float] = UNBOUNDED,
) -> Choice:
    """`scaling` names the method that may scale this tensor's channels, if any may."""
    last = (Method(ROW_SCALE),) if by_row else ()

    def best(options: Iterable[tuple[Method, ...]], unless_as_good: tuple[Method, ...] | None) -> tuple[Method, ...]:
        errors = {methods: error(Choice(format, methods + last)) for methods in options}
        if unless_as_good is not None:
            errors = {unless_as_good: (1 - _WORTHWHILE) * error(Choice(format, unless_as_good + last)), **errors}
        return min(errors, key=errors.__getitem__)

    scalings: list[tuple[Method, ...]] = [()]
    methods: tuple[Method, ...] = ()
    if scaling and rules.allows(scaling):
        fixed, optional = rules.value(scaling), not rules.demands(scaling)
        scalings = [(Method(scaling, (exponent,)),) for exponent in (_EXPONENTS if fixed is None else [fixed])]
        methods = best(scalings, () if optional else None)
        scalings += [()] if optional else []
    if scaling == SMOOTH and rules.allows(CENTRE):
        methods = best(((*scaled, Method(CENTRE)) for scaled in scalings), None if rules.demands(CENTRE) else methods)
    if by_row or not rules.allows(CLIP):
        return Choice(format, methods + last)
    if rules.calibration == "auto":
        share = rules.value(CLIP)
        most = _most_headroom(seen.statistics, bounds)
        tried = dict.fromkeys(min(share, most) for share in _CLIPS) if share is None else [share]
        clips = ((*methods, Method(CLIP, (share, share))) for share in tried)
        return Choice(format, best(clips, None if rules.demands(CLIP) else methods))
    encoding = Encoding.of(Choice(format, methods), seen.statistics)
    low, high = encoding.transformed(seen.statistics.low).min(), encoding.transformed(seen.statistics.high).max()
    shares = kept_shares(rules.calibration, encoding.transformed(seen.rows), float(low), float(high))
    return Choice(format, methods if shares == (1, 1) else (*methods, Method(CLIP, shares)))


def _most_headroom(seen: TensorStatistics, bounds: tuple[float, float]) -> float:
    """Codes past a Clip's bounds are wasted, and the Clip would no longer fold into an integer kernel."""
    ends = float(seen.low.min()), float(seen.high.max())
    return min((bound / end for bound, end in zip(bounds, ends, strict=True) if bound * end > 0), default=math.inf)


def choose_group_methods(
    format: Format, seen: TensorStatistics | None, weights: Sequence[np.ndarray], rules: MethodRules, searching: bool
) -> tuple[Method, ...]:
    """For weights in groups. `weights` are all that read the tensor, which share its scaling."""

    def wanted(method: str) -> bool:
        """At eight bits, a group's grid is too fine for a search to repay its time."""
        return rules.demands(method) or (rules.allows(method) and searching and format.bits < 8)

    share = rules.value(CLIP)
    methods = [Method(CLIP, () if share is None else (share,))] if wanted(CLIP) else []
    if seen is None:
        return tuple(methods)
    if wanted(AWQ) and (exponent := _awq_exponent(format, seen, weights, rules)) is not None:
        methods.insert(0, Method(AWQ, (exponent,)))
    return (*methods, *(Method(name) for name in (GPTQ, CORRECT_BIAS) if rules.allows(name)))


def _awq_exponent(
    format: Format, seen: TensorStatistics, weights: Sequence[np.ndarray], rules: MethodRules
) -> float | None:
    if (fixed := rules.value(AWQ)) is not None:
        return fixed
    step = -(sum(matrix.shape[1] for matrix in weights) // -(_AWQ_COLUMNS * len(weights)))
    columns = np.hstack([matrix[:, ::step] for matrix in weights])
    energy = input_energy(seen, centred=rules.allows(CORRECT_BIAS))

    def error(exponent: float) -> float:
        divisor = awq_divisor(exponent, seen)
        qparams = GroupQParams.fit(format, values := columns * divisor[:, None])
        residue = values - qparams.values(qparams.quantized(values))
        return float(np.einsum("kn,kn->k", residue, residue, dtype=np.float64) @ (energy / divisor**2))

    errors: dict[float | None, float] = {} if rules.demands(AWQ) else {None: (1 - _WORTHWHILE) * error(0)}
    errors |= {exponent: error(exponent) for exponent in _AWQ_EXPONENTS}
    return min(errors, key=errors.__getitem__)

"""How closely one tensor follows another, summed over samples, and whether that is close enough."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from narrowcast.data.signature import kind_of
from narrowcast.formats.format import F32, Format
from narrowcast.store.report import finite

_MASKED, _LEAST_F16, _VERY_LOW = -1e30, -65504.0, -9e3  # masks are written as -inf, the least float, -1e9 or -1e4
_PART_GAP = 16.0
_FEWEST_FOR_A_SIZE, _FEWEST_FOR_A_GAIN = 4, 32
_COUNT, _SIGNAL, _NOISE, _CROSS, _TOP_VALUE, _TOP_ERROR = range(6)


def precision(number_format: Format) -> int:
    """Significant bits. An integer format spends about four on the sign and on reaching the largest values."""
    if number_format.is_integer:
        return max((number_format.used_bits or number_format.bits) - 4, 3)
    return max(number_format.float_type.mantissa_bits + 1, 3)


@dataclass(frozen=True)
class Tolerance:
    formats: Collection[Format]
    given: float | None = None
    atol: float | None = None
    rtol: float | None = None

    @property
    def narrowest(self) -> Format:
        return min((F32, *self.formats), key=lambda found: (precision(found), found.bits, str(found)))

    @property
    def underflow(self) -> float:
        """A few of the least steps that the floats can take. Dead channels lie below it, and round to nothing."""
        floats = (found.float_type for found in (F32, *self.formats) if not found.is_scaled)
        return 4 * max(math.ldexp(1, 2 - 2 ** (kind.exponent_bits - 1) - kind.mantissa_bits) for kind in floats)

    @property
    def elementwise(self) -> bool:
        return self.atol is not None or self.rtol is not None

    @property
    def default(self) -> float:
        """Half of the format's significant bits must agree."""
        return float(2 ** (-precision(self.narrowest) / 2))

    @property
    def limit(self) -> float | None:
        """On the normalized error."""
        return self.given if self.given is not None or self.elementwise else self.default


@dataclass(frozen=True)
class _Difference:
    """Two float tensors in float64, with zeros in both wherever the reference is masked or either is not finite."""

    values: np.ndarray
    errors: np.ndarray
    outliers: np.ndarray
    """Values so far from the rest that they would hide its errors. Each is judged against itself."""
    new: int
    lost: int

    @classmethod
    def of(cls, reference: np.ndarray, other: np.ndarray) -> _Difference:
        wanted, got = (np.atleast_1d(array).astype(np.float64) for array in (reference, other))
        ordinary = (wanted > _VERY_LOW) & (wanted < -_MASKED)
        if ordinary.all() and np.isfinite(got).all():
            return cls(wanted, got - wanted, ~ordinary, 0, 0)
        outliers, masked = (wanted >= -_MASKED), wanted <= _MASKED
        low = (wanted <= _VERY_LOW) & ~masked
        if ordinary.any() and (-wanted[low] > 100 * np.abs(wanted[ordinary]).max()).all():
            outliers |= low
            # In float16 such a mask saturates or overflows.
            masked |= low & ((wanted == _LEAST_F16) | (wanted < _LEAST_F16) & np.isin(got, (_LEAST_F16, -np.inf)))
        special = masked | ~np.isfinite(wanted)
        alike = np.where(masked, got <= _VERY_LOW, (got == wanted) | np.isnan(got) & np.isnan(wanted))
        new, lost = ~np.isfinite(got) & ~alike, special & np.isfinite(got) & ~alike
        wanted, got = (np.where(special | new, 0.0, array) for array in (wanted, got))
        return cls(wanted, got - wanted, outliers & (wanted != 0), int(new.sum()), int(lost.sum()))

    def outlier_error(self) -> float:
        return float(np.abs(self.errors[self.outliers] / self.values[self.outliers]).max(initial=0))

    def ordinary(self) -> tuple[np.ndarray, np.ndarray]:
        if not self.outliers.any():
            return self.values, self.errors
        return np.where(self.outliers, 0.0, self.values), np.where(self.outliers, 0.0, self.errors)


def _sums(values: np.ndarray, errors: np.ndarray, axis: int | None) -> np.ndarray:
    """[the six sums, positions along `axis`]"""
    v, e = (
        x.reshape(1, -1) if axis is None else np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)
        for x in (values, errors)
    )
    products = (np.einsum("ij,ij->i", left, right) for left, right in ((v, v), (e, e), (v, e)))
    return np.stack([np.count_nonzero(v, axis=1), *products, *(np.abs(x).max(axis=1, initial=0) for x in (v, e))])


def _total(sums: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.concatenate([sums[:_TOP_VALUE].sum(axis), sums[_TOP_VALUE:].max(axis)])


def _ratio(error: float, size: float) -> float:
    return float(error / size) if size else math.inf if error else 0.0


def _normalized_error(total: np.ndarray) -> float:
    count, signal, noise, cross, top_value, top_error = total.tolist()
    error, gain = math.sqrt(_ratio(noise, signal)), abs(_ratio(cross, signal))
    # Rounding noise is unrelated to the signal. An error that is mostly one factor is a wrong scale.
    is_scale = count >= _FEWEST_FOR_A_GAIN and 2 * gain * gain > error * error
    return max(error, _ratio(top_error, 4 * top_value), 3 * gain if is_scale else 0.0)


def _worst_part(sums: np.ndarray, underflow: float) -> float:
    """Positions whose sizes lie far apart, with none between, are different quantities: boxes and scores, say."""
    sized = (sums[_COUNT] >= _FEWEST_FOR_A_SIZE) & (sums[_SIGNAL] > 0)
    sums = sums[:, sized]
    sizes = np.log(sums[_SIGNAL] / sums[_COUNT]) / 2
    order = np.argsort(sizes)
    parts = np.split(sums[:, order], np.flatnonzero(np.diff(sizes[order]) > math.log(_PART_GAP)) + 1, axis=1)
    return max(
        (_normalized_error(total) for total in map(_total, parts[:-1]) if total[_TOP_ERROR] > underflow), default=0.0
    )


def tensor_error(reference: np.ndarray, other: np.ndarray) -> float:
    """The normalized error of one tensor as a whole. For integers and text, the share of elements that differ."""
    if reference.shape != other.shape:
        return math.inf
    if kind_of(reference.dtype) != "f" or kind_of(other.dtype) != "f":
        return _ratio(int(np.count_nonzero(reference != other)), reference.size)
    with np.errstate(all="ignore"):
        found = _Difference.of(reference, other)
        total = _sums(*found.ordinary(), None)[:, 0]
    total[_COUNT] = 0  # a layer's errors are compared with each other, so none is weighted as a scale
    return math.inf if found.new or found.lost else max(_normalized_error(total), found.outlier_error())


def _family(dtype: np.dtype) -> str:
    return {"f": "float", "i": "integer", "u": "integer", "b": "bool"}.get(kind_of(dtype), "text")


class Agreement:
    """Of one output. What it keeps grows with the output's axes, and not with the samples."""

    def __init__(self, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self._misfit: str | None = None
        self._types: tuple[np.dtype, np.dtype] | None = None
        self._whole = np.zeros(6)
        self._by_position: dict[tuple[int, int], np.ndarray] = {}
        self._by_size: dict[int, np.ndarray] = {}  # samples, pooled by the power of two of their size
        self._probabilities = True
        self._elements = self._numbers = self._differing = self._outside = self._new = self._lost = 0
        self._absolute = self._relative = self._outlier_error = 0.0

    def add(self, reference: np.ndarray, other: np.ndarray) -> float:
        """Returns how far apart this sample is, so that the worst can be looked into."""
        self._types = reference.dtype, other.dtype
        family = _family(reference.dtype)
        if reference.shape != other.shape or family != _family(other.dtype):
            return self.misfit(f"{other.dtype}{list(other.shape)}", f"{reference.dtype}{list(reference.shape)}")
        before = self._outside, self._new + self._lost
        self._elements += reference.size
        if not reference.size:
            return 0.0
        if family != "float":
            self._differing += (differing := int(np.count_nonzero(reference != other)))
            if family == "integer":
                self._add_elements(
                    reference.astype(np.float64), other.astype(np.float64) - reference.astype(np.float64)
                )
            # Without an allowance, integers too large for float64 must still be equal.
            if family != "integer" or not (self._tolerance.atol or self._tolerance.rtol):
                self._outside = before[0] + differing
            error = differing / reference.size
        else:
            with np.errstate(all="ignore"):
                error = self._add_floats(reference, other)
        if self._new + self._lost > before[1]:
            return math.inf
        return error + (self._tolerance.elementwise and self._outside > before[0])

    def misfit(self, got: str, wanted: str) -> float:
        """For a sample whose values cannot be paired."""
        self._misfit = self._misfit or f"it is {got}, but should be {wanted}"
        return math.inf

    @property
    def is_blank(self) -> bool:
        """The reference held nothing, or no finite float but zero, so any weights might have given it."""
        floats = self._types is not None and _family(self._types[0]) == "float"
        return not self._elements or (floats and not self._whole[_COUNT])

    def _add_elements(self, values: np.ndarray, errors: np.ndarray) -> None:
        sizes, errors = np.abs(np.atleast_1d(values)), np.abs(np.atleast_1d(errors))
        self._absolute = max(self._absolute, float(errors.max()))
        self._relative = max(self._relative, float((errors[sizes > 0] / sizes[sizes > 0]).max(initial=0)))
        self._outside += int(np.sum(errors > (self._tolerance.atol or 0) + (self._tolerance.rtol or 0) * sizes))

    def _add_floats(self, reference: np.ndarray, other: np.ndarray) -> float:
        found = _Difference.of(reference, other)
        self._add_elements(found.values, found.errors)
        self._numbers += int(np.count_nonzero(~np.isnan(reference)))
        self._new, self._lost = self._new + found.new, self._lost + found.lost
        self._outlier_error = max(self._outlier_error, found.outlier_error())
        values, errors = found.ordinary()
        self._probabilities &= bool((values >= 0).all() and np.allclose(values.sum(-1), 1, atol=0.02))
        total = _sums(values, errors, None)[:, 0]
        self._whole = _total(np.stack([self._whole, total], -1))
        size = math.frexp(_ratio(total[_SIGNAL], total[_COUNT]) ** 0.5)[1]
        self._by_size[size] = _total(np.stack([self._by_size.get(size, 0 * total), total], -1))
        worst = max(_normalized_error(total), found.outlier_error())
        for axis in (axis for axis, length in enumerate(values.shape) if length > 1):
            sums = _sums(values, errors, axis)
            worst = worst if self._probabilities else max(worst, _worst_part(sums, self._tolerance.underflow))
            both = self._by_position.get((values.ndim, axis), sums[:, :0]), sums
            length = max(part.shape[1] for part in both)
            padded = [np.pad(part, ((0, 0), (0, length - part.shape[1]))) for part in both]
            self._by_position[values.ndim, axis] = _total(np.stack(padded, -1))
        return worst

    def _part_error(self) -> float:
        if self._probabilities:  # small probabilities are the same quantity as large ones
            return 0.0
        groupings = [*self._by_position.values(), np.stack(list(self._by_size.values()), -1)]
        return max(_worst_part(sums, self._tolerance.underflow) for sums in groupings)

    def summary(self) -> dict[str, Any]:
        """For JSON. `problems` is empty if the output agrees."""
        assert self._types
        family, tolerance = _family(self._types[0]), self._tolerance
        whole, part = max(_normalized_error(self._whole), self._outlier_error), self._part_error()
        error = max(whole, part) if family == "float" else _ratio(self._differing, self._elements)
        exact = family != "float" and tolerance.given is None and tolerance.narrowest == F32
        too_far = tolerance.limit is not None and not error <= (0 if exact else tolerance.limit)
        by = f", by at most {self._absolute:,.0f}" if family == "integer" and self._absolute else ""
        where = "a part that is much smaller than the rest" if part > 2 * whole else "it"
        checks = {
            str(self._misfit): self._misfit,
            f"{self._new:,} values are NaN or inf, and are not in the reference": self._new,
            f"{self._lost:,} values are masked, NaN or inf in the reference only": self._lost,
            "the reference is all NaN, so nothing was compared": family == "float"
            and self._elements
            and not self._numbers,
            f"{where} has a normalized error of {error:.3g}": too_far and family == "float",
            f"{self._differing:,} of {self._elements:,} values differ{by}": too_far and family != "float",
            f"{self._outside:,} of {self._elements:,} values are outside atol and rtol": tolerance.elementwise
            and self._outside,
        }
        signal, noise = self._whole[[_SIGNAL, _NOISE]]
        numeric = family in ("float", "integer") and self._elements
        return {
            "types": [str(dtype) for dtype in self._types],
            "max_absolute_error": finite(self._absolute) if numeric else None,
            "max_relative_error": finite(self._relative) if numeric else None,
            "sqnr_db": finite(10 * (math.log10(signal) - math.log10(noise))) if signal and noise else None,
            "normalized_error": None if self._misfit else finite(error),
            "new_nan_or_inf": self._new,
            "problems": [problem for problem, found in checks.items() if found],
        }

"""Comparing a target's outputs with the reference."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from narrowcast.tools.onednn.case import Case, shape_text
from narrowcast.tools.onednn.dtypes import NUMPY
from narrowcast.tools.onednn.reference.evaluation import evaluate
from narrowcast.tools.onednn.reference.noisy import MARGIN, Noisy, blocks, half_step, round_to, same

_LEAST_TELLING_SHARE = 0.02


@dataclass
class ResultCheck:
    errors: int = 0
    total: int = 0
    first_error: str = ""
    doubt: str = ""
    """Why a match means little."""


def compare(case: Case, inputs: Mapping[int, np.ndarray], outputs: Mapping[int, np.ndarray]) -> ResultCheck:
    comparison = ResultCheck()
    for tensor, expected in evaluate(case, inputs).items():
        got, dtype = outputs[tensor], case.dtype(tensor)
        if (got.shape, got.dtype) != (expected.shape, NUMPY[dtype]):
            errors, telling = max(expected.values.size, 1), 0
            problem = f"is {got.dtype} {shape_text(got.shape)}, and not {dtype} {shape_text(expected.shape)}"
        else:
            with np.errstate(all="ignore"):
                errors, telling, problem = _compare_values(got, expected, dtype)
        comparison.errors += errors
        comparison.total += expected.values.size
        if errors and not comparison.first_error:
            comparison.first_error = f"tensor {tensor} {problem}"
        if telling < _LEAST_TELLING_SHARE * got.size and not _is_zero_by_design(case, tensor):
            comparison.doubt = f"{got.size - telling} of {got.size} values of tensor {tensor} are zero or unbounded"
    return comparison


def _compare_values(got: np.ndarray, expected: Noisy, dtype: str) -> tuple[int, int, str]:
    """A value passes if something within the margin of the reference rounds to it."""
    errors, telling, problem = 0, 0, ""
    for index in blocks(expected.shape):
        values, squares = Noisy(expected.values, expected.noise).read(index)
        found, margin = got[index].astype(np.float64), 0 if squares is None else MARGIN * np.sqrt(squares)
        unbounded = np.isinf(margin)
        if dtype in ("f16", "bf16"):
            # Only a cast has to round to the nearest. A kernel that computes in the type may give either neighbour.
            margin = margin + np.where(margin > 0, half_step(values, dtype), 0)
        low, high = round_to(values - margin, dtype), round_to(values + margin, dtype)
        right = ((low <= found) & (found <= high)) | same(found, values) | unbounded
        telling += int(np.count_nonzero(((low > 0) | (high < 0) | (dtype == "boolean")) & ~unbounded))
        errors += right.size - int(np.count_nonzero(right))
        if errors and not problem:
            first = np.unravel_index(np.argmin(right), right.shape)
            place = [int(offset) + (part.start or 0) for offset, part in zip(first, index, strict=True)]
            problem = f"is {found[first]:.9g} at {place}, and not between {low[first]:.9g} and {high[first]:.9g}"
    return errors, telling, problem


def _is_zero_by_design(case: Case, tensor: int) -> bool:
    op = case.producers()[tensor]
    return op.kind == "GenIndex" or (op.kind == "Clamp" and op.attrs["min"] == op.attrs["max"])

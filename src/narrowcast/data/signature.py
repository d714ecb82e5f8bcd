"""What a model takes, and making a user's arrays fit it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.errors import InputError, brief


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...] | None
    """A string stands for a dynamic dimension. None if not even the rank is stated."""

    def __str__(self) -> str:
        dimensions = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.name} {self.dtype}[{dimensions}]"

    def fixed(self, axis: int) -> int | None:
        size = self.shape[axis] if self.shape and axis < len(self.shape) else None
        return size if isinstance(size, int) else None

    def conform(self, given: object, where: str) -> np.ndarray:
        """`given` as this input. Only mismatches that lose nothing are mended."""
        try:
            array = np.asarray(given)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{where}: {self.name!r} is not an array ({brief(error)}). Give NumPy arrays.") from error
        shape = array.shape
        if self.shape and array.ndim == len(self.shape) - 1:
            array = array[None]
        if self.shape is not None and (
            array.ndim != len(self.shape)
            or any(self.fixed(axis) not in (None, n) for axis, n in enumerate(array.shape))
        ):
            raise InputError(
                f"{where}: {self.name!r} has the shape {list(shape)}, but the model takes {self}. Reshape it."
            )
        return array if array.dtype == self.dtype else self._converted(array, where)

    def _converted(self, array: np.ndarray, where: str) -> np.ndarray:
        # Integers for a float input are refused: they are usually pixels or audio that nobody has scaled yet.
        if any(array.dtype.kind in kinds and self.dtype.kind in kinds for kinds in ("f", "iub", "UO")):
            with np.errstate(over="ignore"):
                converted = array.astype(self.dtype)
            is_float = self.dtype.kind == "f"
            if np.array_equal(np.isinf(converted), np.isinf(array)) if is_float else np.array_equal(converted, array):
                return converted
            raise InputError(
                f"{where}: {self.name!r} has values that {self.dtype} cannot hold. The model takes {self}."
            )
        raise InputError(
            f"{where}: {self.name!r} has the type {array.dtype}, but the model takes {self}. "
            f"Prepare it as the model expects, and convert it to {self.dtype}."
        )


def require_names(given: Collection[object], inputs: Sequence[TensorSpec], where: str) -> None:
    if missing := [spec for spec in inputs if spec.name not in given]:
        raise InputError(
            f"{where} lacks the model's input {', '.join(map(str, missing))}. "
            f"It has {', '.join(repr(name) for name in given) or 'nothing'}: name each array after its input."
        )

"""What a model takes, and making a user's arrays fit it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from narrowcast.errors import InputError, brief


def kind_of(dtype: np.dtype) -> str:
    """NumPy's letter for the kind, which the types of ml_dtypes mostly lack."""
    if dtype.type.__module__ != ml_dtypes.__name__:
        return dtype.kind
    return "f" if "float" in dtype.name else dtype.name[0]


def as_numpy(given: Any) -> np.ndarray:
    """Also takes a PyTorch tensor on any device, which is known by its methods so that torch is never imported."""
    if not (hasattr(given, "detach") and hasattr(given, "cpu")):
        return np.asarray(given)
    tensor = given.detach().cpu()
    if narrow := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None):
        return np.asarray(tensor.float().numpy().astype(narrow))
    return np.asarray(tensor.numpy())


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...] | None
    """A string stands for a dynamic dimension. None if not even the rank is stated."""
    index_limit: int | None = None
    """The input indexes a table with this many rows, so its values must be below it."""
    length_limit: int | None = None
    """The input holds tokens, and the graph's position table has room for this many."""

    computed_shape: bool = field(default=False, compare=False)
    """The output's shape depends on what the model's layers compute."""
    picks_rows: bool = field(default=False, compare=False)
    """That is because it holds only the rows that passed a test."""
    is_ranked: bool = field(default=False, compare=False)
    """The order of its rows depends on that too."""
    least_score: float = field(default=0.0, compare=False)
    """The threshold of the graph's NonMaxSuppression."""

    def __str__(self) -> str:
        dimensions = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.name} {self.dtype}[{dimensions}]"

    def fixed(self, axis: int) -> int | None:
        size = self.shape[axis] if self.shape and axis < len(self.shape) else None
        return size if isinstance(size, int) else None

    def takes(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape) and all(self.fixed(axis) in (None, n) for axis, n in enumerate(shape))
        )

    def conform(self, given: object, where: str) -> np.ndarray:
        """`given` as this input. Only mismatches that lose nothing are mended."""
        try:
            array = as_numpy(given)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{where}: {self.name!r} is not an array ({brief(error)}). Give NumPy arrays.") from error
        shape = array.shape
        if self.shape and array.ndim == len(self.shape) - 1:
            array = array[None]
        if not self.takes(array.shape):
            raise InputError(
                f"{where}: {self.name!r} has the shape {list(shape)}, but the model takes {self}. Reshape it."
            )
        return array if array.dtype == self.dtype else self._convert(array, where)

    def _convert(self, array: np.ndarray, where: str) -> np.ndarray:
        # Integers for a float input are refused: they are usually pixels or audio that nobody has scaled yet.
        if any(kind_of(array.dtype) in kinds and kind_of(self.dtype) in kinds for kinds in ("f", "iub", "UO")):
            with np.errstate(over="ignore", invalid="ignore"):
                if kind_of(self.dtype) == "f":
                    # Not every pair of narrow types has a cast, and some overflow to NaN rather than to inf.
                    converted = array.astype(np.promote_types(np.float32, array.dtype), copy=False).astype(self.dtype)
                    fits = np.array_equal(np.isfinite(converted), np.isfinite(array))
                else:
                    converted = array.astype(self.dtype)
                    fits = np.array_equal(converted, array)
            if fits:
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

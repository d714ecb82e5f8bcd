"""An ONNX Runtime session as a Runner."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.formats.dtypes import from_bytes, load_extended, to_bytes
from narrowcast.runtimes.runner import Runner

# The types that the runtime's bindings refuse or return as bare bytes: its name, ONNX's number and the NumPy type.
_EXTENDED = (
    ("bfloat16", 16, "bfloat16"),
    ("float8e4m3fn", 17, "float8_e4m3fn"),
    ("float8e4m3fnuz", 18, "float8_e4m3fnuz"),
    ("float8e5m2", 19, "float8_e5m2"),
    ("float8e5m2fnuz", 20, "float8_e5m2fnuz"),
    ("uint4", 21, "uint4"),
    ("int4", 22, "int4"),
    ("float4e2m1", 23, "float4_e2m1fn"),
    ("float8e8m0", 24, "float8_e8m0fnu"),
)
_DTYPES = {number: kind for _, number, kind in _EXTENDED}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}
_TYPE_NAMES = {f"tensor({name})" for name, _, _ in _EXTENDED}


class OrtRunner(Runner):
    def __init__(self, session: Any) -> None:
        self._session = session
        self._outputs = [(port.name, port.type) for port in session.get_outputs()]
        self._takes_extended = any(port.type in _TYPE_NAMES for port in session.get_inputs())
        self._gives_extended = any(kind in _TYPE_NAMES for _, kind in self._outputs)

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        given = dict(feeds)
        if self._takes_extended:
            given |= {name: _value(x) for name, x in feeds.items() if str(getattr(x, "dtype", "")) in _NUMBERS}
        if not self._gives_extended:
            outputs: list[np.ndarray] = self._session.run(None, given)
            return outputs
        tensors = [name for name, kind in self._outputs if kind.startswith("tensor")]
        values = self._session.run_with_ort_values(tensors, {name: _value(array) for name, array in given.items()})
        found = dict(zip(tensors, map(_array, values), strict=True))
        # Only the plain call can bring sequences and maps into Python.
        if others := [name for name, _ in self._outputs if name not in found]:
            found |= zip(others, self._session.run(others, given), strict=True)
        return [found[name] for name, _ in self._outputs]

    @property
    def model(self) -> Any:
        return self._session


class SequentialRunner(OrtRunner):
    """For a provider that takes one call at a time."""

    def __init__(self, session: Any) -> None:
        super().__init__(session)
        self._turn = threading.Lock()

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        with self._turn:
            return super().__call__(feeds)


def _value(given: Any) -> Any:
    from onnxruntime import OrtValue

    if isinstance(given, OrtValue):
        return given
    array = np.asarray(given, order="C")
    if array.dtype.name not in _NUMBERS:
        return OrtValue.ortvalue_from_numpy(array)
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, _NUMBERS[array.dtype.name])
    if (raw := to_bytes(array)).size:
        ctypes.memmove(value.data_ptr(), raw.ctypes.data, raw.size)
    return value


def _array(value: Any) -> np.ndarray:
    if (dtype := _DTYPES.get(value.element_type())) is None:
        return np.array(value.numpy())
    raw = np.empty(value.tensor_size_in_bytes(), np.uint8)
    if raw.size:
        ctypes.memmove(raw.ctypes.data, value.data_ptr(), raw.size)
    return from_bytes(raw, load_extended(dtype), value.shape())

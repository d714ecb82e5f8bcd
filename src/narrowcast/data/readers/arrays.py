"""Reading .npz and .npy files a sample at a time, and writing outputs to one."""

from __future__ import annotations

import math
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from tokenize import TokenError
from typing import IO, Any, Protocol

import numpy as np
from numpy.lib import format as npy

from narrowcast.data import limits
from narrowcast.data.readers.reading import Item, Reading
from narrowcast.data.signature import kind_of, require_names
from narrowcast.errors import InputError, brief

SUFFIXES = (".npz", ".npy")
# zipfile raises RuntimeError for a password or an unknown compression, and NumPy the last two for a damaged header.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, SyntaxError, TokenError)


class Rows(Protocol):
    shape: tuple[int, ...]

    def take(self, rows: int) -> Any:
        """The next `rows` along axis 0."""

    def whole(self) -> Any: ...


class _Stored:
    """One array in a file."""

    def __init__(self, stream: IO[bytes], name: str, path: Path) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._by_column, self._dtype = read_header(stream)
        self._stream, self._what, self._next = stream, f"{name!r} in {path}", 0
        self._mapped: np.ndarray | None = None
        if self._dtype.hasobject:
            raise InputError(
                f"{self._what} holds Python objects, which are never unpickled. Save a plain array; "
                "samples of different shapes can be saved as a folder with a file for each."
            )
        if min(self.shape, default=0) < 0:
            raise ValueError("a size is negative")
        self.bytes = math.prod(self.shape) * self._dtype.itemsize

    def whole(self) -> np.ndarray:
        array = self._read(self.shape[::-1]).T if self._by_column else self._read(self.shape)
        return np.asarray(array, order="C")

    def take(self, rows: int) -> np.ndarray:
        if not self._by_column:
            return self._read((rows, *self.shape[1:]))
        limits.check_shape(f"A sample of {self._what}", (rows, *self.shape[1:]))
        if self._mapped is None:
            # Each row is spread over the whole array, so it is unpacked to disk rather than into memory.
            with TemporaryFile() as unpacked:
                shutil.copyfileobj(self._stream, unpacked)
                unpacked.flush()
                self._mapped = np.memmap(unpacked, self._dtype, "r", shape=self.shape, order="F")
        self._next += rows
        return np.array(self._mapped[self._next - rows : self._next], order="C")

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        limits.check_shape(f"A sample of {self._what}", shape)
        return np.frombuffer(self._stream.read(math.prod(shape) * self._dtype.itemsize), self._dtype).reshape(shape)


def read_rows(path: Path, reading: Reading) -> Iterator[Item]:
    """A file in which axis 0 counts the samples."""
    with _open_arrays(path, reading) as arrays:
        yield from rows_as_feeds(arrays, reading, path)


def read_feed(path: Path, reading: Reading) -> Item:
    """A file that is one whole feed. It is checked here, where a message can name it."""
    with _open_arrays(path, reading) as arrays:
        item = {name: array.whole() for name, array in arrays.items()}
    return item | {spec.name: spec.conform(item[spec.name], str(path)) for spec in reading.inputs}


@contextmanager
def _open_arrays(path: Path, reading: Reading) -> Iterator[dict[str, _Stored]]:
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as stream:
            if suffix == ".npy":
                name = reading.only_input(path, "one array")[0].name
                arrays = {name: _Stored(stream, name, path)}
            else:
                archive = zipfile.ZipFile(stream)
                files = {file.removesuffix(".npy"): file for file in archive.namelist()}
                require_names(files, reading.inputs_for(files), str(path))
                arrays = {name: _Stored(archive.open(files[name]), name, path) for name in reading.wanted(files)}
            limits.check_amount(path, 1, sum(array.bytes for array in arrays.values()))
            yield arrays
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a whole {suffix} file ({brief(error, 120)}). "
            f"Save it again with numpy.{'save' if suffix == '.npy' else 'savez'}."
        ) from error


def rows_as_feeds(arrays: Mapping[str, Rows], reading: Reading, source: object) -> Iterator[Item]:
    inputs = reading.inputs
    # Arrays that lack only their batch axis are one sample. Cut along axis 0, a text would become its single tokens.
    unbatched = all(spec.shape and len(spec.shape) > 1 and spec.takes((1, *arrays[spec.name].shape)) for spec in inputs)
    # So are arrays of exactly the model's fixed shapes, where those have no axis 0 in common.
    firsts = {(spec.shape or (0,))[0] for spec in inputs}
    fixed = all(spec.shape == arrays[spec.name].shape for spec in inputs) and (len(firsts) > 1 or firsts == {0})
    if inputs and (unbatched or fixed):
        yield {name: array.whole() for name, array in arrays.items()}
        return
    if scalars := [name for name, array in arrays.items() if not array.shape]:
        raise InputError(
            f"{scalars[0]!r} in {source} is a scalar, but axis 0 must count the samples. Repeat it for each."
        )
    counts = {name: array.shape[0] for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        raise InputError(f"The arrays in {source} differ in length along axis 0, which counts the samples: {counts}.")
    # An array with one axis more than its input holds a whole input in each row. Otherwise its rows are the batch.
    whole = {
        spec.name for spec in inputs if spec.shape is not None and len(arrays[spec.name].shape) == len(spec.shape) + 1
    }
    batch = 1 if whole else max((spec.fixed(0) or 1 for spec in inputs), default=1)
    count = max(counts.values(), default=0)
    limits.check_amount(source, count // batch)
    if count % batch:
        raise InputError(
            f"There are {count} samples in {source}, but the model takes exactly {batch} at a time. Give a multiple."
        )
    for _ in range(count // batch):
        yield {name: array.take(batch)[0 if name in whole else slice(None)] for name, array in arrays.items()}


def as_array(output: object) -> np.ndarray:
    """A runtime's output as one array.

    A sequence of tensors is stacked or, if their shapes differ, flattened and joined. A list of dicts, which is how
    scikit-learn's models give probabilities, has a row for each dict and a column for each key, in sorted order.
    """
    if isinstance(output, Mapping):
        return np.array([output[key] for key in sorted(output)], np.float32)
    if not isinstance(output, list | tuple):
        return np.empty(0, np.float32) if output is None else np.asarray(output)
    parts = [as_array(part) for part in output]
    if len({part.shape for part in parts}) > 1:
        return np.concatenate([part.ravel() for part in parts])
    return np.stack(parts) if parts else np.empty(0, np.float32)


def storable(array: np.ndarray) -> np.ndarray:
    """In a type that an .npz file can hold."""
    if array.dtype.type.__module__ == np.__name__:
        return array.astype(str) if array.dtype.hasobject else array
    return array.astype(np.float32 if kind_of(array.dtype) == "f" else np.int8)


def write_npz(path: Path, arrays: Iterable[tuple[str, Iterable[np.ndarray]]]) -> None:
    """Each array comes in parts, which are read twice and joined along axis 0, so only one is in memory at a time."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, parts in arrays:
            shapes, dtypes = zip(*((part.shape, part.dtype) for part in parts), strict=True)
            shape, dtype = (sum(shape[0] for shape in shapes), *shapes[0][1:]), np.result_type(*set(dtypes))
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(member, header)
                for part in parts:
                    member.write(part.astype(dtype, copy=False).tobytes())

"""Knowing a model by the content of its files, wherever they lie."""

from __future__ import annotations

import hashlib
import mmap
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Weights = Callable[[Path], dict[str, Path]]
"""For a file: the others that it names, by those names."""

_COARSEST_FILE_CLOCK_NS = 2 * 10**9


def no_weights(file: Path) -> dict[str, Path]:
    return {}


def onnx_weights(file: Path) -> dict[str, Path]:
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(b"location") < 0:  # the key that names another file. Parsing would cost more than a load
            return {}
    import onnx

    from narrowcast.backends.onnx.io.external import external_locations, weight_file

    locations = external_locations(onnx.load(file, format="protobuf", load_external_data=False))
    return {location: file.parent / location for location in locations if weight_file(file, location)}


class Contents(NamedTuple):
    digest: str
    stamps: dict[str, list[int]]
    """What the file system said of each file, just before it was read."""
    is_settled: bool
    """The files were old enough that any further change must show in their stamps."""

    @classmethod
    def of(cls, file: Path, weights: Weights) -> Contents:
        now, digest, stamps = time.time_ns(), hashlib.sha256(), {str(file.absolute()): stamp_of(file)}
        for name, part in {"": file, **weights(file)}.items():
            stamps.setdefault(str(part.absolute()), stamp_of(part))
            with part.open("rb") as stream:
                digest.update(ascii(name).encode() + hashlib.file_digest(stream, "sha256").digest())
        changed = max(max(stamp[:2]) for stamp in stamps.values())
        return cls(digest.hexdigest()[:32], stamps, now - changed > _COARSEST_FILE_CLOCK_NS)

    @property
    def is_current(self) -> bool:
        return all(Path(file).exists() and stamp_of(Path(file)) == stamp for file, stamp in self.stamps.items())


def stamp_of(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino, status.st_dev]

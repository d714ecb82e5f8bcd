"""Compiled engines, kept on disk for the next load.

An entry is a folder that is named by its key and by the checksum of its files. It appears and goes by one rename, so a
reader needs no lock, and a cache that is read-only still serves.
"""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import sys
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from narrowcast.runtimes.contents import Contents, Weights
from narrowcast.version import __version__

Engine = TypeVar("Engine")

VARIABLE = "NARROWCAST_CACHE_PATH"
_ROOT = "engines-1"  # the layout's version: a release with another keeps apart from this one
_MOST_BYTES = 4 * 2**30
_ALWAYS_KEPT = 6  # the candidates of one search
_MOST_NOTES = 1000
_ENTRY = re.compile(r"[0-9a-f]{32}\.[0-9a-f]{8}\.engine")
_SCRAP = re.compile(r"[0-9a-f]{32}\.([0-9a-f]{32}\.partial|lock)")
_NOTE = re.compile(r"[0-9a-f]{32}\.contents")
_ISA_LIMITS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")


class CacheWarning(UserWarning):
    """A cache was asked for, and the model was opened without it."""


@dataclass(frozen=True)
class EngineCache:
    folder: Path
    key: str = ""
    """Whatever else the caller's engines depend on, such as the digest of a strategy."""

    @classmethod
    def named(cls, folder: str | os.PathLike[str] | None = None, key: str = "") -> EngineCache | None:
        """In `folder`, or else where NARROWCAST_CACHE_PATH says. None if neither names one."""
        folder = folder or os.environ.get(VARIABLE)
        return cls(Path(folder).expanduser().absolute(), key) if folder else None

    @property
    def _root(self) -> Path:
        return self.folder / _ROOT

    def engine(
        self,
        sources: dict[Path, Weights],
        settings: object,
        build: Callable[[Path], None],
        load: Callable[[Path], Engine],
    ) -> Engine:
        """`load` of a folder that `build` has filled, now or for the same sources and settings on this kind of host."""
        contents = [self._contents(file, weights) for file, weights in sources.items()]
        key = _digest([__version__, self.key, _host(), settings, [found.digest for found in contents]])
        with suppress(LookupError):
            return self._load(key, load)
        self._root.mkdir(parents=True, exist_ok=True)
        with self._turn(key, wait=True) as partial:
            with suppress(LookupError):  # another process may have been first
                return self._load(key, load)
            for damaged in self._entries(key):
                _remove(damaged, partial)
            partial.mkdir()
            build(partial)
            if not all(found.is_current for found in contents):
                raise RuntimeError("the model changed while it was compiled")
            entry = partial.rename(self._root / f"{key}.{_checksum(partial)}.engine")
            try:
                engine = load(entry)
            except Exception:
                _remove(entry, partial)
                raise
        self._tidy()
        return engine

    def _load(self, key: str, load: Callable[[Path], Engine]) -> Engine:
        for entry in self._entries(key):
            with suppress(Exception):  # whatever a runtime makes of an entry that has just been removed
                if _checksum(entry) == entry.name.split(".")[1]:
                    with suppress(OSError):
                        os.utime(entry)
                    return load(entry)
        raise LookupError(key)

    def _contents(self, file: Path, weights: Weights) -> Contents:
        """Hashing a model can take as long as compiling it, so the digest is noted until its files change."""
        note = self._root / f"{_digest(str(file.absolute()))}.contents"
        with suppress(OSError, ValueError, TypeError):
            check, _, text = note.read_text(encoding="ascii").partition(" ")
            if check == _digest(text) and (noted := Contents(*json.loads(text))).is_current:
                return noted
        found = Contents.of(file, weights)
        if found.is_settled:
            with suppress(OSError):
                self._root.mkdir(parents=True, exist_ok=True)
                text = json.dumps(found)
                note.write_text(f"{_digest(text)} {text}", encoding="ascii")
                for old in self._newest_first(_NOTE)[_MOST_NOTES:]:
                    old.unlink()
        return found

    @contextmanager
    def _turn(self, key: str, wait: bool) -> Iterator[Path]:
        """The sole right to change this key's entry, and an unused path to do it in."""
        from filelock import FileLock

        with FileLock(self._root / f"{key}.lock", timeout=-1 if wait else 0):
            partial = self._root / f"{key}.{uuid.uuid4().hex}.partial"  # its own, as not every network disk locks
            try:
                yield partial
            finally:
                shutil.rmtree(partial, ignore_errors=True)

    def _entries(self, key: str) -> list[Path]:
        return [entry for entry in self._newest_first(_ENTRY) if entry.name.startswith(key)]

    def _newest_first(self, pattern: re.Pattern[str]) -> list[Path]:
        used = {}
        for path in self._root.glob("*"):
            if pattern.fullmatch(path.name) and not path.is_symlink():
                with suppress(OSError):
                    used[path] = path.stat().st_mtime_ns
        return sorted(used, key=used.__getitem__, reverse=True)

    def _tidy(self) -> None:
        """Each step may fail: another process may be at work here, and Windows keeps a file that is in use."""
        total = 0
        for place, entry in enumerate(self._newest_first(_ENTRY)):
            with suppress(OSError):
                total += sum(file.stat().st_size for file in _files(entry))
                if place >= _ALWAYS_KEPT and total > _MOST_BYTES:
                    with self._turn(entry.name[:32], wait=False) as partial:
                        _remove(entry, partial)
        kept = {entry.name[:32] for entry in self._newest_first(_ENTRY)}
        for scrap in self._newest_first(_SCRAP):  # of entries that are gone, or whose builder was killed
            if (key := scrap.name[:32]) not in kept or scrap.suffix == ".partial":
                with suppress(OSError), self._turn(key, wait=False):
                    (shutil.rmtree if scrap.is_dir() else os.unlink)(scrap)


def user_cache() -> Path:
    """A folder that only this user can read or write. Without a home to hold it, it lasts as long as the process."""
    try:
        if sys.platform == "win32":
            parent = Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local")
        else:
            usual = "Library/Caches" if sys.platform == "darwin" else ".cache"
            parent = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / usual)
        (folder := parent.absolute() / "narrowcast").mkdir(mode=0o700, parents=True, exist_ok=True)
        if sys.platform != "win32" and folder.stat().st_uid != os.getuid():
            raise PermissionError(folder)
        folder.chmod(0o700)
    except (OSError, RuntimeError):
        return Path(_temporary_cache().name)
    return folder


@cache
def _temporary_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="narrowcast-", ignore_cleanup_errors=True)


def _remove(entry: Path, by_way_of: Path) -> None:
    shutil.rmtree(entry.rename(by_way_of))


def _files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.is_file())


def _checksum(folder: Path) -> str:
    """It guards against damage, not against people, and is read on every load, so it is the quickest that there is."""
    checksum, block = 0, bytearray(2**18)
    for file in _files(folder):
        checksum = zlib.crc32(ascii([file.relative_to(folder).as_posix(), file.stat().st_size]).encode(), checksum)
        with file.open("rb", buffering=0) as stream:
            while count := stream.readinto(block):
                checksum = zlib.crc32(memoryview(block)[:count], checksum)
    return f"{checksum:08x}"


def _digest(content: object) -> str:
    return sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def _host() -> list[object]:
    """Code is made for one kind of processor, and weights are packed for its kernels."""
    return [platform.system(), platform.machine(), _processor(), *map(os.getenv, _ISA_LIMITS)]


@cache
def _processor() -> list[object]:
    from archspec.cpu import brand_string, detect

    return [brand_string(), sorted(detect.detected_info().features)]

"""Folders for files that must not outlast their run, even one that is killed."""

from __future__ import annotations

import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from narrowcast.store.replacing import is_unfinished, undo

LOCK = "lock"
_NAME = re.compile(r"\.narrowcast-scratch-[0-9a-f]{32}")
_REPLACING_SECONDS = 30


def hold(folder: Path, seconds: float = 0) -> BaseFileLock:
    """Raises TimeoutError if another run holds it. The system lets go for a process that dies."""
    lock = FileLock(folder / LOCK, timeout=seconds, thread_local=False)
    lock.acquire()
    return lock


class Scratch:
    """A new folder in `parent`. Making one removes those there that no living run holds."""

    def __init__(self, parent: Path, mode: int = 0o777) -> None:
        parent = parent.absolute()
        self._made = [folder for folder in (parent, *parent.parents) if not folder.exists()]
        self.path = parent / f".narrowcast-scratch-{uuid.uuid4().hex}"
        _remove_abandoned(parent)
        self.path.mkdir(mode, parents=True)
        self._lock = hold(self.path)

    def keep_only(self, kept: Path) -> None:
        for path in self.path.iterdir():
            with suppress(OSError):  # Windows keeps a file that is still mapped
                if path.is_dir() and path != kept:
                    shutil.rmtree(path)
                elif path.is_file() and path.name != LOCK:
                    path.unlink()

    def remove(self) -> None:
        """Also the folders that were made for it, unless something else has come to be in them."""
        try:
            undo(self.path)  # if this fails, the old files stay here for the next run to put back
        finally:
            self._lock.release()
        shutil.rmtree(self.path, ignore_errors=True)
        with suppress(OSError):
            for folder in self._made:
                folder.rmdir()


def restore(parent: Path) -> None:
    """Wait for a run that is replacing files in `parent`, or put back the old ones if it was killed."""
    for folder in filter(is_unfinished, _scratch_folders(parent)):
        _take_over(folder, _REPLACING_SECONDS)


def _remove_abandoned(parent: Path) -> None:
    for folder in _scratch_folders(parent):
        with suppress(OSError):  # it is held, or is another user's
            # One that is still empty may be about to be locked.
            if any(path.name != LOCK for path in folder.iterdir()):
                _take_over(folder, 0)


def _scratch_folders(parent: Path) -> list[Path]:
    """Without those of other users, which cannot be entered."""
    try:
        found = [path for path in parent.iterdir() if _NAME.fullmatch(path.name)]
    except (OSError, ValueError):  # whoever reads or writes there next says what is wrong
        return []
    return [path for path in found if not path.is_symlink() and os.access(path, os.X_OK)]


def _take_over(folder: Path, seconds: float) -> None:
    lock = hold(folder, seconds)
    try:
        undo(folder)
    finally:
        lock.release()
    shutil.rmtree(folder, ignore_errors=True)

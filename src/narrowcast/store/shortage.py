"""A full disk, or a lack of memory: the machine's faults, for which neither a model nor its data is to blame."""

from __future__ import annotations

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from narrowcast.errors import EvaluatorError, InputError, ShortageError, brief

# By their words, since that is all that is left of an error that has come through a pass, a worker or a runtime.
_TOO_LARGE, _TOO_MANY = os.strerror(errno.EFBIG), os.strerror(errno.EMFILE)
_DISK_FULL = re.compile(
    "|".join(re.escape(os.strerror(code)) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    + r"|not enough space on the disk|\d+ requested and \d+ written"  # Windows' and NumPy's
    + "|No usable temporary directory"
)
_OUT_OF_MEMORY = re.compile(r"MemoryError|bad.alloc|(Failed to|Unable to|Cannot|can't) allocate|failed to map segment")


def disk_is_full(reason: object) -> bool:
    return bool(_DISK_FULL.search(str(reason)))


def memory_ran_out(reason: object) -> bool:
    return isinstance(reason, MemoryError) or bool(_OUT_OF_MEMORY.search(str(reason)))


def explain_shortage(error: BaseException, folder: Path | None = None) -> str | None:
    """What the machine ran short of and what to do, if that caused `error`. `folder` is where the job writes."""
    if isinstance(error, ShortageError) or not isinstance(error, Exception):
        return None
    if _TOO_LARGE in str(error):
        return "A file grew past the largest size that is allowed. Raise `ulimit -f`, or use another file system."
    if found := _DISK_FULL.search(str(error)):
        return _explain_full_disk(error, found[0], folder)
    if _TOO_MANY in str(error):
        return "This process may open no more files. Raise `ulimit -n`."
    if memory_ran_out(error) and not isinstance(error, EvaluatorError):
        return f"Out of memory: {_without_advice(error)}. Use a smaller batch or smaller inputs, or free some memory."
    return None


def _without_advice(error: Exception) -> str:
    """Our messages quote their cause, and then guess at a fix."""
    if isinstance(error, InputError) and error.__cause__:
        context, cause, _ = str(error).partition(brief(error.__cause__))
        return (context + cause).rstrip(".")
    return brief(error).rstrip(".")


def _explain_full_disk(error: Exception, words: str, folder: Path | None) -> str:
    try:
        temporary = Path(tempfile.gettempdir())
    except OSError:
        return "No temporary folder can be written. Make room, or set TMPDIR to a folder that has some."
    suspects = _full_among([temporary, *([folder.absolute()] if folder else [])], error)
    places = " and ".join(f"the temporary folder {path}" if path == temporary else str(path) for path in suspects)
    other = "set TMPDIR to a folder on another disk" if suspects == [temporary] else "work on another disk"
    return f"No space is left on the disk that holds {places} ({words}). Make room, or {other}."


def _full_among(folders: list[Path], error: Exception) -> list[Path]:
    """The folder of the file that `error` names. A failed write names none, and then it is those with least room."""
    for file in _named_files(error):
        if holders := [folder for folder in folders if file.is_relative_to(folder)]:
            return [max(holders, key=lambda folder: len(folder.parts))]
    folders = list(dict.fromkeys(folders))
    if os.strerror(errno.EDQUOT) in str(error):  # the room on a disk says nothing of a user's quota
        return folders
    with suppress(OSError):
        existing = {folder: next(filter(Path.exists, (folder, *folder.parents))) for folder in folders}
        fullest = min(existing.values(), key=lambda path: shutil.disk_usage(path).free).stat().st_dev
        return [folder for folder, path in existing.items() if path.stat().st_dev == fullest]
    return folders


def _named_files(error: BaseException | None) -> Iterator[Path]:
    while error:
        if isinstance(error, OSError) and isinstance(error.filename, str | Path):
            yield Path(error.filename).absolute()
        error = error.__cause__

"""Replacing several files of a folder as one step, which can be undone until it is whole.

The folder itself cannot be swapped: it may hold the user's files, or be a mount or someone's working directory. So the
old files wait in a scratch folder inside it, where a later run finds them if this one is killed.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

_OLD, _NEW, _DISCARDED = "old", "new", "discarded"


def replace_files(scratch: Path, old: Sequence[Path], new: Sequence[Path]) -> None:
    """Put `new` in place of `old`, in the folder that holds `scratch`. `undo` takes back a call that did not end.

    Each list ends with the file that readers open first. It goes first and comes last, so they never see a mix.
    """
    (scratch / _NEW).mkdir()
    for file in new:
        file.rename(scratch / _NEW / file.name)
    (scratch / _OLD).mkdir()
    for file in reversed(old):
        file.rename(scratch / _OLD / file.name)
    for file in new:
        _mark(scratch, file.name).touch()
        (scratch / _NEW / file.name).rename(scratch.parent / file.name)
    (scratch / _OLD).rename(scratch / _DISCARDED)


def is_unfinished(scratch: Path) -> bool:
    # A link would let a folder from elsewhere have any of the user's files moved.
    return all(path.is_dir() and not path.is_symlink() for path in (scratch, scratch / _OLD, scratch / _NEW))


def undo(scratch: Path) -> None:
    """Put the old files back. This can itself be cut off, and called again."""
    if not is_unfinished(scratch):
        return
    for file in list(scratch.parent.iterdir()):
        if _mark(scratch, file.name).exists() and not (scratch / _NEW / file.name).exists():
            file.rename(scratch / _NEW / file.name)
    for file in list((scratch / _OLD).iterdir()):
        if not os.path.lexists(place := scratch.parent / file.name):  # the user may have put another there since
            file.rename(place)
    (scratch / _OLD).rename(scratch / _DISCARDED)


def _mark(scratch: Path, name: str) -> Path:
    return scratch / _NEW / f"{name}.placed"

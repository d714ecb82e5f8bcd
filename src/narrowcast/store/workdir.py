"""Where a run works: a scratch folder of its own, and the journal that it shares with later runs of the same job."""

from __future__ import annotations

import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Self

from narrowcast.errors import InputError, ShortageError
from narrowcast.store.journal import Journal, fingerprint
from narrowcast.store.scratch import Scratch, hold
from narrowcast.store.shortage import disk_is_full, explain_shortage


class Workdir:
    """If the block ends well, `scratch` is the caller's to remove. Without a folder, nothing outlasts it."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self._locks = folder, ExitStack()
        self._parent = (folder or Path(tempfile.gettempdir())).absolute()
        self._begun: Path | None = None
        try:
            self.scratch = Scratch(self._parent, mode=0o700)
        except OSError as error:
            if shortage := explain_shortage(error, self._parent):
                raise ShortageError(shortage) from error
            fix = "Choose another workdir" if folder else "Set TMPDIR to another folder, or give a workdir"
            raise InputError(f"Cannot work in {self._parent}: {error.strerror}. {fix}.") from error

    def journal(self, job: object | None) -> Journal:
        """`job` is all that the measurements depend on, as JSON. None gives a journal that is not kept."""
        if job is None:
            return Journal(self.scratch.path)
        folder = self._parent / f"narrowcast-{fingerprint(job)}"
        is_new = not folder.exists()
        folder.mkdir(0o700, exist_ok=True)
        try:
            self._locks.callback(hold(folder).release)
        except TimeoutError:
            raise InputError(
                f"Another run is working on this model and data in {self.folder}. "
                "Wait for it to end, or choose another workdir."
            ) from None
        self._begun = folder if is_new else None
        return Journal(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._locks.close()
        if error is None:
            return
        shortage = explain_shortage(error, self._parent)  # while the files that filled the disk are still there
        refused = isinstance(error, InputError) and not disk_is_full(error)
        if self._begun and refused:
            shutil.rmtree(self._begun, ignore_errors=True)
        self.scratch.remove()
        if shortage:
            resumes = self.folder and disk_is_full(error)
            raise ShortageError(
                shortage + (" Finished trials are kept for the next run." if resumes else "")
            ) from error

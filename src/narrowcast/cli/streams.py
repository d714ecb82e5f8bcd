"""Standard streams whose failure does not stop the work: a search outlives the `head` that reads its output."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from narrowcast.errors import ShortageError


class _Stream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        with self._survive_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._survive_failure():
            self._stream.flush()

    @contextmanager
    def _survive_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # A reader that has left wants no more. Windows says so with EINVAL.
            if not isinstance(error, BrokenPipeError) and error.errno != errno.EINVAL:
                self.failure = error
            with Path(os.devnull).open("wb") as nowhere:  # or what is buffered fails again at exit
                os.dup2(nowhere.fileno(), self._stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def guard_streams() -> Iterator[None]:
    """Output that was lost for any reason but a closed pipe is an error, once the work is done."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what the output's encoding cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    out: Any = _Stream(sys.stdout or io.StringIO())
    err: Any = _Stream(sys.stderr or io.StringIO())
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        except SystemExit:
            out.flush()
            if out.failure:
                raise ShortageError(
                    f"The command ran, but its output cannot be printed: {out.failure.strerror}. Send it elsewhere."
                ) from out.failure
            raise

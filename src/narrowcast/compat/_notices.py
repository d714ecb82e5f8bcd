"""What a script's user is told."""

from __future__ import annotations

import inspect
import sys
import warnings
from contextlib import suppress

from narrowcast.report.terminal import printable


def warn(text: str) -> None:
    """The warning points at the script's own line, however deep the call."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("narrowcast", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)


def no_effect(what: str, why: str) -> None:
    warn(f"{what} has no effect: {why}.")


def tell(text: str) -> None:
    with suppress(OSError):  # a closed pipe must not cost the result
        print(printable(text), file=sys.stderr)

"""Errors that are the user's to fix, kept apart from those that cost one trial. Anything else is a bug."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input. The message names the cause and the fix."""


class EvaluatorError(InputError):
    """The user's `evaluate` raised, or did not return a finite number."""


class ShortageError(InputError):
    """The machine ran out of disk space, memory or the like."""


class TrialError(RuntimeError):
    """One candidate could not be built or run."""


class WorkerLost(TrialError):
    """The process or the machine that ran a model died, so the same call may well succeed elsewhere."""


def brief(error: BaseException, limit: int = 400) -> str:
    """A library's message, flattened and cut to fit inside one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


@contextmanager
def explain_failure(message: Callable[[str], str]) -> Iterator[None]:
    """Turn a library's error into an InputError. `message` is given the library's own words."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the runtimes share no base class for their errors
        raise InputError(message(brief(error))) from error


def require_one_of(what: str, given: object, known: Collection[str]) -> None:
    if not isinstance(given, str) or given not in known:
        raise InputError(f"Unknown {what} {given!r}. Choose from: {', '.join(known)}.")

"""From a command line, and the batch files that it names, to a list of runs."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowcast.data.readers.reading import read_utf8
from narrowcast.errors import InputError, require_one_of
from narrowcast.quantization.dt import require_one_style
from narrowcast.tools.onednn.case import Case
from narrowcast.tools.onednn.flags import PARSERS, Rewrites
from narrowcast.tools.onednn.reading import read_case

MOST_RUNS = 200_000
MOST_FLAGS = 2_000_000
DEEPEST_NESTING = 32
_FLAGS = ("--case", "--batch", "--reset", "--mode", *PARSERS)

_Token = tuple[str, str]
"""Its text, and where it stands. On the command line that is empty."""


@dataclass(frozen=True)
class Run:
    case: Case
    """As its file has it. Runs share it."""
    rewrites: Rewrites
    timed: bool
    flags: tuple[str, ...]
    """Those that make this run alone."""


def read_runs(arguments: Sequence[str], root: Path) -> list[Run]:
    """Every flag and file is read here, so that a mistake in the last does not wait for the runs before it."""
    script = _Script(root)
    script.follow([(argument, "") for argument in arguments])
    if not script.runs:
        raise InputError("There is no case to run. Give --case=FILE or --batch=FILE, after the flags that apply to it.")
    if script.unused:
        warnings.warn(f"{script.unused} comes after the last case, so it applies to none.", stacklevel=2)
    return script.runs


class _Script:
    def __init__(self, root: Path) -> None:
        self.runs: list[Run] = []
        self.unused = ""
        self._root, self._timed, self._flags_read = root, False, 0
        self._alternatives: dict[str, list[tuple[str, Any]]] = {}
        self._folders: dict[Path, None] = {}
        self._open_batches: list[Path] = []
        self._cases: dict[Path, Case] = {}

    def follow(self, tokens: Sequence[_Token]) -> None:
        remaining = iter(tokens)
        for token, place in remaining:
            flag, equals, value = token.partition("=")
            with _at(place):
                require_one_of("flag", flag, _FLAGS)
                if flag == "--reset" and equals:
                    raise InputError(f"{token} has a value, and --reset takes none.")
                if flag != "--reset" and not equals and (value := next(remaining, ("--",))[0]).startswith("--"):
                    raise InputError(f"{flag} has no value. Write {flag}=VALUE.")
                batch = self._apply(flag, value)
            if not place and flag != "--reset":
                self.unused = "" if flag in ("--case", "--batch") else flag
            if batch:
                self._open_batches.append(batch)
                self.follow(_tokens(batch))
                self._open_batches.pop()

    def _apply(self, flag: str, value: str) -> Path | None:
        """Returns the batch file to go on with, if the flag names one."""
        self._flags_read += 1
        if self._flags_read > MOST_FLAGS:
            raise InputError(f"The batches hold over {MOST_FLAGS:,} flags, which is the limit. Run them in parts.")
        if flag == "--batch":
            return self._batch(value)
        if flag == "--case":
            self._add_runs(value)
        elif flag == "--reset":
            self._alternatives = {}
        elif flag == "--mode":
            require_one_of("--mode", value.upper(), ("C", "P"))
            self._timed = value.upper() == "P"
        else:
            texts = value.split(",")
            if flag == "--dt":
                require_one_style(filter(None, [*(text for text, _ in self._alternatives.get(flag, ())), *texts]))
            with _at(f"In {flag}={value:.200}"):
                self._alternatives[flag] = [(text, PARSERS[flag](text)) for text in texts]
        return None

    def _batch(self, name: str) -> Path:
        path = self._find(name, "batch")
        if any(path.samefile(batch) for batch in self._open_batches):
            raise InputError(f"The batch {path} includes itself.")
        if len(self._open_batches) == DEEPEST_NESTING:
            raise InputError(f"Batches nest more than {DEEPEST_NESTING} deep, which is the limit.")
        return path

    def _add_runs(self, name: str) -> None:
        path = self._find(name, "case")
        if path not in self._cases:
            self._cases[path] = read_case(path)
        given = {flag: self._alternatives[flag] for flag in PARSERS if flag in self._alternatives}
        if len(self.runs) + math.prod(map(len, given.values())) > MOST_RUNS:
            raise InputError(f"The flags make over {MOST_RUNS:,} runs, which is the limit. Run them in parts.")
        for combination in itertools.product(*given.values()):
            chosen = dict(zip(given, combination, strict=True))
            rewrites = Rewrites(**{flag[2:].replace("-", "_"): value for flag, (_, value) in chosen.items()})
            flags = ["--mode=P"] if self._timed else []
            flags += [f"{flag}={text}" for flag, (text, _) in chosen.items() if text]
            self.runs.append(Run(self._cases[path], rewrites, self._timed, (*flags, f"--case={name}")))

    def _find(self, name: str, what: str) -> Path:
        nearest_first = [*(batch.parent for batch in reversed(self._open_batches)), *reversed(self._folders)]
        for folder in (Path(), *nearest_first, self._root):
            if (path := folder / name).is_file():
                self._folders.pop(path.parent, None)
                self._folders[path.parent] = None
                return path
        raise InputError(
            f"There is no {what} file {name!r} here, beside the files named before it, or under the cases root "
            f"{self._root.absolute()}. Give its path, or set --root."
        )


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}" if place else str(error)) from error


def _tokens(batch: Path) -> list[_Token]:
    tokens: list[_Token] = []
    joined: list[_Token] = []
    for number, line in enumerate(read_utf8(batch).splitlines(), 1):
        for word in itertools.takewhile(lambda word: not word.startswith("#"), line.split()):
            joined.append((word.removesuffix("\\"), f"{batch}, line {number}"))
            if not word.endswith("\\"):
                tokens.append(("".join(text for text, _ in joined), joined[0][1]))
                joined = []
    if joined:
        raise InputError(f"{joined[-1][1]}: the file ends in a backslash, which joins a token to the next.")
    return tokens

"""What every reader is given, and where it leaves its notes."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from narrowcast.data import hub, limits
from narrowcast.data.options import IMAGE_OPTIONS, DataOptions, Preparation
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, brief

Row = TypeVar("Row")
Medium = Literal["arrays", "text", "images", "sound"]
Item = dict[str, Any]
"""One feed, unchecked, and its label if it has one."""
PAIR = "\0pair"
"""An item's key for a second feed. No input has such a name."""
GUESS = "guess"
"""In place of a task's name: it will be guessed from the model."""
_KEPT = ("tokenizer", "max_length", *IMAGE_OPTIONS)


class Reading:
    def __init__(
        self,
        inputs_for: Callable[[Collection[object]], Sequence[TensorSpec]],
        options: DataOptions,
        model: str | None,
        earlier: Preparation | None = None,
    ) -> None:
        """What the data must hold can depend on what it has: a decoder takes whole feeds, or only their tokens."""
        if unknown := options.keys() - DataOptions.__annotations__.keys():
            raise TypeError(f"got an unexpected keyword argument {unknown.pop()!r}")
        _check_max_length(options.get("max_length"))
        self._inputs_for, self.model = inputs_for, model
        self._inputs: Sequence[TensorSpec] | None = None
        self._options = {name: value for name, value in options.items() if value is not None}
        self.unread_options = self._options.keys() - {"labels"}
        self.preprocessor: dict[str, Any] | None = None
        """The settings for images or sound, once they are found."""
        if earlier and "preprocessor" not in self._options:
            kept = {name: value for name, value in earlier["options"].items() if name in _KEPT and value is not None}
            self._options, self.preprocessor = kept | self._options, earlier["preprocessor"]
        self.label_names = (str(self._options["labels"]),) if self._options.get("labels") else ("label", "labels")
        self._configs: dict[tuple[str | None, str], dict[str, Any]] = {}
        self.is_causal = False
        """The model continues a text, so the lines of a .txt file are one text."""
        self.medium: Medium = "arrays"
        self.task: str | None = None
        """As the user or their metric named it, or GUESS. It says which form the labels have."""
        self.takes_transcripts = False
        """A clip's label is its words, and not its class."""
        self.notes: list[str] = []
        self.unused: set[str] = set()
        """Arrays in the data for which the model has no input."""
        self.label_problem: str | None = None
        """Why no metric can use the labels."""

    @property
    def preparation(self) -> Preparation:
        options = {name: _plain(value) for name, value in self._options.items() if name in _KEPT}
        return {"options": options, "preprocessor": self.preprocessor}

    @property
    def inputs(self) -> Sequence[TensorSpec]:
        return self.inputs_for(())

    def inputs_for(self, names: Collection[object]) -> Sequence[TensorSpec]:
        """The first sample's `names` settle them."""
        if self._inputs is None:
            self._inputs = self._inputs_for(names)
        return self._inputs

    def likely_inputs(self) -> Sequence[TensorSpec]:
        """As `inputs`, but it leaves them for the first sample to settle."""
        with suppress(InputError):
            return self._inputs or self._inputs_for(())
        return ()

    def option(self, name: str, default: Any = None) -> Any:
        self.unread_options.discard(name)
        return self._options.get(name, default)

    def wanted(self, names: Collection[str]) -> list[str]:
        """Those of `names` that are inputs or labels. The rest are noted as unused."""
        known = {*(spec.name for spec in self.inputs), *self.label_names, PAIR}
        self.unused.update(str(name) for name in names if name not in known)
        return [name for name in names if name in known]

    def only_input(self, source: object, content: str, mask: str = "") -> tuple[TensorSpec, TensorSpec | None]:
        """For data that names no input: the model's one input, and its `mask` if it has that too."""
        others = [spec for spec in self.inputs if spec.name != mask]
        if len(others) != 1:
            raise InputError(
                f"There is only {content} in {source}, but the model takes {', '.join(map(str, self.inputs))}. "
                "Give an array for each input by name, as in an .npz file."
            )
        return others[0], next((spec for spec in self.inputs if spec.name == mask), None)

    def config_beside(self, name: str | None, file: str) -> dict[str, Any]:
        """A JSON file beside a model or a tokenizer. Empty if there is none."""
        if (name, file) not in self._configs:
            found = hub.companion_file(name, file, beside_model=True)
            self._configs[name, file] = read_json(found) if found else {}
        return self._configs[name, file]

    def batches(self, rows: Sequence[Row], size: int | None) -> Iterator[list[Row]]:
        """One row at a time, unless the model's batch has a fixed `size`."""
        size = size or 1
        if short := -len(rows) % size:
            self.notes.append(f"The model takes exactly {size} samples at a time, so the last batch repeats {short}.")
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            yield [batch[index % len(batch)] for index in range(size)]

    def note_count(self, part: int, count: int, ending: str) -> None:
        """It replaces the count so far, since a command may stop reading at any sample."""
        self.notes[:] = [note for note in self.notes if not note.endswith(ending)]
        self.notes.append(f"{part} of the {count} {ending}")

    def labelled(self, feeds: Item, labels: Sequence[object]) -> Item:
        return feeds if any(label is None for label in labels) else {self.label_names[0]: labels, **feeds}


def _plain(option: object) -> object:
    return os.fspath(option) if isinstance(option, os.PathLike) else np.asarray(option).tolist()


def _check_max_length(given: object) -> None:
    if given is not None and (isinstance(given, bool) or not isinstance(given, Integral) or int(given) < 1):
        raise InputError(f"--max-length is {given!r}. Give a whole number of tokens above 0.")


def read_json(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(read_utf8(file))}
    except (json.JSONDecodeError, RecursionError, TypeError) as error:
        raise InputError(f"{file} is not a JSON object ({brief(error)}). Mend it, or get a fresh copy.") from error


def read_utf8(path: Path) -> str:
    if path.stat().st_size > limits.MOST_TEXT_BYTES:
        raise InputError(f"{path} is over {limits.MOST_TEXT_BYTES >> 20} MiB. A few hundred lines are enough.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({brief(error)}). Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds NUL characters). Save it as UTF-8.")
    return text


def some(names: Sequence[object], most: int = 12) -> str:
    """For a message: the first few, each cut short."""
    shown = ", ".join(repr(str(name)[:60]) for name in names[:most])
    return f"{shown}, ..." if len(names) > most else shown

"""Sentences with a tag for each word: CoNLL's columns, or JSON Lines of tokens and tags."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.data import limits
from narrowcast.data.readers.model_files import ModelFiles
from narrowcast.data.readers.reading import Reading, read_utf8, some
from narrowcast.data.readers.tables import column_key
from narrowcast.data.readers.text_rows import TextRow, is_json_lines, json_objects
from narrowcast.errors import InputError

SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
WORDS = ("tokens", "words")
_TAGS = ("nertags", "tags", "ner", "labels", "label", "tag")
_BY_NUMBER = "The tags are numbers, and were taken as the model's own. If it numbers them otherwise, give their names."
_HEAD_LINES = 2000
_TAG = re.compile(r"O|[BIESLU]([-_].+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Tags:
    starts: Sequence[int]
    """Of each word, in the text."""
    tags: Sequence[str]

    def for_tokens(self, encoding: Any) -> list[str]:
        """A word's tag goes to its first token. The others get none."""
        labels, last = [], -1
        for (start, end), is_special in zip(encoding.offsets, encoding.special_tokens_mask, strict=True):
            word = last if is_special or start == end else int(np.searchsorted(self.starts, end - 1, "right")) - 1
            labels.append(self.tags[word] if word > last else "")
            last = max(word, last)
        return labels


def read_tagged(path: Path, reading: Reading) -> list[TextRow]:
    content = read_utf8(path)
    sentences = (_from_objects if is_json_lines(content, path) else _from_columns)(content, path, reading)
    rows = []
    for words, tags in sentences:
        starts = list(accumulate((len(word) + 1 for word in words[:-1]), initial=0))
        rows += [TextRow(" ".join(words), None, Tags(starts, tags) if tags else None)] if words else []
        limits.check_amount(path, len(rows))
    return rows


def _from_objects(content: str, path: Path, reading: Reading) -> Iterator[tuple[list[str], list[str]]]:
    def column(cells: Mapping[str, Any], option: str, usual: Sequence[str]) -> Any:
        keys = [column_key(given)] if (given := reading.option(option)) else usual
        return next((cells[key] for key in keys if key in cells), None)

    for line, given in json_objects(content, path):
        cells = {column_key(name): cell for name, cell in given.items()}
        words, tags = column(cells, "text_column", WORDS), column(cells, "labels", _TAGS)
        if not isinstance(words, list):
            raise InputError(
                f"Line {line} of {path} has no list of tokens. Name it with --text-column: {some([*given])}."
            )
        if tags is not None and (not isinstance(tags, list) or len(tags) != len(words)):
            raise InputError(f"Line {line} of {path} has {len(words)} tokens, but not as many tags. Give one for each.")
        if tags and isinstance(tags[0], int) and _BY_NUMBER not in reading.notes:
            reading.notes.append(_BY_NUMBER)
        yield list(map(str, words)), [str(tag).strip() for tag in tags or ()]


def has_tags(content: str) -> bool:
    return _find_tags(content)[1] is not None


def _find_tags(content: str, entity_tags: Collection[str] = ()) -> tuple[str | None, int | None]:
    """The separator, which is None for spaces, and the column of tags, counted from the end.

    Of several it is the one with the most `entity_tags`, or else the last.
    """
    head = [line.strip() for line in islice(io.StringIO(content), _HEAD_LINES)]
    marks = [mark for mark in "\t;,|" if 2 * sum(mark in line for line in head) > sum(map(bool, head))]
    for separator in (*marks, None):
        rows = [_cells(line, separator) for line in head]
        if columns := [column for column in range(-1, -11, -1) if _holds_tags(rows, column)]:
            counts = [sum(tag.upper() in entity_tags for tag in _column(rows, column)) for column in columns]
            return separator, columns[int(np.argmax(counts))]
    return None, None


def _from_columns(content: str, path: Path, reading: Reading) -> Iterator[tuple[list[str], list[str]]]:
    """A word on each line, and an empty line after each sentence."""
    separator, column = _find_tags(content, {name.upper() for name in ModelFiles(reading).class_names()} - {"O"})
    if column is None:
        raise InputError(f"No column of {path} holds tags such as O and B-PER. Write a word and its tag on each line.")
    rows = [_cells(line.strip(), separator) for line in io.StringIO(content)]
    is_numbered = all(
        len(cells) > 2 and cells[0].isdecimal() for cells in rows[:_HEAD_LINES] if _is_tagged(cells, column)
    )
    # Where no tag has a prefix, as in `Rome LOC`, any word may be one. A header's comes only once.
    counts = Counter(_column(rows, column))
    is_bare = not any(_TAG.fullmatch(tag) for tag in counts if tag.upper() != "O")
    words, tags, has_begun = list[str](), list[str](), False
    for number, cells in enumerate(chain(rows, [[]]), 1):
        if not any(cells) or cells[0].upper() == "-DOCSTART-":
            yield words, tags
            words, tags = [], []
        elif _is_tagged(cells, column) or (
            is_bare and len(cells) > -column and cells[0] != "#" and (has_begun or counts[cells[column]] > 1)
        ):
            has_begun = True
            words.append(cells[is_numbered])
            tags.append(cells[column])
        elif has_begun and not cells[0].startswith("#"):  # a title, a header or a comment is no word
            raise InputError(
                f"Line {number} of {path}, {some(cells, 4)}, is not a word and its tag. Mend or remove it."
            )


def _cells(line: str, separator: str | None) -> list[str]:
    """Only a spreadsheet's commas and semicolons come with quotes. Elsewhere a quote is a word."""
    cells = line.split(separator) if separator in (None, "\t") else next(csv.reader([line], delimiter=separator or ","))
    return [cell.strip() for cell in cells]


def _column(rows: Sequence[Sequence[str]], column: int) -> list[str]:
    return [cells[column] for cells in rows if len(cells) > -column]


def _is_tagged(cells: Sequence[str], column: int) -> bool:
    return len(cells) > -column and bool(_TAG.fullmatch(cells[column]))


def _holds_tags(rows: Sequence[Sequence[str]], column: int) -> bool:
    return 2 * sum(_is_tagged(cells, column) for cells in rows) > sum(map(any, rows))

"""The text, pair and label of each row of a .txt, .jsonl, .csv or .tsv file."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from narrowcast.data.readers.classes import number_in, number_labels
from narrowcast.data.readers.reading import Reading, read_utf8, some
from narrowcast.data.readers.tables import (
    HEAD_LINES,
    LABELS,
    Header,
    Records,
    column_key,
    find_header,
    numbered_lines,
    read_records,
)
from narrowcast.errors import InputError, brief

SUFFIXES = (".txt", ".jsonl", ".csv", ".tsv")

_PAIRS = (
    ("text", "textpair"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("question", "context"),
    ("question", "sentence"),
    ("query", "passage"),
    ("premise", "hypothesis"),
)

_TEXTS = ("text", "sentence")

KNOWN = {*_TEXTS, *LABELS, *(name for pair in _PAIRS for name in pair)}

_ABSENT = object()
_TWO_OBJECTS = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")


class TextRow(NamedTuple):
    text: str
    pair: str | None = None
    label: object = None


def read_rows(path: Path, reading: Reading) -> list[TextRow]:
    content = read_utf8(path)
    if not content.strip():
        return []
    named = [reading.option(name) for name in ("text_column", "pair_column", "labels")]
    if is_json_lines(content, path):
        header, records = _objects(content, path)
    else:
        given = set(map(column_key, filter(None, named)))
        found = find_header(content, KNOWN, given)
        # Spreadsheets save tab-separated tables as .txt.
        is_table = found.separator == "\t" and found.known > bool(found.above)
        if path.suffix.lower() == ".txt" and not given and not is_table:
            return [TextRow(line.strip()) for _, line in numbered_lines(content, path)]
        _check_header(found, path)
        header, records = found.cells, read_records(content, found, path)
        if found.above:
            reading.notes.append(f"The header of {path.name} is line {found.first_line}. What is above was left out.")
    columns = _columns(header, records, named, path)
    names = [None if column is None else header[column] for column in columns]
    if any(
        name and not given and column_key(name) not in ("text", "label")
        for name, given in zip(names, named, strict=True)
    ):
        roles = [f"{role} {name!r}" for role, name in zip(("text", "pair", "label"), names, strict=True) if name]
        reading.notes.append(f"The columns of {path.name} were taken as {', '.join(roles)}.")
    every = {line: _row(cells, columns, header, f"Line {line} of {path}") for line, cells in records}
    rows = [row for row in every.values() if "" not in (row.text, row.pair)]
    if lacking := [line for line, row in every.items() if "" in (row.text, row.pair)]:
        if not rows:
            empty = names[0] if every[lacking[0]].text == "" else names[1]
            raise InputError(f"No row of {path} has a whole text, as {empty!r} is empty. Give --text-column.")
        reading.notes.append(
            f"{len(lacking)} rows of {path.name} lack a text, and were left out. The first is at line {lacking[0]}."
        )
    labels = number_labels([row.label for row in rows], path, reading)
    return [row._replace(label=label) for row, label in zip(rows, labels, strict=True)]


def is_json_lines(content: str, path: Path) -> bool:
    """Hugging Face also saves them as .json."""
    return path.suffix.lower() == ".jsonl" or (path.suffix.lower() == ".json" and bool(_TWO_OBJECTS.match(content)))


def json_objects(content: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """With their lines' numbers."""
    for number, line in numbered_lines(content, path):
        try:
            value = json.loads(line.strip())
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"Line {number} of {path} is not JSON ({brief(error, 120)}). Write one whole object on each line."
            ) from error
        if not isinstance(value, dict):
            raise InputError(f'Line {number} of {path} is not an object. Write each line as {{"text": "..."}}.')
        yield number, value


def _objects(content: str, path: Path) -> tuple[list[str], Records]:
    objects, names = [], dict[str, str]()
    for number, value in json_objects(content, path):
        objects.append((number, {column_key(name): cell for name, cell in value.items()}))
        if len(objects) <= HEAD_LINES:
            names = {column_key(name): name for name in value} | names
    return list(names.values()), [(number, [cells.get(key, _ABSENT) for key in names]) for number, cells in objects]


def _check_header(header: Header, path: Path) -> None:
    cells = list(filter(None, header.cells))
    if not header.known:
        raise InputError(
            f"{path} has no header that names a text column. It begins with {some(cells)}. "
            "Name one of those with --text-column, or add a header such as text,label."
        )
    # Under a header that we do not know, a row may hold a word such as "text" or "question".
    if header.known == 1 and not header.given and len(header.above) == len(cells) > 1:
        raise InputError(
            f"It is not clear whether line {header.first_line} of {path}, {some(cells)}, is its header or a row. "
            "Name the column that holds the text with --text-column."
        )


def _columns(header: Sequence[str], records: Records, named: Sequence[str | None], path: Path) -> list[int | None]:
    keys, listed = [column_key(name) for name in header], some([name for name in header if name], 30)
    text, pair, label = (column_key(name) if name else None for name in named)
    for name in filter(None, named):
        if column_key(name) not in keys:
            raise InputError(f"{path} has no column {name!r}. Choose from: {listed}.")
    label = label or next((key for key in LABELS if key in keys and key not in (text, pair)), None)
    if not text:
        free = [key for key in keys if key and key not in (pair, label)]
        choices: list[tuple[str, str | None]] = [both for both in _PAIRS if not pair and set(both) <= set(free)]
        choices = choices or [(key, pair) for key in _TEXTS if key in free]
        choices = choices or [(key, pair) for key in free if _holds_words(records, keys.index(key))]
        if len(choices) != 1:
            raise InputError(f"It is not clear which column of {path} is the text. Give --text-column: {listed}.")
        text, pair = choices[0]
    for key in filter(None, (text, pair, label)):
        if keys.count(key) > 1:
            raise InputError(f"{path} has two columns named {header[keys.index(key)]!r}. Rename one.")
    return [keys.index(key) if key else None for key in (text, pair, label)]


def _holds_words(records: Records, column: int) -> bool:
    cells = (cell for _, cells in records[:HEAD_LINES] for cell in cells[column : column + 1])
    return any(isinstance(cell, str) and cell and number_in(cell) is None for cell in cells)


def _row(cells: Sequence[object], columns: Sequence[int | None], header: Sequence[str], where: str) -> TextRow:
    values: list[object] = []
    for column, is_label in zip(columns, (False, False, True), strict=True):
        if column is None:
            values.append(None)
            continue
        if column >= len(cells) or (cells[column] is _ABSENT and not is_label):
            raise InputError(f"{where} has no {header[column]!r}. Complete the row, or remove it.")
        value = cells[column]
        if isinstance(value, dict if is_label else dict | list):
            raise InputError(f"{where}: {header[column]!r} is a JSON {type(value).__name__}. Give a plain value.")
        # A data frame's empty cell reaches JSON as null or NaN.
        is_empty = value is None or value is _ABSENT or (isinstance(value, float) and math.isnan(value))
        values.append("" if is_empty else value.strip() if isinstance(value, str) else value)
    text, pair, label = values
    return TextRow(str(text), None if pair is None else str(pair), None if label == "" else label)

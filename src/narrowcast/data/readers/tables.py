"""The text, pair and label of each row of a .txt, .jsonl, .csv or .tsv file."""

from __future__ import annotations

import csv
import io
import json
import math
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from narrowcast.data import limits
from narrowcast.data.readers.classes import composed, number_in, numbered
from narrowcast.data.readers.reading import Reading, read_utf8, some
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
LABELS = ("label", "labels", "class", "target", "score")
_KNOWN = {*_TEXTS, *LABELS, *(name for pair in _PAIRS for name in pair)}
SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\0"
_HEAD_LINES = 50
_LONGEST_CELL = 2**24
_ABSENT = object()

Records = list[tuple[int, Sequence[object]]]
"""Each row's line number and cells."""


class TextRow(NamedTuple):
    text: str
    pair: str | None = None
    label: object = None


class _Header(NamedTuple):
    first_line: int
    last_line: int
    separator: str
    cells: list[str]
    known: int
    """How many of the columns that we look for it names."""
    given: bool
    """It names one that the user gave."""
    above: list[str]
    """The cells of the line before it."""


def read_rows(path: Path, reading: Reading) -> list[TextRow]:
    content = read_utf8(path)
    if not content.strip():
        return []
    named = [reading.option(name) for name in ("text_column", "pair_column", "labels")]
    if path.suffix.lower() == ".jsonl":
        header, records = _objects(content, path)
    else:
        given = set(map(column_key, filter(None, named)))
        found = _header(content, given)
        # Spreadsheets save tab-separated tables as .txt.
        is_table = found.separator == "\t" and found.known > bool(found.above)
        if path.suffix.lower() == ".txt" and not given and not is_table:
            return [TextRow(line.strip()) for _, line in numbered_lines(content, path)]
        _check_header(found, path)
        header, records = found.cells, _records(content, found, path)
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
    labels = numbered([row.label for row in rows], path, reading)
    return [row._replace(label=label) for row, label in zip(rows, labels, strict=True)]


def numbered_lines(content: str, path: Path) -> list[tuple[int, str]]:
    """Those that are not blank."""
    lines = ((number, line.rstrip("\n")) for number, line in enumerate(io.StringIO(content), 1) if not line.isspace())
    found = list(islice(lines, limits.MOST_SAMPLES + 1))
    limits.check_amount(path, len(found))
    return found


def column_key(name: object) -> str:
    return re.sub(r"[\s_\-#]", "", composed(str(name))).casefold()


def _objects(content: str, path: Path) -> tuple[list[str], Records]:
    objects, names = [], dict[str, str]()
    for number, line in numbered_lines(content, path):
        try:
            value = json.loads(line.strip())
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"Line {number} of {path} is not JSON ({brief(error, 120)}). Write one whole object on each line."
            ) from error
        if not isinstance(value, dict):
            raise InputError(f'Line {number} of {path} is not an object. Write each line as {{"text": "..."}}.')
        objects.append((number, {column_key(name): cell for name, cell in value.items()}))
        if len(objects) <= _HEAD_LINES:
            names = {column_key(name): name for name in value} | names
    return list(names.values()), [(number, [cells.get(key, _ABSENT) for key in names]) for number, cells in objects]


def _records(content: str, header: _Header, path: Path) -> Records:
    start, separator = header.last_line, header.separator
    try:
        records = _split(content, start, separator, csv.QUOTE_MINIMAL, path)
        # Spreadsheets quote the cells of a .tsv file. Most data sets do not, so a stray quote would swallow rows.
        unquoted = separator == "\t" and any("\t" in cell and "\n" in cell for _, cells in records for cell in cells)
    except InputError:
        unquoted = separator == "\t" or (separator == _NO_SEPARATOR and path.suffix.lower() == ".tsv")
        if not unquoted:
            raise
    if unquoted:
        records = _split(content, start, separator, csv.QUOTE_NONE, path)
    width = max(index for index, name in enumerate(header.cells, 1) if name)
    for line, cells in records:
        if any(cells[width:]):
            raise InputError(
                f"Line {line} of {path} has {len(cells)} cells, but the header names {width}. "
                f"Put quotes round text that holds {separator!r}."
            )
    # Files that were joined end to end repeat the header, each with its own byte-order mark.
    names = [name.strip('\ufeff"') for name in header.cells[:width]]
    return [(line, cells) for line, cells in records if [cells[0].strip('\ufeff"'), *cells[1:width]] != names]


def _header(content: str, given: set[str]) -> _Header:
    """The line that names the most columns which we look for, as a title may name one. Else the first wide one."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    lines = [line[: 2**14] for line in islice(io.StringIO(content), _HEAD_LINES)]

    def split(index: int, separator: str) -> _Header:
        reader = csv.reader(lines[index:], delimiter=separator, skipinitialspace=True)
        cells = [cell.strip() for cell in next(reader)]
        keys = set(map(column_key, cells))
        last = index + reader.line_num
        return _Header(index + 1, last, separator, cells, len(keys & (_KNOWN | given)), bool(keys & given), [])

    def filled(line: _Header) -> list[str]:
        return list(filter(None, line.cells))

    splits = ([split(index, separator) for separator in _NO_SEPARATOR + SEPARATORS] for index in range(len(lines)))
    choices = [max(ways, key=lambda way: (way.known, len(way.cells))) for ways in splits]
    if not any(line.known for line in choices):
        return max(choices, key=lambda line: min(len(filled(line)), 2))
    best = max(choices, key=lambda line: (line.given, line.known))
    before = [filled(split(index, best.separator)) for index in range(best.first_line - 1)]
    return best._replace(above=next(filter(None, reversed(before)), []))


def _check_header(header: _Header, path: Path) -> None:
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


def _split(content: str, start: int, separator: str, quoting: int, path: Path) -> list[tuple[int, list[str]]]:
    lines = islice(io.StringIO(content), start, None)
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    records, line = [], start + 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                records.append((line, cells))
            line = start + reader.line_num + 1
            if len(records) > limits.MOST_SAMPLES:
                break
    except csv.Error as error:
        raise InputError(
            f"The row at line {line} of {path} cannot be read ({brief(error)}). "
            "Close its quotes, and double any quote inside them."
        ) from error
    limits.check_amount(path, len(records))
    return records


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
    cells = (cell for _, cells in records[:_HEAD_LINES] for cell in cells[column : column + 1])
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

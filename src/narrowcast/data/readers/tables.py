"""The one reader of tables: it finds the header and the separator, as spreadsheets and people write them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from narrowcast.data import limits
from narrowcast.data.readers.classes import compose
from narrowcast.errors import InputError, brief

LABELS = ("label", "labels", "class", "target", "score")
SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\0"
HEAD_LINES = 50
_LONGEST_CELL = 2**24

Records = Sequence[tuple[int, Sequence[object]]]
"""Each row's line number and cells."""


class Header(NamedTuple):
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


def numbered_lines(content: str, path: Path) -> list[tuple[int, str]]:
    """Those that are not blank."""
    lines = ((number, line.rstrip("\n")) for number, line in enumerate(io.StringIO(content), 1) if not line.isspace())
    found = list(islice(lines, limits.MOST_SAMPLES + 1))
    limits.check_amount(path, len(found))
    return found


def column_key(name: object) -> str:
    return re.sub(r"[\s_\-#]", "", compose(str(name))).casefold()


def read_records(content: str, header: Header, path: Path) -> Sequence[tuple[int, list[str]]]:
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


def find_header(content: str, known: Collection[str], given: Collection[str] = ()) -> Header:
    """The line that names the most columns which we look for, as a title may name one. Else the first wide one."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    lines = [line[: 2**14] for line in islice(io.StringIO(content), HEAD_LINES)]

    def split(index: int, separator: str) -> Header:
        reader = csv.reader(lines[index:], delimiter=separator, skipinitialspace=True)
        cells = [cell.strip() for cell in next(reader)]
        keys = set(map(column_key, cells))
        last = index + reader.line_num
        return Header(index + 1, last, separator, cells, len(keys & {*known, *given}), bool(keys & {*given}), [])

    def filled(line: Header) -> list[str]:
        return list(filter(None, line.cells))

    splits = ([split(index, separator) for separator in _NO_SEPARATOR + SEPARATORS] for index in range(len(lines)))
    choices = [max(ways, key=lambda way: (way.known, len(way.cells))) for ways in splits]
    if not any(line.known for line in choices):
        return max(choices, key=lambda line: min(len(filled(line)), 2))
    best = max(choices, key=lambda line: (line.given, line.known))
    before = [filled(split(index, best.separator)) for index in range(best.first_line - 1)]
    return best._replace(above=next(filter(None, reversed(before)), []))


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

"""The files of a folder, and the labels that its subfolders or a list give them."""

from __future__ import annotations

import csv
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from narrowcast.data import limits
from narrowcast.data.readers.classes import compose, number_in, number_labels
from narrowcast.data.readers.reading import Reading, read_utf8, some
from narrowcast.data.readers.tables import LABELS, Header, column_key, find_header, numbered_lines, read_records
from narrowcast.errors import InputError

LIST_SUFFIXES = (".txt", ".csv", ".tsv")
Labelled = list[tuple[Path, object]]
_LABEL = r'"?(?: *([,;|\t ])(.*))?'
# A name with an extension may hold spaces. One without is a single word.
_ENTRIES = (re.compile(rf'"?([^"\t]{{1,1024}}?\.[a-zA-Z]{{3,4}}){_LABEL}'), re.compile(rf'"?([^\s,;|"]+){_LABEL}'))
_TRANSCRIPTS = ("transcript", "transcription", "text", "sentence", *LABELS)
_HEAD_CHARACTERS = 4096
_MEDIA = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[pg]m|wav|flac)\b", re.IGNORECASE)
_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval|calib(ration)?)([ _-]?set)?", re.IGNORECASE)
_BLANK = ' \t,;|"'


def files_in(folder: Path) -> list[Path]:
    """At any depth, in natural order, so that 2 comes before 10. Hidden files are left out."""
    files = []
    for file in _walk(folder):
        files.append(file)
        limits.check_amount(folder, len(files))
    return sorted(files, key=lambda file: [_natural(part) for part in file.parts])


def _walk(folder: Path) -> Iterator[Path]:
    waiting, seen = [folder], set()
    while waiting:
        current = waiting.pop()
        if (real := current.resolve()) in seen:  # a link that leads back
            continue
        seen.add(real)
        with os.scandir(current) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
                    continue
                if entry.is_dir():
                    waiting.append(Path(entry))
                elif entry.is_file() or entry.is_symlink():  # a broken link is reported when it is opened
                    yield Path(entry)


def _natural(name: str) -> tuple[list[int | str], str]:
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(re.split(r"(\d+)", name))], name


def label_files(folder: Path, files: Sequence[Path], reading: Reading) -> Labelled:
    """By the list that --labels names, else by one that lies in the folder, else by the subfolders."""
    names = _Names(folder, files, reading.takes_transcripts)
    if given := reading.option("labels"):
        found = [path for path in (Path(given), folder / given) if path.exists()]
        lists = [path for path in found if path.is_file()][:1]
        if not lists:
            problem = "do not exist" if not found else "are a folder" if found[0].is_dir() else "are a pipe or a device"
            raise InputError(
                f"The labels {given} {problem}. Give a file of `name label` lines, "
                "or leave --labels out to label by subfolder."
            )
    else:
        heads = _list_heads(folder)
        lists = _only_list(folder, heads, names)
        if not lists and (unused := [path.name for path, head in heads.items() if _MEDIA.search(head)]):
            reading.notes.append(
                f"{some(unused, 3)} in {folder} gave no labels: most lines are not `name label` for a file that is "
                "there. Give it with --labels to see the first that is not."
            )
    if not lists and not names.transcribed:
        return _by_subfolder(folder, files, reading)
    if not (listed := _read_list(lists[0], names, reading) if lists else _transcripts_beside(files, reading)):
        reading.label_problem = (
            f"{folder} has no transcripts. Add a list of `name words` lines, or name one with --labels."
        )
        return [(file, None) for file in files]
    if missing := len(set(files) - {file for file, _ in listed}):
        lack = f"are not in {lists[0].name}" if lists else "have no transcript"
        reading.notes.append(f"{missing} files in {folder} {lack}, and were left out.")
    return listed


def _transcripts_beside(clips: Sequence[Path], reading: Reading) -> Labelled:
    """From a list in each subfolder, as LibriSpeech has, or else from a text file with each clip's name."""
    by_folder, found = defaultdict[Path, list[Path]](list), list[tuple[Path, object]]()
    for clip in clips:
        by_folder[clip.parent].append(clip)
    for folder, inside in by_folder.items():
        names = _Names(folder, inside, transcribed=True)
        if given := _only_list(folder, _list_heads(folder), names):
            found += _read_list(given[0], names, reading)
        else:
            texts = {clip: clip.with_suffix(".txt") for clip in inside}
            found += [(clip, read_utf8(text).strip()) for clip, text in texts.items() if text.is_file()]
    return found


def _list_heads(folder: Path) -> dict[Path, str]:
    """The start of each file in it that may be a list."""
    texts = (path for path in sorted(folder.iterdir()) if path.suffix.lower() in LIST_SUFFIXES and path.is_file())
    return {path: _head(path) for path in texts if not path.name.startswith(".")}


def _only_list(folder: Path, heads: Mapping[Path, str], names: _Names) -> list[Path]:
    lists = [path for path, head in heads.items() if _is_list(head, path, names)]
    if len(lists) > 1:
        raise InputError(f"{folder} has several lists: {some([p.name for p in lists])}. Choose one with --labels.")
    return lists


def listed_files(path: Path, reading: Reading) -> Labelled:
    """For a list that is itself the data."""
    return _read_list(path, _Names(path.parent, None, reading.takes_transcripts), reading)


class _Names:
    """Finds the file that a list means: by its path, or else by the end of it, with or without the extension."""

    def __init__(self, folder: Path, files: Sequence[Path] | None, transcribed: bool) -> None:
        self.folder, self._files, self.transcribed = folder, files, transcribed
        self._by_end: dict[tuple[str, ...], list[Path]] = {}
        self._subfolders: set[str] | None = None

    def find(self, name: str, beside: Path) -> Path | None:
        name = name.strip().replace("\\", "/")
        # Unlike Path.is_file, this does not raise on a name that is too long.
        if found := next(filter(os.path.isfile, (self.folder / name, beside / name)), None):
            return found
        subfolders, parts = self._build_index(), _fold_parts(name)
        start = next((start for start in range(len(parts)) if parts[start:] in self._by_end), None)
        if start is None or len(matches := self._by_end[parts[start:]]) > 1:
            return None
        # A missing dog/1.jpg is not cat/1.jpg.
        return None if start and parts[start - 1] in subfolders else matches[0]

    def _build_index(self) -> set[str]:
        """Indexes the files on first use, and gives the names of the folders that they lie in."""
        if self._subfolders is None:
            self._subfolders = set()
            files = (f for f in _walk(self.folder) if _MEDIA.match(f.suffix)) if self._files is None else self._files
            for file in files:
                *place, name = _fold_parts(file.relative_to(self.folder).as_posix())
                self._subfolders.update(place)
                for start in range(len(place) + 1):
                    for last in (name, name.rpartition(".")[0]):
                        self._by_end.setdefault((*place[start:], last), []).append(file)
        return self._subfolders


def _fold_parts(path: str) -> tuple[str, ...]:
    # macOS stores accented letters decomposed, and a list typed there has them composed.
    return tuple(unicodedata.normalize("NFKC", path).casefold().split("/"))


class _Entry(NamedTuple):
    line: int
    name: str
    file: Path | None
    labels: list[str]


def _entries(content: str, path: Path, names: _Names) -> Iterator[_Entry]:
    """A row of a table goes by its header. Any other line is `name label`."""
    columns = _TRANSCRIPTS if names.transcribed else LABELS
    header, rows = find_header(content, columns) if content.strip() else None, {}
    if header and names.transcribed and not header.known:  # the commas of a sentence make any line look like one
        header = None
    cells = list(filter(None, header.cells)) if header else []
    if header and any(_MEDIA.search(c) or (not header.known and names.find(c, path.parent)) for c in cells):
        header = None
    if header and len(header.cells) > 1:
        # It was a title, and the lines below it are no table. Read as those, further columns would pass for words.
        with nullcontext() if names.transcribed and len(cells) > 2 else suppress(InputError):
            rows = dict(read_records(content, header, path))
    for number, line in numbered_lines(content, path):
        is_header = header and number == header.first_line and {*map(column_key, re.split(r"\W", line))} & {*columns}
        if line.strip(_BLANK) and not is_header:
            row = header and _read_row(header, rows.get(number, []), columns)
            name, labels = row or _entry(line.strip(), names.transcribed)
            file = names.find(name, path.parent)
            if file or not line.lstrip().startswith("#"):
                yield _Entry(number, name, file, labels)


def _read_row(header: Header, cells: Sequence[str], columns: Sequence[str]) -> tuple[str, list[str]] | None:
    """A row's file name and labels, if it has the header's columns. One with no name is a data frame's index."""
    keys = list(map(column_key, header.cells))
    label = next((keys.index(key) for key in columns if key in keys), None)
    others = [column for column, key in enumerate(keys) if key and column != label]
    if len(cells) != len(keys) or len(others) < (2 if label is None else 1):
        return None
    name = next((column for column in others if _MEDIA.search(cells[column])), others[0])
    labels = [column for column in others if column != name] if label is None else [label]
    return cells[name], [cells[column] for column in labels if cells[column]]


def _entry(line: str, transcribed: bool) -> tuple[str, list[str]]:
    """A line's file name, and the cells after it."""
    match = next(filter(None, (pattern.fullmatch(line[:_HEAD_CHARACTERS]) for pattern in _ENTRIES)), None)
    name, separator, rest = match.groups("") if match else (line, "", "")
    if transcribed and separator in " ,;":
        cells = [rest.strip(' "')]
    elif separator.strip(" "):
        cells = next(csv.reader([rest], delimiter=separator, skipinitialspace=True), [])
    else:
        cells = rest.split() if all(number_in(word) is not None for word in rest.split()) else [rest.strip(' "')]
    return name, [cell.strip() for cell in cells if cell.strip()]


def _head(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.read(_HEAD_CHARACTERS)


def _is_list(head: str, path: Path, names: _Names) -> bool:
    entries = list(_entries(head, path, names))
    return 2 * sum(entry.file is not None and len(entry.labels) == 1 for entry in entries) >= max(len(entries), 1)


def _read_list(path: Path, names: _Names, reading: Reading) -> Labelled:
    files: list[Path] = []
    labels: list[object] = []
    headings = []
    for number, name, file, cells in _entries(read_utf8(path), path, names):
        if file is None:
            is_entry = _MEDIA.search(name) or (len(cells) == 1 and cells[0].isdecimal() and not name.isalpha())
            if not files and not is_entry:
                headings.append(name)
                continue
            raise InputError(
                f"Line {number} of {path} names {name[:200]!r}, which is missing from {names.folder}, or is there "
                "twice. Write each line as `name label`, with the file's path from that folder."
            )
        if len(cells) > 1:
            raise InputError(
                f"Line {number} of {path} has {len(cells) + 1} cells. "
                "Write each line as `name label`, or add a header that calls one column `label`."
            )
        files.append(file)
        labels.append(cells[0] if cells else None)
    if not files:
        raise InputError(f"{path} names no file in {names.folder}. Write each line as `name label`.")
    if headings:
        reading.notes.append(
            f"{path.name} begins with {some(headings, 3)}. Naming no file, they were taken as headings."
        )
    return list(zip(files, labels if names.transcribed else number_labels(labels, path, reading), strict=True))


def _by_subfolder(folder: Path, files: Sequence[Path], reading: Reading) -> Labelled:
    """The classes are the highest folders whose names differ, as in train/cat/1.jpg and in cat/images/1.jpg."""
    places = [list(map(compose, file.relative_to(folder).parts[:-1])) for file in files]
    levels = [
        [place[level] if level < len(place) else None for place in places] for level in range(max(map(len, places)))
    ]
    distinct = [sorted(set(filter(None, names))) for names in levels]
    differing = [
        level for level, names in enumerate(distinct) if len(names) > 1 and not all(map(_SPLIT.fullmatch, names))
    ]
    # A lone folder is a class only if it is a number.
    found = differing or [level for level, names in enumerate(distinct) if names[0].isdecimal()][-1:]
    if not found:
        return [(file, None) for file in files]
    names = levels[found[0]]
    if deeper := [level for level in found[1:] if all(levels[level])]:
        reading.label_problem = (
            f"It is not clear whether the classes in {folder} are the folders {some(distinct[found[0]], 3)} or "
            f"{some(distinct[deeper[0]], 3)}, so no metric can use them. Give a `name label` list with --labels."
        )
        reading.notes.append(reading.label_problem)
        return [(file, None) for file in files]
    if loose := [file.name for file, name in zip(files, names, strict=True) if name is None]:
        reading.notes.append(f"{some(loose, 3)} lie outside the class folders, and so have no label.")
    return list(zip(files, number_labels(names, folder, reading), strict=True))

"""Choosing the reader for a file or a folder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from narrowcast.data import limits
from narrowcast.data.readers import arrays, audio, images, text, text_rows
from narrowcast.data.readers.boxes import label_boxes
from narrowcast.data.readers.listing import LIST_SUFFIXES, Labelled, files_in, label_files, listed_files
from narrowcast.data.readers.model_files import ModelFiles
from narrowcast.data.readers.protos import INPUT_FILE, read_test_sets
from narrowcast.data.readers.reading import Item, Reading
from narrowcast.data.readers.text import read_text, takes_text
from narrowcast.errors import InputError

_KINDS = {"arrays": arrays.SUFFIXES, "images": images.SUFFIXES, "sound": audio.SUFFIXES}
# Leaving out any other file earns a note, as it may have been meant as a sample.
_CLUTTER = {".db", ".ini", ".md", ".json", ".onnx", ".pb", ".xml", ".yaml", *text_rows.SUFFIXES}
_FORMS = (
    f"an .npz, .npy, {', '.join(text_rows.SUFFIXES)}, .conll or SQuAD .json file, "
    "or a folder of arrays, images, sound or test_data_set_*"
)


def read_path(path: Path, reading: Reading) -> Iterator[Item]:
    try:
        yield from _folder(path, reading) if path.is_dir() else _file(path, reading)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror or error}. Check that file, or give other data."
        ) from error


def _kind(file: Path) -> str | None:
    return next((kind for kind, suffixes in _KINDS.items() if file.suffix.lower() in suffixes), None)


def _file(path: Path, reading: Reading) -> Iterable[Item]:
    if not path.exists():
        raise InputError(f"The data {path} does not exist. Give {_FORMS}.")
    if not path.is_file() or not (_kind(path) or path.suffix.lower() in text.SUFFIXES):
        raise InputError(f"The data {path} is in no form that can be read. Give {_FORMS}.")
    if _kind(path) == "arrays":
        return arrays.read_rows(path, reading)
    if _kind(path):
        return _media([(path, None)], path, reading)
    if path.suffix.lower() == ".json" and reading.task == "detection":
        raise InputError(f"Give the folder of the images as --data, and {path} as --labels.")
    reading.takes_transcripts |= reading.task == "ctc"
    if path.suffix.lower() in LIST_SUFFIXES and not takes_text(reading.inputs) and _may_list_files(path, reading):
        return _media(listed_files(path, reading), path, reading)
    return read_text(path, reading)


def _may_list_files(path: Path, reading: Reading) -> bool:
    with path.open("rb") as stream:
        head = stream.read(4096).lower()
    takes_images = any(len(spec.shape or ()) == 4 for spec in reading.inputs)
    return takes_images or any(suffix.encode() in head for suffix in (*images.SUFFIXES, *audio.SUFFIXES))


def _folder(folder: Path, reading: Reading) -> Iterable[Item]:
    files = files_in(folder)
    if protos := [file for file in files if INPUT_FILE.fullmatch(file.name)]:
        _check_size(protos, folder)
        return read_test_sets(protos, reading)
    kinds = Counter(filter(None, map(_kind, files)))
    if not kinds:
        raise InputError(f"There are no samples in the folder {folder}. Give {_FORMS}.")
    kind = max(_KINDS, key=kinds.__getitem__)
    strays = [file for file in files if _kind(file) != kind and not _is_clutter(file)]
    if others := Counter(file.suffix.lower() or "without an extension" for file in strays):
        counts = ", ".join(f"{count} {suffix}" for suffix, count in others.most_common(5))
        reading.notes.append(f"{folder} was read as {kind}, which left out its other files: {counts}.")
    files = [file for file in files if _kind(file) == kind]
    if kind == "arrays":
        _check_size(files, folder)
        return (arrays.read_feed(file, reading) for file in files)
    if reading.task == "detection":
        return _media([(file, None) for file in files], folder, reading)
    reading.takes_transcripts |= kind == "sound" and (reading.task == "ctc" or ModelFiles(reading).has_head("ForCTC"))
    return _media(label_files(folder, files, reading), folder, reading)


def _is_clutter(file: Path) -> bool:
    return file.suffix.lower() in _CLUTTER or file.name.upper() in ("README", "LICENSE")


def _check_size(files: Sequence[Path], folder: Path) -> None:
    limits.check_amount(folder, len(files), sum(file.stat().st_size for file in files))


def _media(files: Labelled, source: Path, reading: Reading) -> Iterable[Item]:
    if reading.task == "detection":
        files = label_boxes([file for file, _ in files], source, reading)
    reading.medium = "sound" if _kind(files[0][0]) == "sound" else "images"
    read = audio.read_audio if reading.medium == "sound" else images.read_images
    return read(files, source, reading)

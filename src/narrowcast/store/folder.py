"""The result folder: written whole or not at all, and read back by its format version."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from narrowcast.errors import InputError, ShortageError, brief
from narrowcast.runtimes.generation.manifest import MANIFEST, Manifest
from narrowcast.store.contents import is_known
from narrowcast.store.replacing import replace_files
from narrowcast.store.report import SavedModel
from narrowcast.store.scratch import Scratch, restore
from narrowcast.store.shortage import explain_shortage
from narrowcast.versioned import Stored

if TYPE_CHECKING:
    import onnx

Kind = TypeVar("Kind", bound=Stored)
Content = TypeVar("Content", bound=Path | bytes)
Contents = Mapping[str, Path | bytes]
"""Files to be copied or written, by their place in a folder."""
REPORT, PAGE, PLAN, MODEL = "report.json", "report.html", "plan.json", "model.onnx"
DEPLOYMENT = "deployment.json"
"""The `file` of a folder that `compile` wrote."""
_FILES = (MODEL, f"{MODEL}.data", "model.pt2", PLAN, PAGE, REPORT)
_COMPILED_FILES = re.compile(rf"stage-\d+\.onnx(\.data)?|{DEPLOYMENT}|{REPORT}")
PAGE_MARK = '<meta name="generator" content="narrowcast">'
"""Near the start of a result's page. Earlier releases wrote no page, so one beside their report is the user's own."""
_PAGE_HEAD_BYTES = 512


def check_destination(folder: Path, sources: Sequence[Path], names: Collection[str] = ()) -> None:
    """Refuse a folder in which saving would destroy anything but an earlier result. `names` are further files."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
    if not existing.is_dir():
        raise InputError(f"Cannot save in {folder}: {existing} is not a folder. Choose another place.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"Cannot save in {folder}: {existing} is not writable. Choose another place.")
    _restore(folder)
    if (folder / DEPLOYMENT).exists() and (folder / REPORT).exists():
        raise InputError(f"{folder} holds a compiled model, which saving would spoil. Choose another folder.")
    earlier = _earlier_result(folder) if (entries := _taken(folder, names)) else []
    taken = [file for entry in entries for file in (entry.rglob("*") if _holds(entry, earlier) else [entry])]
    for source in sources:
        if source.exists() and any(file.exists() and file.samefile(source) for file in taken):
            raise InputError(f"Saving in {folder} would overwrite the input model's {source}. Choose another folder.")
    for file in taken:
        if file not in earlier or file.is_dir():
            raise InputError(f"{file} exists and is not part of an earlier result. Move it, or choose another folder.")


def _taken(folder: Path, names: Collection[str]) -> list[Path]:
    """What saving would replace: the files of these names, and those that a result may have or does have."""
    further = sorted({name.partition("/")[0] for name in (*names, *listed_files(folder))} - {*_FILES})
    return [folder / name for name in (*further, *_FILES) if os.path.lexists(folder / name)]


def _holds(entry: Path, files: Sequence[Path]) -> bool:
    return entry.is_dir() and not entry.is_symlink() and any(file.parent == entry for file in files)


def listed_files(folder: Path) -> list[str]:
    """Those that an earlier result says are its own."""
    names = []
    with suppress(InputError, OSError):
        names += (saved := read_saved(folder)).files
        if saved.file == MANIFEST and not names:
            names += [MANIFEST, *Manifest.read(folder / MANIFEST).files]
    return list(filter(is_known, names))


def without_users_own(folder: Path, contents: Mapping[str, Content]) -> dict[str, Content]:
    """A file that the user already keeps there, byte for byte, stays theirs: no later result may replace it."""
    earlier = listed_files(folder)

    def is_there(name: str, content: Path | bytes) -> bool:
        file = folder / name
        with suppress(OSError):
            is_alike = isinstance(content, bytes) and file.is_file() and file.stat().st_size == len(content) > 0
            return name not in earlier and is_alike and file.read_bytes() == content
        return False

    return {name: content for name, content in contents.items() if not is_there(name, content)}


def _earlier_result(folder: Path) -> list[Path]:
    """Its files. Others of a result's names are the user's own."""
    try:
        model = folder / read_saved(folder).file
    except InputError:
        return []
    page = [folder / PAGE] if _is_our_page(folder / PAGE) else []
    listed = [folder / name for name in listed_files(folder)]
    return [model, *weights_beside(model), *listed, folder / PLAN, *page, folder / REPORT]


def belongs_to_result(file: Path) -> bool:
    """Whether it has, or links to, one of the names that a result or a compiled model in its folder goes by."""
    for path in (file, Path(os.path.realpath(file))):
        name = path.name.lower()  # Windows and macOS ignore the case
        nested = f"{path.absolute().parent.name}/{name}"
        if is_known(nested) and nested in listed_files(path.absolute().parent.parent):
            return True
        is_listed = is_known(name) and name in listed_files(path.parent)
        if name in _FILES or is_listed or _COMPILED_FILES.fullmatch(name):
            _restore(path.parent)
            # Not by `read_saved`: a result in a later format is one too.
            with suppress(OSError, ValueError, RecursionError, TypeError):
                if {"format", "file", "target"} <= set(json.loads((path.parent / REPORT).read_bytes())):
                    return True
    return False


def read_onnx(file: Path) -> onnx.ModelProto | None:
    """Without its external weights. None if the file is anything else."""
    import onnx  # `load` has no need of the graph libraries
    from google.protobuf.message import DecodeError

    with suppress(OSError, DecodeError):
        if file.stat().st_size <= onnx.checker.MAXIMUM_PROTOBUF:
            model = onnx.load(file, format="protobuf", load_external_data=False)
            return model if model.graph.output else None
    return None


def weights_beside(model: Path) -> list[Path]:
    """MODEL.data, if that is where `model` keeps its weights."""
    from narrowcast.backends.onnx.io.external import external_locations

    weights = model.with_name(f"{model.name}.data")
    proto = read_onnx(model) if weights.is_file() else None
    return [weights] if proto and weights.name in external_locations(proto) else []


def _is_our_page(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return PAGE_MARK.encode() in stream.read(_PAGE_HEAD_BYTES)


@contextmanager
def staged(beside: Path) -> Iterator[Path]:
    """An unused path in the folder `beside`, to be filled and then renamed. Whatever is left there is removed."""
    scratch = None
    try:
        scratch = Scratch(beside)
        yield scratch.path / "staged"
    except Exception as error:
        if shortage := explain_shortage(error, beside):
            raise ShortageError(shortage) from error
        if not isinstance(error, OSError):
            raise
        if scratch and error.filename and scratch.path.name not in str(error):
            raise InputError(f"Cannot use {error.filename}: {error.strerror}.") from error
        raise InputError(f"Cannot write in {beside}: {brief(error)}. Choose another place.") from error
    finally:
        if scratch:
            scratch.remove()


def _restore(folder: Path) -> None:
    try:
        restore(folder)
    except OSError as error:
        raise InputError(
            f"A save in {folder} did not finish, and the earlier files cannot be put back: {brief(error)}. "
            "Try again once the folder can be written."
        ) from error


def write_folder(folder: Path, contents: Contents) -> None:
    """A folder inside it, such as onnx/, is replaced whole, so `check_destination` has refused one with other files."""
    existed = folder.exists()
    with staged(folder if existed else folder.absolute().parent) as stage:
        stage.mkdir()
        for name, content in contents.items():
            (stage / name).parent.mkdir(exist_ok=True)
            if isinstance(content, Path):
                shutil.copyfile(content, stage / name)
            else:
                (stage / name).write_bytes(content)
        if existed:
            replace_files(stage.parent, _taken(folder, contents), _taken(stage, contents))
        else:
            stage.rename(folder)


def read_stored(kind: type[Kind], file: Path) -> Kind:
    return kind.parse(read_json_file(file, kind.FIX), file)


def read_json_file(file: Path, fix: str) -> Any:
    _restore(file.parent)
    try:
        return json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {file}: {brief(error)}. {fix}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return found


def read_saved(folder: Path) -> SavedModel:
    return read_stored(SavedModel, folder / REPORT)

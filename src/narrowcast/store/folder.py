"""The result folder: written whole or not at all, and read back by its format version."""

from __future__ import annotations

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from narrowcast.errors import InputError, brief
from narrowcast.store.scratch import Scratch

FORMAT = 1
REPORT, PAGE, PLAN, MODEL = "report.json", "report.html", "plan.json", "model.onnx"
DEPLOYMENT = "deployment.json"
"""The `file` of a folder that `compile` wrote."""
_FILES = (MODEL, f"{MODEL}.data", "model.pt2", PLAN, PAGE, REPORT)
PAGE_MARK = '<meta name="generator" content="narrowcast">'
"""Near the start of a result's page. Earlier releases wrote no page, so one beside their report is the user's own."""
_PAGE_HEAD_BYTES = 512


def check_destination(folder: Path, sources: Sequence[Path]) -> None:
    """Refuse a folder in which saving would destroy anything but an earlier result."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
    if not existing.is_dir():
        raise InputError(f"Cannot save in {folder}: {existing} is not a folder. Choose another place.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"Cannot save in {folder}: {existing} is not writable. Choose another place.")
    if (folder / DEPLOYMENT).exists() and (folder / REPORT).exists():
        raise InputError(f"{folder} holds a compiled model, which saving would spoil. Choose another folder.")
    taken = [folder / name for name in _FILES if (folder / name).exists()]
    for source in sources:
        if source.exists() and any(file.samefile(source) for file in taken):
            raise InputError(f"Saving in {folder} would overwrite the input model's {source}. Choose another folder.")
    if taken:
        try:
            read_report(folder)
        except InputError:
            raise InputError(
                f"{taken[0]} exists and is not part of an earlier result. Choose another folder."
            ) from None
    if os.path.lexists(page := folder / PAGE) and not _is_our_page(page):
        raise InputError(f"{page} exists and is not part of an earlier result. Move it, or choose another folder.")


def _is_our_page(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return PAGE_MARK.encode() in stream.read(_PAGE_HEAD_BYTES)


@contextmanager
def staged(beside: Path) -> Iterator[Path]:
    """An unused path in the folder `beside`, to be filled and then renamed. Whatever is left there is removed."""
    try:
        with ExitStack() as stack:
            scratch = Scratch(beside)
            stack.callback(scratch.remove)
            yield scratch.path / "staged"
    except OSError as error:
        raise InputError(f"Cannot write in {beside}: {brief(error)}. Make room, or choose another place.") from error


def write_folder(
    folder: Path, model_files: Sequence[Path], plan: Mapping[str, Any], report: Mapping[str, Any], page: str
) -> None:
    existed = folder.exists()
    with staged(folder if existed else folder.absolute().parent) as stage:
        stage.mkdir()
        for file in model_files:
            shutil.copyfile(file, stage / file.name)
        for name, content in ((PLAN, plan), (REPORT, report)):
            (stage / name).write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", encoding="utf-8")
        (stage / PAGE).write_text(page, encoding="utf-8")
        if not existed:
            stage.rename(folder)
            return
        # The report goes first and comes back last, so a folder that has one is never a mix of two results.
        for name in reversed(_FILES):
            (folder / name).unlink(missing_ok=True)
        for name in _FILES:
            if (stage / name).exists():
                (stage / name).rename(folder / name)


def read_stored(file: Path, fix: str = "Give the folder that `narrowcast optimize` wrote.") -> dict[str, Any]:
    try:
        stored = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {file}: {brief(error)}. {fix}") from error
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise InputError(f"{file} has no format version. {fix}")
    if stored["format"] != FORMAT:
        raise InputError(
            f"{file} is in format {stored['format']}, and this release reads {FORMAT}. Upgrade narrowcast."
        )
    return stored


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return found


def read_report(folder: Path) -> dict[str, Any]:
    report = read_stored(folder / REPORT)
    for key, kind in (("target", str), ("file", str), ("runtime_options", dict), ("cpu_features", list)):
        if not isinstance(report.get(key), kind):
            raise InputError(
                f"{folder / REPORT} is damaged: it has no usable {key!r}. Run `narrowcast optimize` again."
            )
    return report

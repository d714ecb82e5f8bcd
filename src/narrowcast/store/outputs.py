"""An output that is one file. It may replace an earlier file of its kind, and never an input or a part of a result."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from narrowcast.backends.onnx.io.files import files_of
from narrowcast.errors import InputError
from narrowcast.store.folder import belongs_to_result, read_onnx, weights_beside
from narrowcast.store.replacing import replace_files

Inputs = Iterable[str | os.PathLike[str]]


def check_output(file: Path, inputs: Inputs = ()) -> bool:
    """Refuse what no command may overwrite. True if `file` has content, which the caller must know for its own kind."""
    if file.is_dir():
        raise InputError(f"{file} is a folder. Give the name of a file.")
    if file.exists() and not file.is_file():
        raise InputError(f"{file} is a pipe or a device. Give the name of a file.")
    for given in map(Path, inputs):
        with suppress(OSError):  # one of them does not exist
            if file.samefile(given):
                raise InputError(f"Writing {file} would overwrite the input {given}. Choose another name.")
    if belongs_to_result(file):
        raise InputError(f"Writing {file} would spoil the result that is saved in its folder. Choose another name.")
    return file.exists() and file.stat().st_size > 0


def check_model_output(file: Path, inputs: Inputs) -> None:
    inputs = list(inputs)
    if check_output(file, inputs) and file.suffix.lower() != ".onnx" and read_onnx(file) is None:
        raise InputError(f"{file} exists and is not an ONNX model. Choose another name.")
    if (weights := file.with_name(f"{file.name}.data")).is_file():
        check_output(weights, inputs)


def place_model(model: Path, destination: Path, stage: Path) -> None:
    """Move `model`, which has the name of `destination`, and its weights. `stage` is from `staged`, beside that."""
    if not (weights := files_of(model)[1:]):
        model.replace(destination)
        return
    old = weights_beside(destination)
    if not old and os.path.lexists(taken := destination.with_name(weights[0].name)):
        raise InputError(
            f"The weights would overwrite {taken}, which is not part of {destination}. Choose another name."
        )
    replace_files(stage.parent, [*old, *filter(os.path.lexists, [destination])], [*weights, model])

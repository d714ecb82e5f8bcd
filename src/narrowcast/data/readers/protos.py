"""ONNX's test_data_set_* folders, each of which holds one feed as input_0.pb, input_1.pb, ..."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import onnx

from narrowcast.data.readers.reading import Item, Reading
from narrowcast.errors import InputError, brief

INPUT_FILE = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)


def read_test_sets(files: Sequence[Path], reading: Reading) -> Iterator[Item]:
    """`files` are in natural order."""
    for folder, group in groupby(files, lambda file: file.parent):
        tensors = {int(file.stem.partition("_")[2]): _tensor(file) for file in group}
        by_name = dict(tensors.values())
        names = [spec.name for spec in reading.inputs_for(by_name)]
        if by_name.keys() >= set(names):
            yield by_name
            continue
        moved = any(name in names and names.index(name) != place for place, (name, _) in tensors.items())
        if moved or list(tensors) != list(range(len(names))):
            raise InputError(
                f"{folder} has {', '.join(f'input_{place}.pb ({name!r})' for place, (name, _) in tensors.items())}, "
                f"but the model takes {', '.join(names)}. Give a file for each input, by its name or in that order."
            )
        yield {name: tensors[place][1] for place, name in enumerate(names)}


def _tensor(file: Path) -> tuple[str, np.ndarray]:
    content = file.read_bytes()
    try:
        tensor = onnx.TensorProto.FromString(content)
        if tensor.data_location == onnx.TensorProto.EXTERNAL or tensor.external_data:
            raise ValueError("it keeps its values in another file, which is never opened")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except Exception as error:  # protobuf's errors, and whichever a nonsensical tensor provokes
        raise InputError(
            f"{file} is not a whole ONNX tensor ({brief(error, 120)}). Save it with onnx.numpy_helper.from_array."
        ) from error

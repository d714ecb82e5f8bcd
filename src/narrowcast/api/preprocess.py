"""From a sentence, an image or a clip to the feeds of a saved result."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Unpack

import numpy as np

from narrowcast.data.options import DataOptions, check_keywords
from narrowcast.data.readers import audio, images
from narrowcast.data.readers.lengths import cut_length, first_position, model_config
from narrowcast.data.readers.reading import Item, Reading
from narrowcast.data.readers.text import FROM_TEXT, fixed_size, takes_text, token_arrays
from narrowcast.data.readers.tokenizer import TextEncoder
from narrowcast.errors import InputError
from narrowcast.models.artifact import GeneratingArtifact, open_artifact

Input = str | os.PathLike[str] | tuple[str, str]


def load_preprocessor(folder: str | os.PathLike[str], **data_options: Unpack[DataOptions]) -> Preprocessor:
    """It prepares inputs as the result's samples were prepared, unless `data_options` say otherwise."""
    check_keywords("load_preprocessor", data_options)
    artifact = open_artifact(Path(folder))
    if isinstance(artifact, GeneratingArtifact):
        raise InputError(f"{folder} generates, and prepares its own inputs. Call `narrowcast.load(folder).generate`.")
    inputs = artifact.signature()[0]
    return Preprocessor(Reading(lambda _: inputs, data_options, artifact.origin, artifact.preparation))


class Preprocessor:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def __call__(self, source: Input | list[Input]) -> dict[str, np.ndarray]:
        """A text, a tuple of two, or the path of an image or a sound file. A list of those gives one batch.

        Where the model's batch has a fixed size, they are repeated to fill it.
        """
        sources, inputs = source if isinstance(source, list) else [source], self._reading.inputs
        if not sources:
            raise InputError("The list of inputs is empty. Give at least one.")
        self._reading.notes.clear()  # or they would grow for as long as a service runs
        arrays = self._from_texts(sources) if takes_text(inputs) else self._from_files(sources)
        return {spec.name: spec.conform(arrays[spec.name], "The batch") for spec in inputs}

    @cached_property
    def _encoder(self) -> TextEncoder:
        length = fixed_size(self._reading.inputs, 1)
        return TextEncoder(self._reading, cut_length(self._reading, length), length)

    def _from_texts(self, sources: Sequence[object]) -> Item:
        inputs, rows = self._reading.inputs, [row if isinstance(row, tuple) else (row,) for row in sources]
        takes_strings = len(inputs) == 1 and inputs[0].dtype.hasobject
        for row in rows:
            if not 0 < len(row) <= (1 if takes_strings else 2) or not all(isinstance(text, str) for text in row):
                raise InputError(f"The model takes text, and was given {row!r:.60}. Give a string, or a list of them.")
        size = fixed_size(inputs, 0) or len(rows)
        rows = [row for batch in self._reading.batches(rows, size) for row in batch]
        if takes_strings:
            return {inputs[0].name: np.array(rows, object).reshape(-1, *[1] * (len(inputs[0].shape or "n") - 1))}
        if other := next((spec for spec in inputs if spec.name not in FROM_TEXT), None):
            raise InputError(f"The model takes {other}, which no text gives. Make its feeds yourself.")
        arrays = token_arrays(self._encoder.encode(rows)[0], first_position(model_config(self._reading)))
        return {spec.name: arrays[spec.name].astype(spec.dtype) for spec in inputs}

    def _from_files(self, sources: Sequence[object]) -> Item:
        files = [Path(file) for file in sources if isinstance(file, str | os.PathLike)]
        suffixes = {file.suffix.lower() for file in files}
        read = audio.read_audio if suffixes <= {*audio.SUFFIXES} else images.read_images
        if len(files) < len(sources) or not (suffixes <= {*audio.SUFFIXES} or suffixes <= {*images.SUFFIXES}):
            raise InputError(f"The model takes no text, and was given {sources!r:.80}. Give paths of images or clips.")
        if missing := next((file for file in files if not file.is_file()), None):
            raise InputError(f"{missing} does not exist. Give the path of an image or a clip.")
        items = list(read([(file, None) for file in files], files[0], self._reading))
        names = [spec.name for spec in self._reading.inputs]
        if len({tuple(item[name].shape for name in names) for item in items}) > 1:
            raise InputError("These files give arrays of different sizes, which cannot share a batch. Give one a call.")
        return {name: np.concatenate([item[name] for item in items]) for name in names}

"""Rows of text, through the model's tokenizer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.data.drivers.decoder import from_tokens
from narrowcast.data.readers import tagged, text_rows
from narrowcast.data.readers.lengths import cut_length, first_position, model_config, note_cut
from narrowcast.data.readers.model_files import ModelFiles
from narrowcast.data.readers.questions import Answers, read_questions
from narrowcast.data.readers.reading import GUESS, PAIR, Item, Reading, read_utf8
from narrowcast.data.readers.tables import column_key
from narrowcast.data.readers.tagged import Tags, read_tagged
from narrowcast.data.readers.text_rows import TextRow, is_json_lines, json_objects, read_rows
from narrowcast.data.readers.tokenizer import TextEncoder
from narrowcast.data.readers.windows import WINDOW, read_windows
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, brief

SUFFIXES = (*text_rows.SUFFIXES, ".json", *tagged.SUFFIXES)
FROM_TEXT = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def takes_text(inputs: Sequence[TensorSpec]) -> bool:
    return any(spec.name == "input_ids" or spec.dtype.hasobject for spec in inputs)


def read_text(path: Path, reading: Reading) -> Iterator[Item]:
    inputs, reading.medium = reading.inputs, "text"
    takes_strings = len(inputs) == 1 and inputs[0].dtype.hasobject
    if not takes_strings and (others := [spec for spec in inputs if spec.name not in FROM_TEXT]):
        raise InputError(
            f"{path} is text, which gives only {', '.join(FROM_TEXT)}, but the model takes {others[0]}. "
            "Give its inputs in an .npz file."
        )
    is_prose = path.suffix.lower() == ".txt" and not takes_strings and reading.is_causal
    if is_prose and not reading.option("text_column"):
        yield from _windows(path, reading)
        return
    task = ModelFiles(reading).likely_text_task() if reading.task == GUESS else reading.task
    rows = _choose_reader(path, task, reading)(path, reading)
    batches = reading.batches(rows, fixed_size(inputs, 0))
    if takes_strings:
        for batch in batches:
            yield reading.labelled(_strings(batch, inputs[0], path), [row.label for row in batch])
        return
    length = cut_length(reading, fixed_size(inputs, 1))
    encoder = TextEncoder(reading, length, fixed_size(inputs, 1))
    takes_positions = any(spec.name == "position_ids" for spec in inputs)
    start = first_position(model_config(reading)) if takes_positions else 0
    left, cut = len(rows), 0
    for batch in batches:
        is_apart = task == "embeddings" and batch[0].pair is not None
        sides = (
            [[TextRow(row.text) for row in batch], [TextRow(str(row.pair)) for row in batch]] if is_apart else [batch]
        )
        calls, were_cut = [], np.zeros(len(batch), bool)
        for side in sides:
            encodings, side_was_cut = _encode(side, encoder, path)
            arrays = token_arrays(encodings, start)
            calls.append({spec.name: arrays[spec.name].astype(spec.dtype) for spec in inputs})
            were_cut |= side_was_cut
        cut += int(were_cut[:left].sum())  # the last batch may repeat its rows
        left -= len(batch)
        note_cut(reading, cut, len(rows) - max(left, 0), length)
        labels = [
            row.label.for_tokens(encoding) if isinstance(row.label, Tags | Answers) else row.label
            for row, encoding in zip(batch, encodings, strict=True)
        ]
        yield reading.labelled(calls[0] | ({PAIR: calls[1]} if is_apart else {}), labels)


def _choose_reader(path: Path, task: str | None, reading: Reading) -> Callable[[Path, Reading], list[TextRow]]:
    suffix = path.suffix.lower()
    if suffix in tagged.SUFFIXES:
        return read_tagged
    if suffix in (".json", ".jsonl") and is_json_lines(content := read_utf8(path), path):
        if task == "question-answering":
            return read_questions
        _, first = next(json_objects(content, path), (0, {}))
        named = [column_key(given)] if (given := reading.option("text_column")) else tagged.WORDS
        lists = [name for name, cell in first.items() if isinstance(cell, list) and column_key(name) in named]
        has_text = any(isinstance(cell, str) and column_key(name) in text_rows.KNOWN for name, cell in first.items())
        return read_tagged if lists and (given or task == "token-labels" or not has_text) else read_rows
    if suffix == ".json":
        return read_questions
    return read_tagged if task == "token-labels" and tagged.has_tags(read_utf8(path)) else read_rows


def _windows(path: Path, reading: Reading) -> Iterator[Item]:
    inputs, fixed = reading.inputs, fixed_size(reading.inputs, 1)
    length = cut_length(reading, fixed) or WINDOW
    length = length if fixed or reading.option("max_length") else min(length, WINDOW)
    encoder = TextEncoder(reading, None, fixed)
    reading.notes.append(f"The lines of {path.name} were joined, and cut into windows of {length} tokens.")
    windows, size = read_windows(path, encoder, length), fixed_size(inputs, 0) or 1
    while batch := list(islice(windows, size)):
        tokens, mask = np.array([encoder.pad(window) for window in islice(cycle(batch), size)]).swapaxes(0, 1)
        arrays = from_tokens(tokens, 0) | {"attention_mask": mask}
        yield {spec.name: arrays[spec.name].astype(spec.dtype) for spec in inputs}


def fixed_size(inputs: Sequence[TensorSpec], axis: int) -> int | None:
    return next(filter(None, (spec.fixed(axis) for spec in inputs)), None)


def _strings(rows: Sequence[TextRow], spec: TensorSpec, path: Path) -> Item:
    if rows[0].pair is not None:
        raise InputError(f"{path} holds pairs, but the model takes only {spec}. Choose one with --text-column.")
    texts = np.array([row.text for row in rows], object)
    return {spec.name: texts.reshape(-1, *[1] * (len(spec.shape or "n") - 1))}


def _encode(rows: Sequence[TextRow], encoder: TextEncoder, path: Path) -> tuple[list[Any], list[bool]]:
    """With which of the rows were cut."""
    try:
        return encoder.encode([[row.text] if row.pair is None else [row.text, row.pair] for row in rows])
    except InputError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"The tokenizer fails on {rows[0].text[:60]!r} in {path} ({brief(error, 120)}). Mend or remove that row."
        ) from error


def token_arrays(encodings: Sequence[Any], start: int) -> Item:
    """Every array that text gives. `start` is the first token's position."""
    mask = np.array([row.attention_mask for row in encodings], np.int64)
    return {
        "input_ids": np.array([row.ids for row in encodings]),
        "attention_mask": mask,
        "token_type_ids": np.array([row.type_ids for row in encodings]),
        # Padding on the left takes no positions.
        "position_ids": start + np.maximum(np.maximum.accumulate(mask, axis=1).cumsum(axis=1) - 1, 0),
    }

"""A text file, one sample to a line, through the model's tokenizer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, brief

_FROM_ENCODING: dict[str, Callable[[Any], Sequence[int]]] = {
    "input_ids": lambda encoding: encoding.ids,
    "attention_mask": lambda encoding: encoding.attention_mask,
    "token_type_ids": lambda encoding: encoding.type_ids,
    "position_ids": lambda encoding: range(len(encoding.ids)),
}
_LONGEST_TEXT = 512  # tokens, for a tokenizer that states no limit of its own


def read_text(
    path: Path, inputs: Sequence[TensorSpec], find_tokenizer: Callable[[], Path]
) -> Iterator[dict[str, np.ndarray]]:
    if others := [spec for spec in inputs if spec.name not in _FROM_ENCODING]:
        raise InputError(
            f"{path} is text, which gives only {', '.join(_FROM_ENCODING)}, but the model takes {others[0]}. "
            "Give its inputs in an .npz file."
        )
    tokenizer = _tokenizer(find_tokenizer(), next((spec.fixed(1) for spec in inputs), None))
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for line in filter(None, map(str.strip, lines)):
                if "\0" in line:
                    raise UnicodeError("it holds NUL characters")
                encoding = tokenizer.encode(line)
                yield {spec.name: np.array([_FROM_ENCODING[spec.name](encoding)], spec.dtype) for spec in inputs}
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({brief(error)}). Save it as UTF-8.") from error


def _tokenizer(file: Path, length: int | None) -> Any:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{file} is not a tokenizer ({brief(error)}). Give the model's tokenizer.json.") from error
    tokenizer.enable_truncation(length or (tokenizer.truncation or {}).get("max_length", _LONGEST_TEXT))
    if length:
        tokenizer.enable_padding(**{**(tokenizer.padding or {}), "length": length})
    else:
        tokenizer.no_padding()
    return tokenizer

"""A causal model's text: the lines of a file, joined and cut into windows of one length."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from narrowcast.data.readers.reading import read_utf8
from narrowcast.data.readers.tokenizer import TextEncoder
from narrowcast.errors import InputError

WINDOW = 128
# A tokenizer holds many times the size of its text, so it gets a few hundred lines at a time.
_PART = re.compile(r".{1,65536}(?:\n|\Z)|.{1,65536}", re.DOTALL)


def read_windows(path: Path, encoder: TextEncoder, length: int) -> Iterator[list[int]]:
    """Each starts as the tokenizer starts a text. A shorter one comes only where the file does not fill one."""
    start, tokens, count = encoder.start, list[int](), 0
    if (room := length - len(start)) < 2:
        raise InputError(
            f"{length} tokens leave no room for the text. Give a --max-length of {len(start) + 2} or more."
        )
    text = read_utf8(path)
    for part in _PART.finditer(text if text.strip() else ""):
        tokens += encoder.tokens(part[0])
        whole = len(tokens) - len(tokens) % room
        for place in range(0, whole, room):
            count += 1
            yield [*start, *tokens[place : place + room]]
        tokens = tokens[whole:]
    if tokens and not count:
        yield [*start, *tokens]

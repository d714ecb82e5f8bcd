"""Prompts and chat messages as tokens, and tokens as text, by the files in a model's folder."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from narrowcast.data.readers.reading import read_json, read_utf8
from narrowcast.data.readers.tokenizer import load_tokenizer
from narrowcast.errors import InputError, brief

Messages = Sequence[Mapping[str, Any]]
TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_TRAINING_MARKS = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")


class Prompts:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = load_tokenizer(str(folder), beside_model=True)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        files = [folder / name for name in (SPECIAL_TOKENS, TOKENIZER_CONFIG)]
        config = {key: value for file in files if file.is_file() for key, value in read_json(file).items() if value}
        self._special = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token")
        }
        template = (
            read_utf8(folder / CHAT_TEMPLATE) if (folder / CHAT_TEMPLATE).is_file() else config.get("chat_template")
        )
        if isinstance(template, list):
            template = next((named["template"] for named in template if named["name"] == "default"), None)
        self._template: str | None = template

    @property
    def ends(self) -> list[int]:
        """A chat model ends its turn with the tokenizer's eos_token, which its own config may not name."""
        token = self._special.get("eos_token")
        found = self._tokenizer.token_to_id(token) if token and self._template else None
        return [] if found is None else [found]

    def continues(self, source: str | Messages, raw: bool) -> bool:
        """Unless it is `raw`, a prompt for a chat model is a user's message."""
        return isinstance(source, str) and (raw or not self._template)

    def encode(self, source: str | Messages, raw: bool) -> list[int]:
        if self.continues(source, raw):
            return list(self._tokenizer.encode(source).ids)
        messages = [{"role": "user", "content": source}] if isinstance(source, str) else source
        return list(self._tokenizer.encode(self._render(messages), add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Whole characters, as they come. A token's leading space can depend on the text that it comes `after`."""
        held = list(after)
        shown = self.decode(held)
        for token in tokens:
            held.append(token)
            if len(text := self.decode(held)) > len(shown) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[len(shown) :]
                shown = text
        if rest := self.decode(held)[len(shown) :]:
            yield rest

    def _render(self, messages: Messages) -> str:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        is_list = isinstance(messages, Sequence) and all(isinstance(m, Mapping) and "role" in m for m in messages)
        if not (is_list and messages):
            raise InputError('Give a prompt as a string, or messages such as [{"role": "user", "content": "Hello"}].')
        if not self._template:
            raise InputError("This model has no chat template, so it takes no messages. Give a prompt as a string.")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        try:
            template = environment.from_string(_TRAINING_MARKS.sub(_as_plain_block, self._template))
            return template.render(messages=messages, add_generation_prompt=True, **self._special)
        except Exception as error:  # a template can raise whatever its expressions do
            raise InputError(f"The model's chat template refuses these messages: {brief(error)}") from error


def _as_plain_block(mark: re.Match[str]) -> str:
    return f"{mark[1]} {'endif' if mark[2] else 'if true'} {mark[3]}"


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)

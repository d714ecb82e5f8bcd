"""How a decoder that follows an encoder starts to generate, as its config files tell transformers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from narrowcast.data.readers.reading import Reading
from narrowcast.errors import InputError

_FILES = ("config.json", "generation_config.json")  # the later overrules the earlier


class Opening:
    def __init__(self, reading: Reading) -> None:
        configs = {file: reading.config_beside(reading.model, file) for file in _FILES}
        self._config = {key: value for config in configs.values() for key, value in config.items() if value is not None}
        if not isinstance(start := self._config.get("decoder_start_token_id"), int):
            raise InputError(
                f"The decoder's first token is the decoder_start_token_id of its {' or '.join(_FILES)}, and there is "
                "none. Put that file beside the model, or give input_ids and encoder_hidden_states in an .npz file."
            )
        self._tokens = _forced_tokens(start, self._config)
        self.ends: list[int] = np.ravel(self._config.get("eos_token_id", [])).tolist()
        shown = ", ".join("the language that it detects" if token is None else str(token) for token in self._tokens)
        self.description = f"the tokens [{shown}], as {next(file for file in reversed(_FILES) if configs[file])} says"

    def tokens(self, logits_after: Callable[[list[int]], np.ndarray]) -> list[int]:
        """Where the language is left open, the model is asked for it."""
        known: list[int] = []
        for token in self._tokens:
            if token is None:
                languages = list(self._config["lang_to_id"].values())
                token = languages[int(logits_after(known)[languages].argmax())]
            known.append(token)
        return known

    def choose(self, logits: np.ndarray, is_first: bool) -> int:
        """The greedy token."""
        barred = list(self._config.get("suppress_tokens", ()))
        if is_first:
            barred += self._config.get("begin_suppress_tokens", ())
        return int(np.where(np.isin(np.arange(len(logits)), barred), -np.inf, logits).argmax())


def _forced_tokens(start: int, config: Mapping[str, Any]) -> list[int | None]:
    """None stands for Whisper's language, where that is left open."""
    language, task = config.get("language"), config.get("task")
    forced = {} if language or task else dict(config.get("forced_decoder_ids", ()))
    if "forced_bos_token_id" in config:
        forced.setdefault(1, config["forced_bos_token_id"])
    if config.get("lang_to_id"):
        forced[1] = _language_id(str(language), config["lang_to_id"]) if language else forced.get(1)
    tokens: list[int | None] = [start]
    while len(tokens) in forced:
        tokens.append(forced[len(tokens)])
    if not config.get("lang_to_id"):
        tokens = [token for token in tokens if token is not None]
    if (language or task) and "task_to_id" in config:
        tokens.append(config["task_to_id"][task or "transcribe"])
    if (untimed := config.get("no_timestamps_token_id")) is not None:
        tokens = [token for token in tokens if token != untimed]
        if not config.get("return_timestamps"):
            tokens.append(untimed)
    return tokens


def _language_id(language: str, ids: Mapping[str, int]) -> int:
    code = language.lower().strip("<|>")
    if f"<|{code}|>" not in ids:
        with suppress(ImportError):
            from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

            code = TO_LANGUAGE_CODE.get(code, code)
    if f"<|{code}|>" not in ids:
        raise InputError(f"The language in generation_config.json is {language!r}. Write a code of its lang_to_id.")
    return ids[f"<|{code}|>"]

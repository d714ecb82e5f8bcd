"""How a decoder that follows an encoder starts to generate, as its config files tell transformers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from narrowcast.errors import InputError

CONFIGS = ("config.json", "generation_config.json")  # the later overrules the earlier


def merge_configs(configs: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for file in CONFIGS for key, value in configs[file].items() if value is not None}


class Opening:
    def __init__(self, configs: Mapping[str, Mapping[str, Any]], language: str | None = None) -> None:
        """`configs` has the content of each of CONFIGS."""
        self._config: dict[str, Any] = merge_configs(configs) | ({"language": language} if language else {})
        if language and not self._config.get("lang_to_id") and language.lower() not in ("en", "english"):
            raise InputError(f"This model has no choice of languages, so it cannot take {language!r}. Leave that out.")
        if not isinstance(start := self._config.get("decoder_start_token_id"), int):
            raise InputError(
                f"The decoder's first token is the decoder_start_token_id of its {' or '.join(CONFIGS)}, and there is "
                "none. Put that file beside the model, or give input_ids and encoder_hidden_states in an .npz file."
            )
        self._tokens = _forced_tokens(start, self._config)
        self.ends: list[int] = np.ravel(self._config.get("eos_token_id", [])).tolist()
        shown = ", ".join("the language that it detects" if token is None else str(token) for token in self._tokens)
        self.description = f"the tokens [{shown}], as {next(file for file in reversed(CONFIGS) if configs[file])} says"

    def tokens(self, logits_after: Callable[[list[int]], np.ndarray]) -> list[int]:
        """Where the language is left open, the model is asked for it."""
        known: list[int] = []
        for token in self._tokens:
            if token is None:
                languages = list(self._config["lang_to_id"].values())
                token = languages[int(logits_after(known)[languages].argmax())]
            known.append(token)
        return known

    def without_times(self, tokens: Sequence[int]) -> list[int]:
        """Whisper's timestamps are its last tokens."""
        return [token for token in tokens if token <= self._config.get("no_timestamps_token_id", token)]

    def choose(self, logits: np.ndarray, is_first: bool, besides: Collection[int] = ()) -> int:
        """The greedy token, other than those that the config suppresses and those `besides`."""
        barred = [*self._config.get("suppress_tokens", ()), *besides]
        if is_first:
            barred += self._config.get("begin_suppress_tokens", ())
        allowed = np.array(logits)
        allowed[[token for token in barred if 0 <= token < len(logits)]] = -np.inf
        return int(allowed.argmax())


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
        raise InputError(
            f"The model knows no language {language!r}. Write a code such as en, from the lang_to_id in its "
            "generation_config.json."
        )
    return ids[f"<|{code}|>"]

"""The model's tokenizer, set to cut and pad as transformers would."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from narrowcast.data import hub
from narrowcast.data.readers.reading import Reading
from narrowcast.errors import InputError, brief

_PAD_ON_THE_LEFT = ("CodeLlama", "Cohere", "Gemma", "Llama", "Siglip2", "XLNet")
_CHARACTERS_PER_TOKEN, _LEAST_CHARACTERS = 64, 2**20


class TextEncoder:
    def __init__(self, reading: Reading, cut_at: int | None, pad_to: int | None) -> None:
        """Without `pad_to`, a batch is padded to its longest text, which leaves a batch of one as it is."""
        given = reading.option("tokenizer")
        name = os.fspath(given) if given else reading.model
        self._tokenizer = tokenizer = load_tokenizer(name, beside_model=not given)
        config = reading.config_beside(name, "tokenizer_config.json")
        if not config.get("pad_token"):
            config = config | reading.config_beside(name, "special_tokens_map.json")
        padding, truncation = tokenizer.padding or {}, tokenizer.truncation or {}
        kind = str(config.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer")
        usual_side = padding.get("direction", "left" if kind in _PAD_ON_THE_LEFT else "right")
        self._cut_side = _side(config, "truncation_side", truncation.get("direction", "right"))
        self._padding = {
            "direction": _side(config, "padding_side", usual_side),
            "pad_id": _pad_id(tokenizer, config),
            "pad_type_id": 3 if kind == "XLNet" else padding.get("pad_type_id", 0),
        }
        # Both are left in tokenizer.json by whichever call came last before it was saved.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._cut_at, self._pad_to = cut_at, pad_to

    @property
    def start(self) -> list[int]:
        """The special tokens that come before a text."""
        encoding = self._tokenizer.encode("a")
        return list(encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)])

    def tokens(self, text: str) -> list[int]:
        """All of them, and no special ones."""
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def pad(self, tokens: Sequence[int]) -> tuple[list[int], list[int]]:
        """To the model's fixed length, if it has one, with the mask. No token of a causal model reads later ones."""
        missing = (self._pad_to or len(tokens)) - len(tokens)
        return [*tokens, *[int(self._padding["pad_id"])] * missing], [1] * len(tokens) + [0] * missing

    def encode(self, texts: Sequence[Sequence[str]]) -> tuple[list[Any], list[bool]]:
        """Each is one text or a pair. Returns their encodings, and which of them were cut."""
        encodings, were_cut = map(list, zip(*map(self._encode, texts), strict=True))
        for encoding in encodings:
            encoding.pad(self._pad_to or max(map(len, encodings)), **self._padding)
        return encodings, were_cut

    def _encode(self, parts: Sequence[str]) -> tuple[Any, bool]:
        tokenizer, length = self._tokenizer, self._cut_at
        if length is None:
            return tokenizer.encode(*parts), False
        if length < (least := tokenizer.num_special_tokens_to_add(len(parts) > 1) + len(parts)):
            raise InputError(f"{length} tokens leave no room for the text. Give a --max-length of {least} or more.")
        # The tokenizer cuts only after it has read everything, so what is far past the cut goes first.
        most = max(length * _CHARACTERS_PER_TOKEN, _LEAST_CHARACTERS)
        kept = [text[:most] if self._cut_side == "right" else text[-most:] for text in parts]
        encoding = tokenizer.encode(*kept)
        was_cut = len(encoding) > length or kept != list(parts)
        if len(encoding) > length:
            tokenizer.enable_truncation(length, direction=self._cut_side)
            encoding = tokenizer.encode(*kept)
            tokenizer.no_truncation()
        return encoding, was_cut


def _side(config: Mapping[str, Any], key: str, default: str) -> str:
    if (side := config.get(key) or default) not in ("left", "right"):
        raise InputError(f"The {key} in the tokenizer's tokenizer_config.json is {side!r}. Make it left or right.")
    return str(side)


def _pad_id(tokenizer: Any, config: Mapping[str, Any]) -> int:
    saved = (tokenizer.padding or {}).get("pad_token")
    for token in (config.get("pad_token"), saved, "[PAD]", "<pad>", config.get("eos_token")):
        text = token.get("content") if isinstance(token, Mapping) else token
        if isinstance(text, str) and (found := tokenizer.token_to_id(text)) is not None:
            return int(found)
    return int((tokenizer.padding or {}).get("pad_id", 0))


def load_tokenizer(name: str | None, beside_model: bool) -> Any:
    from tokenizers import Tokenizer

    try:
        file = hub.tokenizer_file(name, beside_model)
    except InputError:
        if not name or (tokenizer := _from_vocabulary(name)) is None:
            raise
        return tokenizer

    try:
        return Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{file} is not a tokenizer ({brief(error)}). Give the model's tokenizer.json.") from error


def _from_vocabulary(name: str) -> Any:
    """Older PyTorch models have only a vocabulary, from which transformers builds the tokenizer."""
    with suppress(ImportError, OSError, ValueError):
        if hub.is_pretrained(name, or_beside_onnx=True):
            from transformers import AutoTokenizer

            source, revision = hub.pretrained_source(name)
            built = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
            # Without the vocabulary it builds one all the same, which knows no word.
            return getattr(built, "backend_tokenizer", None) if len(built) > len(built.all_special_ids) + 1 else None
    return None

"""How many tokens a model takes, and where a user's text is cut."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from narrowcast.data.readers.reading import Reading
from narrowcast.errors import InputError

_POSITION_KEYS = (
    "max_position_embeddings",
    "max_encoder_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_target_positions",
)
# These number their positions from the pad token's id + 1, so the first rows of their table hold none.
_ROBERTA_FAMILY = (
    "altclip_text_model", "bridgetower_text_model", "camembert", "clap_text_model", "data2vec-text", "esm", "ibert",
    "layoutlmv3", "lilt", "longformer", "luke", "markuplm", "mpnet", "roberta", "roberta-prelayernorm", "xlm-roberta",
    "xlm-roberta-xl", "xmod",
)  # fmt: skip
_NO_LIMIT = 10**9  # a tokenizer without a limit is saved with a placeholder, such as 1e30


def _limit(reading: Reading) -> int | None:
    """The most tokens that the model takes, as its graph or its config files show."""
    own = [spec.length_limit for spec in reading.likely_inputs()]
    own.append(_position_limit(reading.config_beside(reading.model, "config.json")))
    if limit := min(filter(None, own), default=None):
        return limit
    # The tokenizer may be another model's, and its own limit may be only the length that it was last used with.
    tokenizer = os.fspath(reading.option("tokenizer") or "") or reading.model
    if limit := _position_limit(reading.config_beside(tokenizer, "config.json")):
        return limit
    return _length(reading.config_beside(tokenizer, "tokenizer_config.json").get("model_max_length"))


def cut_length(reading: Reading, fixed: int | None = None) -> int | None:
    """Where text is cut, if anywhere. `fixed` is the length of the model's input, unless that is free."""
    asked, limit = reading.option("max_length"), fixed or _limit(reading)
    if asked is None:
        return limit
    if limit and asked > limit:
        raise InputError(
            f"--max-length is {asked}, but the model takes {'exactly' if fixed else 'at most'} {limit} tokens. "
            "Give no more than that, or leave it out."
        )
    return int(asked)


def note_cut(reading: Reading, cut: int, count: int, length: int | None) -> None:
    if cut:
        why = "as --max-length says" if reading.option("max_length") else "which is all that the model takes"
        reading.note_count(cut, count, f"texts were cut to {length} tokens, {why}.")


def model_config(reading: Reading, file: str = "config.json") -> Mapping[str, Any]:
    """A saved result has none beside it, and then the tokenizer's folder may."""
    names = reading.model, os.fspath(reading.option("tokenizer") or "")
    return next(filter(None, (reading.config_beside(name, file) for name in names)), {})


def first_position(config: Mapping[str, Any]) -> int:
    """The position id of a text's first token."""
    if config.get("model_type") not in _ROBERTA_FAMILY:
        return 0
    pad = config.get("pad_token_id")
    return pad + 1 if isinstance(pad, int) else 2


def _position_limit(config: Mapping[str, Any]) -> int | None:
    for part in (config, config.get("text_config"), config.get("encoder"), config.get("decoder")):
        if isinstance(part, Mapping):
            for key in _POSITION_KEYS:
                if rows := _length(part.get(key)):
                    return _length(rows - first_position(part))
    return None


def _length(stated: object) -> int | None:
    return int(stated) if isinstance(stated, int | float) and 1 <= stated < _NO_LIMIT else None

"""What the files beside a model say of its outputs."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from narrowcast.data.readers.lengths import model_config
from narrowcast.data.readers.reading import Reading
from narrowcast.data.readers.tokenizer import load_tokenizer
from narrowcast.errors import InputError

POOLING = "1_Pooling/config.json"


def architecture(config: Mapping[str, Any]) -> str:
    """The name of transformers' class for the model, if its config.json has one."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


class ModelFiles:
    """Those beside a tokenizer that the user named stand in for any that the model lacks."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._read: dict[str, Mapping[str, Any]] = {}

    @property
    def digest(self) -> str:
        """Of what was read so far."""
        return hashlib.sha256(json.dumps(self._read, sort_keys=True).encode()).hexdigest()

    def read(self, file: str) -> Mapping[str, Any]:
        """A JSON object, which is empty if there is no such file."""
        return self._read.setdefault(file, model_config(self._reading, file))

    def has_head(self, ending: str) -> bool:
        """Whether transformers' class for the model ends so."""
        return architecture(self.read("config.json")).endswith(ending)

    def likely_text_task(self) -> str | None:
        """Before any output is seen, for the tasks whose texts are read in a way of their own."""
        if self.has_head("ForTokenClassification"):
            return "token-labels"
        if not (self.has_head("Model") and self.read(POOLING)):
            return None
        scores_pairs = self.read("config_sentence_transformers.json").get("model_type") == "CrossEncoder"
        return None if scores_pairs else "embeddings"

    def class_names(self) -> list[str]:
        table = self.read("config.json").get("id2label")
        names = {str(number): str(name) for number, name in table.items()} if isinstance(table, dict) else {}
        return [names.get(str(number), "") for number in range(len(names))]

    def vocabulary(self) -> dict[int, str]:
        """The text of each token. Empty if no file gives it."""
        tokens, given = self.read("vocab.json"), self._reading.option("tokenizer")
        if any(isinstance(table, dict) for table in tokens.values()):  # one for each language
            tokens = tokens.get(self.read("tokenizer_config.json").get("target_lang") or "", {})
        if not tokens:
            with suppress(InputError):
                tokens = load_tokenizer(str(given or "") or self._reading.model, beside_model=not given).get_vocab()
        return {number: token for token, number in tokens.items() if isinstance(number, int)}

"""The names that a result's files may have. A report lists its own, and no other name in that list is believed."""

from __future__ import annotations

import re

from narrowcast.data.hub import TOKENIZER
from narrowcast.runtimes.generation.manifest import FILES

CONFIG, MODULES, TRITON_CONFIG = "config.json", "modules.json", "config.pbtxt"
PREPROCESSORS = ("preprocessor_config.json", "processor_config.json")
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json")
MODULE_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
MODULE_FOLDER = re.compile(r"\d+_[A-Za-z]+")
MODULE_WEIGHTS = "model.safetensors"

_AT_THE_TOP = {
    *(CONFIG, TOKENIZER, MODULES, TRITON_CONFIG),
    *(*PREPROCESSORS, *TOKENIZER_SETTINGS, *VOCABULARIES, *MODULE_SETTINGS, *FILES),
}
_IN_A_FOLDER = re.compile(rf"(onnx|1)/model\.onnx(\.data)?|{MODULE_FOLDER.pattern}/(config\.json|model\.safetensors)")


def is_known(name: str) -> bool:
    return name in _AT_THE_TOP or bool(_IN_A_FOLDER.fullmatch(name))

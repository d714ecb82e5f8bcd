"""Opening a hub name or a folder as a model that generates."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.data import hub
from narrowcast.data.drivers.opening import CONFIGS, merge_configs
from narrowcast.data.drivers.prompts import CHAT_TEMPLATE, SPECIAL_TOKENS, TOKENIZER_CONFIG, Prompts
from narrowcast.data.generation_samples import GenerationReader
from narrowcast.data.hub import TOKENIZER
from narrowcast.data.options import DataOptions
from narrowcast.data.readers.model_files import architecture
from narrowcast.data.readers.reading import read_json
from narrowcast.data.readers.tokenizer import load_tokenizer
from narrowcast.data.samples import Data, Generated
from narrowcast.errors import InputError
from narrowcast.models.companions import Companions
from narrowcast.models.generation.graph_set import GraphSet
from narrowcast.models.generation.sources import write_graphs
from narrowcast.models.model import CAUSAL, Model, ModelSource, model_name, open_onnx
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.generation.manifest import COMPANIONS, GENAI_CONFIG, MANIFEST
from narrowcast.runtimes.generation.runtime import generating
from narrowcast.runtimes.registry import cpu_targets
from narrowcast.tasks.registry import METRICS
from narrowcast.versioned import json_text

_AFTER_ENCODER = ("ForConditionalGeneration", "MTModel")
_OF_TOKENIZER = (TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE)


@dataclass(frozen=True)
class GeneratingModel(Model[GraphSet]):
    def reader(self, data: Data | Generated, options: DataOptions, **settings: Any) -> GenerationReader:
        return GenerationReader(data, self.in_float, self.network.is_causal, options, self.name, **settings)


def may_generate(source: ModelSource, metric: str | None) -> bool:
    """One ONNX file gives one file back, unless it is to be scored on text or was made for onnxruntime-genai."""
    if (name := model_name(source)) is None or not (name.startswith(hub.SCHEME) or Path(name).exists()):
        return False
    if name.endswith(".onnx"):
        return (metric in METRICS and METRICS[metric].labels != "given") or bool(hub.sibling(name, GENAI_CONFIG))
    if Path(name).is_file():
        return False
    config = _config(name, CONFIGS[0])
    kind = architecture(config)
    follows_encoder = bool(config.get("is_encoder_decoder")) and kind.endswith(_AFTER_ENCODER)
    return kind.endswith(CAUSAL) or follows_encoder or (not config and bool(_config(name, GENAI_CONFIG)))


def open_generating(name: str, context: Context, options: DataOptions) -> GeneratingModel | None:
    """None if it has no decoder with a cache, and no weights to make one from."""
    if ((Path(name).parent if name.endswith(".onnx") else Path(name)) / MANIFEST).is_file():
        raise InputError(f"{name} is a result of narrowcast. Give the model that it was made from.")
    folder = context.inside("float").scratch
    source = write_graphs(name, _config(name, CONFIGS[0]), folder, partial(open_onnx, scratch=context.scratch))
    if source is None:
        return None
    notes = _gather_companions(name, os.fspath(options.get("tokenizer") or ""), folder)
    # The builder of onnxruntime-genai writes no config.json, and has the same facts in its own file.
    stated = _config(name, GENAI_CONFIG).get("model", {})
    config = stated | merge_configs({file: _config(str(folder), file) for file in CONFIGS})
    if stated and not (folder / CONFIGS[1]).is_file():
        (folder / CONFIGS[1]).write_text(json_text({"eos_token_id": config.get("eos_token_id")}), "utf-8")
    if (folder / TOKENIZER).is_file() and (turn_ends := Prompts(folder).ends):
        config["eos_token_id"] = list(dict.fromkeys([*np.ravel(config.get("eos_token_id", [])).tolist(), *turn_ends]))
    targets = [generating(target) for target in cpu_targets("onnx", context.op_libraries)]
    network = GraphSet(folder, source, config)
    return GeneratingModel(network, name, context, targets[:1], notes)


def _config(name: str, file: str) -> dict[str, Any]:
    return read_json(found) if (found := hub.companion_file(name, file, beside_model=True)) else {}


def _gather_companions(name: str, tokenizer: str, folder: Path) -> list[str]:
    """Returns notes. `tokenizer` is the user's own choice of one, if any."""
    found = Companions()
    for file in COMPANIONS:
        content = found.read(tokenizer, file, beside_model=file != TOKENIZER) if file in _OF_TOKENIZER else None
        if content is None and not (tokenizer and file == TOKENIZER):
            content = found.read(name, file)
        if content is not None:
            (folder / file).write_bytes(content)
    if found.notes:  # without it the text would be another
        raise InputError(f"{found.notes[0]} A model that generates needs it: put the file itself there.")
    with suppress(InputError):
        if not (folder / TOKENIZER).is_file():
            load_tokenizer(tokenizer or name, beside_model=not tokenizer).save(str(folder / TOKENIZER))
    if not (folder / TOKENIZER).is_file():
        return [f"{name} has no {TOKENIZER}, so the result cannot turn text into tokens. Give one with --tokenizer."]
    settings = _config(str(folder), TOKENIZER_CONFIG)
    if "tokenizer_class" not in settings and _config(name, CONFIGS[0]).get("model_type") == "gpt2":
        # onnxruntime-genai does not take the class from the model's type, as transformers does.
        (folder / TOKENIZER_CONFIG).write_text(json_text(settings | {"tokenizer_class": "GPT2Tokenizer"}), "utf-8")
    return []

"""generation.json: the graphs of a model that generates, and how each is run."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from narrowcast.data.drivers.decoder import MASK, TOKENS, Decoder, past_name
from narrowcast.data.drivers.script import DECODER_TOKENS
from narrowcast.data.drivers.speech import POSITIONS, ROWS
from narrowcast.data.readers.reading import read_json
from narrowcast.data.signature import TensorSpec
from narrowcast.quantization.network import SWITCH
from narrowcast.versioned import Stored

MANIFEST, GENAI_CONFIG = "generation.json", "genai_config.json"
DECODER, ENCODER = "decoder", "encoder"
GRAPH_FILES = {DECODER: "model.onnx", ENCODER: "encoder.onnx"}
COMPANIONS = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
"""The model's own files that go into the folder with it."""
FILES = (
    *(f"{file}{end}" for file in GRAPH_FILES.values() for end in ("", ".data")),
    *COMPANIONS,
    GENAI_CONFIG,
    MANIFEST,
)


class Port(BaseModel):
    name: str
    dtype: Literal["bool", "int8", "uint8", "int32", "int64", "float16", "float32"]
    shape: list[int | str] | None
    index_limit: int | None = None

    @classmethod
    def of(cls, spec: TensorSpec) -> Port:
        fields = {"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape, "index_limit": spec.index_limit}
        return cls.model_validate(fields)

    @property
    def spec(self) -> TensorSpec:
        shape = None if self.shape is None else tuple(self.shape)
        return TensorSpec(self.name, np.dtype(self.dtype), shape, self.index_limit)


class GraphEntry(BaseModel):
    target: str
    options: dict[str, str]
    cpu_features: list[str]
    inputs: list[Port]
    outputs: list[Port]

    @property
    def signature(self) -> tuple[list[TensorSpec], list[TensorSpec]]:
        return [port.spec for port in self.inputs if port.name != SWITCH], [port.spec for port in self.outputs]


class Manifest(Stored):
    FIX = "Give the folder that `narrowcast optimize` wrote, with all of its files."

    format: int = 1
    decoder: GraphEntry
    encoder: GraphEntry | None = None
    context_length: int | None = None
    """The most tokens that the decoder can hold."""
    silence_step: int = 1
    """Of the silence after a clip, Whisper's encoder reads one row in so many."""
    in_float: bool = False
    """One call on a whole text gives the logits that its decode steps would."""
    files: list[str]

    @classmethod
    def read(cls, file: Path) -> Manifest:
        return cls.parse(read_json(file), file)

    @property
    def steps(self) -> Decoder:
        """Without the keys and values that the encoder makes: they are the same at every step."""
        decoder = Decoder.of(*self.decoder.signature)
        assert decoder is not None
        made = {past_name(port.name) for port in self.encoder.outputs} if self.encoder else set()
        return replace(decoder, slots=[slot for slot in decoder.slots if slot.spec.name not in made])

    @property
    def signature(self) -> tuple[list[TensorSpec], list[TensorSpec]]:
        """That of the whole model, as its Runner takes and gives arrays."""
        decoder, whole = self.steps, np.dtype(np.int64)
        logits = TensorSpec("logits", np.dtype(np.float32), ("batch", "tokens", self.vocabulary))
        if self.encoder is None:
            tokens = TensorSpec(TOKENS, whole, ("batch", "tokens"), decoder.tokens.index_limit, self.context_length)
            return [tokens], [logits]
        source = next(port.spec for port in self.encoder.inputs if port.name not in (ROWS, POSITIONS, MASK))
        return [source], [logits, TensorSpec(DECODER_TOKENS, whole, ("batch", "tokens"))]

    @property
    def vocabulary(self) -> int | str:
        decoder = self.steps
        return decoder.outputs[decoder.logits].fixed(2) or "vocabulary"

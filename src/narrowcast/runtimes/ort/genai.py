"""onnxruntime-genai: ONNX Runtime's own loop for causal models, which updates the cache in place."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.data.drivers.decoder import MASK, TOKENS, Arrays, Decoder
from narrowcast.quantization.capabilities import Options
from narrowcast.runtimes.steps import OpenDecoder, Steps

_FED = (TOKENS, MASK, "position_ids")
_PAST, _PRESENT = "past_key_values.%d.{}", "present.%d.{}"
_KINDS = ("key", "value")


def genai_config(
    decoder: Decoder, file: str, options: Options, config: Mapping[str, Any], length: int, in_place: bool
) -> dict[str, Any] | None:
    """None unless the library can feed this graph. `config` is the model's own, and `length` its most tokens."""
    layers, logits, cache = len(decoder.slots) // 2, decoder.outputs[decoder.logits], decoder.slots[0].spec
    fed = [spec.name for spec in decoder.inputs if spec.name in _FED]
    pasts = {_PAST.format(kind) % layer for kind in _KINDS for layer in range(layers)}
    presents = {_PRESENT.format(kind) % layer for kind in _KINDS for layer in range(layers)}
    is_usual = {spec.name for spec in decoder.inputs} == {*fed, *pasts} and presents == set(decoder.state)
    is_usual &= all(slot.length_axis == 2 and slot.spec.shape == cache.shape for slot in decoder.slots)
    heads, head_size, vocabulary = cache.fixed(1), cache.fixed(3), logits.fixed(2)
    if not (is_usual and heads and head_size and vocabulary and config.get("eos_token_id") is not None):
        return None
    head_size *= 2 if cache.dtype == np.uint8 else 1  # two values to a byte
    ends = np.ravel(config["eos_token_id"]).tolist()
    graph = {
        "filename": file,
        "session_options": {"provider_options": [], **options},
        "inputs": {name: name for name in fed} | {f"past_{kind}_names": _PAST.format(kind) for kind in _KINDS},
        "outputs": {"logits": logits.name} | {f"present_{kind}_names": _PRESENT.format(kind) for kind in _KINDS},
        "head_size": head_size,
        "hidden_size": config.get("hidden_size") or config.get("n_embd") or heads * head_size,
        "num_attention_heads": config.get("num_attention_heads") or config.get("n_head") or heads,
        "num_key_value_heads": heads,
        "num_hidden_layers": layers,
    }
    tokens = {key: config.get(key, ends[0]) for key in ("bos_token_id", "pad_token_id")} | {"eos_token_id": ends}
    model = {"type": "decoder", "vocab_size": vocabulary, "context_length": length, **tokens, "decoder": graph}
    return {"model": model, "search": {"max_length": length, "do_sample": False, "past_present_share_buffer": in_place}}


class GenAiDecoder(OpenDecoder):
    def __init__(self, folder: Path, options: Options, threads: int | None) -> None:
        import onnxruntime_genai

        session = {**options, "log_severity_level": 4, **({"intra_op_num_threads": threads} if threads else {})}
        config = onnxruntime_genai.Config(str(folder))
        # Nothing here is padded, and the library would skip a last token that looks like padding.
        config.overlay(json.dumps({"model": {"pad_token_id": -1, "decoder": {"session_options": session}}}))
        self.model = onnxruntime_genai.Model(config)

    def start(self, context: Arrays, room: int) -> Steps:
        import onnxruntime_genai

        settings = onnxruntime_genai.GeneratorParams(self.model)
        settings.set_search_options(max_length=room, do_sample=False)
        return _GenAiSteps(onnxruntime_genai.Generator(self.model, settings))


class _GenAiSteps(Steps):
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def feed(self, tokens: Sequence[int], every: bool = False) -> np.ndarray:
        self._generator.append_tokens(np.asarray(tokens, np.int32))
        self.length += len(tokens)
        return np.asarray((self._generator.get_output("logits") if every else self._generator.get_logits())[0])

    def rewind(self, length: int) -> None:
        self._generator.rewind_to(length)
        self.length = length

    def greedy(self, prompt: Sequence[int], count: int, ends: Collection[int]) -> Iterator[int]:
        self._generator.append_tokens(np.asarray(prompt, np.int32))
        for _ in range(count):
            self._generator.generate_next_token()
            if (token := int(self._generator.get_next_tokens()[0])) in ends:
                return
            yield token

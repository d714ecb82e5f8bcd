"""A generating model of transformers as modules that take and return their KV cache as flat tensors."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from narrowcast.data.drivers.decoder import MASK, TOKENS, past_name

Tensors = dict[str, Any]
POSITIONS = "position_ids"
_KEY_VALUE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")  # the last holds nothing


class CausalStep(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._takes_positions = POSITIONS in inspect.signature(model.forward).parameters

    def make_inputs(self, tokens: Any, past: int) -> Tensors:
        """All but the cache."""
        length = past + tokens.shape[1]
        positions = {POSITIONS: torch.arange(past, length)[None]} if self._takes_positions else {}
        return {TOKENS: tokens, MASK: torch.ones(1, length, dtype=torch.int64), **positions}

    def forward(self, inputs: Tensors) -> Tensors:
        cache = _fill_cache(inputs, "")
        new = inputs[TOKENS].shape[1]
        torch._check(inputs[MASK].shape[1] == cache.get_seq_length() + new)
        if self._takes_positions:
            torch._check(inputs[POSITIONS].shape[1] == new)
        given = {name: inputs[name] for name in (TOKENS, MASK, POSITIONS) if name in inputs}
        return {"logits": _run_cached(self.model, cache, **given), **_read_cache(cache, "")}


class CrossEncoder(torch.nn.Module):  # type: ignore[misc]
    """The encoder, and the projections of its output to each decoder layer's keys and values."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensors) -> Tensors:
        # Only the decoder knows where those projections are. The export drops the rest of its step, as unused.
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        _run_cached(self.model, cache, **inputs, decoder_input_ids=torch.zeros(1, 1, dtype=torch.int64))
        return _read_cache(cache.cross_attention_cache, "encoder.")


class CrossStep(torch.nn.Module):  # type: ignore[misc]
    """A step of the decoder that follows a CrossEncoder."""

    def __init__(self, model: Any, encoder_width: int) -> None:
        super().__init__()
        self.model, self._encoder_width = model, encoder_width

    def make_inputs(self, tokens: Any, past: int) -> Tensors:
        return {TOKENS: tokens}

    def forward(self, inputs: Tensors) -> Tensors:
        own, cross = _fill_cache(inputs, "decoder."), _fill_cache(inputs, "encoder.")
        # With its keys and values cached, cross-attention reads only the shape of the encoder's output.
        encoded = BaseModelOutput(last_hidden_state=torch.zeros(1, cross.get_seq_length(), self._encoder_width))
        cache = transformers.EncoderDecoderCache(own, cross)
        logits = _run_cached(self.model, cache, encoder_outputs=encoded, decoder_input_ids=inputs[TOKENS])
        return {"logits": logits, **_read_cache(own, "decoder.")}


def as_past(outputs: Tensors) -> Tensors:
    """The cache among a step's outputs, under the names by which the next step takes it."""
    return {past_name(name): x for name, x in outputs.items() if name != "logits"}


def caches_keys_and_values(returned: Any) -> bool:
    """`returned` is what the model gives when it is left to make its own cache."""
    cache = next((x for x in returned.values() if isinstance(x, transformers.Cache)), None)
    layers: Iterable[Any] = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    kinds = {type(layer).__name__ for layer in layers}
    return bool(kinds) and kinds.issubset(_KEY_VALUE_LAYERS)


def _run_cached(model: Any, cache: Any, **inputs: Any) -> Any:
    # transformers renamed the parameter during version 5.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return model(**inputs, **{keyword: cache}, use_cache=True, return_dict=True).logits


def _fill_cache(inputs: Tensors, side: str) -> Any:
    """Made without the config, it keeps every token. A sliding window is then the mask's work, at any length."""
    cache = transformers.DynamicCache()
    while f"{(stem := f'past_key_values.{len(cache.layers)}.{side}')}key" in inputs:
        keys, values = inputs[f"{stem}key"], inputs[f"{stem}value"]
        cache.update(keys, values, len(cache.layers))
        for tensor in (keys, values):
            torch._check(tensor.shape[2] == cache.get_seq_length())  # so that all share one symbol
    return cache


def _read_cache(cache: Any, side: str) -> Tensors:
    return {
        f"present.{index}.{side}{part}": tensor
        for index, layer in enumerate(cache.layers)
        for part, tensor in (("key", layer.keys), ("value", layer.values))
    }

"""Recognizing a decoder with a KV cache by its signature, and making the feed for one of its steps."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.data.limits import check_shape
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, require_one_of

TOKENS, MASK, ENCODED, ENCODED_MASK = "input_ids", "attention_mask", "encoder_hidden_states", "encoder_attention_mask"
BRANCH = "use_cache_branch"
_POSITIONS, _ZEROS = ("position_ids", "cache_position"), ("token_type_ids", "num_logits_to_keep")
_PAST, _PRESENT = (re.compile(rf"{word}(?:_key_values?)?[._]?(.*)") for word in ("past", "present"))
Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Slot:
    """One tensor of the cache."""

    spec: TensorSpec
    key: str
    """What its name shares with that of its `present` output."""
    batch_axis: int | None
    length_axis: int

    @classmethod
    def of(cls, spec: TensorSpec) -> Slot | None:
        free = [axis for axis, size in enumerate(spec.shape or ()) if isinstance(size, str)]
        if not (match := _PAST.fullmatch(spec.name)) or not spec.shape or len(free) not in (1, 2):
            return None
        if free[-1] == 0 or "batch" in str(spec.shape[free[-1]]).lower():  # a cache of fixed length
            return None
        return cls(spec, match[1], free[0] if len(free) == 2 else None, free[-1])

    @property
    def grows(self) -> bool:
        """Cross-attention's keys and values do not: the first step makes them from the encoder's output."""
        return not re.search("encoder|cross", self.key)

    def cut(self, cache: Arrays, tokens: int) -> np.ndarray:
        """Its part of `cache`, as it was after so many tokens."""
        kept = (*[slice(None)] * self.length_axis, slice(tokens))
        return cache[self.key][kept] if self.grows else cache[self.key]

    def shape(self, batch: int, length: int) -> list[int]:
        sizes = {self.batch_axis: batch, self.length_axis: length}
        return [int(sizes.get(axis, size)) for axis, size in enumerate(self.spec.shape or ())]


@dataclass(frozen=True)
class Decoder:
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    slots: Sequence[Slot]

    @classmethod
    def of(cls, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Decoder | None:
        """None unless every input follows from the tokens, and the model returns logits and its cache."""
        slots = [slot for spec in inputs if (slot := Slot.of(spec))]
        rest = {spec.name: spec for spec in inputs if spec.name not in {slot.spec.name for slot in slots}}
        growing = {slot.key for slot in slots if slot.grows}
        fits = (
            TOKENS in rest
            and rest.keys() <= {TOKENS, MASK, ENCODED, ENCODED_MASK, BRANCH, *_POSITIONS, *_ZEROS}
            and all(len(rest[name].shape or ()) == 2 for name in (TOKENS, MASK) if name in rest)
            and any("logit" in spec.name for spec in outputs)
        )
        return cls(inputs, outputs, slots) if fits and growing and growing <= find_presents(outputs).keys() else None

    def input(self, name: str) -> TensorSpec | None:
        return next((spec for spec in self.inputs if spec.name == name), None)

    @property
    def tokens(self) -> TensorSpec:
        return next(spec for spec in self.inputs if spec.name == TOKENS)

    @property
    def logits(self) -> int:
        return next(index for index, spec in enumerate(self.outputs) if "logit" in spec.name)

    @property
    def state(self) -> list[str]:
        """The outputs that the next step takes as its cache."""
        places = find_presents(self.outputs)
        return [self.outputs[places[slot.key]].name for slot in self.slots if slot.key in places]

    @property
    def branches(self) -> bool:
        """A merged export holds one graph for the prompt and another for the later steps."""
        return self.input(BRANCH) is not None

    @property
    def follows_encoder(self) -> bool:
        return self.input(ENCODED) is not None or not all(slot.grows for slot in self.slots)

    @property
    def takes_prompts(self) -> bool:
        """A `decoder_with_past` export leaves the first step to another file."""
        return self.branches or (self.tokens.fixed(1) is None and all(slot.grows for slot in self.slots))

    def cached(self, feed: Arrays) -> int:
        """How many tokens the feed's cache holds."""
        slot = next(slot for slot in self.slots if slot.grows)
        return int(feed[slot.spec.name].shape[slot.length_axis])

    def step(self, tokens: np.ndarray, past: int, cache: Arrays, context: Arrays) -> dict[str, np.ndarray]:
        """The feed for `tokens`, after the first `past` of those in `cache`. `context` is from the encoder."""
        arrays = {**context, **from_tokens(tokens, past)}
        for slot in self.slots:
            if not past:
                arrays[slot.spec.name] = np.zeros(slot.shape(len(tokens), 0))
            else:
                arrays[slot.spec.name] = slot.cut(cache, past)
        return cast_feed(self.inputs, arrays)

    def after(self, outputs: Sequence[np.ndarray], past: int, cache: Arrays) -> dict[str, np.ndarray]:
        """The cache that a step leaves. After the first, merged exports return mere stand-ins for the fixed part."""
        places = find_presents(self.outputs)
        return {s.key: outputs[places[s.key]] if s.grows or not past else cache[s.key] for s in self.slots}

    def resized(self, feed: Arrays, batch: int | None, shapes: Mapping[str, Sequence[int]]) -> dict[str, np.ndarray]:
        """`feed`, cut or repeated to the serving shape. The mask, positions and cache follow from one another."""
        for name, shape in shapes.items():
            require_one_of("input", name, list(feed))
            if len(shape) != feed[name].ndim or not all(isinstance(size, int) and size > 0 for size in shape):
                raise InputError(
                    f"The serving shape {list(shape)} does not fit {self.input(name)}. Give a size for each axis."
                )
        rows, new = feed[TOKENS].shape
        past, encoded = self.cached(feed), next((shapes[n][1] for n in (ENCODED, ENCODED_MASK) if n in shapes), None)
        rows = batch or next((shapes[n][0] for n in (TOKENS, MASK, ENCODED, ENCODED_MASK) if n in shapes), rows)
        new = shapes[TOKENS][1] if TOKENS in shapes else new
        past = max(shapes[MASK][1] - new, 0) if MASK in shapes else past
        for slot in (slot for slot in self.slots if slot.spec.name in shapes):
            shape = shapes[slot.spec.name]
            rows = batch or (rows if slot.batch_axis is None else shape[slot.batch_axis])
            past, encoded = (shape[slot.length_axis], encoded) if slot.grows else (past, shape[slot.length_axis])
        context, cache = {}, {}
        for name in feed.keys() & {ENCODED, ENCODED_MASK}:
            context[name] = _tile(feed[name], [rows, encoded or feed[name].shape[1], *feed[name].shape[2:]])
        for slot in self.slots:
            array = feed[slot.spec.name]
            length = past if slot.grows else encoded or array.shape[slot.length_axis]
            cache[slot.key] = _tile(array, slot.shape(rows, length))
        resized = self.step(_tile(feed[TOKENS], [rows, new]), past, cache, context)
        for spec in self.inputs:
            found = spec.conform(resized[spec.name], "The serving shape").shape
            if list(shapes.get(spec.name, found)) != list(found):
                raise InputError(
                    f"The serving shape {list(shapes[spec.name])} of {spec.name} contradicts the rest, which makes it "
                    f"{list(found)}. Give the shape of {TOKENS}, and of either the mask or one tensor of the cache."
                )
        return resized


def find_presents(outputs: Sequence[TensorSpec]) -> dict[str, int]:
    """The place among `outputs` of each tensor of the cache, by its Slot's key."""
    return {match[1]: index for index, spec in enumerate(outputs) if (match := _PRESENT.fullmatch(spec.name))}


def past_name(present: str) -> str:
    """The input that a cache output is fed back as, in the graphs that narrowcast writes."""
    return present.replace("present", "past_key_values", 1)


def from_tokens(tokens: np.ndarray, past: int) -> dict[str, np.ndarray]:
    """Whatever a step may take, other than the cache and the encoder's output."""
    batch, new = tokens.shape
    positions = np.arange(past, past + new)
    return {
        TOKENS: tokens,
        MASK: np.ones((batch, past + new), bool),
        BRANCH: np.array([past > 0]),
        **dict(zip(_POSITIONS, (np.tile(positions, (batch, 1)), positions), strict=True)),
        **dict(zip(_ZEROS, (np.zeros_like(tokens), np.array(0)), strict=True)),
    }


def cast_feed(inputs: Sequence[TensorSpec], arrays: Arrays) -> dict[str, np.ndarray]:
    return {spec.name: np.asarray(arrays[spec.name], spec.dtype, order="C") for spec in inputs}


def _tile(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    check_shape("An input at the serving shape", shape)
    if not array.size:
        return np.zeros(shape, array.dtype)
    return array[np.ix_(*(np.arange(wanted) % size for wanted, size in zip(shape, array.shape, strict=True)))]

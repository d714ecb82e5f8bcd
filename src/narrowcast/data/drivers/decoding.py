"""Text, token ids or an encoder's inputs, turned into a decoder's steps by running the float model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

import numpy as np

from narrowcast.data.drivers.decoder import (
    ENCODED,
    ENCODED_MASK,
    MASK,
    TOKENS,
    Arrays,
    Decoder,
    cast_feed,
    find_presents,
    from_tokens,
)
from narrowcast.data.drivers.opening import CONFIGS, Opening
from narrowcast.data.drivers.token_sequence import TokenSequence
from narrowcast.data.feeds import Run
from narrowcast.data.readers.lengths import cut_length, note_cut
from narrowcast.data.readers.reading import Reading
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, explain_failure

MOST_SEQUENCES, MOST_CACHE_BYTES = 128, 2**32
DECODE_STEPS, MOST_GENERATED = 8, 24
_ENCODER, _FIRST_STEP = "encoder_model.onnx", "decoder_model.onnx"


@dataclass(frozen=True)
class RunnableGraph:
    """A model, or another file of the same export."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    running: Callable[[], AbstractContextManager[Run]]


class Decoding:
    def __init__(
        self, decoder: Decoder, model: RunnableGraph, beside: Callable[[str], RunnableGraph | None], capped: bool
    ) -> None:
        """`beside` finds a file next to the model. Unless it is `capped`, every text is used."""
        self.decoder, self._model, self._beside, self._capped = decoder, model, cache(beside), capped

    def inputs_for(self, names: Collection[object]) -> Sequence[TensorSpec]:
        """What data with arrays of these names must hold. Text, sound and bare arrays have no names."""
        decoder = self.decoder
        if any(slot.spec.name in names for slot in decoder.slots):
            return decoder.inputs

        def mask(name: str) -> list[TensorSpec]:
            return [TensorSpec(name, np.dtype(bool), ("batch", "?"))] if name in names else []

        text = [replace(decoder.tokens, shape=("batch", "tokens")), *mask(MASK)]
        if not decoder.follows_encoder:
            return text
        if ENCODED not in names:
            return self._part(_ENCODER, f"{ENCODED} in an .npz file").inputs
        encoded = [spec for spec in self._first.inputs if spec.name == ENCODED]
        return [*encoded, *mask(ENCODED_MASK), *(text if TOKENS in names else [])]

    @property
    def _first(self) -> RunnableGraph:
        """What runs the prompt step."""
        return self._model if self.decoder.takes_prompts else self._part(_FIRST_STEP, "feeds that hold the cache")

    def _part(self, file: str, instead: str) -> RunnableGraph:
        if (part := self._beside(file)) is None:
            raise InputError(
                f"This decoder's steps cannot be built without {file}, which is not beside the model. "
                f"Put it there, or give {instead}."
            )
        return part

    def sequences(self, feeds: Iterable[Arrays], reading: Reading, source: str) -> Iterator[TokenSequence]:
        """One for each row of `feeds`, which hold `reading.inputs`."""
        count = size = cut = 0
        length = cut_length(reading) if any(spec.name == TOKENS for spec in reading.inputs) else None

        def cannot_build(cause: str) -> str:
            return (
                f"The decoder's steps cannot be built from sample {count} of {source}: {cause} "
                "Check that sample, or give feeds that hold the cache."
            )

        with ExitStack() as stack:
            running = cache(lambda opener: stack.enter_context(opener()))
            for row in chain.from_iterable(map(split_rows, feeds)):
                if self._capped and (count == MOST_SEQUENCES or size > MOST_CACHE_BYTES):
                    reading.notes.append(f"A KV cache is large, so only the first {count} samples were used.")
                    break
                count += 1
                with explain_failure(cannot_build):
                    context, tokens = self._start(row, lambda part: running(part.running))
                    if tokens is not None and length and len(tokens) > length:  # ids, as text comes already cut
                        tokens = tokens[:length]
                        cut += 1
                    sequence = self._sequence(tokens, context, reading, lambda part: running(part.running))
                size += sum(array.nbytes for array in sequence.cache.values())
                size += sequence.tokens.size * self._logit_bytes
                note_cut(reading, cut, count, length)
                yield sequence

    @property
    def _logit_bytes(self) -> int:
        """For one token. The float model's logits are kept too, and can outweigh its cache."""
        logits = self.decoder.outputs[self.decoder.logits]
        return (logits.fixed(2) or self.decoder.tokens.index_limit or 0) * logits.dtype.itemsize

    def _start(self, row: Arrays, runner: Callable[[RunnableGraph], Run]) -> tuple[Arrays, np.ndarray | None]:
        """What the encoder gives, and the decoder's own tokens, without padding, if the row has any."""
        context, mask = {}, row.get(ENCODED_MASK)
        if self.decoder.follows_encoder:
            if ENCODED not in row:
                encoded = runner(self._part(_ENCODER, ENCODED))(row)[0]
                row, mask = {ENCODED: encoded}, row.get(MASK)
            context = {ENCODED: row[ENCODED], ENCODED_MASK: np.ones(row[ENCODED].shape[:2]) if mask is None else mask}
        if TOKENS not in row:
            return context, None
        tokens = row[TOKENS][row[MASK]] if MASK in row else row[TOKENS][0]
        if not len(tokens):
            raise ValueError("it has no tokens.")
        return context, tokens

    def _sequence(
        self, given: np.ndarray | None, context: Arrays, reading: Reading, runner: Callable[[RunnableGraph], Run]
    ) -> TokenSequence:
        decoder, first = self.decoder, self._first
        maker, batch = replace(decoder, outputs=first.outputs), decoder.tokens.fixed(0) or 1
        context = {name: np.repeat(array, batch, axis=0) for name, array in context.items()}
        opening = None
        if given is None:
            opening = Opening({file: reading.config_beside(reading.model, file) for file in CONFIGS})
            known = opening.tokens(lambda tokens: _last(self._prompt_step(tokens, context, runner)[maker.logits]))
            prompt, steps = len(known), MOST_GENERATED
            note = f"The decoder was given {opening.description}, and then up to {steps} that the float model chose."
            if note not in reading.notes:
                reading.notes.append(note)
        else:
            known = given.tolist()
            prompt, steps = max(len(known) - DECODE_STEPS, 1), DECODE_STEPS
        outputs = self._prompt_step(known, context, runner)
        if lacking := [slot.spec.name for slot in decoder.slots if slot.key not in find_presents(first.outputs)]:
            raise ValueError(f"the first step has no output for {lacking[0]}.")
        held, logits = maker.after(outputs, 0, {}), outputs[maker.logits]
        _check_grown(decoder, held, len(known))
        while len(known) < prompt + steps:
            past = len(known)
            token = opening.choose(_last(logits), past == prompt) if opening else int(_last(logits).argmax())
            if opening and token in opening.ends and past > prompt:
                break
            known.append(token)
            outputs = runner(self._model)(decoder.step(np.full((batch, 1), token), past, held, context))
            held, logits = decoder.after(outputs, past, held), outputs[decoder.logits]
            _check_grown(decoder, held, len(known))
        return TokenSequence(decoder, np.array([known] * batch), prompt, held, context)

    def _prompt_step(
        self, known: list[int], context: Arrays, runner: Callable[[RunnableGraph], Run]
    ) -> list[np.ndarray]:
        """No token depends on later ones, so one call gives the cache for all that are known."""
        first, tokens = self._first, np.array([known] * (self.decoder.tokens.fixed(0) or 1))
        if first is self._model:
            return runner(first)(self.decoder.step(tokens, 0, {}, context))
        return runner(first)(cast_feed(first.inputs, {**context, **from_tokens(tokens, 0)}))


def _last(logits: np.ndarray) -> np.ndarray:
    return np.asarray(logits.reshape(-1, logits.shape[-1])[-1], np.float32)


def split_rows(feed: Arrays) -> Iterator[Arrays]:
    if len(counts := {len(array) for array in feed.values()}) > 1:
        raise InputError(f"{' and '.join(feed)} differ in their number of rows. Give each a row for every text.")
    return ({name: array[row : row + 1] for name, array in feed.items()} for row in range(counts.pop()))


def _check_grown(decoder: Decoder, held: Arrays, tokens: int) -> None:
    for slot in (slot for slot in decoder.slots if slot.grows):
        if (length := held[slot.key].shape[slot.length_axis]) != tokens:
            raise ValueError(f"after {tokens} tokens, the cache for {slot.spec.name} holds {length}.")

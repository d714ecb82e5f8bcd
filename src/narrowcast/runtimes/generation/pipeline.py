"""An encoder and a decoder, or a decoder alone, led along a given text or left to choose its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.data.drivers.decoder import ENCODED, ENCODED_MASK, MASK, TOKENS, Arrays, cast_feed, past_name
from narrowcast.data.drivers.opening import Opening
from narrowcast.data.drivers.script import SCORED, text_name
from narrowcast.data.drivers.speech import FEATURES, POSITIONS, short_window, whole_window
from narrowcast.data.feeds import Feeds, Run
from narrowcast.errors import InputError
from narrowcast.runtimes.generation.manifest import Manifest
from narrowcast.runtimes.steps import OpenDecoder, Steps

# Speech seldom says one thing four times over at this length. A decoder that does so would go on until its limit.
_LOOP_REPEATS, _LOOP_TOKENS = 4, 32
_MOST_ESCAPES = 8


@dataclass(frozen=True)
class Pipeline:
    manifest: Manifest
    decoder: OpenDecoder
    encoder: Run | None

    def encoder_feed(self, feeds: Feeds) -> dict[str, np.ndarray]:
        assert self.manifest.encoder is not None
        inputs, arrays = self.manifest.encoder.signature[0], dict(feeds)
        if any(spec.name == POSITIONS for spec in inputs):
            step = self.manifest.silence_step
            arrays |= short_window(feeds[FEATURES], step) if step > 1 else whole_window(feeds[FEATURES])
        if TOKENS in feeds:
            arrays[MASK] = np.ones_like(feeds[TOKENS])
        return cast_feed(inputs, arrays)

    def encode(self, feeds: Feeds) -> Arrays:
        """What the decoder reads at every step."""
        if self.encoder is None or self.manifest.encoder is None:
            return {}
        outputs = self.encoder(self.encoder_feed(feeds))
        context = {
            past_name(port.name): array for port, array in zip(self.manifest.encoder.outputs, outputs, strict=True)
        }
        return context | {ENCODED: outputs[0], ENCODED_MASK: np.ones(outputs[0].shape[:2], bool)}

    def start(self, context: Arrays, room: int) -> Steps:
        if room > (limit := self.manifest.context_length or room):
            raise InputError(f"The text has {room} tokens, and the model takes at most {limit}. Shorten it.")
        return self.decoder.start(context, room)

    def fitting_tokens(self, prompt: Sequence[int], count: int) -> int:
        """How many of `count` new tokens the context has room for."""
        limit = self.manifest.context_length
        return min(count, limit - len(prompt)) if limit else count

    def follow(self, feeds: Feeds, context: Arrays, steps: Steps | None = None, at_once: int = 0) -> np.ndarray:
        """The logits of a script's scored tokens. The first `at_once` of them come from the prompt's own call."""
        tokens = feeds[text_name(feeds)][0].tolist()
        steps, first = steps or self.start(context, len(tokens)), len(tokens) - int(feeds[SCORED]) + 1
        end = first + max(at_once - 1, 0)
        rows = [steps.feed(tokens[steps.length : end], every=at_once > 1)[first - end - 1 :]]
        return np.concatenate([*rows, *(steps.feed([token]) for token in tokens[end:])])

    def opening_tokens(self, opening: Opening, context: Arrays) -> list[int]:
        return opening.tokens(lambda tokens: self.start(context, len(tokens)).feed(tokens)[-1])

    def choose(
        self, opening: Opening, context: Arrays, prompt: Sequence[int], count: int
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each greedy token after an encoder, with its logits. The last may be one that ends the text."""
        count = self.fitting_tokens(prompt, count)
        steps = self.start(context, len(prompt) + count)
        for place in range(count):
            logits = steps.feed(prompt)[-1]
            yield (token := opening.choose(logits, place == 0)), logits
            if token in opening.ends:
                return
            prompt = [token]

    def transcribe(
        self, opening: Opening, context: Arrays, prompt: Sequence[int], count: int
    ) -> tuple[list[int], bool]:
        """The tokens, and whether they came to their end. Out of a loop, it goes back and takes its second choice."""
        count = self.fitting_tokens(prompt, count)
        steps, tokens = self.start(context, len(prompt) + count), list[int]()
        barred: list[tuple[int, int]] = []
        while len(tokens) < count:
            logits = steps.feed([*prompt, *tokens][steps.length :])[-1]
            token = opening.choose(logits, not tokens, [token for place, token in barred if place == len(tokens)])
            if token in opening.ends:
                return tokens, True
            tokens.append(token)
            if (place := find_loop(tokens)) is not None:
                barred.append((place, tokens[place]))
                del tokens[place:]
                if len(barred) > _MOST_ESCAPES:
                    break
                steps.rewind(len(prompt) + place - 1)
        return tokens, False


def find_loop(tokens: Sequence[int]) -> int | None:
    """Where the first repeat starts, if the tokens end in a long run of repeats."""
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        span = max(_LOOP_REPEATS * period, _LOOP_TOKENS)
        if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
            return len(tokens) - span + period
    return None


def recorded(run: Run, calls: list[Feeds]) -> Callable[[Feeds], list[np.ndarray]]:
    def call(feeds: Feeds) -> list[np.ndarray]:
        calls.append(feeds)
        return run(feeds)

    return call

"""One text as a decoder meets it: a prompt step, and then one step for each further token."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from narrowcast.data.drivers.decoder import Arrays, Decoder
from narrowcast.data.feeds import Run


@dataclass(frozen=True)
class TokenSequence:
    decoder: Decoder
    tokens: np.ndarray
    """[batch, length]"""
    prompt: int
    """How many of them the prompt step takes."""
    cache: Arrays
    """The float model's, for all the tokens. It only grows, so every step's cache is a part of it."""
    context: Arrays

    @property
    def starts(self) -> list[int]:
        """How many tokens each step finds in its cache."""
        later = list(range(self.prompt, self.tokens.shape[1]))
        return [0, *later] if self.decoder.takes_prompts else later

    def step(self, past: int, cache: Arrays | None = None) -> dict[str, np.ndarray]:
        tokens = self.tokens[:, past : past + 1 if past else self.prompt]
        return self.decoder.step(tokens, past, cache or self.cache, self.context)

    def follow(self, run: Run) -> Iterator[list[np.ndarray]]:
        """Each step's outputs, from a model that is given these tokens and its own cache."""
        cache = self.cache
        for past in self.starts:
            outputs = run(self.step(past, cache))
            cache = self.decoder.after(outputs, past, cache)
            yield outputs

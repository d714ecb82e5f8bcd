"""A decoder with its cache. A runtime that can keep the cache itself has its own subclasses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from narrowcast.data.drivers.decoder import Arrays, Decoder
from narrowcast.data.feeds import Run


class Steps(ABC):
    """One text, as far as the decoder has read it."""

    length = 0

    @abstractmethod
    def feed(self, tokens: Sequence[int], every: bool = False) -> np.ndarray:
        """The logits [1, vocabulary] after the last of these further tokens, or after `every` one."""

    @abstractmethod
    def rewind(self, length: int) -> None:
        """Forget all but the first so many tokens."""

    def greedy(self, prompt: Sequence[int], count: int, ends: Collection[int]) -> Iterator[int]:
        """Up to `count` tokens, without the one that ends the text."""
        for _ in range(count):
            if (token := int(self.feed(prompt)[-1].argmax())) in ends:
                return
            yield token
            prompt = [token]


class OpenDecoder(ABC):
    model: Any
    """The runtime's own object."""

    @abstractmethod
    def start(self, context: Arrays, room: int) -> Steps:
        """A new text of at most `room` tokens. `context` is from the encoder."""


class ArrayDecoder(OpenDecoder):
    """The cache goes in and out of each call as arrays, which any runtime can do."""

    def __init__(self, decoder: Decoder, run: Run) -> None:
        self.decoder, self.run, self.model = decoder, run, getattr(run, "model", None)

    def start(self, context: Arrays, room: int) -> Steps:
        return _ArraySteps(self.decoder, self.run, context)


class _ArraySteps(Steps):
    def __init__(self, decoder: Decoder, run: Run, context: Arrays) -> None:
        self._decoder, self._run, self._context = decoder, run, context
        self._cache: Arrays = {}

    def feed(self, tokens: Sequence[int], every: bool = False) -> np.ndarray:
        decoder, rows = self._decoder, []
        # The branch for later steps may have been exported without a causal mask.
        for part in [[token] for token in tokens] if decoder.branches and self.length else [tokens]:
            outputs = self._run(decoder.step(np.array([part]), self.length, self._cache, self._context))
            self._cache = decoder.after(outputs, self.length, self._cache)
            self.length += len(part)
            rows.append(outputs[decoder.logits][0])
        return np.concatenate(rows) if every else np.asarray(rows[-1][-1:])

    def rewind(self, length: int) -> None:
        self.length = length

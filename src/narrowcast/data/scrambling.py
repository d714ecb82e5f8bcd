"""Text that is unlike the samples, made from them: more rows for a fit, and a stand-in for data that has drifted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import numpy as np

from narrowcast.data.drivers.decoder import MASK, TOKENS
from narrowcast.data.feeds import Feeds

LIGHTLY, HEAVILY = (0.1, 0.5), (0.6, 1.0)
"""The least and the greatest share of a text's tokens that are swapped."""
_STRUCTURAL = 0.9
"""A token that this share of the texts has, such as a separator, stays where it is."""


def _token_input(samples: Sequence[Feeds]) -> str | None:
    """The input [batch, tokens] that holds a text's tokens, if there is one."""
    integers = [name for name, array in samples[0].items() if array.ndim == 2 and array.dtype.kind in "iu"]
    varied = {name: len(np.unique(np.concatenate([feeds[name].ravel() for feeds in samples]))) for name in integers}
    return TOKENS if TOKENS in varied else max(varied, key=varied.__getitem__, default=None)


def scramble(samples: Sequence[Feeds], count: int, shares: tuple[float, float]) -> Iterator[dict[str, np.ndarray]]:
    """`count` of the samples in turn, with some tokens swapped for other samples' or for any up to their greatest.

    There are none if the samples are not text.
    """
    if (name := _token_input(samples)) is None:
        return
    texts = [row for feeds in samples for row in np.where(_is_real(feeds, name), feeds[name].astype(np.int64), -1)]
    counts = Counter(token for text in texts for token in set(text.tolist()))
    structural = [-1, *(token for token, count in counts.items() if count >= _STRUCTURAL * len(texts))]
    words, random = np.concatenate(texts), np.random.default_rng(count)
    if not (words := words[~np.isin(words, structural)]).size:
        return
    for feeds in islice(cycle(samples), count):
        tokens = feeds[name]
        swapped = random.random(tokens.shape) < random.uniform(*shares, (len(tokens), 1))
        known, unknown = random.choice(words, tokens.shape), random.integers(words.min(), words.max() + 1, tokens.shape)
        others = np.where((random.random(tokens.shape) < 0.5) | np.isin(unknown, structural), known, unknown)
        swapped &= _is_real(feeds, name) & ~np.isin(tokens, structural)
        yield {**feeds, name: np.where(swapped, others, tokens).astype(tokens.dtype)}


def _is_real(feeds: Feeds, name: str) -> np.ndarray:
    mask = feeds.get(MASK)
    return mask != 0 if mask is not None and mask.shape == feeds[name].shape else np.ones(feeds[name].shape, bool)

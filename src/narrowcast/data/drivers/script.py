"""The feed for a model that generates: a whole text, of which it is to predict the end.

Besides its inputs, such a feed may hold the scalars that are named here.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from narrowcast.data.drivers.decoder import TOKENS

DECODER_TOKENS = "decoder_input_ids"
"""The decoder's text, where `input_ids` or sound goes to an encoder."""
SCORED = "narrowcast_scored"
"""How many of the last tokens give logits. The first of those ends the prompt, and the rest are decode steps."""
KEPT = "narrowcast_kept"
"""In a call that is timed: how many tokens stay in the cache from the same call before."""
WITH_TEXT = "narrowcast_with_text"
"""One more output is wanted: the text that the model itself generates after the prompt."""
MOST_TOKENS = "narrowcast_most_tokens"
"""How many to generate, for a feed with no text for the decoder."""


def text_name(feeds: Mapping[str, np.ndarray]) -> str:
    return DECODER_TOKENS if DECODER_TOKENS in feeds else TOKENS


def timed_call(feeds: Mapping[str, np.ndarray], kept: int, prompt: int, steps: int) -> dict[str, np.ndarray]:
    """A prompt and decode steps after `kept` tokens. The text is cut or repeated to that length."""
    name = text_name(feeds)
    tokens = np.resize(feeds[name], (1, kept + prompt + steps))
    rest = {key: array for key, array in feeds.items() if key != WITH_TEXT}
    return rest | {name: tokens, SCORED: np.array(steps + 1), KEPT: np.array(kept)}

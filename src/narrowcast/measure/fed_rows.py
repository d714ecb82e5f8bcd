"""Which rows the user's `evaluate` feeds, so that no model is fitted to the rows that judge it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.runtimes.runner import Runner, Wrapper


class FedRows(Wrapper):
    def __init__(self, runner: Runner, inputs: Sequence[str], digests: set[bytes]) -> None:
        """Each row that it is called with is added to `digests`."""
        super().__init__(runner)
        self._inputs, self._digests = inputs, digests

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        outputs = self._runner(feeds)  # first, as it says what is wrong with a bad feed
        self._digests |= row_digests(feeds, self._inputs)
        return outputs


def row_digests(feeds: Feeds, inputs: Sequence[str]) -> set[bytes]:
    """By the model's main input. A row has the same one in any batch, with any padding, and in any type."""
    arrays = {name: np.atleast_2d(np.asarray(feeds[name])) for name in inputs if name in feeds}
    masks = [arrays.pop(name) for name in list(arrays) if "mask" in name.lower()]
    if (main := max(arrays.values(), key=np.size, default=None)) is None or main.dtype.kind not in "fiub":
        return set()
    real = next((mask != 0 for mask in masks if mask.shape == main.shape), [...] * len(main))
    return {
        hashlib.sha256(row[keep].astype(np.float32).tobytes()).digest() for row, keep in zip(main, real, strict=True)
    }

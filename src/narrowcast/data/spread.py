"""The calls that candidates are timed on: a few that span the samples' sizes, as a server would meet them."""

from __future__ import annotations

from collections.abc import Sequence

from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import Samples, call_size
from narrowcast.data.serving import serving_feed
from narrowcast.data.signature import TensorSpec
from narrowcast.data.stacking import Stacker

_CALLS = 6
_FEWER_CALLS = {0.05: 3, 0.5: 2}
"""By the seconds that a typical call takes, at least."""
_MOST_BATCHES = 24


def spread(sizes: Sequence[tuple[int, int]], count: int) -> list[int]:
    """The places of `count` evenly spaced quantiles, small and large in turn. Empty if those are all of one size."""
    by_size, count = sorted(range(len(sizes)), key=sizes.__getitem__), min(count, len(sizes))
    picked = [by_size[(2 * step + 1) * len(sizes) // (2 * count)] for step in range(count)]
    if sizes[picked[0]] == sizes[picked[-1]]:
        return []
    half = (count + 1) // 2
    return [picked[step // 2 + step % 2 * half] for step in range(count)]


def timed_samples(samples: Samples) -> list[int]:
    """Those that may be timed one by one, however slow the model proves to be."""
    return sorted({index for count in (_CALLS, *_FEWER_CALLS.values()) for index in spread(samples.sizes, count)})


def served_calls(samples: Samples, inputs: Sequence[TensorSpec], batch: int | None, seconds: float) -> list[Feeds]:
    """In the order to run them, for a model whose typical call takes `seconds`. Empty if that call stands for all."""
    count = min((count for least, count in _FEWER_CALLS.items() if seconds > least), default=_CALLS)
    if samples.stacker and len(set(samples.sizes)) > 1:
        return _batches(samples, samples.stacker, count)
    return [serving_feed(samples[index].feeds, inputs, batch, {}) for index in spread(samples.sizes, count)]


def _batches(samples: Samples, stacker: Stacker, count: int) -> list[Feeds]:
    """Of samples that meet by chance, so that each has the padding that a server's would."""
    groups = samples.batches(stacker, samples.search[: _MOST_BATCHES * stacker.rows])
    groups = groups[:-1] or groups  # the last may be short

    def stacked(place: int) -> Feeds:
        return stacker.stacked([samples[index].feeds for index in groups[place]], turn=place)

    return list(map(stacked, spread([call_size(stacked(place)) for place in range(len(groups))], count) or [0]))

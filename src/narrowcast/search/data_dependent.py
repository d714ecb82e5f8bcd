"""Samples that differ by their values alone: in the work that they cause, or by holding inf or NaN."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import Samples
from narrowcast.errors import TrialError
from narrowcast.quantization.network import Network
from narrowcast.quantization.statistics import RARE_SHARE
from narrowcast.quantization.validation import some
from narrowcast.search.testbed import Testbed
from narrowcast.search.trial import Trial

_VARYING_OPS = ("NonZero", "Compress", "Unique", "NonMaxSuppression", "If", "Loop", "Range", "TopK")
_TESTS_FOR_NAN = ("IsNaN", "IsInf", "Imputer", "TreeEnsemble")
_CALLS, _MOST_SAMPLES = 6, 48
_SURVEY_SECONDS = 1.5
_UNEVEN = 2.0
"""Times that differ by less may be the machine's doing."""


def _has_op(network: Network, ops: tuple[str, ...]) -> bool:
    return any(op.startswith(ops) for op in network.op_types)


def spread_by_time(
    testbed: Testbed, baseline: Trial, samples: Samples, seconds: float, serve: Callable[[Feeds], Feeds]
) -> None:
    """Where samples of one size take unlike times, have candidates timed on some of each kind."""
    if testbed.spread or not _has_op(testbed.network, _VARYING_OPS):
        return
    indices = samples.search[: int(np.clip(_SURVEY_SECONDS / (2 * seconds), _CALLS, _MOST_SAMPLES))]
    calls = [serve(samples[index].feeds) for index in indices]

    def survey() -> list[float]:
        try:
            with testbed.open(baseline) as runner:
                twice = runner._time_calls(calls, 1, 2 * len(calls), 0)
        except TrialError:  # scoring will name the sample
            return [0.0]
        return list(map(min, twice[: len(calls)], twice[len(calls) :]))

    times = np.array(testbed.journal.recall("pace", [testbed.keys[baseline], indices], survey))
    if times.max() > _UNEVEN * times.min():
        # The last is the slowest of all, or rare heavy calls would be missed.
        kinds = np.array_split(np.argsort(times), min(_CALLS, len(calls)))
        picked = [kind[len(kind) // 2] for kind in kinds[:-1]]
        testbed.spread = [calls[place] for place in (*picked, kinds[-1][-1])]
        testbed.feeds = testbed.spread[-1]  # a profile should show every layer at work


def leave_out_bad_samples(samples: Samples, network: Network) -> list[str]:
    """Those few that hold inf or NaN, unless the model looks for such values. Returns a warning if there are any."""
    bad = [index for index in range(len(samples)) if any(map(_is_bad, samples[index].feeds.values()))]
    if not bad or len(bad) > RARE_SHARE * len(samples) or _has_op(network, _TESTS_FOR_NAN):
        return []
    search, held_out = ([index for index in part if index not in bad] for part in (samples.search, samples.held_out))
    samples.search, samples.held_out = search, held_out
    return [
        f"These samples hold inf or NaN, and were left out: {some([str(index + 1) for index in bad])}. "
        "A quantized model may turn such values into ordinary numbers."
    ]


def _is_bad(array: np.ndarray) -> bool:
    """A mask of 0 and -inf is not."""
    return array.dtype.kind == "f" and not np.isfinite(array).all() and not np.isin(array, (0, -np.inf)).all()

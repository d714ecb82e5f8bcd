"""Whether to skip the work on padding: if it pays, and if the user can do without the outputs at padded positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.errors import EvaluatorError, TrialError
from narrowcast.measure.comparison import Comparison
from narrowcast.measure.evaluator import Evaluate, Evaluator
from narrowcast.measure.filled import Filled
from narrowcast.quantization.methods.settings import UNPAD
from narrowcast.quantization.network import Network
from narrowcast.quantization.unpadding import LOW_LOGIT, Padding, Unpadding
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import Target
from narrowcast.search.testbed import Testbed
from narrowcast.tasks.classification import ScoresKind
from narrowcast.tasks.metrics import Metric
from narrowcast.tasks.output_kind import OutputKind

# The shares of the tokens that each must save, to repay its copies.
_LEAST_TRIMMED, _LEAST_PACKED = 0.03, 0.1
_METRIC_SAMPLES = 32
_SAME_SCORE = 1e-6


def padding_shares(mask: str, calls: Iterable[Feeds]) -> tuple[float, float]:
    """The share of all tokens that lie in columns which no row uses, and the share of the others that are padding."""
    full = trimmed = real = 0
    for feeds in calls:
        flags = np.asarray(feeds[mask]) != 0
        full += flags.size
        trimmed += len(flags) * int(flags.any(axis=0).sum())
        real += int(flags.sum())
    return (1 - trimmed / full, 1 - real / trimmed) if real else (0.0, 0.0)


def choose_unpadding(padding: Padding, calls: Iterable[Feeds], tasks: Mapping[str, OutputKind]) -> Unpadding | None:
    """None if `calls`, batched as they are served, have too little padding. `tasks` has each output's, by name."""
    unused, left = padding_shares(padding.mask, calls)
    if unused < _LEAST_TRIMMED and left < _LEAST_PACKED:
        return None
    return Unpadding(padding.mask, left >= _LEAST_PACKED, tuple((name, _fill(tasks[name])) for name in padding.outputs))


def _fill(task: OutputKind) -> float:
    return LOW_LOGIT if isinstance(task, ScoresKind) and not task.probabilities else 0.0


def score_by_metric(metric: Metric, comparison: Comparison, mask: str) -> Evaluate:
    """The metric on the first few samples that have padding."""
    samples = comparison.samples
    padded = (index for index in samples.search if not np.all(samples[index].feeds[mask]))
    indices = list(itertools.islice(padded, _METRIC_SAMPLES))

    def score(runner: Runner) -> float:
        return metric.score_all(np.array([comparison.tally(runner, i) for i in indices])) if indices else math.nan

    return score


def fill_refusal(
    padding: Padding,
    unpadding: Unpadding,
    outputs: Sequence[str],
    open_float: Callable[[], Runner],
    score: Evaluate | None,
    baseline: float | None = None,
    forced: bool = False,
) -> str | None:
    """A note for the user if the outputs may not be filled. `baseline` is the float model's `score`, if it is known."""
    if forced or not unpadding.fills:
        return None
    reason = "there is no score to show that they are unused"
    if score is not None:
        with open_float() as runner:
            filled = Filled(runner, outputs, padding, unpadding)
            baseline = float(score(runner)) if baseline is None else baseline
            try:
                is_same = math.isclose(score(filled), baseline, rel_tol=_SAME_SCORE)
            except EvaluatorError:  # a fill can make a score NaN
                is_same = False
        if is_same and filled.saw_padding:
            return None
        reason = "that changes your score" if filled.saw_padding else "your score was not computed on padded inputs"
    fills = " and ".join(f"{name} with {fill:g}" for name, fill in unpadding.fills)
    return (
        f"The model still computes its padding. Skipping that would fill the padded positions of {fills}, and "
        f"{reason}. If you do not read those positions, set --method unpad=on."
    )


def skip_padding(testbed: Testbed, evaluator: Evaluator, targets: Sequence[Target]) -> str | None:
    """Make every later candidate skip its padding, if that pays and is allowed. Returns a note if it is not."""
    network, comparison = testbed.network, evaluator.comparison
    asked, samples = testbed.quantizer.rules.methods.less_work.get(UNPAD), comparison.samples
    calls = testbed.spread or [samples[index].feeds for index in samples.search[:_METRIC_SAMPLES]]
    is_free = all(target.capabilities.shapes == "free" and not target.capabilities.stand_in for target in targets)
    if asked is False or not (asked or (is_free and any(map(_may_be_padded, calls)))):
        return None
    tasks = dict(zip((spec.name for spec in network.outputs), comparison.criteria.kinds, strict=False))
    if not (padding := network.padding()) or not (unpadding := choose_unpadding(padding, calls, tasks)):
        reason = "the samples have little padding" if padding else "the graph does not show that a mask hides padding"
        return f"unpad=on had no effect: {reason}." if asked else None
    score: Evaluate | None = None
    if evaluator.evaluate:
        score = partial(evaluator.evaluated, name="the float model with its padding filled")
    elif evaluator.metric:
        score = score_by_metric(evaluator.metric, comparison, padding.mask)
    baseline = evaluator.baseline if evaluator.evaluate else None
    refuse = partial(fill_refusal, padding, unpadding, list(tasks), comparison.open_float, score, baseline, bool(asked))
    if refusal := testbed.journal.recall("fills", [unpadding.fills, baseline, asked], refuse):
        return refusal
    try:
        network.unpad(unpadding)
    except TrialError as error:
        return f"The model still computes its padding: {error}"
    compare_filled(comparison, network, unpadding)
    return None


def compare_filled(comparison: Comparison, network: Network, unpadding: Unpadding | None) -> None:
    """An unpadded model is held against the float model with the same fills."""
    if unpadding and unpadding.fills and (padding := network.padding()):
        names = [spec.name for spec in network.outputs]
        comparison.overwrite(partial(Filled, outputs=names, padding=padding, unpadding=unpadding))
        comparison.samples.fills = unpadding.fills


def _may_be_padded(feeds: Feeds) -> bool:
    """Some input looks like a mask that hides a token."""
    return any(array.ndim == 2 and np.array_equal(np.unique(array), [0, 1]) for array in feeds.values())

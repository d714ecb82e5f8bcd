"""Whether to skip the work on padding: if it pays, and if the user can do without the outputs at padded positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import Sample
from narrowcast.errors import EvaluatorError
from narrowcast.measure.evaluator import Evaluate
from narrowcast.measure.filled import Filled
from narrowcast.quantization.unpadding import LOW_LOGIT, Padding, Unpadding
from narrowcast.runtimes.runner import Runner
from narrowcast.tasks.classification import ScoresTask
from narrowcast.tasks.metrics import Metric
from narrowcast.tasks.task import Task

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


def choose_unpadding(padding: Padding, calls: Iterable[Feeds], tasks: Mapping[str, Task]) -> Unpadding | None:
    """None if `calls`, batched as they are served, have too little padding. `tasks` has each output's, by name."""
    unused, left = padding_shares(padding.mask, calls)
    if unused < _LEAST_TRIMMED and left < _LEAST_PACKED:
        return None
    return Unpadding(padding.mask, left >= _LEAST_PACKED, tuple((name, _fill(tasks[name])) for name in padding.outputs))


def _fill(task: Task) -> float:
    return LOW_LOGIT if isinstance(task, ScoresTask) and not task.probabilities else 0.0


def score_by_metric(metric: Metric, samples: Iterable[Sample], mask: str) -> Evaluate:
    """The metric on the first few labelled samples that have padding."""
    padded = (sample for sample in samples if sample.label is not None and not np.all(sample.feeds[mask]))
    labelled = [(sample.feeds, np.asarray(sample.label)) for sample in itertools.islice(padded, _METRIC_SAMPLES)]

    def score(runner: Runner) -> float:
        tallies = [metric.tally(runner(feeds)[0], label) for feeds, label in labelled]
        return metric.score(np.sum(tallies, axis=0)) if tallies else math.nan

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

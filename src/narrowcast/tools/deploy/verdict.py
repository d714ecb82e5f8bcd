"""Whether what `optimize` found about a result is still true once it is cut and its batches are split."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.data.readers.arrays import as_array
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError
from narrowcast.measure.budget import Budget
from narrowcast.measure.estimate import Estimate, bootstrap
from narrowcast.runtimes.runner import Runner
from narrowcast.store.report import Report
from narrowcast.tasks.output_kind import LOSS, OutputKind, worst_ratio
from narrowcast.tasks.registry import OUTPUT_KINDS, fit_kind
from narrowcast.tools.deploy.batching import Axes, count_rows
from narrowcast.tools.verify.agreement import tensor_error

Outputs = Sequence[np.ndarray]

_MOST_SAMPLES = 128
_FEWEST_TO_TELL = 20
_MOST_BYTES = 2**28
_F32_ROUNDING = 1e-5


@dataclass(frozen=True)
class Verdict:
    status: str
    """`unchanged`, `in budget` or `unchecked`."""
    conclusion: str
    normalized_error: float | None = None
    """The largest, of the deployment against the result."""
    samples: int = 0

    @classmethod
    def unchecked(cls, reason: str, error: float | None = None, samples: int = 0) -> Verdict:
        return cls("unchecked", f"The result's verdict does not carry over: {reason}", error, samples)


def reference_outputs(whole: Runner, feeds: Iterable[Feeds]) -> list[tuple[Feeds, Outputs]]:
    """For as many of `feeds` as are worth their memory."""
    found, size = list[tuple[Feeds, Outputs]](), 0
    for feed in feeds:
        outputs = list(map(as_array, whole(feed)))
        found.append((feed, outputs))
        size += sum(array.nbytes for array in (*feed.values(), *outputs))
        if len(found) == _MOST_SAMPLES or size > _MOST_BYTES:
            break
    return found


def keep_full_micro_batches(
    references: Iterable[tuple[Feeds, Outputs]], axes: Axes, size: int
) -> list[tuple[Feeds, Outputs]]:
    """Those with enough others of their shape, side by side. A row that is alone shows nothing of sharing a scale."""
    by_shape = defaultdict[object, list[tuple[Feeds, Outputs]]](list)
    for feed, outputs in references:
        by_shape[tuple(feed[name].shape for name in axes)].append((feed, outputs))
    full = (group for group in by_shape.values() if sum(count_rows(feed, axes) for feed, _ in group) >= size)
    return [reference for group in full for reference in group]


def check_verdict(
    saved: Report,
    specs: Sequence[TensorSpec],
    wanted: Sequence[Outputs],
    got: Sequence[Outputs],
    generated: bool,
) -> Verdict:
    """`saved` is the result's report. Refuses a deployment whose change alone takes it over the budget."""
    pairs = [pair for sample in zip(wanted, got, strict=True) for pair in zip(*sample, strict=True)]
    error, count = max(tensor_error(*pair) for pair in pairs), len(wanted)
    on = f"on {count} {'generated ' if generated else ''}sample{'' if count == 1 else 's'}"
    if error <= _F32_ROUNDING:
        return Verdict("unchanged", f"The outputs are the result's own {on}, so its verdict stands.", error, count)
    changed, reported = f"compiling changed the outputs by up to {error:.2g} {on}", min(error, np.finfo(float).max)

    def unchecked(rest: str) -> Verdict:
        return Verdict.unchecked(f"{changed}{rest}", float(reported), count)

    quality, kinds = saved.quality, saved.quality.output_kinds
    # One call says little of the next ones.
    has_cache = saved.decoder or any(OUTPUT_KINDS[kind].is_fed_back for kind in kinds.values())
    feeds_back = has_cache or (saved.coverage and saved.coverage.state)
    if (
        quality.method != "distance"
        or not quality.in_budget
        or not quality.loss
        or feeds_back
        or (quality.task and len(kinds) < len(specs))
    ):
        return unchecked(". Score the compiled folder as the result was scored.")
    if generated:
        return unchecked(". Give --data to check that against the budget.")
    budget, before = Budget.parse(saved.budget), quality.loss
    change = _distance(specs, kinds, wanted, got)
    least, most = change.interval or (change.value, change.value)
    # A distance is a squared error, so its roots obey the triangle inequality.
    own = math.sqrt(max(before.value or 0, before.high or 0, 0))
    if math.sqrt(max(least, 0)) - own > math.sqrt(budget.amount):
        raise InputError(
            f"Compiling changes the outputs by a distance of {change.value:.3%}, which takes the result over its "
            f"budget of {budget}. Use replicas in place of stages, or leave out micro_batch_size."
        )
    bound = (own + math.sqrt(most)) ** 2
    if bound > budget.amount:
        return unchecked(f", and the loss may now be {bound:.3%}, of a budget of {budget}. Use fewer stages.")
    if count < _FEWEST_TO_TELL:
        return unchecked(f", which is too few to judge. Give --data with at least {_FEWEST_TO_TELL}.")
    conclusion = f"{changed.capitalize()}. The loss is at most {bound:.3%}, within the budget of {budget}."
    return Verdict("in budget", conclusion, float(reported), count)


def _distance(
    specs: Sequence[TensorSpec], kinds: Mapping[str, str], wanted: Sequence[Outputs], got: Sequence[Outputs]
) -> Estimate:
    """By the measure that the result was judged by."""
    terms = []
    for index, spec in enumerate(specs):
        before, after = ([OutputKind.keep(outputs[index]) for outputs in side] for side in (wanted, got))
        task = fit_kind(spec, before, kinds.get(spec.name))
        terms.append([task.terms(*pair)[LOSS] for pair in zip(before, after, strict=True)])
    return bootstrap(np.concatenate(terms, axis=1), worst_ratio)

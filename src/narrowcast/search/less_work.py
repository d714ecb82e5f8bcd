"""When a search tries merging, pruning and hard-swish, and on which samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from narrowcast.data.drivers.decoder import Decoder
from narrowcast.data.samples import Probe, Sample
from narrowcast.data.scrambling import HEAVILY, LIGHTLY, scramble
from narrowcast.errors import InputError
from narrowcast.measure.evaluator import Evaluator
from narrowcast.measure.fed_rows import row_digests
from narrowcast.measure.quality import Fit
from narrowcast.quantization.hard_swish import HardSwish, Silu
from narrowcast.quantization.layer import INPUT
from narrowcast.quantization.methods.settings import HARD_SWISH, MERGE, PRUNE
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.pruning.block import Block
from narrowcast.search.checks import Checks
from narrowcast.search.climb import AIM, Climb
from narrowcast.search.hard_swish import HardSwishes
from narrowcast.search.merging import FIRST_SHARE, Merging
from narrowcast.search.objective import TIE
from narrowcast.search.outcome import Goal, Outcome
from narrowcast.search.pruning import Pruning
from narrowcast.search.testbed import Testbed
from narrowcast.search.trial import Trial, milliseconds

_FEWEST_SAMPLES = 96
"""With fewer, the samples that a fit has not seen could not show its damage."""
_FEWEST_WEIGHTS = 2**20
_LEAST_ROOM = 0.15
_FITTED_SHARE, _FEWEST_FITTED = 0.55, 16
_FIT_BYTES, _USUAL_ROWS = 2**31, 128
_MOST_COPIES, _MOST_STOOD_FOR = 5, 4.0
_SCRAMBLED_MARGIN = 2.0
"""Real text of another kind loses more than scrambled text, of which the fit has seen some."""
_FIT_SECONDS, _TRIAL_SECONDS, _DRIFT_SECONDS = 12.0, 35.0, 8.0
"""What the float model would spend on the samples for each."""
_TRIED_SAMPLES, _DRIFT_SAMPLES = (8, 48), (32, 160)
_SILU_SAMPLES, _TIMING_SECONDS = (8, 32), 2.0
_LEAST_SAVING = 0.08
"""By hard-swish for every SiLU. A budget affords only a part of that."""
_BOLD_SHARE, _BOLDER_SHARE = 0.5, 0.7
"""First steps where a score alone judges. With no answers to forecast it by, its trend needs a loss far above noise."""


class LessWork:
    def __init__(
        self, testbed: Testbed, evaluator: Evaluator, checks: Checks, goal: Goal, outcome: Outcome, seconds: float
    ) -> None:
        """`seconds` is what the float model takes for a sample."""
        self._testbed, self._evaluator, self._checks, self._goal = testbed, evaluator, checks, goal
        self._samples, self._warnings, self._seconds = evaluator.comparison.samples, outcome.warnings, seconds
        self._is_decoder = Decoder.of(testbed.network.inputs, testbed.network.outputs) is not None
        self._declined: set[str] = set()
        self._asked = testbed.quantizer.rules.methods.less_work

    @property
    def ways(self) -> list[Callable[[Trial], Climb | None]]:
        """Each starts from the best trial so far. Merging comes first, as it needs no refit."""
        ways = {MERGE: self._merging, PRUNE: self._pruning, HARD_SWISH: self._hard_swish}
        return [way for name, way in ways.items() if self._is_tried(name)]

    def _is_tried(self, name: str) -> bool:
        if (asked := self._asked.get(name)) is False or self._goal.policy.at_face_value:
            return False
        if self._goal.synthetic or not self._goal.objective.timed or not self._samples.held_out:
            return self._decline(name, "that needs real samples, and a target that can be timed")
        return asked or (len(self._samples) >= _FEWEST_SAMPLES and not self._is_decoder)

    def explain_unused(self, winner: Trial) -> None:
        plan = winner.plan
        for name, is_used in ((MERGE, plan.merges), (PRUNE, plan.cuts), (HARD_SWISH, plan.hard_swishes)):
            if not is_used and name not in self._declined:
                self._decline(name, "no step was both in budget and measurably faster")

    def _decline(self, name: str, reason: str) -> bool:
        self._declined.add(name)
        if self._asked.get(name):
            self._warnings.append(f"{name}=on had no effect: {reason}.")
        return False

    def _base_excess(self, base: Trial, trusted: bool) -> float | None:
        """None if rounding has left too little of the budget."""
        excess = 0.0 if trusted else self._checks.label_free_excess(base)
        return excess if excess < AIM - _LEAST_ROOM else None

    def _merging(self, base: Trial) -> Climb | None:
        testbed, trusted = self._testbed, bool(self._asked.get(MERGE))
        if self._goal.objective.for_size or not (points := testbed.network.merge_points()):
            self._decline(MERGE, "it speeds up only vision transformers whose outputs do not need every token")
            return None
        if (excess := self._base_excess(base, trusted)) is None:
            return None
        fit, built = Fit(frozenset(), trusted), dict[Plan, Trial]()

        def error_of(plan: Plan, shape: str) -> float:
            trial = testbed.add(f"{base.name}, {FIRST_SHARE:.0%} merged {shape}", testbed.launches[base].target, plan)
            if trial is None or not self._checks.quick_check(trial):
                return np.inf
            built[plan], trial.note = trial, "another schedule moved the outputs less"
            return self._checks.output_errors[trial]

        return Climb(Merging(points, base.plan, error_of), fit, excess, FIRST_SHARE, built)

    def _pruning(self, base: Trial) -> Climb | None:
        testbed, trusted, samples = self._testbed, bool(self._asked.get(PRUNE)), self._samples
        if base.plan.merges and not trusted:  # merging has spent the budget, and to better effect
            return None
        if not (blocks := self._blocks()):
            self._decline(PRUNE, "the model has no attention or FFN that can be pruned")
            return None
        if trusted and (problem := self._why_score_cannot_judge(base)):
            trusted = False
            self._warnings.append(f"Pruning had to keep the label-free loss in budget too, as {problem}.")
        if (excess := self._base_excess(base, trusted)) is None:
            return None
        most = self._most_fitted(blocks)
        own = self._fitted(trusted)[:most]
        if not own or not (unseen := [index for index in samples.search if index not in own]):
            self._decline(PRUNE, "there are too few samples")
            return None
        # A few hundred short texts have fewer rows than a refit has unknowns.
        spare = min(most, _MOST_COPIES * len(own)) - len(own)
        fitted = [*own, *self._scrambled(own, spare, LIGHTLY)]
        drifted = self._affordable(_DRIFT_SECONDS, _DRIFT_SAMPLES)
        if not trusted:
            fitted += [index for probe in samples.probes if probe.drifts for index in probe.calibration]
            if checks := self._scrambled([*samples.held_out, *unseen], drifted, HEAVILY):
                samples.drift = Probe("on scrambled text", (), checks, _SCRAMBLED_MARGIN, drifts=True)
        pools = [unseen[: 2 * drifted], self._scrambled(unseen, drifted // 2, HEAVILY)]
        tried, stands_for = self._telling(pools, self._affordable(_TRIAL_SECONDS / (2 * len(blocks)), _TRIED_SAMPLES))
        opener, for_size = partial(testbed.open_file, self._goal.analysis_target), self._goal.objective.for_size
        ladder = Pruning(testbed, self._evaluator.comparison, opener, blocks, base, fitted, tried, for_size)
        label_free = self._evaluator.label_free()
        first = ladder.share_at((AIM - excess) * label_free.budget.amount * stands_for)
        if trusted and label_free is not self._evaluator:
            first = max(first, _BOLD_SHARE if self._evaluator.comparison.criteria.is_answer.any() else _BOLDER_SHARE)
        return Climb(ladder, Fit(frozenset(own), trusted, is_fed=self._unfed(own) != own), excess, first)

    def _hard_swish(self, base: Trial) -> Climb | None:
        testbed, trusted, search = self._testbed, bool(self._asked.get(HARD_SWISH)), self._samples.search
        pinned = testbed.network.claims(testbed.quantizer.rules).keys()
        silus = [silu for silu in testbed.network.silus() if silu.name not in pinned]
        plan = base.plan
        if self._goal.objective.for_size or not silus or plan.integer_layers or plan.narrow_floats or plan.is_fitted:
            self._decline(HARD_SWISH, "it speeds up only convolutions with SiLU, in a result that stays in f32")
            return None
        fit = Fit(frozenset(), trusted)
        if (excess := self._base_excess(base, trusted)) is None:
            return None
        if (saving := self._hard_swish_saving(base, silus, fit)) < _LEAST_SAVING:
            return None
        opener = partial(testbed.open_file, self._goal.analysis_target)
        fitted = search[::-1][: self._affordable(_FIT_SECONDS / 2, _SILU_SAMPLES)]
        tried, stands_for = self._telling([search], self._affordable(_TRIAL_SECONDS / (2 * len(silus)), _TRIED_SAMPLES))
        ladder = HardSwishes(testbed, self._evaluator.comparison, opener, silus, plan, fitted, tried, saving)
        first = ladder.share_at((AIM - excess) * self._evaluator.label_free().budget.amount * stands_for)
        return Climb(ladder, fit, excess, first) if trusted or first > TIE - 1 else None

    def _hard_swish_saving(self, base: Trial, silus: Sequence[Silu], fit: Fit) -> float:
        """The share of the time that replacing every SiLU saves on this runtime."""
        testbed, plan = self._testbed, replace(base.plan, hard_swishes=tuple(map(HardSwish.plain, silus)))
        if (trial := testbed.add(f"{base.name}, all hard-swish", testbed.launches[base].target, plan)) is None:
            return 0.0
        trial.fit, trial.note = fit, "it was only timed, to learn what hard-swish can save"
        testbed.time_new([trial], testbed.context.clock.allowance(_TIMING_SECONDS, 0.02), beside=base)
        return 1 - milliseconds(trial) / milliseconds(base) if trial.latency else 0.0

    def _why_score_cannot_judge(self, base: Trial) -> str | None:
        """A model must not be fitted to the rows that are its only judge."""
        if base.fit and not base.fit.trusted:
            return "tokens were merged on that condition. Set merge=on too"
        if not self._evaluator.evaluate:
            return None
        if self._is_decoder:
            return "the texts that evaluate feeds a decoder cannot be told from the samples"
        if not self._evaluator.fed_rows:
            return "evaluate does not call its argument, and so the rows that it feeds are unknown"
        if len(self._unfed(range(len(self._samples)))) < min(_FEWEST_FITTED, len(self._samples) / 3):
            return "evaluate feeds nearly all of the samples. Give it fewer, or give more samples"
        return None

    def _telling(self, pools: Sequence[Sequence[int]], count: int) -> tuple[list[int], float]:
        """About `count` samples on which damage would show, and for how many of its pool each one's loss stands.

        An answer that the model is sure of hardly moves, so those are left out.
        """
        comparison, pools = self._evaluator.comparison, [pool for pool in pools if pool]
        if not comparison.criteria.is_answer.any() or math.isnan(comparison.confidence(pools[0][:1])):
            return list(pools[0][:count]), 1.0
        comparison.prepare([index for pool in pools for index in pool])
        ranked = [sorted(pool, key=lambda index: comparison.confidence([index])) for pool in pools]
        unsure = [pool[: count // len(pools)] for pool in ranked]
        return [index for pool in unsure for index in pool], min(len(pools[0]) / len(unsure[0]), _MOST_STOOD_FOR)

    def _blocks(self) -> list[Block]:
        """Unasked, only a transformer is pruned. A block with a pinned layer never is."""
        network = self._testbed.network
        pinned = network.claims(self._testbed.quantizer.rules).keys()
        blocks = [block for block in network.blocks() if block.units > block.step and not block.nodes & pinned]
        is_transformer = any(layer.type.in_attention for layer in network.layers())
        is_worth_it = is_transformer and sum(block.weights for block in blocks) >= _FEWEST_WEIGHTS
        return blocks if is_worth_it or self._asked.get(PRUNE) else []

    def _fitted(self, trusted: bool) -> list[int]:
        """Those that `evaluate` does not feed come first, and are the only ones if it is the only judge."""
        search = self._samples.search[::-1]
        if trusted and self._evaluator.evaluate:
            pool = self._unfed([*search, *self._samples.held_out[1:]])
        else:
            pool = list(dict.fromkeys([*self._unfed(search), *search]))
        return pool[: int(_FITTED_SHARE * len(search))]

    def _most_fitted(self, blocks: Sequence[Block]) -> int:
        """Each block's result is kept on disk, for every row of every sample."""
        inputs = {layer.name: layer.activations.get(INPUT, "") for layer in self._testbed.network.layers()}
        seen = [(block, self._testbed.quantizer.observations.get(inputs[block.name])) for block in blocks]
        size = sum(4 * block.shape[1] * (own.rows_per_call if own else _USUAL_ROWS) for block, own in seen)
        return self._affordable(_FIT_SECONDS, (_FEWEST_FITTED, max(int(_FIT_BYTES / size), _FEWEST_FITTED)))

    def _unfed(self, indices: Sequence[int]) -> list[int]:
        fed, inputs = self._evaluator.fed_rows, [spec.name for spec in self._testbed.network.inputs]
        return [index for index in indices if not (fed and fed & row_digests(self._samples[index].feeds, inputs))]

    def _affordable(self, seconds: float, limits: tuple[int, int]) -> int:
        """Under a time limit, the stages shrink together."""
        return int(np.clip(self._testbed.context.clock.allowance(seconds, seconds / 400) / self._seconds, *limits))

    def _scrambled(self, indices: Sequence[int], count: int, shares: tuple[float, float]) -> list[int]:
        if self._is_decoder or count <= 0:
            return []
        texts = [self._samples[index].feeds for index in indices[: max(count, _FEWEST_SAMPLES)]]
        made = self._samples.add_made(Sample(feeds, None) for feeds in scramble(texts, count, shares))
        try:
            self._evaluator.comparison.prepare(made)
        except InputError:  # they were no tokens, but a table's categories, say
            return []
        return made

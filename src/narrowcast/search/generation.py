"""The search for a model that generates.

Scoring a text token by token is too dear for a queue of all combinations. So eight-bit weights come first, and each
further step changes one thing, and is kept only if the whole model is then better and still in budget.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from narrowcast.data.drivers.script import SCORED, WITH_TEXT, text_name
from narrowcast.data.samples import Sample
from narrowcast.errors import EvaluatorError, TrialError
from narrowcast.formats.format import F32, Format
from narrowcast.measure.evaluator import Evaluator
from narrowcast.quantization.generation import (
    CACHES,
    LAST_LOGITS,
    ROTATIONS,
    SHORT_WINDOWS,
    SHORTLISTS,
    Abilities,
    rotation_of,
)
from narrowcast.quantization.methods.awq import Awq
from narrowcast.quantization.methods.settings import CACHE, SHORTLIST, WINDOW
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.recipe import SCALES_APART, Recipe
from narrowcast.runtimes.target import Target
from narrowcast.search.base import Search
from narrowcast.search.checks import score_float
from narrowcast.search.fallback import FAR_OVER, Fallback
from narrowcast.search.generation_state import Part, State
from narrowcast.search.outcome import Goal
from narrowcast.search.recipes import Offer, list_recipes
from narrowcast.search.sensitivity import Unit, count_to_widen
from narrowcast.search.testbed import Testbed
from narrowcast.search.trial import Trial
from narrowcast.store.journal import stop_if_disk_full

_GROUPS, _FINE_GROUPS, _HEAD_GROUPS = map(Format.parse, ("int8/g64", "int8/g32", "int4/g64"))
_MOST_FALLBACKS = _MOST_MIXES = 3
_AIM = 0.85
"""The share of the allowed loss that a mix of formats aims at. Held-out texts lose a little more."""
_ROOM_FOR_FOUR_BITS = 0.3
"""Four bits lose some thirty times what eight do. With more of the budget spent than this, too few layers could go."""
_SMALLEST_SHARE = 0.1
"""Of the decoder's weights. Narrowing fewer would gain less than timing can show."""
_RANKING_SECONDS = 60.0
_TIMING_SECONDS = 14.0
"""A step may gain only a twentieth, and one that is mistimed is not tried again."""


@dataclass(frozen=True)
class Graphs:
    """What the search needs to know of the model."""

    decoder_layers: Collection[str]
    encoder_layers: Collection[str] | None
    abilities: Abilities


def _without_awq(plan: Plan) -> Plan:
    """A rotation's pass has balanced the channels already."""
    choices = (
        (site, replace(choice, methods=tuple(one for one in choice.methods if not isinstance(one.method, Awq))))
        for site, choice in plan.choices
    )
    return replace(plan, choices=tuple(choices))


class GenerationSearch(Search):
    _state: State

    def __init__(
        self,
        testbed: Testbed,
        evaluator: Evaluator,
        goal: Goal,
        baseline: Trial,
        sample_seconds: float,
        graphs: Callable[[], Graphs],
    ) -> None:
        """`graphs` can be asked for once the model is prepared."""
        super().__init__(testbed, evaluator, goal, baseline, sample_seconds)
        self._find_graphs = graphs
        self._kept = [baseline]
        """And then each trial that was in budget, and better than the one before."""
        self._texts: tuple[int, ...] = ()

    @cached_property
    def graphs(self) -> Graphs:
        return self._find_graphs()

    def _search(self) -> None:
        score_float(self._testbed, self._evaluator, self._outcome)
        if not self._calibrate():
            return
        target, encoder = self._goal.recipes[0][0], self.graphs.encoder_layers
        plain = next(recipe for recipe in list_recipes(target, portable=True) if recipe.family == "f32")
        self._state = State(
            self._decoder(target, plain), None if encoder is None else self._part(target, plain, encoder)
        )
        for step in (
            self._quantize_decoder,
            self._shorten_window,
            self._quantize_encoder,
            self._leave_groups,
            self._quantize_cache,
            self._add_shortlist,
            self._mix_in_four_bits,
        ):
            step()
            # The first result, and under a time limit each one, is made safe at once.
            if self._outcome.winner is self._baseline or math.isfinite(self._clock.limit):
                self._confirm()
        if len(self._kept) == 1:
            self._try([self._state])
        if not self._baseline.latency:
            self._testbed.time([self._baseline], 1.0)
        self._confirm()

    def _part(self, target: Target, recipe: Recipe, layers: Collection[str]) -> Part:
        with self._testbed.context.progress.stage(f"Choosing the methods: {recipe}"):
            plan = self._quantizer.plan(recipe, target.capabilities, self._clock, layers)
        return Part(target, recipe, plan, (str(recipe),))

    def _decoder(self, target: Target, recipe: Recipe) -> Part:
        part = self._part(target, recipe, self.graphs.decoder_layers)
        return replace(part, plan=replace(part.plan, rewrites=(*part.plan.rewrites, LAST_LOGITS)))

    def _recipes_of(self, family: str) -> list[Offer]:
        offers = [(target, recipe) for target, recipe in self._goal.recipes if recipe.family == family]
        # A decoder's activations have a few huge channels, and rounding those would cost more than the weights do.
        return [(target, replace(r.in_format(_GROUPS), balanced=True) if family == "w8" else r) for target, r in offers]

    def _allows(self, method: str) -> bool:
        return self._quantizer.rules.methods.less_work.get(method, True)

    def _try(self, states: Sequence[State]) -> Mapping[State, float]:
        """Keeps the best that beats the last one kept and is in budget. Returns the excess of each that was scored."""
        testbed, last, cost = self._testbed, self._kept[-1], self._objective.cost
        built = {t: state for state in states if (t := testbed.add(str(state), state.decoder.target, state.plan))}
        self._measure_costs(list(built), self._seconds(_TIMING_SECONDS, 0.03), beside=last)
        excesses: dict[State, float] = {}
        for trial in sorted((trial for trial in built if trial.status != "failed" and trial.latency), key=cost):
            if self._objective.tie * cost(trial) >= cost(last):
                trial.status, trial.note = "no faster", f"it is no better than {last.name}"
            elif self._checks.quick_check(trial):
                try:
                    excesses[built[trial]] = self._excesses[trial] = self._checks.score(trial)
                except (TrialError, EvaluatorError) as error:
                    testbed.fail(trial, str(error))
                if trial.status == "in budget":
                    trial.status, self._state = "not scored", built[trial]  # until its final check
                    trial.note = "in budget on the search's samples, with no final check"
                    self._kept.append(trial)
                    break
        return excesses

    def _confirm(self) -> None:
        """From the best down. One that is only too little faster stays, as later steps may add to it."""
        for trial in reversed(self._kept[self._kept.index(self._outcome.winner) + 1 :]):
            if trial.status == "not scored":
                self._check_finally(trial)
            if trial is self._outcome.winner:
                return

    def _check_finally(self, trial: Trial) -> float:
        """The excess that rules it out, or 0."""
        try:
            excess = self._checks.confirm(trial, self._seconds(4, 0.05))
        except (TrialError, EvaluatorError) as error:
            self._testbed.fail(trial, str(error))
            return math.inf
        if trial is self._outcome.winner:
            trial.status, trial.note = "in budget", ""
        return excess

    def _quantize_decoder(self) -> None:
        offers = self._recipes_of("w8") or [offer for offer in self._goal.recipes if offer[1].activations]
        missed = self._try([replace(self._state, decoder=self._decoder(*offer)) for offer in offers])
        if len(self._kept) > 1 or not missed:
            return
        part, excess = min(((state.decoder, excess) for state, excess in missed.items()), key=lambda miss: miss[1])
        if part.recipe.family == "w8":
            part = replace(self._decoder(part.target, part.recipe.in_format(_FINE_GROUPS)), words=(str(_FINE_GROUPS),))
            excess = min(self._try([replace(self._state, decoder=part)]).values(), default=0.0)
        fallback, planner = Fallback(part.recipe, part.plan), self._fallback_planner
        assert planner is not None
        for _ in range(_MOST_FALLBACKS):
            if len(self._kept) > 1 or not 1 < excess < math.inf or not self._rank(part.recipe, part.plan):
                return
            fallback = replace(fallback, evidence=self._whole_texts(len(part.plan.widenable_layers)))
            if (safer := planner.safer(fallback, keep=0.95 * 0.7**fallback.steps / excess)) is None:
                return
            fallback, plan = safer, planner.plan(safer)
            count = len({site.layer for site, choice in plan.choices if choice != part.plan.at(*site)})
            widened = replace(part, plan=plan, words=(*part.words, f"{count} fell back"))
            excess = min(self._try([replace(self._state, decoder=widened)]).values(), default=0.0)

    def _shorten_window(self) -> None:
        if (encoder := self._state.encoder) and self.graphs.abilities.has_window and self._allows(WINDOW):
            windows = (encoder.rewritten(name, f"short window {step}") for step, name in SHORT_WINDOWS.items())
            self._try([replace(self._state, encoder=window) for window in windows])

    def _quantize_encoder(self) -> None:
        """Each target's first recipe of each kind. If those in int8 lose too much, they get a scale for each row."""
        if (layers := self.graphs.encoder_layers) is None:
            return
        kinds: dict[object, Offer] = {}
        for target, recipe in self._goal.recipes:
            if recipe.occasion == "always" or recipe.family == "w8":
                is_int8 = recipe.activations not in (None, F32)
                kinds.setdefault((target.name, is_int8 or recipe.family), (target, self._guard_tails(target, recipe)))
        state = self._state

        def with_encoder(target: Target, recipe: Recipe) -> State:
            assert state.encoder is not None
            part = self._part(target, recipe, layers)
            for name in {*state.encoder.plan.rewrites} & {*SHORT_WINDOWS.values()}:
                part = part.rewritten(name, state.encoder.words[-1])
            return replace(state, encoder=part)

        scored = self._try([with_encoder(*offer) for offer in kinds.values()])
        missed = [state.encoder for state, excess in scored.items() if excess > 1 and state.encoder]
        if retry := next((part for part in missed if part.recipe.row_scales == "heavy tails"), None):
            self._try([with_encoder(retry.target, replace(retry.recipe, row_scales="always", note="row scales"))])

    def _leave_groups(self) -> None:
        """The plain int8 kernel has fewer scales to read, and may be far faster on a prompt."""
        state, decoder = self._state, self._state.decoder
        offers = (recipe for target, recipe in self._recipes_of("dynamic") if target.name == decoder.target.name)
        recipe = next((recipe for recipe in offers if SCALES_APART in recipe.rewrites), None)
        if decoder.recipe.family != "w8" or recipe is None:
            return
        for rotation in ROTATIONS.values():
            part = decoder.in_columns(self._quantizer.planner.layers, recipe, rotation)
            if (excess := self._try_finally(replace(state, decoder=part))) <= 1:
                return
        spent = self._excesses.get(self._kept[-1], 0.0)
        if spent < _AIM and excess < FAR_OVER and (units := self._rank(recipe, part.plan)):
            count = count_to_widen(units, 0, keep=(_AIM - spent) / (excess - spent))
            layers = [layer for unit in units[:count] for layer in unit.layers]
            words = (*part.words, f"{len(layers)} fell back")
            if {*layers} & {*self.graphs.abilities.heads}:
                layers += [layer.name for layer in self._quantizer.planner.layers if layer.is_tied]
            part = replace(part.with_layers(_without_awq(decoder.plan), layers), words=words)
            self._try_finally(replace(state, decoder=part))

    def _try_finally(self, state: State) -> float:
        """With its final check, while there is still another to turn to. Returns its excess, or 0 if it is no gain."""
        before = self._state
        if not (scored := self._try([state])):
            return 0.0
        if (excess := scored[state]) <= 1 and (excess := max(excess, self._check_finally(self._kept[-1]))) > 1:
            self._state = before
            self._kept.pop()
        return excess

    def _quantize_cache(self) -> None:
        cache, decoder = self.graphs.abilities.cache, self._state.decoder
        if not (cache and {*cache} <= self._quantizer.statistics.keys() and self._allows(CACHE)):
            return
        for bits in decoder.target.capabilities.cache_bits:
            narrow = decoder.rewritten(CACHES[bits], f"int{bits} cache", instead_of=CACHES.values())
            if min(self._try([replace(self._state, decoder=narrow)]).values(), default=1.0) > _ROOM_FOR_FOUR_BITS:
                return

    def _four_bits(self) -> Recipe | None:
        """For the decoder, if its weights are in eight-bit groups now."""
        decoder = self._state.decoder
        fitting = (recipe for target, recipe in self._recipes_of("w4") if target.name == decoder.target.name)
        return next(fitting, None) if decoder.recipe.family == "w8" else None

    def _narrowed(self, recipe: Recipe, layers: Collection[str]) -> Plan:
        """Some of the decoder's layers in four bits."""
        decoder = self._state.decoder
        plan = self._part(decoder.target, recipe, layers).plan
        if (rotation := rotation_of(decoder.plan)) is None:
            return plan
        return replace(_without_awq(plan), rewrites=(*plan.rewrites, rotation))

    def _add_shortlist(self) -> None:
        decoder, heads, recipe = self._state.decoder, self.graphs.abilities.heads, self._four_bits()
        weights = {layer.name: layer.weights for layer in self._quantizer.planner.layers if layer.type.multiplies}
        total = sum(count for name, count in weights.items() if name in self.graphs.decoder_layers)
        is_large = sum(weights[name] for name in heads) > _SMALLEST_SHARE * total
        if not (recipe and is_large and self._allows(SHORTLIST) and {*heads} <= decoder.plan.widenable_layers):
            return
        coarse = decoder.with_layers(self._narrowed(recipe.in_format(_HEAD_GROUPS), heads), heads)
        # After an encoder, few tokens are likely at all.
        count = max(SHORTLISTS) if self._state.encoder is None else min(SHORTLISTS)
        self._try([replace(self._state, decoder=coarse.rewritten(SHORTLISTS[count], "shortlist"))])

    def _mix_in_four_bits(self) -> None:
        """The layers that lose least for their size. Their output errors about add up, which says how many fit."""
        state, last, recipe = self._state, self._kept[-1], self._four_bits()
        first = self._kept[1] if len(self._kept) > 1 else None
        if recipe is None or first is None or self._excesses[first] > _ROOM_FOR_FOUR_BITS:
            return
        if self._excesses[last] > _AIM - _ROOM_FOR_FOUR_BITS:  # so the ranking would be in vain
            return
        wide = {site.layer for site, choice in state.decoder.plan.choices if choice.format.bits == 8}
        narrow = self._narrowed(recipe, wide & state.decoder.plan.widenable_layers)
        changed = {site.layer for site, choice in narrow.choices if choice.format.bits == 4}
        narrow = replace(narrow, choices=tuple(pair for pair in narrow.choices if pair[0].layer in changed))
        if not changed or not (units := self._rank(recipe, narrow)[::-1]):
            return
        errors, spent = np.cumsum([unit.sensitivity for unit in units]), self._excesses[last]
        excess_per_error = spent / max(self._checks.output_errors[last], 1e-12)
        fewest, most = 0, len(units)
        for _ in range(_MOST_MIXES):
            count = min(int(np.searchsorted(errors * excess_per_error, _AIM - spent, "right")), most)
            if sum(unit.cost for unit in units[fewest:count]) < _SMALLEST_SHARE:
                return
            layers = [layer for unit in units[:count] for layer in unit.layers]
            mixed = state.decoder.with_layers(narrow, layers)
            mixed = replace(mixed, words=(*mixed.words, f"{len(layers)} layers in int4"))
            if not (excess := self._try_finally(replace(state, decoder=mixed))):
                return
            fewest, most = (count, most) if excess <= 1 else (fewest, count - 1)
            excess_per_error = max(excess - spent, 1e-9) / max(errors[count - 1], 1e-12)

    def _rank(self, recipe: Recipe, plan: Plan) -> list[Unit]:
        """The most sensitive for their size first. Empty if they cannot be measured."""
        assert self._fallback_planner is not None
        try:
            return self._fallback_planner.ranked(
                Fallback(recipe, plan, evidence=self._whole_texts(len(plan.widenable_layers)))
            )
        except TrialError as error:
            stop_if_disk_full(error)
            self._outcome.warnings.append(f"The layers could not be ranked: {error}")
            return []

    def _whole_texts(self, layers: int) -> tuple[int, ...]:
        """One or two of the longest samples, scored at every token, as each costs a call for each layer."""
        samples = self._evaluator.comparison.samples
        if not self._texts:
            count = 2 if 2 * layers * self._sample_seconds < _RANKING_SECONDS else 1
            scripts = [samples[index].feeds for index in samples.search]
            scripts.sort(key=lambda feeds: -feeds[text_name(feeds)].size)
            whole = [feeds | {SCORED: np.array(feeds[text_name(feeds)].size)} for feeds in scripts[:count]]
            self._texts = tuple(
                samples.add_made(Sample({k: v for k, v in f.items() if k != WITH_TEXT}, None) for f in whole)
            )
        return self._texts

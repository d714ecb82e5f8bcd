"""The recipes that a search tries: those that its targets offer and the user's rules allow."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from narrowcast.data.samples import Samples
from narrowcast.errors import InputError, TrialError
from narrowcast.quantization.layer import WEIGHT
from narrowcast.quantization.layer_types.layer_type import MEMORY_BOUND_ROWS
from narrowcast.quantization.network import Network
from narrowcast.quantization.plan import INT8_PAIRS
from narrowcast.quantization.recipe import Occasion, Recipe
from narrowcast.quantization.rules import Rules
from narrowcast.runtimes.target import Target
from narrowcast.search.objective import Objective
from narrowcast.search.policy import Policy
from narrowcast.search.sensitivity import costs, typical_rows
from narrowcast.search.testbed import Testbed

# Fewer fit in a core's cache and in a fraction of a megabyte, so quantizing them alone gains nothing.
_FEWEST_WEIGHTS = 2**16
_SMALLEST_SHARE = 0.1  # the head of a CNN has one row, but takes none of the time

Offer = tuple[Target, Recipe]


def list_recipes(target: Target, portable: bool) -> list[Recipe]:
    features = frozenset() if portable and target.capabilities.on_cpu else target.runtime.features
    return list(dict.fromkeys(target.capabilities.recipes(features)))


def gather_recipes(
    targets: Sequence[Target], families: Collection[str] | None, portable: bool, policy: Policy
) -> list[Offer]:
    """Every target's likeliest recipe comes before any target's second, in case time runs short."""
    ranked = [
        (place, target, recipe) for target in targets for place, recipe in enumerate(list_recipes(target, portable))
    ]
    here = dict.fromkeys(recipe.family for _, _, recipe in ranked)
    if absent := set(families or ()) - here.keys():
        where = " or ".join(target.name for target in targets)
        if all(target.capabilities.on_cpu for target in targets):
            where += " when portable" if portable else " on this CPU"
        raise InputError(f"There is no {absent.pop()} recipe for {where}. Choose from: {', '.join(here)}.")
    offers = []
    for _, target, recipe in sorted(ranked, key=lambda entry: entry[0]):
        wanted = recipe.occasion != "request" if families is None else recipe.family in families
        if (
            wanted
            and recipe.floats not in policy.excluded_floats
            and not (policy.must_quantize and recipe.family == "f32")
        ):
            recipe = recipe if families is None else replace(recipe, occasion="always")
            if not portable and not policy.at_face_value:  # compat saves a bare file, which no `load` checks
                recipe = replace(
                    recipe, pairs=target.capabilities.takes_pairs and INT8_PAIRS in target.runtime.features
                )
            offers.append((target, recipe if policy.runtime_options else replace(recipe, options=())))
    return offers


def filter_by_pins(offers: Sequence[Offer], rules: Rules, network: Network) -> tuple[list[Offer], list[str]]:
    """Those that can hold every pin, and a note on each that cannot. Raises InputError if none is left."""
    if not rules.pins:
        return list(offers), []
    try:
        claims = network.claims(rules)
    except TrialError as error:
        raise InputError(f"No pin can be applied, as the model cannot be prepared: {error}") from error
    named = [(layer, claims[layer.name][-1]) for layer in network.layers() if layer.name in claims]
    for layer, claim in named:
        # A search's plan must be one that can be replayed.
        if claim.format.granularity == "channel" and claim.format not in (formats := layer.type.formats(WEIGHT)):
            raise InputError(
                f"{claim.rule} cannot be applied to the {layer.op} {layer.name!r} in a search. "
                f"Choose from: {', '.join(str(format) for format in formats if format.is_integer)}."
            )

    def conflict(target: Target, recipe: Recipe) -> str | None:
        unmet = (
            f"it has no kernel for {claim.rule}"
            for layer, claim in named
            if claim.exact and claim.format.is_scaled
            if not recipe.takes(layer.op) or (not recipe.expands_weights and {*layer.traits} & {*recipe.no_kernel})
        )
        refusals = (target.capabilities.scaled_refusal(pin.format) for pin in rules.pins)
        return rules.conflict(recipe) or next(filter(None, (*refusals, *unmet)), None)

    usual = [(target, recipe) for target, recipe in offers if recipe.occasion == "always"]
    notes = [
        f"{recipe} on {target.name} is ruled out: {why}."
        for target, recipe in usual
        if (why := conflict(target, recipe))
    ]
    if len(notes) == len(usual):
        raise InputError(f"No recipe can hold these pins. {' '.join(notes[:2])} Drop a pin, or add a target.")
    return [offer for offer in offers if not conflict(*offer)], notes


def find_occasions(testbed: Testbed, samples: Samples, calibrated: int, objective: Objective) -> set[Occasion]:
    """Which of the recipes for weights alone could win. The empty set rules them out, even as a last resort."""
    layers, observations = testbed.network.layers(), testbed.quantizer.observations
    if (grouped := sum(layer.weights for layer in layers if layer.type.takes_groups)) < _FEWEST_WEIGHTS:
        return set()
    work = costs([[layer] for layer in layers], observations, Objective()) @ [
        layer.type.takes_groups for layer in layers
    ]
    if grouped < _SMALLEST_SHARE * sum(layer.weights for layer in layers) or work < _SMALLEST_SHARE:
        return objective.occasions(has_few_rows=False)
    # The timed calls may be shorter than the samples, as a decoder's step is. The first input tells by how much.
    first = testbed.network.inputs[0].name
    indices = samples.for_calibration(calibrated)
    sizes = [np.size(feeds.get(first, 0)) for index in indices for feeds in samples.calibration_feeds(index)]
    share = np.mean([np.size(call.get(first, 0)) for call in testbed.calls]) / max(float(np.mean(sizes or [0])), 1)
    return objective.occasions(float(share) * typical_rows(layers, observations) <= MEMORY_BOUND_ROWS)

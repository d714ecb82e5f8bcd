"""The recipes that a search may use without overriding a user's pins."""

from __future__ import annotations

from collections.abc import Sequence

from narrowcast.errors import InputError, TrialError
from narrowcast.quantization.layer import WEIGHT
from narrowcast.quantization.network import Network
from narrowcast.quantization.pins import Pins
from narrowcast.quantization.recipe import Recipe
from narrowcast.quantization.validation import writable
from narrowcast.runtimes.target import Target


def respecting(
    pins: Pins, network: Network, recipes: Sequence[tuple[Target, Recipe]]
) -> tuple[list[tuple[Target, Recipe]], list[str]]:
    """Those that can hold every pin, and a note on each that cannot. Raises InputError if none is left."""
    if not pins.pins:
        return list(recipes), []
    try:
        claims = network.claims(pins)
    except TrialError as error:
        raise InputError(f"No pin can be applied, as the model cannot be prepared: {error}") from error
    named = [(layer, claims[layer.name][-1]) for layer in network.layers() if layer.name in claims]
    for layer, claim in named:
        # A search's plan must be one that can be replayed.
        if claim.format.granularity == "channel" and claim.format not in (formats := writable(layer, WEIGHT)[0]):
            raise InputError(
                f"{claim.pin} cannot be applied to the {layer.op} {layer.name!r} in a search. "
                f"Choose from: {', '.join(str(format) for format in formats if format.is_integer)}."
            )
    named = [(layer, claim) for layer, claim in named if claim.exact and claim.format.is_scaled]

    def conflict(target: Target, recipe: Recipe) -> str | None:
        unmet = (
            claim
            for layer, claim in named
            if not recipe.takes(layer.op) or (not recipe.expands_weights and {*layer.traits} & {*recipe.no_kernel})
        )
        refusals = (target.scaled_refusal(pin.format) for pin in pins.pins)
        return (
            pins.conflict(recipe)
            or next(filter(None, refusals), None)
            or next((f"it has no kernel for {claim.pin}" for claim in unmet), None)
        )

    notes = [
        f"{recipe} on {target.name} is ruled out: {why}."
        for target, recipe in recipes
        if (why := conflict(target, recipe)) and recipe.occasion == "always"
    ]
    if all(conflict(target, recipe) for target, recipe in recipes if recipe.occasion == "always"):
        raise InputError(f"No recipe can hold these pins. {' '.join(notes[:2])} Drop a pin, or add a target.")
    return [(target, recipe) for target, recipe in recipes if not conflict(target, recipe)], notes

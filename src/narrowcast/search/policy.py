"""How a search is to decide, for a caller whose own users expect other rules than `optimize` has."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from narrowcast.quantization.layer import Layer
from narrowcast.quantization.recipe import Recipe

Exceptions = Callable[[Sequence[Layer], Recipe], Mapping[str, Recipe | str]]
"""Given every layer and a recipe: by layer, the recipe that it follows instead, or why it stays in f32."""


def no_exceptions(layers: Sequence[Layer], recipe: Recipe) -> Mapping[str, Recipe | str]:
    return {}


@dataclass(frozen=True)
class Policy:
    must_quantize: bool = False
    """Float is no candidate, so a lowered model wins even if it is slower. If none is in budget, the original stays."""
    takes_first: bool = False
    """Stop at the first plan in budget."""
    most_scored: float = math.inf
    at_face_value: bool = False
    """One score decides, with no room left for noise and no second check. Calibration uses every sample."""
    any_loss: bool = False
    """The loss is measured and reported, and only new NaN or inf rules a plan out."""
    adapt: Callable[[Recipe], Recipe | None] = lambda recipe: recipe
    """Changes each recipe that a target offers, or leaves it out."""
    exceptions: Exceptions = no_exceptions


USUAL = Policy()

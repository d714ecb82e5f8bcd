"""How a search is to decide, for a caller whose own users expect other rules than `optimize` has."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from narrowcast.formats.format import Format


@dataclass(frozen=True)
class Policy:
    must_quantize: bool = False
    """Float is no candidate, so a quantized model wins even if it is slower."""
    takes_first: bool = False
    """Stop at the first plan in budget."""
    most_scored: float = math.inf
    at_face_value: bool = False
    """One score decides, with no room left for noise and no second check. Calibration uses every sample."""
    any_loss: bool = False
    """The loss is measured and reported, and only new NaN or inf rules a plan out."""
    excluded_floats: Collection[Format] = ()
    """No recipe that computes in one of these is tried."""
    runtime_options: bool = True
    """Without them, candidates are timed as a script that sets none will run them."""


USUAL = Policy()

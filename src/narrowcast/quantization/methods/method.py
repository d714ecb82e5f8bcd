"""What every method has. A subclass overrides only the hooks that it needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from narrowcast.formats.format import Format
from narrowcast.quantization.layer import Layer

if TYPE_CHECKING:
    from narrowcast.formats.groups import GroupQParams, Rounder
    from narrowcast.quantization.plan import Choice
    from narrowcast.quantization.site_search import SiteSearch
    from narrowcast.quantization.statistics import TensorStatistics

Values = tuple[float, ...]


@dataclass(frozen=True, repr=False)
class Method:
    name: ClassVar[str]
    """As plans store it and `--method` takes it."""
    span: ClassVar[tuple[float, float] | None] = None
    """The numbers that a user may set it to, besides on and off."""
    settable: ClassVar[bool] = True
    needs_statistics: ClassVar[bool] = True
    adds_op: ClassVar[bool] = False
    """Unless it folds into the op before the layer."""
    sets_range: ClassVar[bool] = False
    """It decides how much of an activation's range is kept, which nothing else may then do."""
    scales_rows: ClassVar[bool] = False
    """Each row of an activation is divided by its absmax on each call, so no calibrated range is used."""
    corrects_bias: ClassVar[bool] = False
    """The bias takes in the mean of the error that rounding the weights leaves."""

    def __repr__(self) -> str:
        return self.name

    # Where it can be used.

    def fits(self, layer: Layer, role: str, format: Format) -> bool:
        raise NotImplementedError

    def objection(self, values: Values, choice: Choice, weights: Format) -> str | None:
        """What a user's plan should have instead of these values. `weights` is the format of the layer's."""
        usable = not values or (self.span and len(values) == 1 and self.span[0] <= values[0] <= self.span[1])
        return None if usable else f"Write {self.name} alone"

    # How it is chosen.

    def is_tried(self, site: SiteSearch) -> bool:
        return site.settings.allows(self)

    def choose(self, site: SiteSearch, chosen: Methods) -> Methods:
        """`chosen` holds what the methods before it in the registry chose. It may leave itself out."""
        fixed = site.settings.value(self)
        return (*chosen, AppliedMethod(self, () if fixed is None else (fixed,)))

    # What it does to the layer's input. The weights and the bias are changed to match.

    def shift(self, seen: TensorStatistics) -> np.ndarray | None:
        """What is taken from each channel."""
        return None

    def divisor(self, values: Values, seen: TensorStatistics, absmax: np.ndarray) -> np.ndarray | None:
        """What each channel is then divided by. `absmax` is the channels', after any shift."""
        return None

    def kept_range(self, values: Values) -> Values | None:
        """The shares of the calibrated minimum and maximum that the quantized range spans."""
        return None

    # What it does to the weights.

    def fit_groups(
        self, values: Values, qparams: GroupQParams, weights: np.ndarray, importance: np.ndarray | None
    ) -> GroupQParams:
        """Better scales and zero points for weights [inputs, outputs]. `importance` prices each input's error."""
        return qparams

    def rounder(self, variance: np.ndarray, factors: np.ndarray) -> Rounder | None:
        """What replaces rounding to nearest. Of the inputs' `variance`, `factors` [inputs, k] is shared."""
        return None


class AppliedMethod(NamedTuple):
    """A method at one site, written `centre`, `smooth=0.7` or `clip=0.8:1`."""

    method: Method
    values: Values = ()

    def __str__(self) -> str:
        return f"{self.method}={':'.join(map(repr, self.values))}" if self.values else str(self.method)


Methods = tuple[AppliedMethod, ...]

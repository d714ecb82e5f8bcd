"""How much quality the user will give up."""

from __future__ import annotations

import math
from dataclasses import dataclass

from narrowcast.errors import InputError


@dataclass(frozen=True)
class Budget:
    amount: float
    relative: bool

    @classmethod
    def parse(cls, given: str | float) -> Budget:
        text = str(given).strip()
        relative = text.endswith("%")
        try:
            amount = float(text.removesuffix("%")) / (100 if relative else 1)
        except ValueError:
            amount = math.nan
        if not 0 <= amount < (1 if relative else math.inf):
            raise InputError(
                f"The budget {given!r} makes no sense. Give a share of the float model's score, from 0% to below "
                "100% (such as 1%), or an absolute loss of 0 or more (such as 0.005)."
            )
        return cls(amount, relative)

    def loss(self, score: float, baseline: float, higher_is_better: bool) -> float:
        """The fall from `baseline` to `score` in this budget's terms; positive is worse."""
        fall = baseline - score if higher_is_better else score - baseline
        if not self.relative or fall == 0:
            return fall
        return fall / abs(baseline) if baseline else math.copysign(math.inf, fall)

    def of_share(self, share: float, baseline: float | None) -> float:
        """A label-free loss in this budget's terms: for an absolute one, that share of the float model's score."""
        return share if self.relative or not share else share * (abs(baseline or 0.0) or 1.0)

    def __str__(self) -> str:
        return f"{100 * self.amount:g}%" if self.relative else f"{self.amount:g}"

"""What a search minimizes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from narrowcast.quantization.layer import Layer
from narrowcast.quantization.recipe import Occasion
from narrowcast.search.trial import Trial, milliseconds

TIE = 1.025
"""Latencies, or sizes, within this ratio count as equal."""


@dataclass(frozen=True)
class Objective:
    timed: bool = True
    """A cross build can time nothing, and takes the plan with the fewest bits for the fastest."""
    name: ClassVar[str] = "latency"
    batch: ClassVar[int | None] = None
    """What is timed if the model's batch is free and the user gave no shape."""
    for_size: ClassVar[bool] = False

    def pace(self, trial: Trial) -> float:
        return milliseconds(trial) if self.timed else trial.width

    def cost(self, trial: Trial) -> float:
        return self.pace(trial)

    @property
    def tie(self) -> float:
        return TIE if self.timed else 1.0  # a count of bits has no noise

    def tiebreak(self, trial: Trial, output_error: float) -> float:
        return output_error

    def layer_cost(self, layer: Layer, rows: float) -> float:
        """An estimate of what is lost by leaving the layer in float."""
        return layer.type.work(layer, rows)

    def occasions(self, has_few_rows: bool) -> set[Occasion]:
        """Those on which recipes for weights alone could win."""
        return {"always", "few rows"} if has_few_rows else {"always"}


class Throughput(Objective):
    name, batch = "throughput", 16


class Size(Objective):
    name, for_size, tie = "size", True, TIE

    def cost(self, trial: Trial) -> float:
        return float(trial.size or 0)

    def tiebreak(self, trial: Trial, output_error: float) -> float:
        return self.pace(trial)

    def layer_cost(self, layer: Layer, rows: float) -> float:
        return layer.weights

    def occasions(self, has_few_rows: bool) -> set[Occasion]:
        return {"always", "few rows", "size"}


OBJECTIVES = {objective.name: objective for objective in (Objective, Throughput, Size)}

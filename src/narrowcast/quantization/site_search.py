"""One site while its format and methods are chosen: all that a layer type or a method may ask."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from narrowcast.formats.format import INT8, UINT8, Format
from narrowcast.quantization.error_model import ErrorModel
from narrowcast.quantization.layer import INPUT, UNBOUNDED, WEIGHT, Layer
from narrowcast.quantization.methods.method import Method, Methods
from narrowcast.quantization.plan import Choice
from narrowcast.quantization.recipe import Recipe
from narrowcast.quantization.statistics import Observation

if TYPE_CHECKING:
    from narrowcast.quantization.methods.settings import MethodSettings
    from narrowcast.quantization.planner import Planner

# A method must remove this share of the error to be worth its op, or the risk that the sampled rows misled.
_WORTHWHILE = 0.1


@dataclass(frozen=True)
class SiteSearch:
    planner: Planner
    layer: Layer
    role: str
    recipe: Recipe
    weight_format: Format
    pinned: Sequence[Format] = ()
    """The formats that the user gave the layer."""
    format: Format = UINT8
    """That for which methods are being chosen."""
    tried: tuple[Method, ...] = ()

    @property
    def settings(self) -> MethodSettings:
        return self.planner.rules.methods

    @property
    def tensor(self) -> str:
        """For the weights, the layer's input. Empty if it has none."""
        return self.layer.activations.get(INPUT if self.role == WEIGHT else self.role, "")

    @property
    def observation(self) -> Observation:
        return self.planner.observations[self.tensor]

    @property
    def bounds(self) -> tuple[float, float]:
        return self.planner.bounds.get(self.tensor, UNBOUNDED)

    @property
    def static_format(self) -> Format:
        """For a range that is calibrated whatever the layers' inputs are. A kernel's two ends share a type."""
        return INT8 if self.recipe.activations == INT8 else UINT8

    @property
    def transforms_input(self) -> bool:
        """Whether the input may be shifted or scaled. Formats other than int8 have range to spare."""
        return self.role == INPUT and self.layer.type.linear and self.recipe.weights is None

    @property
    def scales_fold(self) -> bool:
        return self.transforms_input and all(layer.scales_fold for layer in self.planner.linear_readers(self.tensor))

    @property
    def gate_before(self) -> Layer | None:
        return self.planner.gates_before.get(self.tensor)

    @property
    def maker_takes_scales(self) -> bool:
        made = self.gate_before.activations[INPUT] if self.gate_before else self.tensor
        return made not in self.planner.unscalable

    @property
    def gives_floats(self) -> bool:
        return self.layer.gives_floats and self.recipe.convs_as_matmuls

    @property
    def error_model(self) -> ErrorModel:
        return self.planner.error_model(self.tensor, self.weight_format)

    def input_weights(self) -> list[np.ndarray]:
        return self.planner.input_weights(self.tensor)

    def repays_search(self, method: Method) -> bool:
        """For weights in groups. At eight bits, their steps are too fine for a search to repay its time."""
        worthwhile = bool(self.planner.observations) and self.format.bits < 8
        return self.settings.demands(method) or (self.settings.allows(method) and worthwhile)

    def best(
        self,
        method: Method,
        options: Iterable[Methods],
        without: Methods,
        error: Callable[[Methods], float] | None = None,
    ) -> Methods:
        """The option with the least error in the layers' results or, unless `method` is demanded, `without` it."""
        error = error or (lambda methods: self.error_model(Choice(self.format, methods)))
        errors = {} if self.settings.demands(method) else {without: (1 - _WORTHWHILE) * error(without)}
        errors |= {option: error(option) for option in options}
        return min(errors, key=errors.__getitem__)

    def with_methods(self, format: Format) -> Choice:
        return self.planner.choose_methods(self, format)

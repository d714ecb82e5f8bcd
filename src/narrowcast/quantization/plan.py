"""The Plan: everything that was decided about one candidate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from narrowcast.formats.format import BF16, F16, F32, WIDE_INPUTS, Format
from narrowcast.quantization.hard_swish import HardSwish
from narrowcast.quantization.layer import BOUNDARY, COMPUTE, INPUT, OUTPUT, STORAGE, WEIGHT, Layer, Site
from narrowcast.quantization.methods.method import Methods
from narrowcast.quantization.pruning.block import Cut
from narrowcast.quantization.unpadding import Unpadding

Form = Literal["original", "float", "qdq", "qoperator"]
"""`original` is the user's file, untouched. `float` has been through the passes, with no site in integers."""


VNNI, BF16_KERNELS = "vnni", "bf16"
"""The features of a CPU that a plan can rely on. With the first, u8 x s8 products are summed without saturating."""


@dataclass(frozen=True)
class Choice:
    format: Format
    methods: Methods = ()
    reason: str = field(default="", compare=False)
    pinned: bool = field(default=False, compare=False)
    """The user chose the format, so the search may not widen it."""

    @property
    def scales_rows(self) -> bool:
        return any(method.scales_rows for method, _ in self.methods)


@dataclass(frozen=True)
class GraphPlan:
    """What is decided for a model's second graph, whose layers are among the plan's own."""

    target: str
    form: Form
    rewrites: tuple[str, ...]
    options: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Plan:
    form: Form
    rewrites: tuple[str, ...] = ()
    options: tuple[tuple[str, str], ...] = ()
    """The runtime's options."""
    choices: tuple[tuple[Site, Choice], ...] = ()
    unpadding: Unpadding | None = None
    cuts: tuple[Cut, ...] = ()
    merges: tuple[tuple[str, int], ...] = ()
    """How many tokens are merged at each point."""
    encoder: GraphPlan | None = None
    hard_swishes: tuple[HardSwish, ...] = ()

    @property
    def is_fitted(self) -> bool:
        """It leaves out work that the samples did not need, and so suits them more than rounding does."""
        return bool(self.cuts or self.merges or self.hard_swishes)

    @cached_property
    def _by_site(self) -> dict[Site, Choice]:
        return dict(self.choices)

    def at(self, layer: str, role: str) -> Choice:
        return self._by_site.get(Site(layer, role), Choice(F32))

    @property
    def integer_layers(self) -> set[str]:
        """Those that hold quantized values and scales, which may also be fp8 or fp4."""
        return {site.layer for site, choice in self.choices if choice.format.is_scaled}

    @property
    def widenable_layers(self) -> set[str]:
        """Those in integers or, in a plan that has none, those that the file itself puts in a narrow float."""
        narrow = {site.layer for site, choice in self.choices if choice.format != F32 and site.role == WEIGHT}
        quantized = self.integer_layers or (narrow if self.runtime_floats == F32 else set())
        return quantized - {site.layer for site, choice in self.choices if choice.pinned}

    @property
    def narrow_floats(self) -> list[Format]:
        """Those that the graph itself holds, as opposed to what a runtime's option asks for."""
        used = (choice.format for site, choice in self.choices if site.role in (COMPUTE, STORAGE, BOUNDARY))
        return [format for format in dict.fromkeys(used) if format != F32]

    @property
    def formats(self) -> list[Format]:
        """Every format but f32, the narrowest first."""
        used = {choice.format for _, choice in self.choices} - {F32}
        return sorted(used, key=lambda format: (format.used_bits or format.bits, str(format)))

    @property
    def runtime_floats(self) -> Format:
        """What a runtime's option has every float op computed in."""
        return next((format for format in (BF16, F16) if format.element in dict(self.options).values()), F32)

    @property
    def has_groups(self) -> bool:
        return any(choice.format.in_groups for _, choice in self.choices)

    @property
    def asks_for_bf16(self) -> bool:
        """A runtime's option narrows every op, even in a model that has no layer to name."""
        return self.runtime_floats == BF16

    @property
    def mixes_rows(self) -> bool:
        """Some range is taken from the whole batch."""
        return any(choice.format.dynamic and not choice.format.in_groups for _, choice in self.choices)

    def widen(self, reasons: Mapping[str, str], format: Format) -> Plan:
        """This plan with every site of the layers in `reasons` in a float format."""
        wider = {layer: Choice(format, reason=reason) for layer, reason in reasons.items()}
        return replace(self, choices=tuple((site, wider.get(site.layer, choice)) for site, choice in self.choices))

    def to_json(self) -> dict[str, Any]:
        layers: dict[str, dict[str, Any]] = {}
        for site, choice in self.choices:
            layers.setdefault(site.layer, {})[site.role] = {
                "format": str(choice.format),
                "methods": [str(method) for method in choice.methods],
                "reason": choice.reason,
            }
        return {"form": self.form, "rewrites": list(self.rewrites), "options": dict(self.options), "layers": layers}


INT8_PAIRS = "int8_pairs"
"""A feature too: a MatMul adds in int16 no products but those of inputs 2k and 2k + 1. VNNI adds none so."""


def cpu_features(plan: Plan, layers: Sequence[Layer]) -> list[str]:
    """Those without which this plan would not compute what was measured."""
    exact = {layer.name for layer in layers if not (layer.type.multiplies and layer.type.saturates)}
    features = {BF16_KERNELS} if plan.asks_for_bf16 else set()
    for site, choice in plan.choices:
        right_operand = site.role not in (INPUT, OUTPUT) and site.layer not in exact
        # Kernels for weights in groups sum exactly, and no kernel multiplies 16-bit inputs in integers.
        right_operand &= not choice.format.in_groups and plan.at(site.layer, INPUT).format not in WIDE_INPUTS
        if choice.format == BF16:
            features.add(BF16_KERNELS)
        elif right_operand and choice.format.element == "int8" and not choice.format.used_bits:
            features.add(INT8_PAIRS if choice.format.paired else VNNI)
    return sorted(features)

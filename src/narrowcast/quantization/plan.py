"""The Plan: everything that was decided about one candidate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from narrowcast.formats.format import BF16, F16, F32, Format
from narrowcast.quantization.layer import BOUNDARY, COMPUTE, STORAGE, WEIGHT, Site

Form = Literal["original", "float", "qdq", "qoperator"]
"""`original` is the user's file, untouched. `float` has been through the passes, with no site in integers."""

SMOOTH, EQUALIZE, CENTRE, CLIP = "smooth", "equalize", "centre", "clip"
AWQ, GPTQ, CORRECT_BIAS = "awq", "gptq", "correct_bias"
ROW_SCALE = "row_scale"


@dataclass(frozen=True)
class Method:
    """A way to lose less at a site, written `centre`, `smooth=0.7` or `clip=0.8:1`."""

    name: str
    values: tuple[float, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Method:
        name, _, values = text.partition("=")
        return cls(name, tuple(float(value) for value in values.split(":")) if values else ())

    def __str__(self) -> str:
        return f"{self.name}={':'.join(map(repr, self.values))}" if self.values else self.name


@dataclass(frozen=True)
class Choice:
    format: Format
    methods: tuple[Method, ...] = ()
    reason: str = field(default="", compare=False)
    pinned: bool = field(default=False, compare=False)
    """The user chose the format, so no repair may change it."""

    def method(self, *names: str) -> Method | None:
        return next((method for method in self.methods if method.name in names), None)


@dataclass(frozen=True)
class Plan:
    form: Form
    rewrites: tuple[str, ...] = ()
    options: tuple[tuple[str, str], ...] = ()
    """The runtime's options."""
    choices: tuple[tuple[Site, Choice], ...] = ()

    @cached_property
    def _by_site(self) -> dict[Site, Choice]:
        return dict(self.choices)

    def at(self, layer: str, role: str) -> Choice:
        return self._by_site.get(Site(layer, role), Choice(F32))

    @property
    def integer_layers(self) -> set[str]:
        """Those that hold codes and scales, which may also be fp8 or fp4."""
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
    def asks_for_bf16(self) -> bool:
        """A runtime's option narrows every op, even in a model that has no layer to name."""
        return self.runtime_floats == BF16

    @property
    def mixes_rows(self) -> bool:
        """Some range is taken from the whole batch."""
        return any(choice.format.dynamic and not choice.format.in_groups for _, choice in self.choices)

    def widened(self, reasons: Mapping[str, str], format: Format) -> Plan:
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

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Plan:
        choices = tuple(
            (Site(layer, role), Choice(Format.parse(c["format"]), tuple(map(Method.parse, c["methods"])), c["reason"]))
            for layer, roles in stored["layers"].items()
            for role, c in roles.items()
        )
        return cls(stored["form"], tuple(stored["rewrites"]), tuple(stored["options"].items()), choices)

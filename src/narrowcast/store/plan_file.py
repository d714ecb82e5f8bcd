"""plan.json: a Plan, and the statistics that complete it. Users edit it, so nothing in it is taken on trust."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, get_args

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from narrowcast.errors import brief, require_one_of
from narrowcast.formats.format import Format
from narrowcast.quantization.generation import CACHES
from narrowcast.quantization.hard_swish import HardSwish
from narrowcast.quantization.layer import Site
from narrowcast.quantization.methods.registry import parse_method
from narrowcast.quantization.plan import Choice, Form, GraphPlan, Plan
from narrowcast.quantization.pruning.block import Cut, Refit
from narrowcast.quantization.statistics import Statistics, TensorStatistics
from narrowcast.quantization.unpadding import Unpadding
from narrowcast.versioned import Json, Stored

_STATISTICS = [field.name for field in fields(TensorStatistics)]
_JSON_NAMES = {
    "list": "a list, in brackets",
    "string": "a string, in quotes",
    "int": "a whole number",
    "bool": "true or false",
    "float": "a number",
    "finite": "a finite number",
}


def _unpack_statistics(packed: Any) -> TensorStatistics:
    try:
        seen = TensorStatistics(**{name: _unpacked(text) for name, text in dict(packed).items()})
    except (TypeError, MemoryError) as error:
        raise ValueError(brief(error, 120)) from error
    by_channel = (seen.low, seen.high, seen.mean, seen.deviation, seen.weight_reach)
    if {array.shape for array in by_channel} | {seen.components.shape[1:]} != {(seen.low.size,)}:
        raise ValueError("their lengths differ")
    if not seen.low.size or (seen.low > seen.high).any():
        raise ValueError("the range is empty")
    return seen


def _pack_statistics(seen: TensorStatistics) -> dict[str, str]:
    return {name: _packed(getattr(seen, name)) for name in _STATISTICS}


def _packed(array: np.ndarray) -> str:
    """An .npy file in base64: exact, and a fraction of the size of decimals."""
    buffer = io.BytesIO()
    np.save(buffer, array)
    return base64.b64encode(buffer.getvalue()).decode()


def _unpack_refit(packed: Any) -> Refit | None:
    if packed is None or isinstance(packed, Refit):
        return packed
    try:
        return Refit(**{name: _unpacked(text, "i" if name == "change" else "f") for name, text in dict(packed).items()})
    except (TypeError, ValueError, MemoryError) as error:
        raise ValueError(f"its refit is damaged ({brief(error, 120)}). Restore it, or search again.") from error


def _unpack_fit(packed: Any) -> np.ndarray:
    try:
        return _unpacked(packed)
    except (TypeError, ValueError, MemoryError) as error:
        raise ValueError(f"it is damaged ({brief(error, 120)}). Restore it, or search again.") from error


def _pack_refit(refit: Refit | None) -> dict[str, str] | None:
    return {name: _packed(array) for name, array in vars(refit).items()} if refit else None


def _unpacked(text: str, kind: str = "f") -> np.ndarray:
    array: np.ndarray = np.lib.format.read_array(io.BytesIO(base64.b64decode(text, validate=True)))
    if array.dtype.kind != kind or not np.isfinite(array).all():
        raise ValueError("they are not all finite floats")
    return array


def _known_form(form: str) -> str:
    require_one_of("form", form, get_args(Form))
    return form


def _state_nbits_rounding(old: Json) -> Json:
    """In version 1, ONNX Runtime's MatMulNBits rounded its inputs to int8 though the plan did not say so."""
    rewrites = old.get("rewrites", [])
    if old.get("target") != "ort-cpu" or old.get("form") not in ("qdq", "qoperator") or not isinstance(rewrites, list):
        return old
    return old | {"rewrites": [*rewrites, "quantize_nbits_inputs"]}


class _Choice(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Annotated[str, AfterValidator(lambda text: str(Format.parse(text)))]
    methods: list[str] = []
    reason: str = "written by hand"

    @model_validator(mode="before")
    @classmethod
    def _from_bare_format(cls, given: object) -> object:
        return {"format": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_methods(self) -> Self:
        """Those of a site in float are left over from an edit, and are dropped."""
        self.methods = [str(parse_method(text)) for text in self.methods if Format.parse(self.format).is_scaled]
        return self


class _Unpadding(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    mask: str
    pack: bool = False
    fills: dict[str, float] = {}


class _Cut(BaseModel):
    model_config = ConfigDict(extra="forbid")

    removed: list[int]
    refit: Annotated[Refit | None, PlainValidator(_unpack_refit), PlainSerializer(_pack_refit)] = None


class _Graph(BaseModel):
    model_config = ConfigDict(extra="forbid")

    target: str
    form: Annotated[Form, BeforeValidator(_known_form)]
    rewrites: list[str] = []
    options: dict[str, str] = {}


class PlanFile(Stored):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())
    FIX = "Give a plan.json that `narrowcast optimize` wrote, or mend your edit of it."
    UPGRADES: ClassVar = {1: _state_nbits_rounding}

    format: int = 2
    model_sha256: str | None = None
    target: str
    form: Annotated[Form, BeforeValidator(_known_form)]
    rewrites: list[str] = Field(default_factory=list)
    options: dict[str, str] = Field(default_factory=dict)
    generates: bool = False
    """It is for the model with its cache, and its encoder if it has one. The keys above are then the decoder's."""
    encoder: _Graph | None = None
    layers: dict[str, dict[str, _Choice]] = Field(default_factory=dict)
    unpadding: _Unpadding | None = None
    guarded: bool = False
    """Its merges, cuts and hard-swishes had to keep the label-free loss in budget too."""
    merges: dict[str, int] = Field(default_factory=dict)
    cuts: dict[str, _Cut] = Field(default_factory=dict)
    hard_swishes: dict[str, Annotated[np.ndarray, PlainValidator(_unpack_fit), PlainSerializer(_packed)]] = Field(
        default_factory=dict
    )
    statistics: dict[
        str, Annotated[TensorStatistics, PlainValidator(_unpack_statistics), PlainSerializer(_pack_statistics)]
    ] = Field(default_factory=dict)

    @classmethod
    def of(cls, target: str, plan: Plan, statistics: Statistics, model_sha256: str) -> PlanFile:
        stored = cls(model_sha256=model_sha256, target=target, **plan.to_json())
        stored.merges = dict(plan.merges)
        stored.hard_swishes = {fit.layer: fit.coefficients for fit in plan.hard_swishes}
        stored.cuts = {cut.block: _Cut(removed=list(cut.removed), refit=cut.refit) for cut in plan.cuts}
        if own := plan.encoder:
            stored.encoder = _Graph(
                target=own.target, form=own.form, rewrites=[*own.rewrites], options=dict(own.options)
            )
        if unpadding := plan.unpadding:
            stored.unpadding = _Unpadding(mask=unpadding.mask, pack=unpadding.pack, fills=dict(unpadding.fills))
        return stored.model_copy(
            update={
                "statistics": dict(statistics) if plan.integer_layers or {*plan.rewrites} & {*CACHES.values()} else {}
            }
        )

    @property
    def plan(self) -> Plan:
        choices = tuple(
            (
                Site(layer, role),
                Choice(Format.parse(given.format), tuple(map(parse_method, given.methods)), given.reason),
            )
            for layer, roles in self.layers.items()
            for role, given in roles.items()
        )
        cuts = tuple(Cut(block, tuple(cut.removed), cut.refit) for block, cut in self.cuts.items())
        plan = Plan(self.form, tuple(self.rewrites), tuple(self.options.items()), choices)
        if own := self.encoder:
            plan = replace(
                plan, encoder=GraphPlan(own.target, own.form, tuple(own.rewrites), tuple(own.options.items()))
            )
        fits = tuple(HardSwish(*fit) for fit in self.hard_swishes.items())
        return replace(plan, unpadding=self.unpadded, cuts=cuts, merges=tuple(self.merges.items()), hard_swishes=fits)

    @property
    def unpadded(self) -> Unpadding | None:
        given = self.unpadding
        return Unpadding(given.mask, given.pack, tuple(given.fills.items())) if given else None

    @classmethod
    def explain(cls, error: Mapping[str, Any], file: Path) -> str:
        """In the words of someone who has edited it."""
        path, kind, message = error["loc"], error["type"], error["msg"].removeprefix("Value error, ")
        if path[0] == "statistics" and path[1:]:
            return f"{file}: The statistics of {path[1]!r} are damaged ({message}). Restore them, or search again."
        if kind == "missing":
            return f"{file}: {_place(path[:-1])} has no {path[-1]!r}. Add it."
        if kind == "extra_forbidden":
            parts: dict[str, type[BaseModel]] = {
                "layers": _Choice,
                "cuts": _Cut,
                "unpadding": _Unpadding,
                "encoder": _Graph,
            }
            known = ", ".join((parts[path[0]] if path[1:] else cls).model_fields)
            return f"{file}: {_place(path[:-1])} has the unknown key {path[-1]!r}. Choose from: {known}."
        if kind == "value_error":
            return f"{file}: {_place(path[:3])}: {message}"
        wanted = _JSON_NAMES.get(kind.partition("_")[0], "an object, in braces")
        return f"{file}: {_place(path)} is {error['input']!r:.60}. Write {wanted}."


def _place(path: Sequence[object]) -> str:
    match path:
        case ["layers", layer, role, *keys]:
            return f"The {role} of {layer!r}" + "".join(f", at {key!r}," for key in keys[:1])
        case ["hard_swishes", layer]:
            return f"The hard-swish of {layer!r}"
        case ["rewrites", _]:
            return "A rewrite"
        case ["layers" | "options" | "cuts" | "merges" as group, name, *_]:
            return f"The {str(group)[:-1]} {name!r}"
    return repr(path[0]) if path else "The plan"

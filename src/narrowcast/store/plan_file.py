"""plan.json: a Plan, and the statistics that complete it. Users edit it, so nothing in it is taken on trust."""

from __future__ import annotations

import base64
import io
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np

from narrowcast.errors import InputError, brief, require_one_of
from narrowcast.formats.format import Format
from narrowcast.quantization.plan import Form, Method, Plan
from narrowcast.quantization.statistics import Statistics, TensorStatistics
from narrowcast.store.folder import FORMAT, read_stored

_MODEL = "model_sha256"
_KEYS = ("format", _MODEL, "target", "form", "rewrites", "options", "layers", "statistics")
_STATISTICS = [field.name for field in fields(TensorStatistics)]
_JSON_NAMES = {dict: "an object, in braces", list: "a list, in brackets", str: "a string, in quotes"}

Kind = TypeVar("Kind", dict[str, Any], list[Any], str)


def plan_json(target: str, plan: Plan, statistics: Statistics, model_digest: str) -> dict[str, Any]:
    packed = {
        tensor: {name: _packed(getattr(seen, name)) for name in _STATISTICS}
        for tensor, seen in (statistics.items() if plan.integer_layers else ())
    }
    return {"format": FORMAT, _MODEL: model_digest, "target": target, **plan.to_json(), "statistics": packed}


def read_plan(file: Path, model_digest: str | None = None) -> tuple[str, Plan, Statistics]:
    """The target's name, the plan and its statistics. Refused if it says that it is for another model."""
    stored = read_stored(file, "Give a plan.json that `narrowcast optimize` wrote, or mend your edit of it.")
    try:
        _check_keys(stored, _KEYS, ("target", "form"), "The plan")
        if model_digest and stored.get(_MODEL, model_digest) != model_digest:
            raise InputError(
                "The plan was made for another model, or other weights. Give that model, or search again. "
                f"To use its ranges on this one all the same, remove {_MODEL!r} from it."
            )
        statistics = _a(dict, stored.get("statistics", {}), "'statistics'")
        target = _a(str, stored["target"], "'target'")
        return target, _plan(stored), {tensor: _statistics(tensor, packed) for tensor, packed in statistics.items()}
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def _a(kind: type[Kind], value: object, what: str) -> Kind:
    if not isinstance(value, kind):
        raise InputError(f"{what} is {value!r:.60}. Write {_JSON_NAMES[kind]}.")
    return value


def _check_keys(entry: dict[str, Any], known: Collection[str], needed: Collection[str], what: str) -> None:
    if unknown := [key for key in entry if key not in known]:
        raise InputError(f"{what} has the unknown key {unknown[0]!r}. Choose from: {', '.join(known)}.")
    if missing := [key for key in needed if key not in entry]:
        raise InputError(f"{what} has no {missing[0]!r}. Add it.")


def _plan(stored: dict[str, Any]) -> Plan:
    require_one_of("form", stored["form"], get_args(Form))
    rewrites = [_a(str, name, "A rewrite") for name in _a(list, stored.get("rewrites", []), "'rewrites'")]
    options = _a(dict, stored.get("options", {}), "'options'")
    layers = {
        layer: {
            role: _choice(entry, f"The {role} of {layer!r}")
            for role, entry in _a(dict, roles, f"The layer {layer!r}").items()
        }
        for layer, roles in _a(dict, stored.get("layers", {}), "'layers'").items()
    }
    for key, value in options.items():
        _a(str, value, f"The option {key!r}")
    return Plan.from_json({"form": stored["form"], "rewrites": rewrites, "options": options, "layers": layers})


def _choice(entry: object, where: str) -> dict[str, Any]:
    """The entry, checked, with all of its keys."""
    given = _a(dict, {"format": entry} if isinstance(entry, str) else entry, where)
    _check_keys(given, ("format", "methods", "reason"), ["format"], where)
    given = {"methods": [], "reason": "written by hand", **given}
    try:
        Format.parse(_a(str, given["format"], "Its format"))
        _a(str, given["reason"], "Its reason")
        for text in _a(list, given["methods"], "'methods'"):
            _check_method(text)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    return given


def _check_method(text: object) -> None:
    try:
        Method.parse(_a(str, text, "A method"))
    except ValueError:
        raise InputError(f"The method {text!r} cannot be read. Write one such as centre or smooth=0.5.") from None


def _statistics(tensor: str, packed: Any) -> TensorStatistics:
    try:
        seen = TensorStatistics(**{name: _unpacked(text) for name, text in dict(packed).items()})
        by_channel = (seen.low, seen.high, seen.mean, seen.deviation, seen.weight_reach)
        if {array.shape for array in by_channel} | {seen.components.shape[1:]} != {(seen.low.size,)}:
            raise ValueError("their lengths differ")
        if not seen.low.size or (seen.low > seen.high).any():
            raise ValueError("the range is empty")
    except (TypeError, ValueError, MemoryError) as error:
        raise InputError(
            f"The statistics of {tensor!r} are damaged ({brief(error, 120)}). Restore them, or search again."
        ) from error
    return seen


def _packed(array: np.ndarray) -> str:
    """An .npy file in base64: exact, and a fraction of the size of decimals."""
    buffer = io.BytesIO()
    np.save(buffer, array)
    return base64.b64encode(buffer.getvalue()).decode()


def _unpacked(text: str) -> np.ndarray:
    array: np.ndarray = np.lib.format.read_array(io.BytesIO(base64.b64decode(text, validate=True)))
    if array.dtype.kind != "f" or not np.isfinite(array).all():
        raise ValueError("they are not all finite floats")
    return array

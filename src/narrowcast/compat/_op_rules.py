"""`op_type_dict` and `op_name_dict`, checked and matched to layers."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from narrowcast.compat._values import as_list, require_kind, require_whole
from narrowcast.errors import InputError, require_one_of

WEIGHT, ACTIVATION = "weight", "activation"
FLOATS = ("fp32", "bf16", "fp16")
_GRANULARITIES = ("per_channel", "per_tensor")
_VALUES: dict[str, dict[str, tuple[str, ...]]] = {
    WEIGHT: {
        "dtype": ("int8", "uint8", "int", "int4", *FLOATS),
        "scheme": ("sym", "asym"),
        "granularity": _GRANULARITIES,
        "algorithm": ("minmax", "RTN", "GPTQ", "AWQ"),
        "bits": (),
        "group_size": (),
    },
    ACTIVATION: {
        "dtype": ("int8", "uint8", *FLOATS),
        "scheme": ("sym", "asym"),
        "granularity": _GRANULARITIES,
        "algorithm": ("minmax", "kl", "percentile"),
    },
}
# Values that the old interface takes and narrowcast lacks, with the nearest that it has, if any.
_NEAREST: dict[tuple[str, str], dict[Any, Any]] = {
    (WEIGHT, "scheme"): {"asym_float": "asym"},
    (WEIGHT, "algorithm"): {"TEQ": None, "AUTOROUND": None},
    (WEIGHT, "bits"): {1: 4, 2: 4, 3: 4, 5: 8, 6: 8, 7: 8},
    (ACTIVATION, "dtype"): {"None": None},
    (ACTIVATION, "algorithm"): {"placeholder": None},
}

Settings = Mapping[tuple[str, str], Any]
"""By part and key, such as ("weight", "dtype")."""


@dataclass(frozen=True)
class OpRule:
    by_type: bool
    pattern: str
    settings: Settings
    """A list of several values lets the search choose, so it sets nothing, unless it has fp32 or only floats."""
    lacking: Mapping[str, str]
    """What it asks for in vain, and what happens instead."""

    def matches(self, names: Collection[str], types: Collection[str]) -> bool:
        if self.by_type:  # IPEX wrote `linear` for PyTorch's `Linear`
            return any(re.fullmatch(self.pattern, op, re.IGNORECASE) for op in types)
        return any(self.pattern == name or re.fullmatch(self.pattern, name) for name in names)

    def __str__(self) -> str:
        return f"{'op_type_dict' if self.by_type else 'op_name_dict'}[{self.pattern!r}]"


class OpRules(tuple[OpRule, ...]):
    """A later rule outranks an earlier one, and a name outranks a type."""

    @classmethod
    def parse(cls, by_type: Mapping[str, Any] | None, by_name: Mapping[str, Any] | None) -> OpRules:
        rules = []
        for what, given in (("op_type_dict", by_type), ("op_name_dict", by_name)):
            require_kind(what, given or {}, Mapping)
            for pattern, parts in (given or {}).items():
                try:
                    re.compile(pattern)
                except (re.error, TypeError) as error:
                    raise InputError(f"The key {pattern!r} of {what} is no regular expression: {error}.") from error
                rules.append(OpRule(what == "op_type_dict", pattern, *_settings(f"{what}[{pattern!r}]", parts)))
        return cls(rules)

    def values(self, part: str, key: str) -> set[Any]:
        return {rule.settings[part, key] for rule in self if (part, key) in rule.settings}


def _settings(where: str, parts: Any) -> tuple[Settings, dict[str, str]]:
    require_kind(where, parts, Mapping)
    settings, lacking = {}, {}
    for part, keys in parts.items():
        require_one_of(f"key of {where}", part, _VALUES)
        require_kind(f"{where}[{part!r}]", keys, Mapping)
        for key, given in keys.items():
            require_one_of(f"key of {where}[{part!r}]", key, _VALUES[part])
            asked = as_list(given)
            values = [_nearest(where, part, key, value) for value in asked]
            if len(values) == 1 and values != asked:
                instead = "narrowcast lacks it" if values[0] is None else f"here it is {values[0]!r}"
                lacking[f"The {part} {key} {asked[0]!r} in {where}"] = instead
            floats = [value for value in values if value in FLOATS]
            if "fp32" in floats or (floats and floats == values):
                settings[part, key] = floats[0]
            elif len(values) == 1 and values[0] is not None:
                settings[part, key] = values[0]
    return settings, lacking


def _nearest(where: str, part: str, key: str, value: Any) -> Any:
    if isinstance(value, str | int) and value in _NEAREST.get((part, key), {}):
        return _NEAREST[part, key][value]
    if key == "bits":
        require_one_of(f"number of bits in {where}", str(value), ("4", "8"))
    elif key != "group_size":
        require_one_of(f"{part} {key} in {where}", value, _VALUES[part][key])
    elif value != -1:
        require_whole(f"group_size in {where}", value, 1)
        return value + value % 2  # two 4-bit weights share a byte
    return value

"""The targets, by name."""

from __future__ import annotations

from collections.abc import Iterable

from narrowcast.errors import InputError, require_one_of
from narrowcast.targets.openvino import OpenVinoCpu
from narrowcast.targets.ort import OrtCpu
from narrowcast.targets.target import Target

TARGETS: dict[str, Target] = {target.name: target for target in (OrtCpu(), OpenVinoCpu())}


def find_target(name: str) -> Target:
    require_one_of("target", name, TARGETS)
    if reason := TARGETS[name].absence():
        raise InputError(f"The target {name} cannot run here: {reason}.")
    return TARGETS[name]


def find_targets(names: str | Iterable[str] | None) -> list[Target]:
    """Those named, or all that can run here."""
    if names is None:
        names = [name for name, target in TARGETS.items() if not target.absence()] or list(TARGETS)
    found = [find_target(name) for name in dict.fromkeys([names] if isinstance(names, str) else names)]
    if not found:
        raise InputError(f"The list of targets is empty. Leave it out, or choose from: {', '.join(TARGETS)}.")
    return found

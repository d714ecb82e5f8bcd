"""What the user has decided about methods, ahead of the search."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from narrowcast.errors import InputError, require_one_of
from narrowcast.quantization.methods.method import Method
from narrowcast.quantization.methods.range_estimators import ESTIMATORS
from narrowcast.quantization.methods.registry import METHODS

LESS_WORK = "prune", "merge", "hard_swish", "unpad", "cache", "shortlist", "window"
"""What `--method` also takes: the ways to leave work out, which concern the whole model and not a site."""
PRUNE, MERGE, HARD_SWISH, UNPAD, CACHE, SHORTLIST, WINDOW = LESS_WORK
_WORDS = {"on": True, "off": False}


@dataclass(frozen=True)
class MethodSettings:
    calibration: str = "auto"
    given: Mapping[Method, bool | float] = field(default_factory=dict)
    """A method that is not here is left to the search."""
    less_work: Mapping[str, bool] = field(default_factory=dict)

    @classmethod
    def parse(cls, calibration: str, methods: Mapping[str, bool | float | str]) -> MethodSettings:

        require_one_of("calibration", calibration, ("auto", *ESTIMATORS))
        for name in methods:
            require_one_of("method", name, [*(name for name, method in METHODS.items() if method.settable), *LESS_WORK])
        asked = {name: value for name, value in methods.items() if value != "auto"}
        less_work = {name: bool(_setting(name, None, asked.pop(name))) for name in LESS_WORK if name in asked}
        given = {METHODS[name]: _setting(name, METHODS[name].span, value) for name, value in asked.items()}
        if calibration != "auto" and any(method.sets_range for method in given):
            raise InputError(f"Both the calibration {calibration} and the method clip set the range. Give one of them.")
        return cls(calibration, given, less_work)

    def allows(self, method: Method) -> bool:
        return self.given.get(method) is not False

    def demands(self, method: Method) -> bool:
        return self.given.get(method, False) is not False

    def value(self, method: Method) -> float | None:
        setting = self.given.get(method)
        return setting if isinstance(setting, float) else None


def _setting(method: str, span: tuple[float, float] | None, given: bool | float | str) -> bool | float:
    setting = _WORDS.get(given, given) if isinstance(given, str) else given
    if isinstance(setting, bool):
        return setting
    with suppress(TypeError, ValueError):
        if span and span[0] <= float(setting) <= span[1]:
            return float(setting)
    numbers = f", or a number from {span[0]:g} to {span[1]:g}" if span else ""
    raise InputError(f"The method {method} cannot be {given!r}. Give on, off or auto{numbers}.")

"""What the user has decided about methods, ahead of the search."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from narrowcast.errors import InputError, require_one_of
from narrowcast.quantization.calibration_rules import RULES
from narrowcast.quantization.plan import AWQ, CENTRE, CLIP, CORRECT_BIAS, EQUALIZE, GPTQ, SMOOTH

_RANGES = {
    SMOOTH: (0.0, 1.0),
    EQUALIZE: (0.0, 1.0),
    AWQ: (0.0, 1.0),
    CLIP: (0.01, 4.0),
    CENTRE: None,
    GPTQ: None,
    CORRECT_BIAS: None,
}
_WORDS = {"on": True, "off": False}


@dataclass(frozen=True)
class MethodRules:
    calibration: str = "auto"
    settings: Mapping[str, bool | float] = field(default_factory=dict)
    """A method that is not named here is left to the search."""

    @classmethod
    def parse(cls, calibration: str, methods: Mapping[str, bool | float | str]) -> MethodRules:
        require_one_of("calibration", calibration, ("auto", *RULES))
        for name in methods:
            require_one_of("method", name, _RANGES)
        settings = {name: _setting(name, given) for name, given in methods.items() if given != "auto"}
        if calibration != "auto" and CLIP in settings:
            raise InputError(f"Both the calibration {calibration} and the method clip set the range. Give one of them.")
        return cls(calibration, settings)

    def allows(self, method: str) -> bool:
        return self.settings.get(method) is not False

    def demands(self, method: str) -> bool:
        return self.settings.get(method, False) is not False

    def value(self, method: str) -> float | None:
        setting = self.settings.get(method)
        return setting if isinstance(setting, float) else None


def _setting(name: str, given: bool | float | str) -> bool | float:
    setting, span = _WORDS.get(given, given) if isinstance(given, str) else given, _RANGES[name]
    if isinstance(setting, bool):
        return setting
    try:
        if span and span[0] <= float(setting) <= span[1]:
            return float(setting)
    except (TypeError, ValueError):
        pass
    numbers = f", or a number from {span[0]:g} to {span[1]:g}" if span else ""
    raise InputError(f"The method {name} cannot be {given!r}. Give on, off or auto{numbers}.")

"""The methods, in the order in which they are chosen and applied."""

from __future__ import annotations

from pkgutil import resolve_name

from narrowcast.errors import InputError, require_one_of
from narrowcast.quantization.methods.method import AppliedMethod, Method

# Each is a file in this folder, and a class in it.
_CLASSES = (
    "row_scales:RowScales",
    "smoothing:SmoothQuant",
    "smoothing:Equalization",
    "gate_equalization:GateEqualization",
    "centring:Centring",
    "awq:Awq",
    "clipping:Clipping",
    "hqq:Hqq",
    "gptq:Gptq",
    "bias_correction:BiasCorrection",
    "tying:Tying",
)
_ALL: list[Method] = [resolve_name(f"{__package__}.{name}")() for name in _CLASSES]
METHODS = {method.name: method for method in _ALL}


def parse_method(text: str) -> AppliedMethod:
    name, _, values = text.partition("=")
    require_one_of("method", name, METHODS)
    try:
        return AppliedMethod(METHODS[name], tuple(map(float, values.split(":"))) if values else ())
    except ValueError:
        raise InputError(f"The method {text!r} cannot be read. Write one such as centre or smooth=0.5.") from None

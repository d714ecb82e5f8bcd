"""The methods, in the order in which they are chosen and applied."""

from __future__ import annotations

from narrowcast.errors import InputError, require_one_of
from narrowcast.quantization.methods.awq import Awq
from narrowcast.quantization.methods.bias_correction import BiasCorrection
from narrowcast.quantization.methods.centring import Centring
from narrowcast.quantization.methods.clipping import CLIPPING
from narrowcast.quantization.methods.gptq import Gptq
from narrowcast.quantization.methods.method import AppliedMethod, Method
from narrowcast.quantization.methods.row_scales import RowScales
from narrowcast.quantization.methods.smoothing import SMOOTH_QUANT, Equalization

_ALL: tuple[Method, ...] = (
    RowScales(),
    SMOOTH_QUANT,
    Equalization(),
    Centring(),
    Awq(),
    CLIPPING,
    Gptq(),
    BiasCorrection(),
)
METHODS = {method.name: method for method in _ALL}


def parse_method(text: str) -> AppliedMethod:
    name, _, values = text.partition("=")
    require_one_of("method", name, METHODS)
    try:
        return AppliedMethod(METHODS[name], tuple(map(float, values.split(":"))) if values else ())
    except ValueError:
        raise InputError(f"The method {text!r} cannot be read. Write one such as centre or smooth=0.5.") from None

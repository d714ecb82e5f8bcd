"""What the lowering can write at each site, and a user's plan checked against that."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from narrowcast.errors import InputError
from narrowcast.formats.format import BF16, DYNAMIC_UINT8, F32, INT7_WEIGHTS, INT8, INT8_WEIGHTS, UINT8, Format
from narrowcast.quantization.layer import COMPUTE, INPUT, OUTPUT, STORAGE, TRANSPOSED_CONV, WEIGHT, Layer, Site
from narrowcast.quantization.plan import (
    AWQ,
    CENTRE,
    CLIP,
    CORRECT_BIAS,
    EQUALIZE,
    GPTQ,
    ROW_SCALE,
    SMOOTH,
    Choice,
    Method,
    Plan,
)
from narrowcast.quantization.recipe import FP8_INPUTS, WIDE_INPUTS, operands

_SIGNED = (INT8, Format.parse("int8/7bit"))
_WEIGHTS = (INT8_WEIGHTS, INT7_WEIGHTS, *_SIGNED)
_FP8_WEIGHTS = tuple(replace(format, granularity="channel") for format in FP8_INPUTS)
_OTHER_INPUTS = (*WIDE_INPUTS, *FP8_INPUTS)
_ROUNDED: tuple[tuple[Format, ...], tuple[str, ...]] = ((UINT8, INT8), (CLIP,))

# By kind and role: the integer formats, and their methods. Only weights can undo a scale or a shift of their input,
# and a convolution's padding would not be shifted.
_WRITABLE: dict[tuple[str, str], tuple[tuple[Format, ...], tuple[str, ...]]] = {
    ("matmul", INPUT): ((UINT8, INT8, DYNAMIC_UINT8, *_OTHER_INPUTS), (SMOOTH, CENTRE, CLIP, ROW_SCALE)),
    ("matmul", WEIGHT): ((*_WEIGHTS, *_FP8_WEIGHTS), (GPTQ, CORRECT_BIAS)),
    ("conv", INPUT): ((UINT8, INT8, *_OTHER_INPUTS), (EQUALIZE, CLIP)),
    ("conv", WEIGHT): ((*_WEIGHTS, *_FP8_WEIGHTS), (GPTQ, CORRECT_BIAS)),
    ("conv", OUTPUT): _ROUNDED,
    ("recurrent", INPUT): ((UINT8, INT8, DYNAMIC_UINT8), ()),
    ("recurrent", WEIGHT): (_WEIGHTS, ()),
    ("embedding", WEIGHT): (_WEIGHTS, ()),
    ("scoring", INPUT): (_SIGNED[:1], (CLIP,)),
    ("scoring", f"{INPUT}1"): (_SIGNED, (CLIP,)),
    ("mixing", INPUT): _ROUNDED,
    ("mixing", f"{INPUT}1"): (_SIGNED, (CLIP,)),
}
# The kinds of layer whose weights can be in groups, and their methods.
_IN_GROUPS = {"matmul": (AWQ, CLIP, GPTQ, CORRECT_BIAS), "embedding": (CLIP,)}


def writable(layer: Layer, role: str) -> tuple[tuple[Format, ...], tuple[str, ...]]:
    """The scaled formats that this site can take, other than groups, and the methods that may go with them."""
    if layer.op == TRANSPOSED_CONV and role != OUTPUT:  # a stride's gaps upset the statistics that its weights read
        return ((UINT8, INT8), (CLIP,)) if role == INPUT else (_WEIGHTS, ())
    return _ROUNDED if layer.kind == "glue" else _WRITABLE.get((layer.kind, role), ((), ()))


def settled(
    plan: Plan, layers: Sequence[Layer], in_file: Collection[Format] = (), ops: Collection[str] = ()
) -> tuple[Plan, list[str]]:
    """`plan` with a choice at every site, which the lowering will write rightly, and notes on what that changed.

    `in_file` are the narrow floats that the target takes layer by layer, and `ops` the nodes that can be given one.
    """
    by_name, floats = {layer.name: layer for layer in layers}, plan.runtime_floats
    unscaled = tuple(dict.fromkeys((F32, floats, *in_file)))
    by_op = {site: choice for site, choice in plan.choices if in_file and site.role in (COMPUTE, STORAGE)}
    for site, choice in plan.choices:
        if site in by_op:
            _check_op(site, choice, ops, unscaled)
        else:
            _check_site(site, choice, by_name, plan, unscaled)
    given = dict(plan.choices)
    choices: dict[Site, Choice] = {}
    changed: dict[str, list[str]] = {}
    for layer in layers:
        own = {site: given.get(site, Choice(floats, reason="it is not in the plan")) for site in layer.sites}
        integers = {site.role for site, choice in own.items() if choice.format.is_scaled}
        change = None if all(site in given for site in own) else "Sites that the plan leaves out stay in float"
        if layer.weights and integers and WEIGHT not in integers:
            own = {site: Choice(floats, reason="the layer's weight is in float") for site in own}
            change = "A float weight puts its whole layer in float"
        elif floats != F32 and any(choice.format == F32 for choice in own.values()):
            change = f"The plan's options have the runtime compute in {floats}, even at these layers' f32 sites"
        if change:
            changed.setdefault(change, []).append(layer.name)
        choices |= {
            site: c if c.format.is_scaled else Choice(c.format if c.format in in_file else floats, reason=c.reason)
            for site, c in own.items()
        }
    notes = [f"{change}: {some(names)}." for change, names in changed.items()]
    return aligned(replace(plan, choices=tuple((choices | by_op).items()))), notes


def aligned(plan: Plan) -> Plan:
    """Where a plan gives ops their float types, a layer's sites and its op agree: f32 at any of them holds for all."""
    integers, typed = plan.integer_layers, {site.layer for site, _ in plan.choices if site.role == COMPUTE}
    if not typed:
        return plan
    kept = [(site, c) for site, c in plan.choices if site.layer not in integers or site.role not in (COMPUTE, STORAGE)]
    wide = {site.layer: c for site, c in kept if c.format == F32 and site.role != STORAGE and site.layer in typed}

    def choice(site: Site, given: Choice) -> Choice:
        if given.format.is_scaled or site.role == STORAGE:
            return given
        if site.layer in integers or site.layer not in typed:
            return replace(given, format=F32)
        return wide.get(site.layer, given)

    return replace(plan, choices=tuple((site, choice(site, given)) for site, given in kept))


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _check_op(site: Site, choice: Choice, ops: Collection[str], formats: Sequence[Format]) -> None:
    if site.layer not in ops:
        raise InputError(f"The model has no op {site.layer!r}. Give the model that the plan was made for.")
    if choice.format not in formats:
        names = ", ".join(map(str, formats))
        raise InputError(f"The {site.role} of {site.layer!r} cannot be {choice.format}. Choose from: {names}.")


def _check_site(site: Site, choice: Choice, layers: dict[str, Layer], plan: Plan, unscaled: Sequence[Format]) -> None:
    if not (layer := layers.get(site.layer)):
        raise InputError(
            f"The model has no layer {site.layer!r} that can be lowered. Give the model that the plan was made for, "
            f"or name one that `narrowcast inspect` lists: {some(list(layers)) or 'it has none'}."
        )
    if site not in layer.sites:
        roles = ", ".join(role for _, role in layer.sites)
        raise InputError(f"The layer {site.layer!r} has no role {site.role!r}. Choose from: {roles}.")
    where, (formats, methods) = f"The {site.role} of {site.layer!r}", writable(layer, site.role)
    takes_groups = site.role == WEIGHT and layer.kind in _IN_GROUPS
    if takes_groups and operands(choice.format) == (F32, choice.format):
        methods = _IN_GROUPS[layer.kind]
    elif choice.format not in (allowed := (*unscaled, *formats)):
        hint = " bf16 is an option of the runtime, for the whole model." if choice.format == BF16 else ""
        names = ", ".join([*map(str, allowed), *["or groups such as int4/g32"] * takes_groups])
        raise InputError(f"{where} cannot be {choice.format}.{hint} Choose from: {names}.")
    if not choice.format.is_scaled:
        return  # its methods are left over from an edit, and are dropped
    if plan.form in ("original", "float"):
        raise InputError(f"{where} is {choice.format}, but the form is {plan.form}. Make it f32, or the form qdq.")
    if site.role == WEIGHT and (read_as := plan.at(site.layer, INPUT).format).is_scaled:
        if choice.format.in_groups:
            raise InputError(f"{where} is in groups, which takes an input in float, not {read_as}. Make that f32.")
        if read_as.is_integer != choice.format.is_integer:
            raise InputError(f"{where} is {choice.format} and its input {read_as}. Make both integers, or both fp8.")
    usable = [name for name in methods if name not in (CLIP, ROW_SCALE) or not choice.format.dynamic]
    if choice.method(ROW_SCALE) and (choice.method(CLIP) or not plan.at(site.layer, WEIGHT).format.is_byte_integer):
        raise InputError(f"{where} has a scale for each row, which takes int8 weights and no clip. Remove one.")
    for method in choice.methods:
        if method.name not in usable:
            fix = f"Choose from: {', '.join(usable)}." if usable else "It takes none."
            raise InputError(f"{where}, in {choice.format}, cannot take the method {method.name!r}. {fix}")
        if choice.method(method.name) is not method:
            raise InputError(f"{where} has the method {method.name} twice. Keep one.")
        if wanted := _wanted_instead(method, choice.format):
            raise InputError(f"{where} cannot take {method}. Write {wanted}.")


def _wanted_instead(method: Method, format: Format) -> str | None:
    values = method.values
    if method.name in (SMOOTH, EQUALIZE, AWQ):
        return None if len(values) == 1 and 0 <= values[0] <= 1 else f"an exponent from 0 to 1, as in {method.name}=0.5"
    if method.name == CLIP and format.in_groups:
        usable = len(values) <= 1 and all(0.01 <= share <= 4 for share in values)
        return None if usable else "clip alone, for a search in each group, or the share kept, as in clip=0.9"
    if method.name == CLIP:
        usable = len(values) == 2 and all(0 < share < math.inf for share in values)
        return None if usable else "the shares kept of the low end and the high end, as in clip=0.8:1"
    return f"{method.name} alone" if values else None

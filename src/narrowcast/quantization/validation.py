"""A user's plan, checked against what its layers, its methods and its target can take."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from narrowcast.errors import InputError, require_one_of
from narrowcast.formats.format import (
    BF16,
    F32,
    Format,
)
from narrowcast.quantization.capabilities import ALL_FEATURES, Capabilities
from narrowcast.quantization.layer import COMPUTE, INPUT, STORAGE, WEIGHT, Layer, Site
from narrowcast.quantization.methods.registry import METHODS
from narrowcast.quantization.network import Network
from narrowcast.quantization.plan import Choice, Plan
from narrowcast.quantization.recipe import operands
from narrowcast.quantization.statistics import Statistics


def complete_plan(
    plan: Plan, layers: Sequence[Layer], in_file: Collection[Format] = (), ops: Collection[str] = ()
) -> tuple[Plan, list[str]]:
    """`plan` with a choice at every site, which the writer will write rightly, and notes on what that changed.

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
        # A plan that knows the layer only as an op has given it a float type as one.
        as_op = None if given.keys() & layer.sites else by_op.get(Site(layer.name, COMPUTE))
        own = {site: given.get(site, as_op or Choice(floats, reason="it is not in the plan")) for site in layer.sites}
        integers = {site.role for site, choice in own.items() if choice.format.is_scaled}
        change = None if as_op or all(site in given for site in own) else "Sites that the plan leaves out stay in float"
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
    return align_floats(replace(plan, choices=tuple((choices | by_op).items()))), notes


def align_floats(plan: Plan) -> Plan:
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
            f"The model has no layer {site.layer!r} that can be quantized. Give the model that the plan was made for, "
            f"or name one that `narrowcast inspect` lists: {some(list(layers)) or 'it has none'}."
        )
    if site not in layer.sites:
        roles = ", ".join(role for _, role in layer.sites)
        raise InputError(f"The layer {site.layer!r} has no role {site.role!r}. Choose from: {roles}.")
    where, allowed = f"The {site.role} of {site.layer!r}", (*unscaled, *layer.type.formats(site.role))
    takes_groups = site.role == WEIGHT and layer.type.takes_groups
    if choice.format not in allowed and not (takes_groups and operands(choice.format) == (F32, choice.format)):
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
    usable = [method for method in METHODS.values() if method.fits(layer, site.role, choice.format)]
    for applied in choice.methods:
        if (method := applied.method) not in usable:
            fix = f"Choose from: {', '.join(map(str, usable))}." if usable else "It takes none."
            raise InputError(f"{where}, in {choice.format}, cannot take the method {method.name!r}. {fix}")
        if sum(other.method == method for other in choice.methods) > 1:
            raise InputError(f"{where} has the method {method} twice. Keep one.")
        if objection := method.objection(applied.values, choice, plan.at(site.layer, WEIGHT).format):
            raise InputError(f"{where} cannot take {applied}. {objection}.")


def check_layers(plan: Plan, layers: Sequence[Layer], target: Capabilities) -> None:
    """A target's own recipes pass. A user's edits and rules may not."""
    integers = plan.integer_layers
    for layer in layers:
        if plan.at(layer.name, INPUT).scales_rows and not target.takes_row_scales:
            raise InputError(
                f"{target.name} takes no scale for each row, which {layer.name!r} has. Remove that method."
            )
        if plan.at(layer.name, WEIGHT).format.paired and not target.takes_pairs:
            raise InputError(
                f"It is not known which weights {target.name} adds in pairs, so those of {layer.name!r} could "
                "saturate. Write 7bit in the place of pairs."
            )
        if layer.name in integers and (reason := target.layer_refusal(layer, plan)):
            raise InputError(
                f"The layer {layer.name!r} cannot be quantized so: {reason}. Change that, or keep it in f32."
            )


def check_for_target(plan: Plan, target: Capabilities) -> None:
    recipes = target.recipes(ALL_FEATURES)
    require_one_of(f"form for {target.name}", plan.form, ["original", *dict.fromkeys(r.form for r in recipes)])
    rewrites = dict.fromkeys(name for recipe in recipes for name in recipe.rewrites)
    for name in plan.rewrites:
        require_one_of(f"rewrite for {target.name}", name, rewrites)
    if reason := next(filter(None, map(target.scaled_refusal, plan.formats)), None):
        raise InputError(f"{reason}. Change those sites to a format that it takes, or to f32.")
    if plan.form == "original" and plan.rewrites:
        raise InputError("The form original leaves the model as it is. Remove the rewrites, or make the form float.")


def check_statistics(plan: Plan, statistics: Statistics, network: Network) -> None:
    for layer in network.layers():
        for role, tensor in layer.activations.items():
            weighted = role == INPUT and layer.type.linear
            choice = plan.at(layer.name, WEIGHT if weighted else role)
            needed = not choice.format.in_groups or any(method.needs_statistics for method, _ in choice.methods)
            if not choice.format.is_scaled or not (needed or tensor in statistics):
                continue
            where = f"The {role} of {layer.name!r}"
            if tensor not in statistics:
                raise InputError(
                    f"{where} needs the statistics of {tensor!r}, which the plan lacks. "
                    "Set that layer to f32, or start from the plan of an int8 result for this model."
                )
            stored = len(statistics[tensor].low)
            if weighted and (channels := len(network.weights_by_input(layer.name))) != stored:
                raise InputError(
                    f"{where} has {channels} channels, and its statistics have {stored}. "
                    "Give the model that the plan was made for."
                )

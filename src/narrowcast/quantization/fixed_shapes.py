"""A target's rule for shapes, applied to the model and held against the user's data."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import Samples
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, TrialError
from narrowcast.quantization.capabilities import Capabilities
from narrowcast.quantization.network import Network, Shapes
from narrowcast.quantization.plan import Plan

# A saved plan holds them among its rewrites, as in fix_shape:input_ids=1x128.
_REWRITE = re.compile(r"fix_shape:(.+)=([1-9]\d{0,8}(?:x[1-9]\d{0,8})*)")
_RULES = {"batch of 1": "takes a batch of exactly 1", "static": "takes one fixed shape for each input"}


def fit_shapes(
    network: Network,
    targets: Sequence[Capabilities],
    samples: Samples | None,
    timed: Feeds | None = None,
    saved: Shapes | None = None,
) -> None:
    """Fix what the target needs fixed. The result's file, and the float model beside it, then have those shapes."""
    if not (target := next((target for target in targets if target.shapes != "free"), None)):
        return

    rule = f"{target.name} {_RULES[target.shapes]}"
    if targets[1:]:
        raise InputError(f"{rule}, which would bind the other targets too. Give it alone.")
    typical = {name: array.shape for name, array in samples.typical().items()} if samples else {}
    specs = network.inputs
    if target.shapes == "batch of 1":
        shapes, fix = _batch_of_one(specs, rule), "Give one row in each sample"
    else:
        source = "Give samples with --data" if saved is None else "Give the plan a rewrite such as fix_shape:NAME=1x128"
        shapes, fix = _static(specs, saved or typical, rule, source), "Pad or cut the samples to one shape"
    for number, feeds in _steps(samples):
        if misfit := _misfit(feeds, shapes):
            raise InputError(f"{rule}, and sample {number} has {misfit}. {fix}.")
    if timed and (misfit := _misfit(timed, shapes)):
        fix = "" if target.shapes == "batch of 1" else ", and give samples of the shape that is to be served"
        raise InputError(f"{rule}, and the serving shape has {misfit}. Leave out --batch and --input-dim{fix}.")
    try:
        network.fix_shapes(shapes)
    except TrialError as error:
        raise InputError(f"{rule}, and the model cannot be given it: {error} Export it with that shape.") from error


def with_shapes(plan: Plan, network: Network, target: Capabilities) -> Plan:
    """Static shapes come from the data, so a plan that is replayed without any must hold them."""
    fixed = [spec for spec in network.inputs if spec.shape and target.shapes == "static"]
    rewrites = (f"fix_shape:{spec.name}={'x'.join(map(str, spec.shape or ()))}" for spec in fixed)
    return replace(plan, rewrites=(*plan.rewrites, *rewrites))


def without_shapes(plan: Plan, target: Capabilities) -> tuple[Plan, Shapes]:
    found = {text: match for text in plan.rewrites if target.shapes == "static" and (match := _REWRITE.fullmatch(text))}
    shapes = {match[1]: tuple(map(int, match[2].split("x"))) for match in found.values()}
    return replace(plan, rewrites=tuple(text for text in plan.rewrites if text not in found)), shapes


def _batch_of_one(specs: Sequence[TensorSpec], rule: str) -> Shapes:
    """An input whose first axis is fixed at more, such as a state's layers, may stand beside one that has a batch."""
    ranked = [spec for spec in specs if spec.shape]
    batched = [spec for spec in ranked if spec.fixed(0) in (None, 1)]
    if unknown := [spec for spec in specs if spec.shape is None] or ([] if batched else ranked):
        raise InputError(f"{rule}, and the model takes {unknown[0]}. Export it with a batch of 1, or a free one.")
    return {spec.name: (1, *[None] * (len(spec.shape or ()) - 1)) for spec in batched}


def _static(specs: Sequence[TensorSpec], given: Shapes, rule: str, fix: str) -> Shapes:
    shapes = {}
    for spec in specs:
        sizes = [size for size in given.get(spec.name, spec.shape) or () if isinstance(size, int)]
        if not spec.takes(sizes) or (spec.shape is None and spec.name not in given):
            raise InputError(f"{rule}, and nothing gives one that fits {spec}. {fix}.")
        shapes[spec.name] = sizes
    return shapes


def _steps(samples: Samples | None) -> Iterator[tuple[int, Feeds]]:
    if samples is not None:
        yield from ((index + 1, feeds) for index in range(len(samples)) for feeds in samples[index].steps())


def _misfit(feeds: Feeds, shapes: Shapes) -> str | None:
    for name, sizes in shapes.items():
        shape = list(feeds[name].shape)
        wanted = [n if size is None else size for size, n in zip(sizes, shape, strict=False)]
        if shape != wanted or len(sizes) != len(shape):
            return f"{name!r} in the shape {shape}, not {wanted}"
    return None

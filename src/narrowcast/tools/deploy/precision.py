"""The whole graph as a target is to run it, before it is cut: rewritten, and in the strategy's precision."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from narrowcast.api.convert import Evidence, lowering_passes
from narrowcast.api.load import options_on_cpu
from narrowcast.backends.onnx.analysis.precision import formats_in
from narrowcast.backends.onnx.io.files import read_model
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.cleanup import clean_up
from narrowcast.backends.onnx.passes.conversion import preparation_for
from narrowcast.backends.onnx.passes.preparation import PREPARATION
from narrowcast.backends.onnx.pipeline import Pass
from narrowcast.errors import InputError, TrialError
from narrowcast.formats.format import BF16, F16, F32, INT8, Format
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.request import Request
from narrowcast.quantization.rules import MethodRules
from narrowcast.report.summary import relied_on
from narrowcast.runtimes.registry import find_target
from narrowcast.runtimes.target import VNNI, Options, Target
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.tools.deploy.patterns import PATTERNS, switched_passes, switched_rewrites

# They serve calibration and integer kernels.
_FOR_QUANTIZING = ("widen_halves", "shield_pools", "name_outer_inputs", "name_rows_apart")


@dataclass(frozen=True)
class Typed:
    target: Target
    file: Path
    options: Options
    formats: frozenset[Format]
    """Those narrower than f32, in the file or by an option."""
    cpu_features: Sequence[str] = ()
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, network: OnnxNetwork, target: Target, saved: Mapping[str, Any] | None) -> Typed:
        """As it was given. `saved` is the report of the result that it came from."""
        held = formats_in(read_model(network.runnable))
        options = saved["runtime_options"] if saved else target.file_options(F32, INT8 in held)
        formats = frozenset(held | {format for format in (BF16, F16) if format.element in options.values()})
        return cls(target, network.runnable, options, formats, saved["cpu_features"] if saved else ())

    def launch(self) -> Launch:
        has = self.target.features if self.cpu_features else frozenset()
        options = options_on_cpu(self.target, Path("The model"), self.cpu_features, self.options, has)
        return Launch(self.target, self.file, options, None)

    def whole(self) -> Launch:
        """A GPU may be too small for the uncut model, so the CPU stands in for it."""
        if self.target.on_cpu:
            return self.launch()
        return replace(self.launch(), target=find_target(self.target.name, self.target.libraries, cross=True))


def parse_precision(precision: str | None, target: Target, has_data: bool) -> Request | None:
    if precision is None:
        return None
    try:
        request = Request.parse(precision, None, None, None, False)
        request.check_for(target)
        if not has_data:
            request.check_without_data(MethodRules.parse("auto", {}))
    except InputError as error:
        raise InputError(f"The strategy's precision cannot be used. {error}") from error
    return request


def as_it_is(network: OnnxNetwork) -> Path:
    """For a model that is lowered already, whose ops are laid out for its runtime's kernels."""
    network.preparation = [Pass.of(clean_up)]
    return network.write([])


def canonical(network: OnnxNetwork, plain: Typed, patterns: Mapping[str, bool], scratch: Path) -> Typed:
    """At full precision, with the rewrites and the options of the target's own recipe for it."""
    recipe = next((recipe for recipe in plain.target.recipes(frozenset()) if recipe.family == "f32"), None)
    plan = Plan("float", switched_rewrites(recipe.rewrites if recipe else (), patterns))
    network.preparation = switched_passes((step for step in PREPARATION if step.name not in _FOR_QUANTIZING), patterns)
    own = [step for step in plain.target.passes(network.calibrated(plan, {})) if step.name in PATTERNS]
    try:
        return replace(
            plain, file=network.write(own), options={**plain.options, **dict(recipe.options if recipe else ())}
        )
    except TrialError as error:
        (scratch := scratch / "unrewritten").mkdir()
        file = as_it_is(OnnxNetwork(network.runnable, scratch))
        return replace(plain, file=file, warnings=[f"No pattern was applied, since {error}"])


def converted(
    network: OnnxNetwork,
    plain: Typed,
    request: Request,
    evidence: Evidence,
    patterns: Mapping[str, bool],
) -> Typed:
    """As `convert` would write it for this target."""
    network.preparation = switched_passes(preparation_for(request.formats), patterns)
    target, claims, rules = plain.target, network.claims(request.pins), MethodRules.parse("auto", {})
    plan, statistics, warnings = evidence.plan(request, claims, rules, target, io=False)
    plan = replace(plan, rewrites=switched_rewrites(plan.rewrites, patterns))
    file = network.write(lowering_passes(network.calibrated(plan, statistics), target))
    options = target.file_options(request.sole_float if plan.narrow_floats else F32, bool(plan.integer_layers))
    # A narrow float in the file needs nothing of the CPU, but an option that asks for one does.
    features = [f for f in relied_on(plan, network.layers()) if f == VNNI or f in target.features & {*options.values()}]
    notes = [f"{format} on {target.name}: {note}" for format in plan.formats if (note := _note(target, format))]
    if not plan.formats and request.formats != {F32}:
        notes.append("No op of the model could take that precision, so it has no effect.")
    formats = plain.formats.union(plan.formats)
    return Typed(target, file, options, formats, features if target.on_cpu else (), [*warnings, *notes])


def _note(target: Target, format: Format) -> str:
    """What the runtime really does with a format that it may have no kernels for."""
    if not format.is_scaled:
        return target.float_note(format)
    return "" if format.is_integer and format.bits <= 8 else target.scaled_note(format)

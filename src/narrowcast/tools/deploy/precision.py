"""The whole graph as a target is to run it, before it is cut: rewritten, and in the strategy's precision."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from narrowcast.backends.onnx.analysis.precision import formats_in
from narrowcast.backends.onnx.io.files import read_model
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.cleanup import clean_up
from narrowcast.backends.onnx.passes.conversion import preparation_for
from narrowcast.backends.onnx.passes.preparation import PREPARATION
from narrowcast.backends.onnx.writers.conversion import conversion_passes
from narrowcast.errors import InputError, TrialError
from narrowcast.formats.format import BF16, F16, F32, INT8, Format
from narrowcast.quantization.calibration import Calibration
from narrowcast.quantization.capabilities import Options
from narrowcast.quantization.conversion import Conversion
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.plan import INT8_PAIRS, VNNI, Plan, cpu_features
from narrowcast.quantization.quantizer import Quantizer
from narrowcast.runtimes.registry import find_target
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.store.report import Report
from narrowcast.tools.deploy.patterns import PATTERNS, switch_passes, switch_rewrites

# They serve calibration and integer kernels.
_FOR_QUANTIZING = (
    "dequantize_weights",
    "expand_fused_ops",
    "widen_halves",
    "shield_pools",
    "name_outer_inputs",
    "name_rows_apart",
)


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
    def of(cls, network: OnnxNetwork, target: Target, saved: Report | None) -> Typed:
        """As it was given. `saved` is the report of the result that it came from."""
        held = formats_in(read_model(network.runnable))
        options = saved.runtime_options if saved else target.capabilities.file_options(F32, INT8 in held)
        formats = frozenset(held | {format for format in (BF16, F16) if format.element in options.values()})
        return cls(target, network.runnable, options, formats, saved.cpu_features if saved else ())

    def launch(self) -> Launch:
        options = self.target.options_here("The model", self.cpu_features, self.options)
        return Launch(self.target, self.file, options, None)

    def whole(self) -> Launch:
        """A GPU may be too small for the uncut model, so the CPU stands in for it."""
        if self.target.capabilities.on_cpu:
            return self.launch()
        return replace(self.launch(), target=find_target(self.target.name, self.target.runtime.libraries, cross=True))


def parse_precision(precision: str | None, target: Target, has_data: bool) -> Conversion | None:
    if precision is None:
        return None
    try:
        rules = Conversion.parse(precision)
        rules.check_for(target.capabilities)
        if not has_data:
            rules.check_without_data()
    except InputError as error:
        raise InputError(f"The strategy's precision cannot be used. {error}") from error
    return rules


def write_unchanged(network: OnnxNetwork) -> Path:
    """For a model that is quantized already, whose ops are laid out for its runtime's kernels."""
    network.preparation = [Pass("clean_up", clean_up)]
    return network.write([])


def rewrite_in_float(network: OnnxNetwork, plain: Typed, patterns: Mapping[str, bool], scratch: Path) -> Typed:
    """At full precision, with the rewrites and the options of the target's own recipe for it."""
    recipe = next((recipe for recipe in plain.target.capabilities.recipes(frozenset()) if recipe.family == "f32"), None)
    plan = Plan("float", switch_rewrites(recipe.rewrites if recipe else (), patterns))
    network.preparation = switch_passes((step for step in PREPARATION if step.name not in _FOR_QUANTIZING), patterns)
    options = {**plain.options, **dict(recipe.options if recipe else ())}
    try:
        patterns_only = [step for step in plain.target.capabilities.passes() if step.name in PATTERNS]
        return replace(plain, file=Quantizer(network).build(plan, patterns_only), options=options)
    except TrialError as error:
        (scratch := scratch / "unrewritten").mkdir()
        file = write_unchanged(OnnxNetwork(network.runnable, scratch))
        return replace(plain, file=file, warnings=[f"No pattern was applied, since {error}"])


def convert_precision(
    network: OnnxNetwork,
    plain: Typed,
    rules: Conversion,
    calibration: Callable[[], Calibration] | None,
    patterns: Mapping[str, bool],
) -> Typed:
    """As `convert` would write it for this target."""
    network.preparation = switch_passes(preparation_for(rules.formats), patterns)
    target, quantizer = plain.target, Quantizer(network, rules, for_size=True)
    if calibration and rules.formats != {F32}:
        quantizer.calibrate(calibration(), ranges=rules.quantizes)
    plan = quantizer.plan(rules.recipe(target.capabilities), target.capabilities)
    plan = replace(plan, rewrites=switch_rewrites(plan.rewrites, patterns))
    file = quantizer.build(plan, conversion_passes(plan, target.capabilities))
    options = target.capabilities.file_options(
        rules.sole_float if plan.narrow_floats else F32, bool(plan.integer_layers)
    )
    # A narrow float in the file needs nothing of the CPU, but an option that asks for one does.
    features = [
        f
        for f in cpu_features(plan, network.layers())
        if f in (VNNI, INT8_PAIRS) or f in target.runtime.features & {*options.values()}
    ]
    notes = [f"{format} on {target.name}: {note}" for format in plan.formats if (note := _note(target, format))]
    if not plan.formats and rules.formats != {F32}:
        notes.append("No op of the model could take that precision, so it has no effect.")
    formats = plain.formats.union(plan.formats)
    return Typed(
        target, file, options, formats, features if target.capabilities.on_cpu else (), [*quantizer.warnings, *notes]
    )


def _note(target: Target, format: Format) -> str:
    """What the runtime really does with a format that it may have no kernels for."""
    if not format.is_scaled:
        return target.runtime.float_note(format)
    return "" if format.is_integer and format.bits <= 8 else target.runtime.scaled_note(format)

"""Do two models agree, and where do they part?"""

from __future__ import annotations

import itertools
import math
import numbers
import os
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.io.files import read_model
from narrowcast.data.feeds import Feeds
from narrowcast.data.options import DataOptions, check_keywords
from narrowcast.data.readers.arrays import as_array
from narrowcast.data.samples import Data, Generated
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, TrialError, brief
from narrowcast.formats.format import BF16, F16
from narrowcast.models.model import ModelSource, sample_reader
from narrowcast.report.terminal import as_text
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import OpLibraries
from narrowcast.store.folder import staged
from narrowcast.store.report import finite
from narrowcast.tools.verify.agreement import Agreement, Tolerance, precision
from narrowcast.tools.verify.compared import ComparedModel, open_compared, share_noise
from narrowcast.tools.verify.divergence import Divergence, Match, ProbedModel
from narrowcast.tools.verify.matching import Flow
from narrowcast.tools.verify.view import show_verification

_FORMAT = 1
GENERATED_SAMPLES = 8
_LONGEST_LAYOUT = 160
_BISECT_FOLDER = "narrowcast-bisect"


class Verification:
    """What `verify` found. It is true if the models agree."""

    def __init__(self, report: dict[str, Any]) -> None:
        self.report = report
        self.passed: bool = report["passed"]

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return as_text(show_verification, self.report)


def verify(
    model: ModelSource,
    other: ModelSource,
    data: Data | None = None,
    *,
    target: str | None = None,
    other_target: str | None = None,
    tolerance: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    seed: int = 0,
    fills: Mapping[str, float] | None = None,
    input_dims: Mapping[str, Sequence[int]] | None = None,
    per_op: bool = False,
    bisect: bool | str | os.PathLike[str] = False,
    threads: int | None = None,
    op_libraries: OpLibraries = (),
    **data_options: Unpack[DataOptions],
) -> Verification:
    """Run both models on the same samples, and compare every output of `other` with that of `model`.

    Either may be a file, a hub name, a ModelProto or a saved result. Without `data`, samples are generated. `bisect`
    may be a new folder for the op at which the two part.
    """
    for name, number in (("tolerance", tolerance), ("atol", atol), ("rtol", rtol)):
        if number is not None and not (isinstance(number, numbers.Real) and 0 <= number < math.inf):
            raise InputError(f"The {name} is {number!r}. Give a number that is 0 or more.")
    if not isinstance(seed, int) or seed < 0:
        raise InputError(f"The seed is {seed!r}. Give a whole number that is 0 or more.")
    if data is not None and (seed or fills or input_dims):
        raise InputError("--seed, --fill0, --fill1 and --input-dim shape generated inputs. Leave out them or --data.")
    check_keywords("verify", data_options)
    destination = _choose_bisect_folder(bisect) if bisect else None
    with TemporaryDirectory(prefix="narrowcast-") as folder:
        context = Context(Path(folder), op_libraries, threads)
        with ExitStack() as workers:
            first = open_compared(model, target, None, context.inside("reference"), workers)
            second = open_compared(other, other_target, target, context.inside("other"), workers)
            limits = Tolerance(first.formats | second.formats, tolerance, atol, rtol)
            given = Generated(GENERATED_SAMPLES, seed, input_dims or {}, fills or {}) if data is None else data
            check = check_models(first, second, limits, given, data_options, context)
        report = check.report()
        if per_op or destination:
            try:
                report |= _look_inside(check, report, per_op, destination, context)
            except TrialError as error:
                report["notes"].append(f"The ops could not be compared one by one: {brief(error)}")
    return Verification(report)


def check_models(
    first: ComparedModel,
    second: ComparedModel,
    limits: Tolerance,
    data: Data | Generated,
    options: DataOptions,
    context: Context,
    also: Iterable[Feeds] = (),
) -> _Check:
    inputs = _fit_both(first.inputs, second.inputs) if isinstance(data, Generated) else first.inputs
    earlier = first.preparation or second.preparation
    with ExitStack() as stack:
        first, second = share_noise([first, second], context, stack)
        check, reference = _Check(first, second, limits), replace(first, inputs=inputs).graph
        reader = sample_reader(data, reference, first.origin, options, context, earlier=earlier)
        samples = stack.enter_context(closing(iter(reader)))  # a failure ends the check early, and workers may be open
        check.run(itertools.chain((feeds for sample in samples for feeds in sample.steps()), also), reader.synthetic)
    if first.draws_noise and second.draws_noise:
        check.notes.append("Both models draw noise. They were compared under the same noise.")
    check.notes += [] if reader.synthetic else reader.notes
    return check


def _fit_both(inputs: Sequence[TensorSpec], others: Sequence[TensorSpec]) -> list[TensorSpec]:
    """`inputs`, with each free dimension that the other model fixes at that size."""
    by_name = {spec.name: spec for spec in others}
    pairs = [(spec, by_name.get(spec.name, spec)) for spec in inputs]
    named = {
        label: size
        for spec, other in pairs
        for axis, label in enumerate(spec.shape or ())
        if isinstance(label, str) and label != "?" and (size := other.fixed(axis))
    }

    def shape(spec: TensorSpec, other: TensorSpec) -> tuple[int | str, ...] | None:
        if spec.shape is None:
            return other.shape
        return tuple(
            other.fixed(axis) or named.get(size, size) if isinstance(size, str) else size
            for axis, size in enumerate(spec.shape)
        )

    return [replace(spec, shape=shape(spec, other)) for spec, other in pairs]


def _compare(agreement: Agreement, wanted: object, got: object) -> float:
    """As one array, a sequence would lose where its tensors end, and a dict its keys."""
    error = agreement.add(as_array(wanted), as_array(got))
    layouts = _layout(got), _layout(wanted)
    if all(layouts) and layouts[0] != layouts[1]:
        return agreement.misfit(*(textwrap.shorten(layout, _LONGEST_LAYOUT) for layout in layouts))
    return error


def _layout(output: object) -> str:
    if not isinstance(output, list | tuple):
        return ""
    parts = [sorted(part) if isinstance(part, Mapping) else list(np.shape(part)) for part in output]
    return f"a sequence with the {'keys' if output and isinstance(output[0], Mapping) else 'shapes'} {parts}"


def _choose_bisect_folder(given: bool | str | os.PathLike[str]) -> Path:
    if isinstance(given, bool):
        names = (f"{_BISECT_FOLDER}-{number}" if number > 1 else _BISECT_FOLDER for number in itertools.count(1))
        return Path(next(name for name in names if not os.path.lexists(name)))
    if os.path.lexists(folder := Path(given)) and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} exists, and nothing is overwritten. Give a new folder for the op that is found.")
    return folder


@dataclass
class _Check:
    reference: ComparedModel
    other: ComparedModel
    tolerance: Tolerance
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    samples: int = 0
    generated: bool = False
    worst: tuple[float, int, Feeds, Feeds] | None = None
    """A sample's error, its number, and its feeds for each model."""

    def __post_init__(self) -> None:
        first, second = self.reference, self.other
        given, taken = ([spec.name for spec in model.inputs] for model in (first, second))
        if missing := [spec for spec in second.inputs if spec.name not in given]:
            raise InputError(
                f"{second.name} takes {', '.join(map(str, missing))}, but the inputs of {first.name} are "
                f"{', '.join(map(str, first.inputs))}. Inputs are matched by name: rename them."
            )
        self.agreements = {name: Agreement(self.tolerance) for name in first.outputs if name in second.outputs}
        self.notes += [*first.refusals, *second.refusals]
        self.notes += [f"The other model has no input {name!r}." for name in given if name not in taken]
        half_floats = {F16, BF16} & second.formats - first.formats
        if half_floats and "bf16" not in second.launch.options.values():
            self.notes.append(
                f"{second.launch.target.name} may compute {' and '.join(sorted(map(str, half_floats)))} ops in f32. "
                "Overflow and rounding inside them would then show only on other hardware."
            )
        for label, model in (("reference", first), ("other model", second)):
            self.problems += [
                f"Only the {label} has the output {name!r}." for name in model.outputs if name not in self.agreements
            ]
        if not self.problems and first.outputs != second.outputs:
            self.notes.append("The outputs are in another order. They were matched by name.")

    def run(self, samples: Iterable[Feeds], generated: bool) -> None:
        self.generated = generated
        for number, feeds in enumerate(samples, 1):
            where = f"Sample {number}, for {self.other.name}"
            converted = {spec.name: spec.conform(feeds[spec.name], where) for spec in self.other.inputs}
            try:
                wanted = dict(zip(self.reference.outputs, self.reference.runner(feeds), strict=True))
            except TrialError as error:
                fix = "Give --data, or shape the inputs with --input-dim." if generated else "Check that sample."
                raise InputError(f"{self.reference.name} fails on sample {number}: {brief(error)} {fix}") from error
            try:
                got = dict(zip(self.other.outputs, self.other.runner(converted), strict=True))
            except TrialError as error:
                self.problems.append(f"The other model fails on sample {number}: {brief(error)}")
                return
            errors = [_compare(found, wanted[name], got[name]) for name, found in self.agreements.items()]
            self.samples = number
            if self.worst is None or max(errors, default=0) > self.worst[0]:
                copies = [{name: np.array(array) for name, array in fed.items()} for fed in (feeds, converted)]
                self.worst = max(errors, default=0), number, copies[0], copies[1]  # a user's iterable may reuse arrays

    def report(self) -> dict[str, Any]:
        outputs = [{"name": name, **found.summary()} for name, found in self.agreements.items() if self.samples]
        limits = self.tolerance
        self.notes += [
            f"The output {output['name']!r} is empty, zero or infinite on every sample, so its agreement shows little."
            for output in outputs
            if not output["problems"] and self.agreements[output["name"]].is_blank
        ]
        return {
            "format": _FORMAT,
            "passed": not self.problems and not any(output["problems"] for output in outputs),
            "reference": self.reference.json(),
            "other": self.other.json(),
            "samples": self.samples,
            "generated": self.generated,
            "tolerance": {
                "narrowest_format": str(limits.narrowest),
                "significant_bits": precision(limits.narrowest),
                "is_default": limits.given is None and not limits.elementwise,
                "normalized_error": limits.limit,
                "atol": limits.atol,
                "rtol": limits.rtol,
            },
            "outputs": outputs,
            "problems": self.problems,
            "notes": self.notes,
            "per_op": None,
            "bisect": None,
        }


def _look_inside(
    check: _Check, report: Mapping[str, Any], per_op: bool, destination: Path | None, context: Context
) -> dict[str, Any]:
    if check.worst is None:
        raise TrialError("no sample ran on both models.")
    if any(model.artifact and model.artifact.holds for model in (check.reference, check.other)):
        raise TrialError("a compiled folder holds no single graph.")
    _, sample, *feeds = check.worst
    first, second = (
        ProbedModel(Flow(read_model(model.launch.file)), model.launch, feed, context)
        for model, feed in zip((check.reference, check.other), feeds, strict=True)
    )
    limit = max(check.tolerance.default, check.tolerance.given or 0)  # below the default, honest rounding gets blamed
    divergence = Divergence(first, second, list(check.agreements), limit)

    def describe(match: Match) -> dict[str, Any]:
        node, stretches = divergence.main_op(match), divergence.stretches(match)
        return {
            "node": _name(node),
            "op": node.op_type,
            "tensor": match.reference,
            "own_error": finite(match.own),
            "accumulated_error": finite(match.accumulated),
            "nodes": list(map(_name, stretches[0])),
            "other_nodes": list(map(_name, stretches[1])),
        }

    found: dict[str, Any] = {}
    if per_op:
        found["per_op"] = {"sample": sample, "ops": list(map(describe, divergence.matches.values()))}
    failed = [output["name"] for output in report["outputs"] if output["problems"]]
    if destination and not failed:
        if (match := divergence.find_culprit(check.agreements)) and match.own > limit:
            check.notes.append(
                f"{_name(divergence.main_op(match))} has an own error of {match.own:.3g}, though little of it reaches "
                "the outputs. Lower --tolerance to save that op."
            )
    elif destination:
        if (match := divergence.find_culprit(failed)) is None:
            check.notes.append(
                "No op differs when it runs by itself. Look to the runtime's fusing of ops, or the inputs."
            )
            return found
        with staged(destination.absolute().parent) as stage:
            stage.mkdir()
            divergence.save(match, stage)
            destination.mkdir(exist_ok=True)
            for file in list(stage.iterdir()):
                file.rename(destination / file.name)
        found["bisect"] = describe(match) | {
            "sample": sample,
            "over_tolerance": match.own > limit,
            "folder": str(destination),
        }
    return found


def _name(node: ir.Node) -> str:
    return node.name or f"{node.op_type}:{node.outputs[0].name}"

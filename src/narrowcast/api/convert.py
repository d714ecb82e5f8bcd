"""Lowering a model exactly as told."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.float_types import FloatConversion
from narrowcast.backends.onnx.io.files import copy_model
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.conversion import preparation_for
from narrowcast.backends.onnx.pipeline import Pass
from narrowcast.backends.onnx.writers import standard
from narrowcast.backends.onnx.writers.qdq import CalibratedPlan
from narrowcast.data.drivers.decoding import RunnableGraph
from narrowcast.data.options import DataOptions
from narrowcast.data.probes import Prober
from narrowcast.data.samples import Data, SampleReader, Samples
from narrowcast.data.signature import Feeds
from narrowcast.errors import InputError, TrialError
from narrowcast.formats.format import F32, INT7_WEIGHTS, Format
from narrowcast.models.artifact import check_keywords, in_worker, sample_reader
from narrowcast.models.model import Model, model_name, open_network
from narrowcast.progress import NO_LIMIT, Progress
from narrowcast.quantization.fixed_shapes import fit_shapes
from narrowcast.quantization.pins import Claims
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.planner import Planner
from narrowcast.quantization.request import Request
from narrowcast.quantization.rules import MethodRules
from narrowcast.quantization.statistics import Statistics
from narrowcast.report.conversion import Load, conversion_json
from narrowcast.report.summary import untried
from narrowcast.report.terminal import Bars
from narrowcast.runtimes.registry import OpLibraries, find_target, find_targets
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner
from narrowcast.search.candidates import check_layers, weight_format
from narrowcast.store.folder import staged
from narrowcast.store.outputs import check_model_output, place_model

FORMATS_KEY, SIMULATED_KEY = "narrowcast.formats", "narrowcast.simulated"
_MOST_SAMPLES = 256
# Loading a larger file on every runtime would take longer than converting it.
_LARGEST_TRIED_BYTES = 100 * 2**20


def convert(
    model: Model,
    dt: str,
    output: str | os.PathLike[str],
    data: Data | None = None,
    target: str | None = None,
    *,
    keep_f32: str | Iterable[str] | None = None,
    pins: Mapping[str, str] | None = None,
    ops: str | Iterable[str] | None = None,
    convert_io: bool = False,
    op_libraries: OpLibraries = (),
    portable: bool = False,
    calibration: str = "auto",
    methods: Mapping[str, bool | float | str] | None = None,
    progress: bool = False,
    **data_options: Unpack[DataOptions],
) -> dict[str, Any]:
    """Write `model` to `output` in the types that `dt` names, and return an account of what was done.

    docs/convert.md describes every argument. Raises InputError for anything the caller must fix. Every file is
    `portable`, so that changes nothing.
    """
    check_keywords("convert", data_options)
    request, rules = Request.parse(dt, keep_f32, pins, ops, convert_io), MethodRules.parse(calibration, methods or {})
    if data is None:
        request.check_without_data(rules)
    chosen = None if target is None else find_target(target, op_libraries)
    if chosen and chosen.reads != "onnx":
        raise InputError(f"convert writes ONNX, which {chosen.name} does not run. Use `narrowcast optimize` for it.")
    runtimes, destination = find_targets(None, op_libraries), Path(output)
    if chosen:
        request.check_for(chosen)
    with staged(destination.absolute().parent) as stage:
        stage.mkdir()
        network = open_network(model, stage)
        network.preparation = preparation_for(request.formats)
        check_model_output(
            destination, [*network.source_files, *([data] if isinstance(data, str | os.PathLike) else [])]
        )
        request = request.about(network.ops)
        try:
            claims = network.claims(request.pins)
            original, name = in_worker(network, op_libraries), model_name(model)
            reader = None if data is None else sample_reader(data, original, name, data_options, stage, op_libraries)
            evidence = Evidence(network, reader, stage, runtimes, Bars() if progress else Progress())
            if chosen and chosen.shapes != "free":
                fit_shapes(network, [chosen], evidence.samples)
                claims = network.claims(request.pins)
            plan, statistics, warnings = evidence.plan(request, claims, rules, chosen, convert_io)
            file = _write(
                network, network.calibrated(plan, statistics), request, chosen, stage / "done" / destination.name
            )
        except TrialError as error:
            raise InputError(f"The model cannot be converted: {error} Check it with onnx.checker.") from error
        sizes = network.size(network.source), network.size(file)
        floats = request.sole_float if plan.narrow_floats else F32
        launches = [
            Launch(t, file, t.file_options(floats, bool(plan.integer_layers)), None)
            for t in ([chosen] if chosen else runtimes)
        ]
        loads = _try_loading(network, plan, launches, chosen is not None or sizes[1] <= _LARGEST_TRIED_BYTES)
        if chosen and loads[0].failure:
            raise InputError(
                f"{chosen.name} cannot load the converted model: {loads[0].failure} "
                "If it loads the original, keep that op in f32."
            )
        if reader and reader.synthetic:
            warnings = [*warnings, "Its ranges come from random data, so this file is good only for timing."]
        if chosen and chosen.stand_in:
            warnings = [*warnings, untried(chosen)]
        report = conversion_json(plan, destination, *sizes, loads, [*(reader.notes if reader else ()), *warnings])
        place_model(file, destination, stage)
    return report


class Evidence:
    """What the samples, if there are any, show of the float model."""

    def __init__(
        self,
        network: OnnxNetwork,
        reader: SampleReader | None,
        folder: Path,
        runtimes: Sequence[Target],
        shown: Progress,
    ) -> None:
        self._network, self._reader, self._runtimes, self._shown = network, reader, runtimes, shown
        self.samples = None if reader is None else Samples(reader, folder / "samples")

    def _open(self, file: Path) -> Runner:
        failures = []
        for target in self._runtimes:
            try:
                return RemoteRunner(Launch(target, file, target.float_options, None), NO_LIMIT)
            except TrialError as error:
                failures.append(f"{target.name}: {error}")
        raise InputError(f"No target can run the model on the data. {' '.join(failures)} Check it with onnx.checker.")

    @contextmanager
    def _feeds(self, description: str, most: int) -> Iterator[tuple[Iterator[Feeds], int]]:
        assert self.samples is not None
        samples, running = self.samples, list[int]()
        indices = [*samples.for_calibration(most), *samples.held_out[: max(most - len(samples.search), 0)]]

        def feeds(advance: Callable[[], None]) -> Iterator[Feeds]:
            for index in indices:
                running.append(index)
                yield from samples.calibration_feeds(index)
                advance()

        with self._shown.stage(description, len(indices)) as advance:
            try:
                yield feeds(advance), samples.calibration_count(indices)
            except TrialError as error:
                if not running:
                    raise
                raise InputError(
                    f"The float model fails on sample {running[-1] + 1}: {error} Check that sample."
                ) from error

    def _add_other_lengths(self) -> None:
        """So that the ranges hold for longer inputs than the samples."""
        if self.samples is not None and self._reader is not None:
            model = RunnableGraph(
                self._network.inputs, self._network.outputs, partial(self._open, self._network.runnable)
            )
            with ExitStack() as runners:
                Prober(self.samples, model, math.inf, runners).add_lengths(self._reader)

    def absmax(self) -> Mapping[str, float] | None:
        if self.samples is None:
            return None
        with self._feeds("Looking for overflow", len(self.samples)) as (feeds, _):
            return self._network.absmax(feeds, self._open)

    def plan(
        self, request: Request, claims: Claims, rules: MethodRules, target: Target | None, io: bool
    ) -> tuple[Plan, Statistics, list[str]]:
        """With warnings. `io` narrows the inputs and outputs too."""
        if request.quantizes or request.narrows:
            self._add_other_lengths()
        plan, statistics = self._integer_plan(request, rules, target)
        refusal = target.float_refusal if target else lambda *_: None
        listed, planned = request.lists if request.ops else None, {site.layer for site, _ in plan.choices}
        asked = FloatConversion(request.whole, claims, listed, io, refusal, planned)
        plan, warnings = self._network.narrowed(plan, asked, self.absmax() if request.narrows else None)
        return plan, statistics, warnings

    def _integer_plan(self, request: Request, rules: MethodRules, target: Target | None) -> tuple[Plan, Statistics]:
        if not request.quantizes:
            return Plan("float"), {}
        observations = {}
        if self.samples is not None:
            with self._feeds("Calibrating", _MOST_SAMPLES) as (feeds, count):
                observations = self._network.observe(feeds, count, self._open)
        recipe = next((r for r in target.recipes(frozenset()) if r.family == "qdq"), None) if target else None
        recipe = replace(recipe or standard.RECIPE, floats=F32, floats_by_layer=False, attention=False, options=())
        recipe = recipe.in_format(request.whole)
        safe = weight_format(target) if target else INT7_WEIGHTS  # a standard file may run on any CPU
        planner = Planner(
            self._network, observations, rules, by_size=True, pins=request.pins, excluded=request.why_float
        )
        with self._shown.stage("Choosing methods"):
            plan = planner.plan(recipe, request.whole if request.whole.granularity == "channel" else safe)
        if target:
            check_layers(plan, planner.layers, target)
        return plan, planner.statistics


def _write(
    network: OnnxNetwork, calibrated: CalibratedPlan, request: Request, target: Target | None, file: Path
) -> Path:
    plan = calibrated.plan
    file.parent.mkdir()
    if not plan.formats and not (network.has_halves and request.whole == F32):
        copy_model(network.runnable, file)  # even folding can change a last bit
        return file
    return network.write(lowering_passes(calibrated, target), file)


def lowering_passes(calibrated: CalibratedPlan, target: Target | None) -> list[Pass]:
    plan = calibrated.plan
    # A target's rewrites know nothing of casts, so a graph with narrow floats gets them only where its device's do.
    passes = (
        target.passes(calibrated)
        if target and plan.integer_layers and (not plan.narrow_floats or _narrows(target))
        else standard.passes(calibrated)
    )
    return [*passes, Pass("record_formats", partial(_record_formats, formats=plan.formats))]


def _narrows(target: Target) -> bool:
    return any(recipe.floats_by_layer for recipe in target.recipes(frozenset()))


def _record_formats(model: ir.Model, formats: Sequence[Format]) -> None:
    for key, used in ((FORMATS_KEY, formats), (SIMULATED_KEY, [format for format in formats if format.is_simulated])):
        # What an earlier conversion rounded stays rounded.
        if names := [*map(str, used), *filter(None, model.metadata_props.get(key, "").split(","))]:
            model.metadata_props[key] = ",".join(dict.fromkeys(names))


def _try_loading(network: OnnxNetwork, plan: Plan, launches: Sequence[Launch], really: bool) -> list[Load]:
    """Each runtime in a process of its own. One whose kernel list already rules the file out is spared that."""
    refusals = [network.float_refusal(plan, launch.target) for launch in launches]

    def load(launch: Launch, refusal: str | None) -> Load:
        return Load(launch, really, refusal or (_load_failure(launch) if really else None))

    with ThreadPoolExecutor() as pool:
        return list(pool.map(load, launches, refusals))


def _load_failure(launch: Launch) -> str | None:
    try:
        RemoteRunner(launch, NO_LIMIT).close()
    except TrialError as error:
        return str(error)
    return None

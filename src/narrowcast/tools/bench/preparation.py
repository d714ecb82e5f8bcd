"""One case of `bench`, made ready to run: its file, target and feed, and the check against its float model."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import cast

import numpy as np

from narrowcast.api.convert import convert
from narrowcast.data import hub
from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import Data, Generated, Samples
from narrowcast.data.serving import serving_feed
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, TrialError, brief
from narrowcast.formats.format import F32
from narrowcast.measure.cores import CAN_PIN, share_out
from narrowcast.models.artifact import is_saved, open_artifact
from narrowcast.models.model import open_model, sample_reader
from narrowcast.progress import Clock
from narrowcast.quantization.conversion import Conversion
from narrowcast.quantization.dt import parse_types
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import find_targets
from narrowcast.store.folder import REPORT, read_stored
from narrowcast.store.report import Repeat, Report
from narrowcast.tools.bench.bench_file import Accuracy, CaseResult
from narrowcast.tools.bench.control import Control
from narrowcast.tools.bench.loads import Sampling, Schedule
from narrowcast.tools.bench.suite import Case
from narrowcast.tools.deploy.artifact import CompiledArtifact
from narrowcast.tools.deploy.deployment import Deployment, read_deployment
from narrowcast.tools.verify.agreement import Tolerance
from narrowcast.tools.verify.compared import ComparedModel, open_compared
from narrowcast.tools.verify.job import GENERATED_SAMPLES, check_models

_NAME_IT = "Name its float model with --reference, or with reference in the suite."
_SAMPLES_FOR_A_MEDIAN = 256
_MICRO_BATCHES_FOR_A_DEVICE = 8  # a pipeline then spends about a tenth of a call filling and draining


class CasePreparation:
    def __init__(self, case: Case, schedule: Schedule, context: Context) -> None:
        """The context's folder is empty, and lasts until the case has been timed."""
        self._case, self._schedule = case, schedule
        is_folder = not case.dt and is_saved(case.model)
        self._is_compiled = is_folder and isinstance(open_artifact(Path(case.model)), CompiledArtifact)
        self._shares = _share_cores(case, self._is_compiled)
        self._context = replace(context, threads=None if self._is_compiled else len(self._shares[0]))
        self._data = case.data or Generated(GENERATED_SAMPLES, shapes=case.input_dims)
        self._notes = [f"The suite's {key} overrules the flag." for key in case.overruled]

    def prepare(self, result: CaseResult, control: Control, verifies: bool) -> Sampling:
        """Also fills in all of `result` that is known before the timing."""
        case = self._case
        file, target = self._convert(case.dt) if case.dt else (case.model, case.target)
        with ExitStack() as workers:
            model = self._open(file, target, "model", workers)
            model = replace(model, origin=case.model) if case.dt else model
            self._notes += model.refusals
            feeds, is_reshaped = self._make_feeds(model)
            batch = case.batch or _batch_of(feeds, model.inputs)
            if self._is_compiled:
                self._notes += _note_idle_devices(read_deployment(model.launch.file), batch)
            if verifies:
                result.accuracy = self._check_accuracy(model, [feeds] if is_reshaped else [], workers)
        if not CAN_PIN:
            self._notes.append("This system cannot pin a process, so only its threads were set.")
        launch, shares = model.launch, self._shares
        result.target, result.runtime_options = launch.target.name, dict(launch.options)
        result.instances, result.cores_per_instance = len(shares), len(shares[0]) or None
        result.batch, result.shapes = batch, {name: list(array.shape) for name, array in feeds.items()}
        result.notes = list(dict.fromkeys(self._notes))
        on_cpu = launch.target.capabilities.on_cpu
        return Sampling(launch, shares, feeds, self._schedule, control if on_cpu else None, batch)

    def _open(self, model: str, target: str | None, role: str, workers: ExitStack) -> ComparedModel:
        served, context = role == "model", replace(self._context.inside(role), clock=Clock(self._schedule.timeout))
        return open_compared(
            model, target, None, context if served else replace(context, threads=None), workers, served
        )

    def _convert(self, dt: str) -> tuple[str, str]:
        case, file = self._case, self._context.scratch / "converted.onnx"
        if is_saved(case.model):
            raise InputError(f"dt converts a float model, and {case.model} is a saved result. Leave dt out.")
        target = case.target or find_targets(None)[0].name
        # Noise says nothing of overflow, so generated samples serve only where ranges are a must.
        needed = case.data or Conversion.parse(dt).quantizes
        data = cast(Data, self._data) if needed else None
        account = convert(case.model, dt, file, data, target, op_libraries=self._context.op_libraries, **case.reading)
        if note := account["runtimes"][target]["note"]:
            self._notes.append(f"On {target}: {note}")
        self._notes += [] if parse_types(dt) == F32 else account["warnings"]
        return str(file), target

    def _make_feeds(self, model: ComparedModel) -> tuple[Feeds, bool]:
        """What is timed, and whether its shape is another than the sample's."""
        case = self._case
        settings = self._data, model.graph, model.origin, case.reading, self._context.inside("timed")
        reader = sample_reader(*settings, shapes=case.input_dims, earlier=model.preparation)
        with closing(iter(reader)) as samples:
            held = Samples(islice(samples, _SAMPLES_FOR_A_MEDIAN), self._context.scratch / "samples")
        self._notes += [] if reader.synthetic else reader.notes
        if case.data_options and not case.data:
            self._notes.append(f"Without data, these have no effect: {', '.join(case.data_options)}.")
        typical = held.typical()
        rows = _distinct_rows(held, model.inputs, case.batch) if case.batch and not held.decoder else typical
        feeds = serving_feed(rows, model.inputs, case.batch, case.input_dims, model.output_specs)
        try:
            model.runner._time_calls([feeds], 1, 0, 0.0)
        except TrialError as error:
            fix = " Its inputs were generated: give --data, or shape them with --input-dim." if reader.synthetic else ""
            raise TrialError(
                f"It fails on {model.launch.target.name}: {brief(error, 300).rstrip('.')}.{fix}"
            ) from error
        return feeds, any(array.shape != typical[name].shape for name, array in feeds.items())

    def _check_accuracy(self, model: ComparedModel, timed: list[Feeds], workers: ExitStack) -> Accuracy:
        """A check that cannot be made fails, unless the cause is that no float model is to be had."""
        case = self._case
        try:
            reference = self._open_reference(model, workers)
            limits = Tolerance(reference.formats | model.formats, case.tolerance)
            if timed and not all(s.takes(timed[0][s.name].shape) for s in reference.inputs if s.name in timed[0]):
                self._notes.append("Its float model does not take the timed shape, so that shape was not checked.")
                timed = []
            reading = self._data, case.reading, self._context.inside("checked")
            report = check_models(reference, model, limits, *reading, timed).report()
        except InputError as error:
            known = case.reference or (case.dt and model.formats - {F32})
            return Accuracy(result="failed" if known else "not checked", detail=str(error))
        outputs, against = report["outputs"], f"{reference.name} on {reference.launch.target.name}"
        errors = [output["normalized_error"] for output in outputs]
        worst = max(errors) if errors and None not in errors else None
        problems = [*report["problems"], *(f"Output {o['name']!r}: {text}." for o in outputs for text in o["problems"])]
        samples = f"{report['samples']}{' generated' if report['generated'] else ''} samples"
        detail = problems[0] if problems else f"The error is {worst or 0:.2g} and the tolerance {limits.limit:.2g}."
        self._notes += report["notes"]
        if problems and report["generated"] and not case.dt:
            self._notes.append("A model that was calibrated on real samples can fail on generated ones. Give --data.")
        return Accuracy(
            result="passed" if report["passed"] else "failed",
            detail=f"{detail} Checked on {samples}, against {against}.",
            reference=reference.name,
            error=worst,
            tolerance=limits.limit,
        )

    def _find_float_model(self) -> str:
        """A report names it as it was typed, and by now that may be another file."""
        artifact = open_artifact(Path(self._case.model))
        repeat = Repeat() if artifact.holds else read_stored(Report, artifact.folder / REPORT).repeat
        name: str | None = repeat.settings.get("model") or artifact.saved.model
        if not name or not (name.startswith(hub.SCHEME) or Path(name).exists()):
            raise InputError(f"Its float model{f', {name},' if name else ''} is not here. {_NAME_IT}")
        digest = repeat.model_sha256 if Path(name).is_file() else None
        if digest and open_model(name, self._context).network.sha256 != digest:
            raise InputError(f"{name} is not the model that it was made from. {_NAME_IT}")
        return name

    def _open_reference(self, model: ComparedModel, workers: ExitStack) -> ComparedModel:
        case, own = self._case, model.launch.target
        if own.capabilities.reads != "onnx":
            raise InputError("Only ONNX models can be checked. Its report.json has the loss that optimize measured.")
        if not (name := case.reference) and is_saved(case.model):
            name = self._find_float_model()
        elif not name and not case.dt and model.formats - {F32}:
            raise InputError(f"The file is quantized, and its float model is not known. {_NAME_IT}")
        elif not name and not model.formats - {F32}:
            # It is its own float model, and would agree with itself whatever the runtime did.
            if other := next((target.name for target in find_targets(None) if target.name != own.name), None):
                with suppress(InputError):
                    return self._open(case.model, other, "reference", workers)
            raise InputError(f"It is a float model, and no runtime here but {own.name} loads it.")
        return self._open(name or case.model, None, "reference", workers)


def _share_cores(case: Case, is_compiled: bool) -> list[list[int]]:
    """A compiled folder pins its own devices, among the cores that it is left."""
    instances = case.instances or 1
    if not is_compiled:
        return share_out(instances, case.cores_per_instance or 1)
    return share_out(instances, case.cores_per_instance) if instances > 1 or case.cores_per_instance else [[]]


def _batch_of(feeds: Feeds, inputs: Sequence[TensorSpec]) -> int:
    """A plain vector, such as a waveform, is one sample unless its axis is named as the batch."""
    named = [spec for spec in inputs if spec.shape and "batch" in str(spec.shape[0]).lower()]
    tables = sorted((spec for spec in inputs if feeds[spec.name].ndim > 1), key=lambda spec: spec.fixed(0) is not None)
    return next((len(feeds[spec.name]) for spec in (*named, *tables)), 1)


def _distinct_rows(samples: Samples, inputs: Sequence[TensorSpec], batch: int) -> Feeds:
    """The typical sample and others of its shape. Copies of one row would hide a fault between rows."""
    typical = samples.typical()
    free = [spec.name for spec in inputs if spec.fixed(0) is None and typical[spec.name].ndim]
    others = (samples[index].feeds for index in range(len(samples)) if index != samples.median)
    alike = (feeds for feeds in others if all(feeds[name].shape == typical[name].shape for name in free))
    chosen = [typical, *islice(alike, batch - 1)]
    return typical | {name: np.concatenate([feeds[name] for feeds in chosen]) for name in free}


def _note_idle_devices(deployment: Deployment, batch: int) -> list[str]:
    """Calls are timed one after another, so only the micro-batches of one call overlap."""
    at_once = deployment.replicas * min(deployment.in_flight, len(deployment.stages))
    if at_once == 1:
        return []
    if not (size := deployment.micro_batch_size):
        return ["Without micro_batch_size a call keeps one device busy at a time, and calls are timed one by one."]
    enough = size * at_once * _MICRO_BATCHES_FOR_A_DEVICE
    if batch >= enough:
        return []
    return [f"A batch of {batch} leaves its devices idle for a part of each call. Try --batch {enough}."]

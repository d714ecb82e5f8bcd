"""One case of `bench`, made ready to run: its file, target and feed, and the check against its float model."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import cast

import numpy as np

from narrowcast.api.convert import convert
from narrowcast.data import hub
from narrowcast.data.drivers.decoding import RunnableGraph
from narrowcast.data.feeds import Feeds
from narrowcast.data.samples import Data, Generated, Samples
from narrowcast.data.serving import serving_feed
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, TrialError, brief
from narrowcast.formats.format import F32
from narrowcast.models.artifact import is_saved, open_artifact
from narrowcast.models.model import open_model, sample_reader
from narrowcast.progress import Clock
from narrowcast.quantization.conversion import Conversion
from narrowcast.quantization.dt import parse_types
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import find_targets
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.store.folder import DEPLOYMENT, REPORT, read_stored
from narrowcast.store.report import Repeat, Report
from narrowcast.tools.bench.bench_file import Accuracy
from narrowcast.tools.bench.suite import Case
from narrowcast.tools.deploy.deployment import Deployment, read_deployment
from narrowcast.tools.verify.agreement import Tolerance
from narrowcast.tools.verify.compared import ComparedModel, open_compared
from narrowcast.tools.verify.job import GENERATED_SAMPLES, check_models

_NAME_IT = "Name its float model with --reference, or with reference in the suite."
_SAMPLES_FOR_A_MEDIAN = 256
_MICRO_BATCHES_FOR_A_DEVICE = 8  # a pipeline then spends about a tenth of a call filling and draining


@dataclass
class PreparedCase:
    launch: Launch
    feeds: Feeds
    batch: int
    accuracy: Accuracy | None
    notes: list[str]


class CasePreparation:
    def __init__(
        self, case: Case, threads: int | None, op_libraries: Sequence[Path], scratch: Path, timeout: float
    ) -> None:
        """`scratch` is an empty folder that lasts until the case has been timed."""
        self._case, self._context, self._timeout = case, Context(scratch, op_libraries, threads), timeout
        self._data = case.data or Generated(GENERATED_SAMPLES, shapes=case.input_dims)
        self._notes = [f"The suite's {key} overrules the flag." for key in case.overruled]

    def prepared(self, verifies: bool) -> PreparedCase:
        case = self._case
        model, target = self._converted(case.dt) if case.dt else (case.model, case.target)
        with ExitStack() as workers:
            side = self._open(model, target, "model", workers)
            side = replace(side, origin=case.model) if case.dt else side
            self._notes += side.refusals
            feeds, is_reshaped = self._feeds(side)
            batch = case.batch or _batch_of(feeds, side.inputs)
            if side.launch.file.name == DEPLOYMENT:
                self._notes += _idle_devices(read_deployment(side.launch.file), batch)
            accuracy = self._accuracy(side, [feeds] * is_reshaped, workers) if verifies else None
        return PreparedCase(side.launch, feeds, batch, accuracy, self._notes)

    def _open(self, model: str, target: str | None, role: str, workers: ExitStack) -> ComparedModel:
        served, context = role == "model", replace(self._context.inside(role), clock=Clock(self._timeout))
        return open_compared(
            model, target, None, context if served else replace(context, threads=None), workers, served
        )

    def _converted(self, dt: str) -> tuple[str, str]:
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

    def _feeds(self, side: ComparedModel) -> tuple[Feeds, bool]:
        """What is timed, and whether its shape is another than the sample's."""
        case, part = self._case, RunnableGraph(side.inputs, side.output_specs, lambda: nullcontext(side.runner))
        settings = self._data, part, side.origin, case.reading, self._context.inside("timed")
        reader = sample_reader(*settings, shapes=case.input_dims, earlier=side.preparation)
        with closing(iter(reader)) as samples:
            held = Samples(islice(samples, _SAMPLES_FOR_A_MEDIAN), self._context.scratch / "samples")
        self._notes += [] if reader.synthetic else reader.notes
        if case.data_options and not case.data:
            self._notes.append(f"Without data, these have no effect: {', '.join(case.data_options)}.")
        typical = held.typical()
        rows = _distinct_rows(held, side.inputs, case.batch) if case.batch and not held.decoder else typical
        feeds = serving_feed(rows, side.inputs, case.batch, case.input_dims, side.output_specs)
        try:
            side.runner._time_calls([feeds], 1, 0, 0.0)
        except TrialError as error:
            fix = " Its inputs were generated: give --data, or shape them with --input-dim." * reader.synthetic
            raise TrialError(f"It fails on {side.launch.target.name}: {brief(error, 300).rstrip('.')}.{fix}") from error
        return feeds, any(array.shape != typical[name].shape for name, array in feeds.items())

    def _accuracy(self, side: ComparedModel, timed: list[Feeds], workers: ExitStack) -> Accuracy:
        """A check that cannot be made fails, unless the cause is that no float model is to be had."""
        case = self._case
        try:
            reference = self._reference(side, workers)
            limits = Tolerance(reference.formats | side.formats, case.tolerance)
            if timed and not all(s.takes(timed[0][s.name].shape) for s in reference.inputs if s.name in timed[0]):
                self._notes.append("Its float model does not take the timed shape, so that shape was not checked.")
                timed = []
            reading = self._data, case.reading, self._context.inside("checked")
            report = check_models(reference, side, limits, *reading, timed).report()
        except InputError as error:
            known = case.reference or (case.dt and side.formats - {F32})
            return Accuracy(result="failed" if known else "not checked", detail=str(error))
        outputs, against = report["outputs"], f"{reference.name} on {reference.launch.target.name}"
        errors = [output["normalized_error"] for output in outputs]
        worst = max(errors) if errors and None not in errors else None
        problems = [*report["problems"], *(f"Output {o['name']!r}: {text}." for o in outputs for text in o["problems"])]
        samples = f"{report['samples']}{' generated' * report['generated']} samples"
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

    def _source_of_folder(self) -> str:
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

    def _reference(self, side: ComparedModel, workers: ExitStack) -> ComparedModel:
        case, own = self._case, side.launch.target
        if own.capabilities.reads != "onnx":
            raise InputError("Only ONNX models can be checked. Its report.json has the loss that optimize measured.")
        if not (name := case.reference) and is_saved(case.model):
            name = self._source_of_folder()
        elif not name and not case.dt and side.formats - {F32}:
            raise InputError(f"The file is quantized, and its float model is not known. {_NAME_IT}")
        elif not name and not side.formats - {F32}:
            # It is its own float model, and would agree with itself whatever the runtime did.
            if other := next((target.name for target in find_targets(None) if target.name != own.name), None):
                with suppress(InputError):
                    return self._open(case.model, other, "reference", workers)
            raise InputError(f"It is a float model, and no runtime here but {own.name} loads it.")
        return self._open(name or case.model, None, "reference", workers)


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


def _idle_devices(deployment: Deployment, batch: int) -> list[str]:
    """Calls are timed one after another, so only the micro-batches of one call overlap."""
    at_once = deployment.replicas * min(deployment.in_flight, len(deployment.stages))
    if at_once == 1:
        return []
    if not (size := deployment.micro_batch_size):
        return ["Without micro_batch_size a call keeps one device busy at a time, and calls are timed one by one."]
    enough = size * at_once * _MICRO_BATCHES_FOR_A_DEVICE
    return [f"A batch of {batch} leaves its devices idle for a part of each call. Try --batch {enough}."] * (
        batch < enough
    )

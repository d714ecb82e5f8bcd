"""Converting a model exactly as told."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Unpack

from narrowcast.backends.onnx.io.files import copy_model
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.conversion import preparation_for
from narrowcast.backends.onnx.writers.conversion import conversion_passes
from narrowcast.backends.onnx.writers.standard import StandardOnnx
from narrowcast.data.options import DataOptions, check_keywords
from narrowcast.data.samples import Data, Samples
from narrowcast.errors import InputError, TrialError
from narrowcast.formats.format import F32, Format
from narrowcast.models.model import Model, ModelSource, open_model
from narrowcast.progress import Progress
from narrowcast.quantization.conversion import NO_TENSOR_SCALE, Conversion
from narrowcast.quantization.fixed_shapes import fit_shapes
from narrowcast.quantization.methods.settings import MethodSettings
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.quantizer import Quantizer
from narrowcast.quantization.rules import Rules, parse_pins
from narrowcast.report.conversion import Load, conversion_json
from narrowcast.report.summary import untried
from narrowcast.report.terminal import Bars
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import OpLibraries, find_target
from narrowcast.runtimes.target import Target
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.store.folder import staged
from narrowcast.store.outputs import check_model_output, place_model

# Loading a larger file on every runtime would take longer than converting it.
_LARGEST_TRIED_BYTES = 100 * 2**20


def convert(
    model: ModelSource,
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
    given = Rules(parse_pins(keep_f32, pins), MethodSettings.parse(calibration, methods or {}))
    if any(re.search(r"int\d+(/\w+)*/tensor", str(text)) for text in (pins or {}).values()):
        raise InputError(NO_TENSOR_SCALE)
    rules = Conversion.parse(dt, given, ops, convert_io)
    if data is None:
        rules.check_without_data()
    chosen, destination = None if target is None else find_target(target, op_libraries), Path(output)
    if chosen and chosen.capabilities.reads != "onnx":
        raise InputError(f"convert writes ONNX, which {chosen.name} does not run. Use `narrowcast optimize` for it.")
    rules.check_for(capabilities := chosen.capabilities if chosen else StandardOnnx())

    with staged(destination.absolute().parent) as stage:
        (stage / "done").mkdir(parents=True)
        context = Context(stage, op_libraries, progress=Bars() if progress else Progress())
        file = stage / "done" / destination.name
        opened: Model[OnnxNetwork] = open_model(model, context)
        network, inputs = opened.network, [data] if isinstance(data, str | os.PathLike) else []
        network.preparation = preparation_for(rules.formats)
        check_model_output(destination, [*network.source_files, *inputs])
        quantizer = Quantizer(network, rules := rules.for_nodes(network.ops), for_size=True)
        try:
            network.claims(rules)  # a mistyped name is refused before any sample is read
            reader = None if data is None else opened.reader(data, data_options)
            samples = None if reader is None else Samples(reader, stage / "samples")
            fit_shapes(network, [capabilities], samples)
            if reader and samples and rules.formats != {F32}:
                quantizer.calibrate(opened.calibration(samples, reader), ranges=rules.quantizes)
            with context.progress.stage("Choosing methods"):
                plan = quantizer.plan(rules.recipe(capabilities), capabilities)
            if plan.formats or (network.has_halves and rules.whole.format == F32):
                quantizer.build(plan, conversion_passes(plan, capabilities), file=file)
            else:
                copy_model(network.runnable, file)  # even folding can change a last bit
        except TrialError as error:
            raise InputError(f"The model cannot be converted: {error} Check it with onnx.checker.") from error

        loads = _try_loading(opened, plan, rules.sole_float if plan.narrow_floats else F32, file, chosen)
        warnings = [*(reader.notes if reader else ()), *quantizer.warnings]
        if reader and reader.synthetic:
            warnings.append("Its ranges come from random data, so this file is good only for timing.")
        if chosen and capabilities.stand_in:
            warnings.append(untried(chosen))
        report = conversion_json(plan, destination, network.size(network.source), network.size(file), loads, warnings)
        place_model(file, destination, stage)
    return report


def _try_loading(
    model: Model[OnnxNetwork], plan: Plan, floats: Format, file: Path, chosen: Target | None
) -> list[Load]:
    """Each runtime in a process of its own. One whose kernel list already rules the file out is spared that."""
    targets = [chosen] if chosen else model.cpu_targets
    tried = bool(chosen) or model.network.size(file) <= _LARGEST_TRIED_BYTES
    refusals = [model.network.float_refusal(plan, target.capabilities) for target in targets]

    def load(target: Target, failure: str | None) -> Load:
        launch = Launch(target, file, target.capabilities.file_options(floats, bool(plan.integer_layers)), None)
        try:
            if tried and not failure:
                model.context.open(launch).close()
        except TrialError as error:
            failure = str(error)
        return Load(launch, tried, failure)

    with ThreadPoolExecutor() as pool:
        loads = list(pool.map(load, targets, refusals))
    if chosen and (failure := loads[0].failure):
        raise InputError(
            f"{chosen.name} cannot load the converted model: {failure} If it loads the original, keep that op in f32."
        )
    return loads

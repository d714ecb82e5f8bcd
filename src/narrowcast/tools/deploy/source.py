"""The model that is to be compiled: its forward graph, a feed to measure it on, and its batch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx_ir as ir

from narrowcast.backends.onnx.io.files import read_model, write_model
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.cleanup import name_uniquely
from narrowcast.backends.onnx.pipeline import run_passes
from narrowcast.data.feeds import Feeds
from narrowcast.data.generated import generate_feeds
from narrowcast.data.limits import check_shape
from narrowcast.data.samples import Samples
from narrowcast.errors import InputError, brief, explain_failure
from narrowcast.quantization.passes import Pass, PassRecord
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.tools.deploy.batching import Axes
from narrowcast.tools.deploy.forward import extract_forward, map_custom_ops
from narrowcast.tools.deploy.rows import Batch, output_axes, refuse_reduced_batch
from narrowcast.tools.deploy.strategy import CustomOp
from narrowcast.tools.verify.agreement import Tolerance

_TRIED_SAMPLES = 256
_NOISE = 1e-5  # a row goes through the same kernels whatever the other rows hold


@dataclass(frozen=True)
class Log:
    warnings: list[str]
    trace: list[PassRecord] = field(default_factory=list)

    def record(self, step: PassRecord, model: ir.Model) -> None:
        self.trace.append(step)


@dataclass(frozen=True)
class MicroBatch:
    feeds: Feeds
    input_axes: Axes = field(default_factory=dict)
    output_axes: Axes = field(default_factory=dict)
    shares_scales: bool = False
    """Its rows are quantized together, so each one's outputs depend a little on the others."""


def forward_network(source: Path, custom_ops: Sequence[CustomOp], scratch: Path, log: Log) -> OnnxNetwork:
    name_uniquely(model := read_model(source))
    mapping = Pass("map_custom_ops", partial(map_custom_ops, ops=custom_ops, warnings=log.warnings))
    forward = Pass("extract_forward", partial(extract_forward, warnings=log.warnings))
    run_passes(model, [mapping, forward] if custom_ops else [forward], log.record)
    scratch.mkdir()
    write_model(model, scratch / "model.onnx")
    network = OnnxNetwork(scratch / "model.onnx", scratch)
    network.tracer = log.record
    return network


def micro_batch(
    network: OnnxNetwork, whole: Launch, samples: Samples, typical: Feeds, size: int, tolerance: Tolerance, log: Log
) -> MicroBatch:
    """Refuses a model that mixes rows."""
    batch, axes = Batch.of(network.inputs, size), dict[str, int]()
    shapes: Mapping[str, Sequence[int]] = {name: array.shape for name, array in typical.items() if array.size}
    for name, axis in batch.axes.items():
        shape = typical[name].shape
        check_shape(f"A micro-batch of {name!r}", (*shape[:axis], size, *shape[axis + 1 :]))
    real = (samples[index].feeds for index in range(min(len(samples), _TRIED_SAMPLES)))
    generated = generate_feeds(network.inputs, _TRIED_SAMPLES, seed=1, shapes=shapes)
    rows = batch.rows_like(typical, itertools.chain(real, generated))
    if is_dynamic := any("DynamicQuantize" in op for op in network.op_types):
        log.warnings.append("Dynamic int8 takes its scales from each micro-batch, and no longer from the whole batch.")

    def check_rows(model: ir.Model) -> None:
        refuse_reduced_batch(model, batch)
        names, rounding = [spec.name for spec in network.outputs], tolerance.default
        noise = rounding if is_dynamic else _NOISE
        with explain_run_failure(whole, "on a batch of several rows"):
            axes.update(output_axes(runner := whole.open(), names, batch, rows, noise, rounding))
        if ragged := batch.make_ragged(rows):
            try:
                output_axes(runner, names, batch, ragged, noise, rounding)
            except InputError:
                raise
            except Exception as error:  # the runtimes share no base class for their errors
                log.warnings.append(f"Rows of different lengths could not be tried for mixing: {brief(error, 200)}")

    run_passes(read_model(whole.file), [Pass("check_rows", check_rows)], log.record)
    return MicroBatch(batch.fill(rows, range(size)), batch.axes, axes, is_dynamic and size > 1)


def explain_run_failure(launch: Launch, how: str = "as it is") -> AbstractContextManager[None]:
    fix = (
        "If it has custom ops, give custom_ops and op_library. "
        "If it needs particular inputs, give --data or --input-dim."
    )
    return explain_failure(lambda cause: f"{launch.target.name} cannot run the model {how}: {cause} {fix}")

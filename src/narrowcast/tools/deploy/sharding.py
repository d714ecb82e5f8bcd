"""The passes that turn one graph into stages that have been loaded, run and timed."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.operands import complete_types
from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.io.files import files_of, write_model
from narrowcast.data.feeds import Feeds
from narrowcast.errors import InputError, TrialError
from narrowcast.measure.cores import confined, usable_cpus
from narrowcast.measure.timing import Step, time_interleaved
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.tools.deploy.blocks import Blocks, Span
from narrowcast.tools.deploy.deployment import Stage
from narrowcast.tools.deploy.devices import Device
from narrowcast.tools.deploy.partition import Costs, least_memory
from narrowcast.tools.deploy.requantize import quantizes, requantize_input
from narrowcast.tools.deploy.sizes import observe_sizes

_BLOCK_CALLS = 3
_TIMED_CALLS, _MOST_TIMED_SECONDS = 60, 5.0
_WORTH_A_SECOND_CUT = 1.03
_LEAST_GAIN_MILLISECONDS = 0.2


@dataclass(frozen=True)
class Built:
    folder: Path
    spans: Sequence[Span]
    ops: Sequence[Counter[str]]
    milliseconds: Sequence[float]
    """From handing a stage's worker its inputs to having its outputs."""
    tensors: Feeds
    """All that went in and came out, for the sample."""

    @property
    def imbalance(self) -> float:
        return max(self.milliseconds) / sum(self.milliseconds)

    def period(self, pipelining: bool, replicas: int) -> float:
        """Milliseconds from one micro-batch's outputs to the next one's, if no device waited for another."""
        return (max(self.milliseconds) if pipelining else sum(self.milliseconds)) / replicas


@dataclass
class Sharding:
    launch: Launch
    """How a stage runs."""
    whole: Launch
    """How the uncut model can."""
    devices: Sequence[Device]
    feeds: Feeds
    """One micro-batch."""
    count: int
    """Of the stages."""
    memory: float
    scratch: Path
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def infer_shapes(self, model: ir.Model) -> None:
        for value in (value for node in model.graph.all_nodes() if node.domain for value in node.outputs):
            if value.shape is not None and not value.is_graph_output():  # an earlier inference's names would clash
                value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
        infer_shapes(model)
        complete_types(model)
        self._sizes = observe_sizes(model, self.feeds, partial(self._open_here, self.whole))

    def _open_here(self, launch: Launch, model: ir.Model) -> Runner:
        write_model(model, file := self.scratch / f"part{next(self._numbers)}.onnx")
        runner = replace(launch, file=file, cache=None).open()
        for part in files_of(file):
            with suppress(OSError):  # Windows keeps a file that is mapped
                part.unlink()
        return runner

    def shard(self, model: ir.Model, timed: bool) -> None:
        """Each block is timed if there is a cut to choose, or with `timed`."""
        self._outputs = [str(value.name) for value in model.graph.outputs]
        self._requantizes = self.launch.target.runtime.module == "openvino" and quantizes(model)
        blocks = Blocks(model, self._sizes, self.count, self.launch.target.capabilities.shapes == "static")
        if not blocks.span(0, len(blocks)).outputs:
            raise InputError("The model computes nothing: its outputs are its inputs.")
        if len(blocks) < self.count:
            raise InputError(
                f"num_devices is {self.count}, but the model can be cut into at most {len(blocks)}. Ask for fewer, "
                "or use replicas."
            )
        if (least := least_memory(blocks, self.count)) > self.memory:
            more = range(self.count + 1, len(blocks) + 1)
            enough = next((count for count in more if least_memory(blocks, count) <= self.memory), None)
            fix = f"num_devices = {enough} would fit" if enough else "No number of stages would fit"
            raise InputError(
                f"With num_devices = {self.count}, a stage needs {least:,.0f} bytes for its weights and working "
                f"memory, and device_memory x available_memory_proportion allows {self.memory:,.0f}. {fix}. "
                "A narrower precision or a smaller micro_batch_size needs less."
            )
        timed = timed or self.count > 1
        self._costs = Costs(blocks, self._time_blocks(blocks) if timed else [1.0] * len(blocks))
        self._spans = self._costs.partition(self.count, self.memory) or []

    def _cut_out(self, blocks: Blocks, span: Span) -> ir.Model:
        stage = blocks.cut_out(span)
        if self._requantizes:
            requantize_input(stage)
        return stage

    def _time_blocks(self, blocks: Blocks) -> list[float]:
        """One at a time, so that a model which no device could hold is timed as well."""
        device, tensors, found = self.devices[0], dict(self.feeds), []
        with confined(device.pinned_to or usable_cpus()):
            for index in range(len(blocks)):
                span = blocks.span(index, index + 1)
                given = {name: tensors[name] for name in _names(span.inputs)}
                runner = self._open_here(device.launch(self.launch), self._cut_out(blocks, span))
                tensors.update(zip(_names(span.outputs), runner(given), strict=True))
                found.append(1000 * min(runner._time_calls([given], 0, _BLOCK_CALLS, 0.0)))
                if index + 1 < len(blocks):  # only what later blocks read is kept
                    tensors = {name: tensors[name] for name in _names(blocks.span(index + 1, len(blocks)).inputs)}
        return found

    def plan_buffers(self, model: ir.Model) -> None:
        """Between stages, each tensor is let go after its last reader. Within one, the runtime reuses its own."""
        kept, self.stages = set(self._outputs), list[Stage]()
        for number, span in reversed(list(enumerate(self._spans, 1))):
            inputs, outputs = _names(span.inputs), _names(span.outputs)
            releases = [name for name in inputs if name not in kept]
            self.stages.insert(0, Stage(file=f"stage-{number}.onnx", inputs=inputs, outputs=outputs, releases=releases))
            kept.update(inputs)

    def build_engines(self, model: ir.Model) -> None:
        """Blocks run a little differently once they are joined, so stages that turn out uneven are cut once more."""
        self.built = first = self._build()
        self._costs = self._costs.correct(first.spans, first.milliseconds)
        self._spans = self._costs.partition(self.count, self.memory) or []
        slowest, hoped = (max(map(self._costs.of, spans)) for spans in (first.spans, self._spans))
        if slowest > max(_WORTH_A_SECOND_CUT * hoped, hoped + _LEAST_GAIN_MILLISECONDS):
            self.plan_buffers(model)
            self.built = min(first, self._build(), key=lambda built: built.imbalance)
        self._spans = list(self.built.spans)
        self._costs = self._costs.correct(self._spans, self.built.milliseconds)
        self.plan_buffers(model)

    def _build(self) -> Built:
        (folder := self.scratch / f"stages{next(self._numbers)}").mkdir()
        tensors, ops, openers = dict(self.feeds), [], {}
        with ExitStack() as workers:
            for index, (stage, span) in enumerate(zip(self.stages, self._spans, strict=True)):
                write_model(part := self._cut_out(self._costs.blocks, span), file := folder / stage.file)
                ops.append(Counter(node.op_type for node in part.graph.all_nodes()))
                given = {name: tensors[name] for name in stage.inputs}
                device = self.devices[index % len(self.devices)]
                try:
                    runner = workers.enter_context(device.open(replace(self.launch, file=file)))
                    tensors.update(zip(stage.outputs, runner(given), strict=True))
                except TrialError as error:
                    raise TrialError(f"{self.launch.target.name} cannot run stage {index + 1}: {error}") from error
                # Timed from here, so that its traffic counts.
                openers[index] = partial(Step, runner, partial(runner, given))
            call = sum(min(open_step()._time_calls([{}], 0, 1, 0.0)) for open_step in openers.values())
            times = time_interleaved(openers, {}, min(_TIMED_CALLS * call, _MOST_TIMED_SECONDS))
        if times.failures:
            raise TrialError(next(iter(times.failures.values())))
        # Slow calls must not sway the balance, but a rate is a mean, and they count in that.
        typical = np.array([times.latency(index).value for index in openers])
        mean = sum(rounds.mean() for rounds in times.rounds.values())
        return Built(folder, self._spans, ops, (typical * mean / typical.sum()).tolist(), tensors)

    def slowest_stage(self, stages: int) -> float | None:
        """Predicted milliseconds, were the model cut in this many. None if it cannot be."""
        if stages == self.count:
            return max(self.built.milliseconds)
        spans = self._costs.partition(stages, self.memory)
        return max(map(self._costs.of, spans)) if spans else None


def _names(values: Sequence[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]

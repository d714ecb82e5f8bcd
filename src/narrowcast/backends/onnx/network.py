"""An ONNX model as a Network."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.blocks import GraphBlock, find_blocks
from narrowcast.backends.onnx.analysis.claims import find_claims
from narrowcast.backends.onnx.analysis.float_types import FloatConversion, choose_floats
from narrowcast.backends.onnx.analysis.indices import index_floats
from narrowcast.backends.onnx.analysis.integers import large_integer_use
from narrowcast.backends.onnx.analysis.names import source_ops
from narrowcast.backends.onnx.analysis.padding import find_padding
from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.analysis.tokens import find_merge_points
from narrowcast.backends.onnx.editing import required
from narrowcast.backends.onnx.io.external import WeightStore
from narrowcast.backends.onnx.io.files import (
    Fetch,
    copy_model,
    files_digest,
    files_of,
    model_bytes,
    read_blocks,
    read_model,
    source_files,
    write_model,
)
from narrowcast.backends.onnx.io.signature import signature_of
from narrowcast.backends.onnx.layers.graph_layer import GraphLayer
from narrowcast.backends.onnx.layers.registry import find_layers
from narrowcast.backends.onnx.observers.absmax import AbsMaxObserver
from narrowcast.backends.onnx.observers.statistics import add_observers
from narrowcast.backends.onnx.passes.cleanup import clean_up, name_uniquely
from narrowcast.backends.onnx.passes.half_precision import FLOATS_16
from narrowcast.backends.onnx.passes.hard_swish import add_switched_hard_swishes, find_silus, harden_silus
from narrowcast.backends.onnx.passes.merging import merge_tokens
from narrowcast.backends.onnx.passes.noise import has_random_ops, name_random_ops, write_fixed_noise
from narrowcast.backends.onnx.passes.preparation import PREPARATION
from narrowcast.backends.onnx.passes.pruning import add_switched_cuts, prune
from narrowcast.backends.onnx.passes.static import fix_shapes
from narrowcast.backends.onnx.passes.unpadding import unpad
from narrowcast.backends.onnx.pipeline import Tracer, run_passes
from narrowcast.backends.onnx.stages import write_stages
from narrowcast.backends.onnx.writers.switches import add_switches
from narrowcast.data.feeds import Feeds, OpenFile, Run
from narrowcast.errors import TrialError
from narrowcast.formats.format import Format
from narrowcast.quantization.calibrated_plan import CalibratedPlan, WeightCache
from narrowcast.quantization.capabilities import Capabilities, Options
from narrowcast.quantization.hard_swish import HardSwish, Silu
from narrowcast.quantization.layer import COMPUTE, INPUT, Layer
from narrowcast.quantization.merging import MergePoint
from narrowcast.quantization.network import SWITCH, AbsMax, Network, Shapes
from narrowcast.quantization.observers import ObservedChannels, observe_layers, read_observers
from narrowcast.quantization.passes import Pass, PassRecord
from narrowcast.quantization.pins import Claims
from narrowcast.quantization.plan import Plan
from narrowcast.quantization.pruning.block import Block, Cut, Stage
from narrowcast.quantization.rules import FloatRequest, Rules
from narrowcast.quantization.statistics import Observation, Observer
from narrowcast.quantization.unpadding import Padding, Unpadding

_INFER_SHAPES = Pass("infer_shapes", infer_shapes)


class OnnxNetwork(Network):
    def __init__(self, source: Path, scratch: Path, fetch: Fetch | None = None) -> None:
        self.source, self._scratch = source, scratch
        self._model = read_model(source, fetch)
        graph = self._model.graph
        self.inputs, self.outputs = signature_of(graph, source)
        self.opset = self._model.opset_imports.get("")
        self.op_types = [node.op_type for node in graph.all_nodes()]
        self.source_files = source_files(self._model, source)
        self._source_bytes = model_bytes(self._model, source)
        names = [(node.graph, node.name) for node in graph.all_nodes() if node.name]
        self._repeats_names = len(set(names)) < len(names)
        self.ops = source_ops(self._model)
        self.has_halves = any(value.dtype in FLOATS_16 for node in graph.all_nodes() for value in node.inputs if value)
        self.draws_noise = has_random_ops(self._model)
        self._fixed_noise: dict[Path, Path | None] = {}
        self.preparation: Sequence[Pass] = PREPARATION
        """It can be changed until the layers are first asked for."""
        self.tracer: Tracer | None = None
        """Shown every pass that prepares or writes the model."""
        self._numbers = itertools.count()
        self._weight_store = self._new_weight_store()
        self._shapes: Shapes = {}

    def fix_shapes(self, shapes: Shapes) -> None:

        if shapes == self._shapes:
            return
        self._shapes = shapes
        for stale in ("runnable", "_prepared", "_layers"):
            self.__dict__.pop(stale, None)
        self._model = self._read()
        self.inputs, self.outputs = signature_of(self._model.graph, self.source)
        self.ops = source_ops(self._model)

    def _read(self) -> ir.Model:
        model = read_model(self.source)
        if self._shapes:
            fix_shapes(model, self._shapes)
        return model

    @cached_property
    def runnable(self) -> Path:
        """The user's file, or a copy with its shapes fixed and its nodes named apart, as ONNX Runtime requires."""
        if not self._repeats_names and not self._shapes:
            return self.source
        name_uniquely(model := self._read())
        write_model(model, file := self._new_file())
        return file

    @cached_property
    def _random_ops(self) -> list[str]:
        return name_random_ops(read_model(self.source))

    def with_fixed_noise(self, file: Path) -> Path | None:
        """A copy of a file of this model whose noise is picked by one more input. None if it draws none."""
        if self.draws_noise and file not in self._fixed_noise:
            self._fixed_noise[file] = write_fixed_noise(file, self._new_file(), self._random_ops, seeded=True)
        return self._fixed_noise.get(file)

    def discard(self, file: Path) -> None:
        super().discard(file)
        if copy := self._fixed_noise.pop(file, None):
            super().discard(copy)

    @cached_property
    def _prepared(self) -> ir.Model:
        """Prepared in place, so that the weights are held once."""
        self._weight_store.serve(self._model)
        run_passes(self._model, self.preparation, self.tracer)
        return self._model

    @cached_property
    def _layers(self) -> dict[str, GraphLayer]:
        exact = index_floats(self._prepared)
        return {found.layer.name: found for found in find_layers(self._prepared.graph) if found.result not in exact}

    @property
    def graph(self) -> ir.Graph:
        """To be read, and never edited."""
        return self._model.graph

    def graph_layers(self) -> list[GraphLayer]:
        return list(self._layers.values())

    def layers(self) -> list[Layer]:
        return [found.layer for found in self._layers.values()]

    def op_names(self) -> set[str]:

        return {str(node.name) for node in self._prepared.graph.all_nodes()}

    def owners(self) -> dict[str, str | None]:

        layers = {node: name for name, found in self._layers.items() for node in found.nodes}
        nodes = list(self._prepared.graph.all_nodes())
        results = {str(value.name): layers.get(node) for node in nodes for value in node.outputs}
        return results | {str(node.name): layers.get(node) for node in nodes}

    def claims(self, rules: Rules) -> Claims:
        return find_claims(rules.pins, self.ops, self._prepared, list(self._layers.values())) if rules.pins else {}

    def absmax(self, feeds: Iterable[Feeds], open_file: OpenFile) -> AbsMax:
        observer = AbsMaxObserver()
        with self._open_observed(Pass("observe_absmax", observer.add), open_file) as run:
            return observer.read(run, feeds)

    @contextmanager
    def _open_observed(self, observers: Pass, open_file: OpenFile) -> Iterator[Run]:
        with open_file(file := self.write([observers])) as run:
            yield run
        self.discard(file)

    def choose_floats(
        self, plan: Plan, rules: Rules, asked: FloatRequest, target: Capabilities, absmax: Callable[[], AbsMax | None]
    ) -> tuple[Plan, list[str]]:
        planned = {site.layer for site, _ in plan.choices}
        conversion = FloatConversion(asked, self.claims(rules), target.float_refusal, planned)
        in_integers = {node for name in plan.integer_layers for node in self._layers[name].nodes}
        choices, warnings = choose_floats(self._prepared, conversion, absmax(), in_integers)
        return replace(plan, choices=(*plan.choices, *choices.items())), warnings

    def float_refusal(self, plan: Plan, target: Capabilities) -> str | None:
        for node in self._prepared.graph.all_nodes():
            format = plan.at(str(node.name), COMPUTE).format
            if reason := target.float_refusal(node.op_type, self._prepared.opset_imports[""], format):
                return f"the {node.op_type} {node.name!r} is in {format}, and {reason}."
        return _inexact_integers(self._prepared, target, target.float_options)

    def options_on(self, target: Capabilities, floats: Format, has_integers: bool) -> Options:
        """For a file of this model in `floats`. No option may narrow the ops that feed an index."""
        options = target.file_options(floats, has_integers)
        return target.float_options if target.forced_float(options) and index_floats(self._prepared) else options

    def refusal(self, plan: Plan, target: Capabilities) -> str | None:
        options, model = dict(plan.options), self._model
        if plan.form != "original" or target.forced_float(options):
            model = self._prepared
        elif model.functions:  # the original must run even if it cannot be prepared
            with suppress(TrialError):
                run_passes(inlined := model.clone(), [Pass("clean_up", clean_up)])
                model = inlined
        return _inexact_integers(model, target, options)

    def weights_by_input(self, layer: str) -> np.ndarray:
        return self._layers[layer].weight_tensor.by_input()

    def observe(self, feeds: Iterable[Feeds], count: int, open_file: OpenFile) -> dict[str, Observation]:
        return observe_layers(self._layers.values(), partial(self._read_observers, feeds, count, open_file))

    def _read_observers(
        self, feeds: Iterable[Feeds], count: int, open_file: OpenFile, tensors: Mapping[str, ObservedChannels | None]
    ) -> dict[str, Observer]:
        with self._open_observed(Pass("add_taps", partial(add_observers, tensors=tensors)), open_file) as run:
            return read_observers(run, tensors, feeds, count)

    def build(self, calibrated: CalibratedPlan, passes: Sequence[Pass], file: Path | None = None) -> Path:
        return self.write(self._passes_for(calibrated, passes), file)

    def _passes_for(self, calibrated: CalibratedPlan, passes: Sequence[Pass]) -> list[Pass]:
        plan, statistics, first = calibrated.plan, dict(calibrated.statistics), []
        if plan.cuts:
            first += [Pass("prune", partial(prune, cuts=plan.cuts)), _INFER_SHAPES]
            blocks = {found.block.name: found for found in self._blocks}
            for cut in plan.cuts:
                if (tensor := str(required(blocks[cut.block].closing, 0).name)) in statistics:
                    kept = blocks[cut.block].block.kept_channels(cut.removed)
                    statistics[tensor] = statistics[tensor].of_channels(kept)
        if plan.merges:
            first.append(Pass("merge_tokens", partial(merge_tokens, merges=dict(plan.merges))))  # it infers shapes
        if plan.hard_swishes:
            first.append(Pass("harden_silus", partial(harden_silus, fits=plan.hard_swishes)))
        return [*first, *replace(calibrated, statistics=statistics).bind(passes)]

    def padding(self) -> Padding | None:
        return self._padding

    @cached_property
    def _padding(self) -> Padding | None:
        return find_padding(self._prepared)

    def unpad(self, unpadding: Unpadding) -> None:
        self.padding()  # which only the graph as it was can tell
        passes = [Pass("unpad", partial(unpad, unpadding=unpadding)), _INFER_SHAPES]
        self._weight_store.serve(model := self._prepared.clone())
        run_passes(model, passes, self.tracer)
        self.unpadding, self.preparation, self._prepared = unpadding, [*self.preparation, *passes], model
        for stale in ("_layers", "_blocks"):
            self.__dict__.pop(stale, None)

    def merge_points(self) -> list[MergePoint]:
        return find_merge_points(self._prepared.clone())

    @cached_property
    def _blocks(self) -> list[GraphBlock]:
        return [found for found in find_blocks(self._prepared.graph) if found.block.name in self._layers]

    def blocks(self) -> list[Block]:
        return [found.block for found in self._blocks]

    def stages(self, blocks: Collection[str]) -> list[Stage]:
        return write_stages(self._prepared.graph, [b for b in self._blocks if b.block.name in blocks], self.write)

    def build_switched_cuts(self, cuts: Sequence[Cut]) -> Path:
        return self.write([Pass("add_switched_cuts", partial(add_switched_cuts, cuts=cuts, input_name=SWITCH))])

    def silus(self) -> list[Silu]:
        return [found.silu for found in find_silus(self._prepared.graph, self._layers.values()).values()]

    def observe_silus(self, feeds: Iterable[Feeds], count: int, open_file: OpenFile) -> dict[str, Observation]:
        gates = {silu: self._layers[silu.name] for silu in self.silus()}
        inputs = {silu.name: gate.layer.activations[INPUT] for silu, gate in gates.items()}
        tensors = {
            inputs[silu.name]: ObservedChannels(silu.channels, gate.spatial_axes) for silu, gate in gates.items()
        }
        observers = self._read_observers(feeds, count, open_file, tensors)
        return {name: seen for name, tensor in inputs.items() if (seen := observers[tensor].finish(None))}

    def build_switched_hard_swishes(self, fits: Sequence[HardSwish]) -> Path:
        return self.write([Pass("add_switches", partial(add_switched_hard_swishes, fits=fits, input_name=SWITCH))])

    def new_cache(self) -> WeightCache:
        return WeightCache(lambda array: self._weight_store.keep(array).numpy)

    def build_switched(self, calibrated: CalibratedPlan, groups: Sequence[Collection[str]]) -> Path:
        switches = partial(add_switches, calibrated=calibrated, groups=groups, input_name=SWITCH)
        return self.write([Pass("add_switches", switches)])

    def trace(self, calibrated: CalibratedPlan, passes: Sequence[Pass], folder: Path | None) -> list[PassRecord]:
        records = []

        def record(step: PassRecord, model: ir.Model) -> None:
            records.append(step)
            if folder:
                for earlier in files_of(file := folder / f"{len(records):02}-{step.name}.onnx"):
                    earlier.unlink()  # it may be a link, whose target is not ours
                write_model(model, file)

        with self._with_weight_store(self._read()) as model:
            run_passes(model, [*self.preparation, *self._passes_for(calibrated, passes)], record)
        return records

    def write(self, passes: Sequence[Pass], file: Path | None = None) -> Path:
        """The prepared model after `passes`."""
        with self._with_weight_store(self._prepared.clone()) as model:
            run_passes(model, passes, self.tracer)
            write_model(model, file := file or self._new_file())
        return file

    def _new_weight_store(self) -> WeightStore:
        """A model that keeps its weights outside its file is too large to copy in memory."""
        return WeightStore(self._scratch / f"weights{next(self._numbers)}" if len(self.source_files) > 1 else None)

    @contextmanager
    def _with_weight_store(self, model: ir.Model) -> Iterator[ir.Model]:
        (weight_store := self._new_weight_store()).serve(model)
        try:
            yield model
        finally:
            if weight_store.file:
                weight_store.file.unlink(missing_ok=True)

    def _new_file(self) -> Path:
        # A model names its weight file, so every candidate already has the name that it would be saved under.
        folder = self._scratch / f"candidate{next(self._numbers)}"
        folder.mkdir()
        return folder / "model.onnx"

    @cached_property
    def sha256(self) -> str:
        return files_digest([self.source, *sorted(set(self.source_files) - {self.source})])

    def files(self, file: Path) -> list[Path]:
        """The user's own model is copied."""
        if file == self.source:
            copy_model(self.source, file := self._new_file())
        return files_of(file)

    def digest(self, file: Path) -> bytes:
        checksum = 0
        for block in read_blocks(files_of(file)):
            checksum = zlib.crc32(block, checksum)
        return f"{self.size(file)}:{checksum}".encode()

    def size(self, file: Path) -> int:
        return self._source_bytes if file == self.source else sum(part.stat().st_size for part in files_of(file))


def _inexact_integers(model: ir.Model, target: Capabilities, options: Options) -> str | None:
    if target.exact_integers and (use := large_integer_use(model, target.exact_integers)):
        limit = f"2^{target.exact_integers.bit_length() - 1}"
        return f"{target.name} is exact only for integers up to {limit}, and {use} may meet larger ones. Use ort-cpu."
    if (narrow := target.forced_float(options)) and (exact := index_floats(model)):
        name = min(exact, key=lambda value: (value.is_initializer(), str(value.name))).name
        return f"{target.name} would compute every op in {narrow}, and {name!r} feeds an index, so it must be exact."
    return None

"""A decoder and its encoder as one Network, so that they share a Plan and a budget. What it builds is a folder."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.backends.onnx.io.external import link_or_copy
from narrowcast.backends.onnx.io.files import files_digest, files_of
from narrowcast.backends.onnx.io.signature import signature_of
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.cache import attends_in_place
from narrowcast.backends.onnx.passes.rotation import find_divisors
from narrowcast.backends.onnx.writers.switches import add_switches
from narrowcast.data.drivers.opening import CONFIGS
from narrowcast.data.drivers.speech import POSITIONS
from narrowcast.data.feeds import Feeds, OpenFile
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError
from narrowcast.models.generation.calibration import observe_graphs
from narrowcast.models.generation.rewrites import decoder_passes, find_heads, rotation_passes
from narrowcast.models.generation.sources import Source
from narrowcast.quantization.calibrated_plan import CalibratedPlan, WeightCache
from narrowcast.quantization.capabilities import Capabilities
from narrowcast.quantization.generation import SHORT_WINDOWS, Abilities, rotation_of, split_plan
from narrowcast.quantization.layer import Layer
from narrowcast.quantization.network import SWITCH, Network
from narrowcast.quantization.passes import Pass, PassRecord
from narrowcast.quantization.pins import Claims
from narrowcast.quantization.plan import Plan, cpu_features
from narrowcast.quantization.rotation import with_evened
from narrowcast.quantization.rules import Rules
from narrowcast.quantization.statistics import Observation
from narrowcast.runtimes.generation.manifest import (
    COMPANIONS,
    DECODER,
    ENCODER,
    FILES,
    GENAI_CONFIG,
    GRAPH_FILES,
    MANIFEST,
    GraphEntry,
    Manifest,
    Port,
)
from narrowcast.runtimes.ort.genai import genai_config
from narrowcast.runtimes.registry import TARGETS
from narrowcast.versioned import json_text

FLOAT_TARGET = "ort-cpu"
"""It runs the reference, as the fused form is written in its ops."""
_LIMITS = ("max_target_positions", "max_position_embeddings", "context_length", "max_seq_len")
_USUAL_LIMIT = 4096


class GraphSet(Network):
    def __init__(self, folder: Path, source: Source, config: Mapping[str, Any]) -> None:
        """`folder` holds the float graphs and the model's own files."""
        self._folder, self._config, self._numbers = folder, config, itertools.count()
        self._built: dict[tuple[str, str, Plan], tuple[Path, GraphEntry]] = {}
        self._rotated_weights = defaultdict[str, WeightCache](self.new_cache)
        self.graphs = {
            name: OnnxNetwork(folder / file, self._new_folder())
            for name, file in reversed(GRAPH_FILES.items())
            if (folder / file).is_file()
        }
        self.source_files, self.is_causal = list(source.files), ENCODER not in self.graphs
        self.has_halves = any(graph.has_halves for graph in self.graphs.values())
        self._in_place = bool(attends_in_place(self.graphs[DECODER].graph))
        self.plain_reason = None if self._in_place else source.plain_reason
        entries = {
            name: _entry(FLOAT_TARGET, Plan("original"), [], g.inputs, g.outputs) for name, g in self.graphs.items()
        }
        self.source = self._describe(folder, entries, in_float=True)
        self.manifest = Manifest.read(self.source)
        self.inputs, (logits, *_) = self.manifest.signature
        self.outputs = [logits]

    @cached_property
    def sha256(self) -> str:
        return files_digest(
            [*self.source_files, *(self._folder / file for file in CONFIGS if file in self.manifest.files)]
        )

    @cached_property
    def abilities(self) -> Abilities:
        decoder, steps = self.graphs[DECODER], self.manifest.steps
        heads = tuple(found.layer.name for found in find_heads(decoder.graph_layers(), self.manifest.vocabulary))
        has_cache = self._in_place and all(slot.spec.dtype == np.float32 for slot in steps.slots)
        has_window = not self.is_causal and any(spec.name == POSITIONS for spec in self.graphs[ENCODER].inputs)
        return Abilities(heads, tuple(steps.state) if has_cache else (), has_window)

    def layers(self) -> list[Layer]:
        return [layer for graph in self.graphs.values() for layer in graph.layers()]

    def layer_names(self, graph: str) -> set[str]:
        return {layer.name for layer in self.graphs[graph].layers()} if graph in self.graphs else set()

    def owners(self) -> dict[str, str | None]:
        return {name: owner for graph in self.graphs.values() for name, owner in graph.owners().items()}

    def claims(self, rules: Rules) -> Claims:
        """A pin need only match in one of the graphs."""
        found: dict[str, Any] = {}
        refusals: dict[object, list[InputError]] = {pin: [] for pin in rules.pins}
        for graph in self.graphs.values():
            fitting = []
            for pin in rules.pins:
                try:
                    graph.claims(Rules((pin,)))
                    fitting.append(pin)
                except InputError as refusal:
                    refusals[pin].append(refusal)
            found |= graph.claims(Rules(tuple(fitting)))
        for own in refusals.values():
            if len(own) == len(self.graphs):
                raise own[-1]
        return found

    def weights_by_input(self, layer: str) -> np.ndarray:
        return self.graphs[self._owner[layer]].weights_by_input(layer)

    @cached_property
    def _owner(self) -> dict[str, str]:
        return {layer: name for name in self.graphs for layer in self.layer_names(name)}

    def observe(self, feeds: Iterable[Feeds], count: int, open_file: OpenFile) -> dict[str, Observation]:
        return observe_graphs(self.graphs, self.manifest, self.abilities.cache, feeds, count, open_file)

    def new_cache(self) -> WeightCache:
        return self.graphs[DECODER].new_cache()

    def refusal(self, plan: Plan, target: Capabilities) -> str | None:
        parts = self._parts(plan, target).items()
        return next(filter(None, (self.graphs[name].refusal(own, on) for name, (own, on) in parts)), None)

    def _parts(self, plan: Plan, target: Capabilities) -> dict[str, tuple[Plan, Capabilities]]:
        decoder, encoder = split_plan(plan, self.layer_names(ENCODER) if plan.encoder else ())
        on = {ENCODER: (encoder, TARGETS[plan.encoder.target].capabilities)} if encoder and plan.encoder else {}
        return {DECODER: (decoder, target), **on}

    def build(self, calibrated: CalibratedPlan, passes: Sequence[Pass], file: Path | None = None) -> Path:
        raise NotImplementedError("Each graph has its own target: call build_for.")

    def build_for(self, calibrated: CalibratedPlan, target: Capabilities) -> Path:
        folder, entries = self._new_folder(), {}
        for name, (plan, on) in self._parts(calibrated.plan, target).items():
            # Candidates mostly differ in one graph, and the window is no part of any.
            plan = replace(
                plan, rewrites=tuple(rewrite for rewrite in plan.rewrites if rewrite not in SHORT_WINDOWS.values())
            )
            file, key = folder / GRAPH_FILES[name], (name, on.name, plan)
            if key in self._built and self._built[key][0].is_file():
                _link(files_of(self._built[key][0]), folder)
            else:
                self._built[key] = file, self._build_graph(name, replace(calibrated, plan=plan), on, file)
            entries[name] = self._built[key][1]
        rewrites = calibrated.plan.encoder.rewrites if calibrated.plan.encoder else ()
        step = next((step for step, name in SHORT_WINDOWS.items() if name in rewrites), 1)
        return self._describe(folder, entries, silence_step=step)

    def _build_graph(self, name: str, calibrated: CalibratedPlan, target: Capabilities, file: Path) -> GraphEntry:
        graph, signature, calibrated = self.graphs[name], list[list[TensorSpec]](), self._as_rotated(calibrated)
        last = Pass("read_signature", lambda model: signature.extend(signature_of(model.graph, file)))
        graph.build(calibrated, [*self._own_passes(name, calibrated), *target.passes(), last], file)
        limits = {spec.name: spec.index_limit for spec in graph.inputs}
        inputs = [replace(spec, index_limit=limits.get(spec.name)) for spec in signature[0]]
        return _entry(target.name, calibrated.plan, graph.layers(), inputs, signature[1])

    def _as_rotated(self, calibrated: CalibratedPlan) -> CalibratedPlan:
        """A rotated layer has other weights under the same name and choice, so they are kept apart."""
        if (rotation := rotation_of(calibrated.plan)) is None:
            return calibrated
        seen = calibrated.statistics
        statistics = with_evened(seen, find_divisors(self.graphs[DECODER].graph_layers(), seen))
        return replace(calibrated, statistics=statistics, cache=self._rotated_weights[rotation])

    def _own_passes(self, name: str, calibrated: CalibratedPlan) -> list[Pass]:
        layers = self.graphs[DECODER].graph_layers()
        return decoder_passes(layers, self.abilities.heads, calibrated.statistics) if name == DECODER else []

    def trace(self, calibrated: CalibratedPlan, passes: Sequence[Pass], folder: Path | None) -> list[PassRecord]:
        """The decoder's."""
        own = self._as_rotated(replace(calibrated, plan=split_plan(calibrated.plan, self.layer_names(ENCODER))[0]))
        return self.graphs[DECODER].trace(own, [*self._own_passes(DECODER, own), *passes], folder)

    def build_switched(self, calibrated: CalibratedPlan, groups: Sequence[Collection[str]]) -> Path:
        """Of the decoder's layers."""
        own = self._as_rotated(calibrated)
        switches = Pass("add_switches", partial(add_switches, calibrated=own, groups=groups, input_name=SWITCH))
        rotations = rotation_passes(self.graphs[DECODER].graph_layers(), self.abilities.heads, own.statistics)
        file = self.graphs[DECODER].write(own.bind([*rotations, switches]))
        decoder = self.manifest.decoder.model_copy(deep=True)
        decoder.inputs.append(Port(name=SWITCH, dtype="int64", shape=[]))
        _link(files_of(self._folder / GRAPH_FILES[ENCODER]), file.parent)
        encoder = {ENCODER: self.manifest.encoder} if self.manifest.encoder else {}
        return self._describe(file.parent, {DECODER: decoder, **encoder}, in_float=True)

    def _describe(self, folder: Path, entries: Mapping[str, GraphEntry], **settings: int) -> Path:
        """Adds all that the folder needs besides its graphs."""
        if folder != self._folder:
            _link((self._folder / file for file in COMPANIONS if (self._folder / file).is_file()), folder)
        keys = (*_LIMITS, "n_positions") if self.is_causal else _LIMITS  # T5 states one that does not bind it
        limit = next((self._config[key] for key in keys if isinstance(self._config.get(key), int)), None)
        limit = limit or (_USUAL_LIMIT if self.is_causal else None)
        manifest = Manifest.model_validate({"context_length": limit, "files": [], **entries, **settings})
        decoder = manifest.decoder
        if limit and self.is_causal and decoder.target == FLOAT_TARGET:
            file = GRAPH_FILES[DECODER]
            if config := genai_config(manifest.steps, file, decoder.options, self._config, limit, self._in_place):
                (folder / GENAI_CONFIG).write_text(json_text(config), "utf-8")
        manifest.files = [file for file in FILES if (folder / file).is_file()]
        (folder / MANIFEST).write_text(manifest.to_text(), "utf-8")
        return folder / MANIFEST

    def _new_folder(self) -> Path:
        (folder := self._folder.with_name(f"folder{next(self._numbers)}")).mkdir()
        return folder

    def files(self, file: Path) -> list[Path]:
        return [file, *(file.with_name(name) for name in Manifest.read(file).files)]

    def _graph_files(self, file: Path) -> dict[str, Path]:
        return {name: file.with_name(GRAPH_FILES[name]) for name in self.graphs}

    def size(self, file: Path) -> int:
        return sum(part.stat().st_size for graph in self._graph_files(file).values() for part in files_of(graph))

    def digest(self, file: Path) -> bytes:
        digests = (self.graphs[name].digest(graph) for name, graph in self._graph_files(file).items())
        return b"".join([files_digest([file]).encode(), *digests])


def _entry(
    target: str, plan: Plan, layers: Sequence[Layer], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> GraphEntry:
    ports = {"inputs": list(map(Port.of, inputs)), "outputs": list(map(Port.of, outputs))}
    return GraphEntry(target=target, options=dict(plan.options), cpu_features=cpu_features(plan, layers), **ports)


def _link(files: Iterable[Path], folder: Path) -> None:
    for file in files:
        link_or_copy(file, folder / file.name)

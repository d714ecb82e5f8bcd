"""From a name to the float graphs of a model that generates: its weights in the fused form, or else an export."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowcast.backends.onnx.architectures.checkpoint import Checkpoint, Unfusable, find_weights
from narrowcast.backends.onnx.architectures.registry import ARCHITECTURES, write_fused
from narrowcast.backends.onnx.io.files import read_model, write_model
from narrowcast.backends.onnx.io.signature import signature_of
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.cleanup import name_uniquely
from narrowcast.backends.onnx.passes.joining import merge_decoders, prefix_names
from narrowcast.backends.onnx.passes.outputs import keep_outputs
from narrowcast.backends.torch import INSTALL
from narrowcast.data import hub
from narrowcast.data.drivers.decoder import Decoder, Slot, find_presents
from narrowcast.errors import InputError
from narrowcast.runtimes.generation.manifest import DECODER, ENCODER, GRAPH_FILES

_DECODERS = ("decoder_model_merged.onnx", "model.onnx", "decoder_with_past_model.onnx")
_ENCODER, _FIRST_STEP = "encoder_model.onnx", "decoder_model.onnx"
OpenOnnx = Callable[[str], OnnxNetwork]


@dataclass(frozen=True)
class Source:
    files: Sequence[Path]
    """The user's own."""
    plain_reason: str | None
    """Why the graphs are not in the fused form."""


def write_graphs(name: str, config: Mapping[str, Any], folder: Path, open_onnx: OpenOnnx) -> Source | None:
    """Under the names of GRAPH_FILES. None if there is neither an export with a cache nor weights to make one from."""
    if name.endswith(".onnx"):
        files = _from_export(name, folder, open_onnx)
        return Source(files, "an ONNX file was given") if files else None
    reason = f"there is no fused form of {config.get('model_type')}"
    if config.get("model_type") in ARCHITECTURES:
        reason = "it has no weights in safetensors"
        if weights := find_weights(name):
            try:
                write_fused(Checkpoint(config, weights), folder)
                return Source(weights, None)
            except Unfusable as refusal:
                reason = str(refusal)
                for leftover in folder.iterdir():
                    leftover.unlink()
    for decoder in filter(None, (hub.file_inside(name, file) for file in _DECODERS)):
        if files := _from_export(decoder, folder, open_onnx):
            return Source(files, reason)
    if not (weights := find_weights(name)):
        return None
    if missing := [part for part in ("torch", "transformers") if not importlib.util.find_spec(part)]:
        raise InputError(f"{name} must be exported with {missing[0]}, as {reason}: {INSTALL}.")
    from narrowcast.backends.torch.with_cache import export_with_cache

    (exports := folder.with_name("exported")).mkdir()
    exported = export_with_cache(name, exports)
    _write_decoder(exported[DECODER], None, folder)
    if ENCODER in exported:
        _write_encoder(exported[ENCODER], folder)
    return Source(weights, reason)


def _from_export(name: str, folder: Path, open_onnx: OpenOnnx) -> list[Path]:
    """Its files. Empty if the model of this name is no decoder with a cache."""
    network = open_onnx(name)
    if (decoder := Decoder.of(network.inputs, network.outputs)) is None:
        return []

    def beside(file: str) -> OnnxNetwork:
        if (found := hub.sibling(name, file)) is None:
            raise InputError(f"{name} cannot generate without {file}, which is not beside it. Put it there.")
        return open_onnx(found)

    first = None if decoder.takes_prompts else beside(_FIRST_STEP)
    _write_decoder(network.source, first.source if first else None, folder)
    if encoder := beside(_ENCODER) if decoder.follows_encoder else None:
        _write_encoder(encoder.source, folder)
    return [file for part in (network, first, encoder) if part for file in part.source_files]


def _write_decoder(source: Path, first_step: Path | None, folder: Path) -> None:
    models = [read_model(file) for file in (first_step, source) if file]
    for model in models:
        outputs = signature_of(model.graph, source)[1]
        logits = next(spec.name for spec in outputs if "logit" in spec.name)
        keep_outputs(model, [logits, *(outputs[place].name for place in find_presents(outputs).values())])
    model = models[0]
    if first_step:
        outputs = signature_of(model.graph, first_step)[1]
        slots, places = filter(None, map(Slot.of, signature_of(models[1].graph, source)[0])), find_presents(outputs)
        model = merge_decoders(model, models[1], {outputs[places[slot.key]].name: slot.spec.name for slot in slots})
    name_uniquely(model)
    write_model(model, folder / GRAPH_FILES[DECODER])


def _write_encoder(source: Path, folder: Path) -> None:
    model = read_model(source)
    outputs = signature_of(model.graph, source)[1]
    keep_outputs(model, [outputs[place].name for place in list(find_presents(outputs).values()) or [0]])
    prefix_names(model, f"{ENCODER}:")
    write_model(model, folder / GRAPH_FILES[ENCODER])

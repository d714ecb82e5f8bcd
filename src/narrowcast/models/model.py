"""Opening the model that a user names."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from narrowcast.api.identity import files_digest
from narrowcast.backends.onnx.io.external import external_locations, gather_files
from narrowcast.backends.onnx.io.files import write_model
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.torch.loading import captured, exported, is_module
from narrowcast.data import hub
from narrowcast.data.options import DataOptions
from narrowcast.data.samples import Data
from narrowcast.errors import InputError
from narrowcast.runtimes.target import Target

if TYPE_CHECKING:
    from narrowcast.backends.torch.network import TorchNetwork


class Module(Protocol):
    """An nn.Module, known without importing torch."""

    def named_modules(self) -> Any: ...


Model = str | os.PathLike[str] | onnx.ModelProto | Module


def model_name(model: Model) -> str | None:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else None


def open_network(model: Model, scratch: Path) -> OnnxNetwork:
    """`scratch` is an existing folder that lasts as long as the network is used."""
    if (name := model_name(model)) is not None and hub.is_pretrained(name, or_beside_onnx=False):
        return OnnxNetwork(exported(captured(name, name, None, None, {})[0], scratch), scratch)
    return _open_onnx(model, scratch)


def _open_onnx(model: Model, scratch: Path) -> OnnxNetwork:
    if (name := model_name(model)) is not None:
        file = hub.model_file(name)
        network = OnnxNetwork(file, scratch, partial(hub.fetch_beside, name) if name.startswith(hub.SCHEME) else None)
        if all(weights.is_relative_to(file.parent.resolve()) for weights in network.source_files[1:]):
            return network
        network = OnnxNetwork(gather_files(file, Path(tempfile.mkdtemp(dir=scratch))), scratch)
        network.source_files.append(file)  # which no output may replace
        return network
    if not isinstance(model, onnx.ModelProto):
        raise InputError(
            f"The model is a {type(model).__name__}. "
            "Give a path, hf://owner/name or an onnx.ModelProto. `optimize` also takes an nn.Module."
        )
    if locations := external_locations(model):
        raise InputError(f"The ModelProto's weights are still in {locations[0]}. Give the model's path instead.")
    file = scratch / "input.onnx"
    try:
        file.write_bytes(model.SerializeToString())
    except EncodeError:  # over 2 GiB
        write_model(ir.from_proto(model), file)
    return OnnxNetwork(file, scratch)


@dataclass(frozen=True)
class Source:
    """A model that is ready for a search."""

    network: OnnxNetwork | TorchNetwork
    sha256: str
    data: Data | None
    """In place of the data that was given, which may have been read from."""
    notes: list[str]


def open_source(
    model: Model, targets: Sequence[Target], data: Data | None, example: object, options: DataOptions, scratch: Path
) -> Source:
    if other := next((target for target in targets if target.reads != targets[0].reads), None):
        raise InputError(f"{targets[0].name} and {other.name} run different kinds of file. Run one search for each.")
    name, in_torch, notes = model_name(model), targets[0].reads == "torch", list[str]()
    if is_module(model) or (name is not None and hub.is_pretrained(name, or_beside_onnx=in_torch)):
        module, data = captured(model, name, data, example, options)
        if in_torch:
            from narrowcast.backends.torch.network import TorchNetwork

            in_place = TorchNetwork(module, scratch)
            return Source(in_place, in_place.sha256, data, module.notes)
        network, notes = OnnxNetwork(exported(module, scratch), scratch), module.notes
        if hint := hub.offline_hint(name):
            notes = [*notes, f"No ONNX file of {name} was found, so its PyTorch weights were exported.{hint}"]
    elif in_torch:
        raise InputError(
            f"{targets[0].name} takes an nn.Module, or a Hugging Face model's name or folder. For ONNX, use ort-cpu."
        )
    elif example is not None:
        raise InputError("example_inputs is for an nn.Module, and this model is not one. Leave it out.")
    else:
        network = _open_onnx(model, scratch)
    return Source(
        network, files_digest([network.source, *sorted(set(network.source_files) - {network.source})]), data, notes
    )

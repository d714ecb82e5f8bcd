"""Triton Inference Server's ONNX Runtime backend. The folder is one model of a repository."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf.text_encoding import CEscape

from narrowcast.layouts.example import Example
from narrowcast.layouts.layout import Layout, Package
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.store.contents import MODULE_SETTINGS, MODULES, TRITON_CONFIG

_RENAMED = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64", "object": "STRING"}
_TYPES = _RENAMED | {
    name: name.upper() for name in ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
}


class Triton(Layout):
    name, target, passes_options, generates = "triton", "ort-cpu", False, False
    model_folder = "1"

    def refusal(self, package: Package) -> str | None:
        for spec in (*package.inputs, *package.outputs):
            if not spec.shape or spec.dtype.name not in _TYPES:
                return f"it serves only tensors of the usual types with at least one axis, and the model has {spec}"
        return None

    def files(self, package: Package, launch: Launch | None) -> Mapping[str, bytes]:
        # The server would take a folder such as 1_Pooling for a version of the model.
        carried = package.companions.files.items()
        files = {name: text for name, text in carried if "/" not in name and name not in (MODULES, *MODULE_SETTINGS)}
        return {**files, TRITON_CONFIG: _config(package, launch).encode() if launch else b""}

    def code(self, package: Package, launch: Launch, file: Path, folder: Path, example: Example) -> list[str]:
        """A command. Only the model that it names is loaded, as the trials may lie beside it."""
        repository, name = '"$PWD/.."', '"${PWD##*/}"'
        if folder != Path():
            repository, name = shlex.quote(str(folder.resolve().parent)), shlex.quote(folder.resolve().name)
        return [f"tritonserver --model-repository={repository} --model-control-mode=explicit --load-model={name}"]


def _config(package: Package, launch: Launch) -> str:
    """The server does not batch: nothing has shown that the rows of different requests can share a call."""
    lines = ['backend: "onnxruntime"', "max_batch_size: 0", "instance_group { count: 1 kind: KIND_CPU }"]
    types = {spec.name: _TYPES[spec.dtype.name] for spec in (*package.inputs, *package.outputs)}
    # The server holds the config against the session, which may know more sizes than the file states.
    with launch.open() as runner:
        for role, ports in (("input", runner.model.get_inputs()), ("output", runner.model.get_outputs())):
            lines += [f"{role} {{ {_port(port, types[port.name])} }}" for port in ports]
    if launch.threads:
        lines.append(f'parameters {{ key: "intra_op_thread_count" value {{ string_value: "{launch.threads}" }} }}')
    return "\n".join([*lines, ""])


def _port(port: Any, kind: str) -> str:
    sizes = [size if isinstance(size, int) else -1 for size in port.shape]
    return f'name: "{CEscape(port.name.encode(), False)}" data_type: TYPE_{kind} dims: {sizes}'

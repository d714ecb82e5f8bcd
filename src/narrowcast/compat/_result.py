"""What `fit` returns, and a file as the object that a script expects."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from narrowcast.api.result import Result
from narrowcast.backends.onnx.io.external import external_locations
from narrowcast.backends.onnx.io.files import copy_model
from narrowcast.compat._backends import PYTORCH
from narrowcast.compat._modules import load_module
from narrowcast.store.folder import staged
from narrowcast.store.outputs import check_model_output, place_model
from narrowcast.store.scratch import Scratch

_LARGEST_PROTO_BYTES = 2**31 - 2**20


def onnx_model(file: Path) -> onnx.ModelProto | str:
    """The path stands for a model that no protobuf can hold."""
    proto = onnx.load(file, format="protobuf", load_external_data=False)
    files = {file, *(file.parent / location for location in external_locations(proto))}
    if sum(part.stat().st_size for part in files) > _LARGEST_PROTO_BYTES:
        return str(file)
    onnx.load_external_data_for_model(proto, str(file.parent))
    return proto


class _Saved:
    """A result in a folder that lasts as long as this does."""

    def __init__(self, result: Result) -> None:
        scratch = Scratch(Path(tempfile.gettempdir()), mode=0o700)
        weakref.finalize(self, scratch.remove)
        self.folder = scratch.path / "result"
        result.save(self.folder)


class QuantizedModel:
    """A quantized model. For PyTorch it is called like the module, and has the module's attributes."""

    def __init__(self, result: Result, framework: str, config: object, sources: Sequence[Path]) -> None:
        self._config, self._sources = config, sources
        self._result, self._framework, self._saved = result, framework, _Saved(result)

    @cached_property
    def model(self) -> Any:
        """A ModelProto, the path of an ONNX model over 2 GB, or an nn.Module."""
        if self._framework == PYTORCH:
            return load_module(self._saved.folder, self._config, self._saved)
        return onnx_model(self._saved.folder / self._result.report["file"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """A file for ONNX, with any changes that were made to `model`. A folder for PyTorch."""
        destination = Path(path).expanduser()
        if self._framework == PYTORCH:
            return self._result.save(destination)
        with staged(destination.absolute().parent) as stage:
            check_model_output(destination, self._sources)
            stage.mkdir()
            if isinstance(self.model, str):
                copy_model(Path(self.model), stage / destination.name)
            else:
                (stage / destination.name).write_bytes(self.model.SerializeToString())
            place_model(stage / destination.name, destination, stage)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._framework != PYTORCH:
            raise TypeError("An ONNX model cannot be called. Give .model to an onnxruntime.InferenceSession.")
        return self.model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "model" or self._framework != PYTORCH:
            raise AttributeError(f"The result of fit has no {name!r}. It has model and save.")
        return getattr(self.model, name)

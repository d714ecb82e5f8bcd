"""The model that a script gives, in a form that the core takes."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from narrowcast.backends.torch.loading import is_module
from narrowcast.compat import _tensorflow
from narrowcast.compat._backends import ONNX, PYTORCH, TENSORFLOW, target_for
from narrowcast.compat._notices import no_effect, warn
from narrowcast.compat._result import QuantizedModel
from narrowcast.compat._values import as_list
from narrowcast.compat.config import BenchmarkConfig, MixedPrecisionConfig, PostTrainingQuantConfig
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError
from narrowcast.models.model import open_model
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.target import Target
from narrowcast.store.scratch import Scratch


@dataclass(frozen=True)
class Source:
    framework: str
    target: Target
    model: Any
    """The path of an ONNX file, or an nn.Module."""
    scratch: Path
    inputs: Sequence[TensorSpec] = ()
    """A module's are not known until it has been called."""
    op_types: Mapping[str, str] = field(default_factory=dict)
    files: Sequence[Path] = ()
    """Those that an ONNX model was read from."""

    @property
    def config(self) -> object:
        """A Hugging Face model's."""
        return getattr(self.model, "config", None)


@contextmanager
def open_source(model: Any, conf: PostTrainingQuantConfig | MixedPrecisionConfig | BenchmarkConfig) -> Iterator[Source]:
    framework = model._framework if isinstance(model, QuantizedModel) else _framework_of(model)
    target = target_for(framework, conf.backend, conf.device)
    converts = framework == TENSORFLOW and not isinstance(model, QuantizedModel)
    inputs, outputs = as_list(conf.inputs), as_list(conf.outputs)
    if (inputs or outputs) and not converts:
        no_effect("Naming inputs or outputs", "that is for TensorFlow graphs")
    model = model.model if isinstance(model, QuantizedModel) else model
    scratch = Scratch(Path(tempfile.gettempdir()), mode=0o700)
    try:
        if converts:
            model = _tensorflow.to_onnx(model, inputs, outputs, scratch.path)
            warn("The TensorFlow model was converted to ONNX. What your functions get, and what is saved, is ONNX.")
        if framework == PYTORCH:
            yield Source(framework, target, model, scratch.path)
        else:
            yield _onnx_source(framework, target, model, scratch.path)
    finally:
        scratch.remove()


def _onnx_source(framework: str, target: Target, model: Any, scratch: Path) -> Source:
    """The network is let go, as the search opens its own."""
    network = open_model(model, Context(scratch)).network
    types = {op.name: op.op for op in network.ops}
    files = [file.absolute() for file in network.source_files]
    return Source(framework, target, network.runnable, scratch, network.inputs, types, files)


def _framework_of(model: object) -> str:
    if is_module(model):
        return PYTORCH
    if _tensorflow.is_tensorflow(model):
        return TENSORFLOW
    if isinstance(model, str | os.PathLike | onnx.ModelProto):
        return ONNX
    raise InputError(
        f"The model is a {type(model).__name__}. Give an ONNX model or its path, an nn.Module, or a TensorFlow model."
    )
